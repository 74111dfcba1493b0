//! Keeps the shim alive through signals that were not meant to end it.
//!
//! Its name matches `pkill -USR1 containerd`, which node watchdogs and logrotate hooks run. A shim
//! that dies takes its pod with it, and may leave a repair half done.

/// The signals that a Go program survives, and SIGHUP. Those that do nothing by default are left
/// out, and so is SIGPIPE, which Rust's standard library already deals with.
const STRAY_SIGNALS: [libc::c_int; 13] = [
    libc::SIGHUP,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
    libc::SIGVTALRM,
    libc::SIGPROF,
    libc::SIGXCPU,
    libc::SIGXFSZ,
    libc::SIGIO,
    libc::SIGPWR,
    libc::SIGTSTP,
    libc::SIGTTIN,
    libc::SIGTTOU,
];

/// Installs a handler that does nothing. Ignoring or blocking the signals would be inherited by
/// the runtime and the containers, whereas exec resets a handler to the default action.
pub fn survive_stray_signals() {
    extern "C" fn do_nothing(_: libc::c_int) {}

    let handler = do_nothing as extern "C" fn(libc::c_int) as libc::sighandler_t;
    for signal in STRAY_SIGNALS.into_iter().chain(libc::SIGRTMIN()..=libc::SIGRTMAX()) {
        // SAFETY: the handler does nothing, so it is safe at any moment. With glibc and musl,
        // `signal` keeps the handler installed and restarts interrupted system calls. nix's
        // wrapper has no real-time signals.
        unsafe { libc::signal(signal, handler) };
    }
    handle_reserved_signals_like(libc::SIGUSR2);
}

/// The C library keeps the first real-time signals for itself and refuses a handler for them, yet
/// they are fatal until it needs one. So the kernel is asked directly, to copy another signal's.
fn handle_reserved_signals_like(model: libc::c_int) {
    const FIRST_REAL_TIME: libc::c_int = 32;
    const SIGNAL_SET_BYTES: usize = 8;
    let rt_sigaction = |signal: libc::c_int, new: *const u64, old: *mut u64| {
        // SAFETY: each pointer is null or to `action`, which is larger than the kernel's structure.
        // The action that is set has come from the kernel, with a handler that does nothing.
        unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, new, old, SIGNAL_SET_BYTES) }
    };
    let mut action = [0; 8];
    if rt_sigaction(model, std::ptr::null(), action.as_mut_ptr()) == 0 {
        for signal in FIRST_REAL_TIME..libc::SIGRTMIN() {
            rt_sigaction(signal, action.as_ptr(), std::ptr::null_mut());
        }
    }
}
