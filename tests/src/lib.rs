//! Helpers for the black-box tests in `tests/`, which run the built programs without privileges.

use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

/// A command that runs the node tool.
pub fn cgward() -> Command {
    Command::new(programs().join("cgward"))
}

/// A command that runs the node tool, which aborts if it allocates more than `mebibytes`.
pub fn cgward_with_memory(mebibytes: u32) -> Command {
    let mut command = Command::new("sh");
    command.arg("-c").arg(format!(r#"ulimit -d {} && exec "$0" "$@""#, mebibytes << 10));
    command.arg(programs().join("cgward"));
    command
}

/// A command that runs the shim.
pub fn shim() -> Command {
    Command::new(programs().join("containerd-shim-cgward-v2"))
}

/// Cargo does not build another package's programs for a test, so ask for them, once.
fn programs() -> &'static PathBuf {
    static DIRECTORY: OnceLock<PathBuf> = OnceLock::new();
    DIRECTORY.get_or_init(|| {
        let status = Command::new(env!("CARGO"))
            .args(["build", "--quiet", "--workspace", "--bins"])
            .status()
            .expect("cargo runs");
        assert!(status.success(), "the programs build");
        let test = std::env::current_exe().expect("the test has a path");
        test.ancestors().nth(2).expect("tests live in target/PROFILE/deps").to_owned()
    })
}
