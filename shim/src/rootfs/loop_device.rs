//! Loop devices, for snapshotters whose root filesystem is a file.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use linux_raw_sys::loop_device::{
    LO_FLAGS_AUTOCLEAR, LOOP_CLR_FD, LOOP_CTL_GET_FREE, LOOP_SET_DIRECT_IO, LOOP_SET_FD,
    LOOP_SET_STATUS64, loop_info64,
};
use nix::errno::Errno;

/// Another process can take a free device between our finding it and our using it.
const ATTEMPTS: usize = 100;

/// The kernel detaches the device once this value is dropped and the filesystem is unmounted.
pub struct LoopDevice {
    pub path: String,
    _open: File,
}

pub fn attach(backing: &Path, is_read_only: bool, is_direct_io: bool) -> io::Result<LoopDevice> {
    let open = |path: &Path| File::options().read(true).write(!is_read_only).open(path);
    let backing = open(backing)?;
    let control = File::open("/dev/loop-control")?;
    for _ in 0..ATTEMPTS {
        let path = format!("/dev/loop{}", request(&control, LOOP_CTL_GET_FREE, 0)?);
        let device = open(path.as_ref())?;
        match request(&device, LOOP_SET_FD, backing.as_raw_fd()) {
            Err(Errno::EBUSY) => continue,
            attached => attached?,
        };
        // SAFETY: `loop_info64` holds only integers, so all zeros is a valid value.
        let mut status: loop_info64 = unsafe { std::mem::zeroed() };
        status.lo_flags = LO_FLAGS_AUTOCLEAR as u32;
        // SAFETY: this request reads one `loop_info64`, which outlives the call.
        let set =
            unsafe { libc::ioctl(device.as_raw_fd(), LOOP_SET_STATUS64 as libc::Ioctl, &status) };
        Errno::result(set).inspect_err(|_| {
            let _ = request(&device, LOOP_CLR_FD, 0);
        })?;
        if is_direct_io {
            request(&device, LOOP_SET_DIRECT_IO, 1)?;
        }
        return Ok(LoopDevice { path, _open: device });
    }
    Err(Errno::EBUSY.into())
}

fn request(device: &File, request: u32, number: libc::c_int) -> Result<libc::c_int, Errno> {
    // SAFETY: the requests made through this function take a number, not a pointer.
    Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), request as libc::Ioctl, number) })
}
