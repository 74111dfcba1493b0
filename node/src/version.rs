//! Versions of the node's programs.

use std::fmt;
use std::path::Path;
use std::process::Stdio;
use std::str::FromStr;
use std::time::Duration;

use cgward_host::files::read_limited;

use crate::remembered::Remembered;
use crate::root::Root;

const ASK_DEADLINE: Duration = Duration::from_secs(10);
const MAX_PACKAGE_LIST_BYTES: usize = 32 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32, pub u32);

impl Version {
    /// A series such as 1.7, which stands for its last release.
    pub const fn series(major: u32, minor: u32) -> Self {
        Self(major, minor, u32::MAX)
    }

    /// The first `MAJOR.MINOR[.PATCH]` in a text such as `k3s version v1.31.4+k3s1`.
    pub fn find(text: &str) -> Option<Self> {
        text.split(|character: char| !character.is_ascii_digit() && character != '.').find_map(
            |word| {
                let mut numbers = word.split('.').map(|number| number.parse().ok());
                let (major, minor) = (numbers.next()??, numbers.next()??);
                let release = numbers.next().flatten().map(|patch| Self(major, minor, patch));
                Some(release.unwrap_or(Self::series(major, minor)))
            },
        )
    }

    /// Runs `program --version` with `name` as its `argv[0]`, which matters to a multi-call program
    /// such as k3s.
    pub async fn ask(program: &Path, name: &str) -> Option<Self> {
        let mut command = tokio::process::Command::new(program);
        command.arg0(name).arg("--version").stdin(Stdio::null()).kill_on_drop(true);
        let run = async {
            let output = tokio::time::timeout(ASK_DEADLINE, command.output()).await.ok()?.ok()?;
            Self::find(&String::from_utf8_lossy(&output.stdout))
        };
        static VERSIONS: Remembered<Version> = Remembered::new();
        VERSIONS.or_ask(name, &[program], async { run.await.ok_or(()) }).await.ok()
    }

    /// Where an archive of `cgward report` has a line for each daemon, with its name and version.
    pub const IN_REPORT: &str = "/cgward-report/versions.txt";

    pub fn of_report(root: &Root, daemon: &str) -> Option<Self> {
        root.hint(Self::IN_REPORT)?.lines().find_map(|line| Self::find(line.strip_prefix(daemon)?))
    }

    /// The version of the first of these packages that dpkg has installed.
    pub fn of_package(root: &Root, names: &[&str]) -> Option<Self> {
        let path = root.on_host(&root.resolve(Path::new("/var/lib/dpkg/status")).ok()?);
        let bytes = read_limited(&path, MAX_PACKAGE_LIST_BYTES).ok()?;
        String::from_utf8_lossy(&bytes).split("\n\n").find_map(|package| {
            let field = |name| package.lines().find_map(|line| line.strip_prefix(name));
            let wanted = names.contains(&field("Package: ")?);
            (wanted && field("Status: ")?.ends_with(" installed"))
                .then(|| Self::find(field("Version: ")?))?
        })
    }
}

impl FromStr for Version {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::find(text).ok_or("write a version such as 1.7 or 2.1.4")
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)?;
        if *self == Self::series(self.0, self.1) { Ok(()) } else { write!(f, ".{}", self.2) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_program_has_its_own_way_to_tell() {
        for (text, version) in [
            ("Kubernetes v1.34.3", Version(1, 34, 3)),
            ("k3s version v1.31.4+k3s1 (a562d090)", Version(1, 31, 4)),
            ("containerd github.com/containerd/containerd/v2 v2.3.4 abc", Version(2, 3, 4)),
            ("1.7.24~ds1-6+deb13u1", Version(1, 7, 24)),
            ("2.1", Version::series(2, 1)),
        ] {
            assert_eq!(Version::find(text), Some(version), "{text}");
        }
        assert_eq!(Version::find("v2"), None);
    }
}
