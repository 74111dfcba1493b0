//! How much of a cgroup's `memory.min` or `memory.low` holds when the whole node is short of memory.

pub const FILES: [&str; 2] = ["memory.min", "memory.low"];

/// The ancestor that caps a protection of `own` bytes, with what it grants. `ancestors` has the path
/// and the setting of each, the nearest first, and so not the machine's root, which has no such file.
///
/// With the mount option `memory_recursiveprot`, a cgroup also gets a share of what its parent has to
/// spare, whatever its own setting. Only the topmost is then a sure cap, and in a node that is itself
/// a container that one is out of sight.
pub fn cap<'a>(
    own: u64,
    ancestors: &[(&'a str, u64)],
    is_recursive: bool,
) -> Option<(&'a str, u64)> {
    let lowest = match is_recursive {
        true => ancestors.last().filter(|(path, _)| *path != "/"),
        false => ancestors.iter().min_by_key(|(_, grants)| *grants),
    };
    lowest.copied().filter(|(_, grants)| *grants < own)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_ancestor_caps_unless_protection_is_recursive() {
        let ancestors = |pod, top| [("/top/pod", pod), ("/top", top)];
        for (pod, top, plain, recursive) in [
            (10, 10, None, None),
            (0, 50, Some(("/top/pod", 0)), None),
            (10, 0, Some(("/top", 0)), Some(("/top", 0))),
            (0, 4, Some(("/top/pod", 0)), Some(("/top", 4))),
        ] {
            let found = [false, true].map(|it| cap(10, &ancestors(pod, top), it));
            assert_eq!(found, [plain, recursive], "{pod} {top}");
        }
        assert_eq!(cap(0, &ancestors(0, 0), false), None);
        assert_eq!(cap(10, &[], false), None);
    }

    #[test]
    fn a_nested_node_does_not_show_its_topmost_ancestor() {
        let ancestors = [("/top", 0), ("/", 0)];
        assert_eq!([false, true].map(|it| cap(10, &ancestors, it)), [Some(("/top", 0)), None]);
    }
}
