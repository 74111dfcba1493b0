//! Finds a daemon's own command line behind the program that starts it.

use std::path::Path;

use super::Launch;
use crate::root::file_name;
use crate::source::{FileProblem, Origin};

/// Programs that run the rest of their command line as it is, on the same files.
const PREFIXES: [&str; 15] = [
    "env",
    "nice",
    "ionice",
    "taskset",
    "chrt",
    "numactl",
    "choom",
    "prlimit",
    "setpriv",
    "cgexec",
    "flock",
    "stdbuf",
    "systemd-cat",
    "systemd-run",
    "hyperkube",
];

impl Launch {
    /// This launch with the arguments that `program` gets from the wrapper around it.
    pub fn behind_wrapper(mut self, program: &str) -> Result<Self, FileProblem> {
        let is_program = |word: &String| names_program(word, program);
        let passes_on =
            |first: &String| is_program(first) || PREFIXES.contains(&name_of(first).as_str());
        let first = self.arguments.iter().find(|word| !word.contains('='));
        let start =
            self.arguments.iter().position(is_program).filter(|_| first.is_some_and(passes_on));
        let Some(start) = start else {
            let wrapper = self.arguments.first().map_or("", String::as_str);
            return Err(FileProblem::unknown(
                Origin::file(self.files.first().cloned().unwrap_or_default()),
                format!("{wrapper} starts {program}, with arguments that its files do not show"),
                format!("run on the node while {program} runs"),
            ));
        };
        self.arguments.drain(..start);
        Ok(self)
    }
}

fn name_of(word: &str) -> String {
    file_name(Path::new(word)).into_owned()
}

pub fn names_program(word: &str, program: &str) -> bool {
    !word.contains('=') && name_of(word).split('.').next() == Some(program)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::launch::words;

    #[test]
    fn only_a_program_that_passes_its_arguments_on_is_followed() {
        for (command, expected) in [
            ("/bin/env X=/kubelet nice -n 5 /bin/kubelet --v=2", Some("/bin/kubelet --v=2")),
            ("/opt/start --config=/a", None),
            ("/bin/sh -c 'exec kubelet'", None),
            ("/bin/docker run image kubelet --config=/a", None),
        ] {
            let launch = Launch { arguments: words(command), ..Launch::default() };
            let found = launch.behind_wrapper("kubelet").ok().map(|it| it.arguments.join(" "));
            assert_eq!(found.as_deref(), expected, "{command}");
        }
    }
}
