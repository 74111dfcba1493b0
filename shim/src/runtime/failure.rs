//! Reading why the runtime failed.

use serde::Deserialize;

const LENGTH_LIMIT: usize = 2000;

/// The last error in a part of the runtime's JSON log.
pub fn in_log(log: &[u8]) -> Option<String> {
    #[derive(Deserialize)]
    struct Line {
        level: String,
        msg: String,
    }
    log.rsplit(|&byte| byte == b'\n')
        .filter_map(|line| serde_json::from_slice::<Line>(line).ok())
        .find(|line| line.level == "error" || line.level == "fatal")
        .and_then(|line| in_output(line.msg.as_bytes()))
}

/// The start of what the runtime printed, as one line.
pub fn in_output(output: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(output);
    let words = text.split_whitespace().flat_map(|word| " ".chars().chain(word.chars())).skip(1);
    Some(words.take(LENGTH_LIMIT).collect::<String>()).filter(|line| !line.is_empty())
}

/// Whether the runtime says that it knows no such container.
pub fn means_absent(message: &str) -> bool {
    // crun names the state file that it could not open.
    message.contains("does not exist") || message.contains("/status`: No such file")
}

/// Whether a failed `kill` found nothing left to signal.
pub fn means_finished(message: &str) -> bool {
    let lowered = message.to_ascii_lowercase();
    let signs = ["process already finished", "container not running", "no such process"];
    means_absent(message) || signs.iter().any(|sign| lowered.contains(sign))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_error_is_found_among_other_lines() {
        let log = concat!(
            "cut off\"}\n",
            r#"{"level":"error","msg":"first"}"#,
            "\n",
            r#"{"level":"error","msg":"second\nline ","time":"t"}"#,
            "\n",
            r#"{"level":"warning","msg":"later"}"#,
            "\n"
        );
        assert_eq!(in_log(log.as_bytes()).as_deref(), Some("second line"));
        assert_eq!(in_log(b"\n"), None);
    }

    #[test]
    fn only_a_missing_target_counts_as_finished() {
        assert!(means_finished("container not running"));
        assert!(means_finished("send signal to pidfd: No such process"));
        assert!(means_finished("error opening file `/run/r/c/status`: No such file or directory"));
        assert!(!means_finished("run runc: No such file or directory (os error 2)"));
        assert!(!means_finished("unknown signal 99"));
    }
}
