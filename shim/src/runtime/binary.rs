//! Which program the runtime is.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::options::Options;

pub fn path_from(options: &Options) -> &Path {
    Path::new(if options.binary_name.is_empty() { "runc" } else { &options.binary_name })
}

pub fn is_crun(options: &Options) -> bool {
    path_from(options).file_name().is_some_and(|name| name == "crun")
}

pub fn is_sandboxed(options: &Options) -> bool {
    let name = path_from(options).file_name().unwrap_or_default();
    cgward_guard::container::is_sandboxed(&name.to_string_lossy())
}

/// Whether `binary` is a compiled program called runc or crun, and not a script or a link that
/// puts something else in its place.
pub fn is_runc_or_crun(binary: &Path) -> bool {
    let found = if binary.components().count() > 1 {
        Some(binary.to_owned())
    } else {
        let search_path = std::env::var_os("PATH").unwrap_or_default();
        std::env::split_paths(&search_path).map(|dir| dir.join(binary)).find(|path| path.is_file())
    };
    found.and_then(|path| path.canonicalize().ok()).is_some_and(|path| {
        let mut magic = [0; 4];
        path.file_name().is_some_and(|name| name == "runc" || name == "crun")
            && File::open(&path).and_then(|mut file| file.read_exact(&mut magic)).is_ok()
            && magic == *b"\x7fELF"
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrapper_is_recognized_even_under_runcs_name() {
        let directory = tempfile::tempdir().unwrap();
        let write = |name: &str, content: &[u8]| {
            let path = directory.path().join(name);
            std::fs::write(&path, content).unwrap();
            path
        };
        assert!(is_runc_or_crun(&write("runc", b"\x7fELF...")));
        assert!(!is_runc_or_crun(&write("runc", b"#!/bin/sh\n")));
        let wrapper = write("gpu-runtime", b"\x7fELF...");
        assert!(!is_runc_or_crun(&wrapper));
        let link = directory.path().join("crun");
        std::os::unix::fs::symlink(wrapper, &link).unwrap();
        assert!(!is_runc_or_crun(&link));
    }
}
