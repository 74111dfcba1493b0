//! The part of a node that `doctor` looks at, in a form that holds no secret.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use cgward_node::logind::KUBELET_DROP_IN;
use cgward_node::root::{Access, Accesses, Entry, file_name};
use cgward_node::{Hints, Node, Root, Version};
use cgward_policy::finding::Status;

use super::archive::Member;
use super::formats::{Original, Writers};
use super::stand_ins::StandIns;
use cgward_node::doctor::examine;

pub struct Excerpt {
    pub members: BTreeMap<PathBuf, Member>,
    pub stand_ins: StandIns,
    /// What `doctor` says of the node's own files.
    statuses: Vec<(String, Status)>,
}

/// A node, with the files that were looked at to observe it.
pub struct Reading {
    pub node: Node,
    pub accesses: Accesses,
    pub originals: BTreeMap<PathBuf, Original>,
    pub unreadable: BTreeSet<PathBuf>,
}

impl Reading {
    pub async fn of(root: &Root, hints: &Hints) -> Self {
        let recording = root.recording();
        let node = Node::observe(&recording, hints).await;
        let mut accesses = recording.accesses();
        let own = Path::new(Version::IN_REPORT).parent();
        accesses.retain(|path, _| own.is_none_or(|own| !path.starts_with(own)));
        let (mut originals, mut unreadable) = (BTreeMap::new(), BTreeSet::new());
        for (path, Access { format, .. }) in accesses.iter().filter(|(_, access)| access.is_read) {
            match root.entry(path) {
                Ok(Entry::File(bytes)) => {
                    originals.insert(path.clone(), Original { format: *format, bytes });
                }
                Ok(_) => {}
                Err(_) => _ = unreadable.insert(path.clone()),
            }
        }
        Self { node, accesses, originals, unreadable }
    }
}

impl Excerpt {
    pub async fn of(root: &Root, hints: &Hints) -> Self {
        let Reading { node, accesses, originals, unreadable } = Reading::of(root, hints).await;
        // A drop-in can be a link, so the names of links count for the order too.
        let is_ordered = |path: &&PathBuf| {
            originals.get(*path).is_some_and(|it| it.format.is_some())
                || path.parent().is_some_and(|it| it.extension() == Some("d".as_ref()))
        };
        let files = accesses.keys().filter(is_ordered).map(PathBuf::as_path);
        let files = files.chain([Path::new(KUBELET_DROP_IN)]).map(|it| file_name(it).into_owned());
        let handlers = node.containerd.written_handlers().iter().map(|it| it.name.clone());
        let mut stand_ins = StandIns::keeping_order(&[files.collect(), handlers.collect()]);

        let mut contents = Writers::of(root, &node).rewrite(&originals, &mut stand_ins);
        let mut members = BTreeMap::new();
        for path in accesses.keys() {
            let Ok(metadata) = fs::symlink_metadata(root.on_host(path)) else { continue };
            let is_executable = root.is_executable(path);
            let member = match fs::read_link(root.on_host(path)) {
                Ok(target) => Member::Link(stand_ins.path(&target)),
                _ if metadata.is_dir() => Member::Directory,
                _ if unreadable.contains(path) => Member::Unreadable { is_executable },
                _ => Member::File {
                    content: contents.remove(path).unwrap_or_default(),
                    is_executable,
                },
            };
            members.insert(stand_ins.path(path), member);
        }
        Self { members, stand_ins, statuses: statuses(&node) }
    }

    /// The checks that come out otherwise on the excerpt than on the node's own files.
    pub async fn differing_checks(&self, hints: &Hints, scratch: &Path) -> io::Result<Vec<String>> {
        let directory = tempfile::tempdir().or_else(|_| tempfile::tempdir_in(scratch))?;
        self.unpack(directory.path())?;
        let found = statuses(&Node::observe(&Root::under(directory.path()), hints).await);
        let mut balance: BTreeMap<_, isize> = BTreeMap::new();
        for (all, weight) in [(&self.statuses, 1), (&found, -1)] {
            all.iter().for_each(|finding| *balance.entry(finding).or_default() += weight);
        }
        let ids = balance.into_iter().filter(|(_, sum)| *sum != 0).map(|((id, _), _)| id.clone());
        Ok(ids.collect::<BTreeSet<_>>().into_iter().collect())
    }

    /// Makes the links last, so that nothing is written through one.
    fn unpack(&self, directory: &Path) -> io::Result<()> {
        let mut links = Vec::new();
        for (path, member) in &self.members {
            let path = directory.join(path.strip_prefix("/").unwrap_or(path));
            fs::create_dir_all(path.parent().unwrap_or(directory))?;
            match member {
                Member::Directory => fs::create_dir_all(path)?,
                Member::Link(target) => links.push((target, path)),
                _ => {
                    let mut options = File::options();
                    let mut file =
                        options.write(true).create_new(true).mode(member.mode()).open(path)?;
                    file.write_all(&member.content())?;
                }
            }
        }
        links.into_iter().try_for_each(|(target, path)| symlink(target, path))
    }
}

fn statuses(node: &Node) -> Vec<(String, Status)> {
    examine(node).into_iter().map(|finding| (finding.id, finding.status)).collect()
}
