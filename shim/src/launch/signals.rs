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
}
