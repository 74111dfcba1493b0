//! Turning a mount's option list into the arguments of mount(2).

use std::path::{Path, PathBuf};

use nix::mount::MsFlags;

use crate::error::{Error, Result};

/// Each flag, with the option that sets it and the one that clears it.
const FLAGS: [(MsFlags, &str, &str); 14] = [
    (MsFlags::MS_RDONLY, "ro", "rw"),
    (MsFlags::MS_NOSUID, "nosuid", "suid"),
    (MsFlags::MS_NODEV, "nodev", "dev"),
    (MsFlags::MS_NOEXEC, "noexec", "exec"),
    (MsFlags::MS_SYNCHRONOUS, "sync", "async"),
    (MsFlags::MS_MANDLOCK, "mand", "nomand"),
    (MsFlags::MS_NOATIME, "noatime", "atime"),
    (MsFlags::MS_NODIRATIME, "nodiratime", "diratime"),
    (MsFlags::MS_RELATIME, "relatime", "norelatime"),
    (MsFlags::MS_STRICTATIME, "strictatime", "nostrictatime"),
    (MsFlags::MS_DIRSYNC, "dirsync", ""),
    (MsFlags::MS_REMOUNT, "remount", ""),
    (MsFlags::MS_BIND, "bind", ""),
    (MsFlags::MS_BIND.union(MsFlags::MS_REC), "rbind", ""),
];

/// Each also has a recursive form, spelled with a leading `r`.
const PROPAGATIONS: [(MsFlags, &str); 4] = [
    (MsFlags::MS_PRIVATE, "private"),
    (MsFlags::MS_SHARED, "shared"),
    (MsFlags::MS_SLAVE, "slave"),
    (MsFlags::MS_UNBINDABLE, "unbindable"),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MountOptions {
    pub flags: MsFlags,
    pub propagation: Option<MsFlags>,
    pub is_loop: bool,
    /// For the loop device, which then bypasses the page cache of its backing file.
    pub is_direct_io: bool,
    /// As written to `/proc/PID/uid_map` and `gid_map`.
    pub id_maps: Option<[String; 2]>,
    /// An overlay's lower layers, still escaped. An empty one marks the start of data-only layers.
    pub layers: Vec<String>,
    /// The remaining options, which are passed to the filesystem.
    rest: Vec<String>,
}

impl MountOptions {
    pub fn parse(options: &[String]) -> Result<Self> {
        let mut parsed = Self {
            flags: MsFlags::empty(),
            propagation: None,
            is_loop: false,
            is_direct_io: false,
            id_maps: None,
            layers: Vec::new(),
            rest: Vec::new(),
        };
        let (mut uid_map, mut gid_map) = (None, None);
        for option in options {
            match option.split_once('=') {
                Some(("uidmap", ranges)) => uid_map = Some(id_map(ranges)?),
                Some(("gidmap", ranges)) => gid_map = Some(id_map(ranges)?),
                Some(("lowerdir", layers)) => parsed.layers = split_layers(layers),
                _ => parsed.add_word(option),
            }
        }
        parsed.id_maps = match (uid_map, gid_map) {
            (Some(uid_map), Some(gid_map)) => Some([uid_map, gid_map]),
            (None, None) => None,
            _ => return Err(Error::invalid("a mount needs both uidmap and gidmap, or neither")),
        };
        Ok(parsed)
    }

    fn add_word(&mut self, word: &str) {
        let is_recursive = |name| word.strip_prefix('r') == Some(name);
        if word.is_empty() || word == "defaults" {
        } else if word == "loop" {
            self.is_loop = true;
        } else if word == "direct-io" {
            self.is_direct_io = true;
        } else if let Some((flag, set, _)) = FLAGS.iter().find(|row| row.1 == word || row.2 == word)
        {
            self.flags.set(*flag, *set == word);
        } else if let Some(&(flag, name)) =
            PROPAGATIONS.iter().find(|row| row.1 == word || is_recursive(row.1))
        {
            self.propagation = Some(if name == word { flag } else { flag | MsFlags::MS_REC });
        } else {
            self.rest.push(word.into());
        }
    }

    /// The data argument of mount(2). The kernel reads only one page of it, so the layers of a deep
    /// image are made relative to their common parent. That directory is then returned too, and the
    /// mount must be made from it.
    pub fn data(&self, page_size: usize) -> Result<(String, Option<PathBuf>)> {
        let whole = self.data_with(&self.layers);
        if whole.len() < page_size {
            return Ok((whole, None));
        }
        let shortened = common_parent(&self.layers).map(|parent| {
            let strip = |layer: &String| layer.get(parent.len()..).unwrap_or_default().to_owned();
            let layers: Vec<_> = self.layers.iter().map(strip).collect();
            (self.data_with(&layers), Some(unescape(parent)))
        });
        shortened.filter(|(data, _)| data.len() < page_size).ok_or_else(|| {
            Error::invalid(format_args!(
                "the mount's options take {} bytes, over the kernel's {page_size}; use fewer layers",
                whole.len()
            ))
        })
    }

    fn data_with(&self, layers: &[String]) -> String {
        let lowerdir = (!layers.is_empty()).then(|| format!("lowerdir={}", layers.join(":")));
        self.rest.iter().cloned().chain(lowerdir).collect::<Vec<_>>().join(",")
    }
}

/// Reads `inside:outside:count[,...]`.
fn id_map(ranges: &str) -> Result<String> {
    let line = |range: &str| {
        let numbers = range.split(':').map(|number| number.parse::<u32>().ok());
        let [inside, outside, count] = numbers.collect::<Option<Vec<_>>>()?.try_into().ok()?;
        Some(format!("{inside} {outside} {count}\n"))
    };
    ranges.split(',').map(line).collect::<Option<_>>().ok_or_else(|| {
        Error::invalid(format_args!("the id map {ranges:.100} is not CONTAINER:HOST:COUNT"))
    })
}

fn split_layers(layers: &str) -> Vec<String> {
    let mut is_escaped = false;
    let is_separator = |character| {
        let separates = character == ':' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        separates
    };
    layers.split(is_separator).map(String::from).collect()
}

/// The longest directory, with its final slash, that holds every layer.
fn common_parent(layers: &[String]) -> Option<&str> {
    let named = || layers.iter().filter(|layer| !layer.is_empty());
    let first = named().next()?;
    let mut parents = first.rmatch_indices('/').filter_map(|(at, _)| first.get(..=at));
    parents
        .find(|parent| named().all(|layer| layer.len() > parent.len() && layer.starts_with(parent)))
}

/// The path that a layer names.
pub fn unescape(layer: &str) -> PathBuf {
    let mut characters = layer.chars();
    let next =
        || characters.next().and_then(|c| if c == '\\' { characters.next() } else { Some(c) });
    std::iter::from_fn(next).collect::<String>().into()
}

/// A path as the name of a layer.
pub fn escape(path: &Path) -> String {
    path.to_string_lossy().replace('\\', "\\\\").replace(':', "\\:").replace(',', "\\,")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn parse(options: &[&str]) -> Result<MountOptions> {
        MountOptions::parse(&options.iter().map(|option| option.to_string()).collect::<Vec<_>>())
    }

    #[test]
    fn flags_are_told_from_data_and_the_last_one_wins() {
        let options =
            parse(&["rbind", "ro", "nodev", "dev", "rslave", "index=off", "loop", "direct-io"])
                .unwrap();
        assert_eq!(options.flags, MsFlags::MS_BIND | MsFlags::MS_REC | MsFlags::MS_RDONLY);
        assert_eq!(options.propagation, Some(MsFlags::MS_SLAVE | MsFlags::MS_REC));
        assert!(options.is_loop && options.is_direct_io);
        assert_eq!(options.data(4096), Ok(("index=off".into(), None)));
    }

    #[test]
    fn id_maps_come_in_pairs_of_triples() {
        let options = parse(&["uidmap=0:1000:1,1:2000:9", "gidmap=0:3000:10"]).unwrap();
        assert_eq!(options.id_maps, Some(["0 1000 1\n1 2000 9\n".into(), "0 3000 10\n".into()]));
        assert!(parse(&["uidmap=0:1000:1"]).is_err());
        assert!(parse(&["uidmap=0:1000", "gidmap=0:1:-1"]).is_err());
    }

    #[test]
    fn a_deep_overlay_is_named_from_the_common_parent() {
        let options = parse(&[r"lowerdir=/a\:b/10/fs:/a\:b/11/fs::/a\:b/12/fs"]).unwrap();
        let data = "lowerdir=10/fs:11/fs::12/fs".to_owned();
        assert_eq!(options.data(40), Ok((data, Some("/a:b/".into()))));
        assert!(options.data(20).unwrap_err().message.contains("fewer layers"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn shortening_names_the_same_layers(paths in prop::collection::vec(r"/base(/[ab:,\\é]{1,3}){1,3}", 1..8)) {
            let layers: Vec<_> = paths.iter().map(|path| escape(Path::new(path))).collect();
            let option = format!("lowerdir={}", layers.join(":"));
            let (data, parent) = parse(&[&option]).unwrap().data(option.len()).unwrap();
            let found = parse(&[&data]).unwrap().layers.into_iter().map(|layer| parent.as_ref().unwrap().join(unescape(&layer)));
            prop_assert!(found.eq(paths.iter().map(PathBuf::from)));
        }
    }
}
