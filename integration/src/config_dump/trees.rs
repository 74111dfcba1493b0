//! Seeded sets of containerd's files: a root file and three others, which import one another.

use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use fastrand::Rng;

pub const RUNC: &str = "io.containerd.runc.v2";
const NAMES: [&str; 4] = ["config.toml", "conf.d/a.toml", "conf.d/b.toml", "more.toml"];

/// Slips that people make, each as the text that it replaces and what it puts there.
const MISSPELLINGS: [(&str, &str); 34] = [
    ("version = ", "Version = "),
    ("version = ", "verison = "),
    ("version = 2", "version = 2.0"),
    ("version = 2", "version = 1"),
    ("version = 3", "version = 5"),
    ("imports = ", "import = "),
    ("imports = [", "imports = [ # note\n"),
    (".containerd]", ".containerd]\nsnapshotter = 'native'"),
    (".containerd]", ".containerd]\ndefault_runtime_name = 7\n[other]"),
    (".containerd]", ".containerd]]"),
    (".containerd.runtimes.", ".containerd.runtime."),
    (".containerd.runtimes.", ".runtimes."),
    ("\"io.containerd.grpc.v1.cri\"", "io.containerd.grpc.v1.cri"),
    ("\"io.containerd.grpc.v1.cri\"", "\"io.containerd.grpc.v1.cr\""),
    ("\"io.containerd.grpc.v1.cri\"", "cri"),
    ("[plugins.", "[plugin."),
    ("runtime_type", "runtime-type"),
    ("runtime_type", "RUNTIME_TYPE"),
    ("runtime_type = ", "runtime_type: "),
    ("\"io.containerd.runc.v2\"", "io.containerd.runc.v2"),
    ("\"io.containerd.runc.v2\"", "\u{201c}io.containerd.runc.v2\u{201d}"),
    (" # note\n", "\npod_annotations = 'a.*'\n"),
    (" # note\n", "\nprivileged_without_host_devices = 'true'\n"),
    (" # note\n", "\nbase_runtime_spec = \"C:\\etc\"\n"),
    (" # note\n", " // note\n"),
    (" # note\n", "\nruntime_type = 'twice'\n"),
    ("SystemdCgroup", "systemd_cgroup"),
    ("Cgroup = true", "Cgroup = True"),
    ("  SystemdCgroup", "\u{a0} SystemdCgroup"),
    ("  SystemdCgroup", "\tSystemdCgroup"),
    (".options]", ".option]"),
    (" }\n", ", }\n"),
    ("{ ", "{\n  "),
    ("\n", " \n\n"),
];

/// Lines for the top of a file.
const TOP_LINES: [&str; 8] = [
    "disabled_plugins = ['zfs']",
    "disabled_plugins = ['io.containerd.snapshotter.v1.zfs']",
    "disabled_plugins = 'zfs'",
    "required_plugins = ['overlayfs']",
    "oom_score = '-999'",
    "oom_score = -999",
    "root = 5",
    "unheard_of = true",
];

pub struct Tree {
    directory: PathBuf,
    texts: [String; 4],
}

impl Tree {
    pub fn new(random: &mut Rng, directory: &Path, is_containerd_2: bool) -> Self {
        let imports = [
            format!(r#"["{}/conf.d/*.toml"]"#, directory.display()),
            format!(r#"["more.toml", "{}/none/*.toml"]"#, directory.display()),
            r#"["conf.d/*.toml", "more.toml"]"#.into(),
            r#"["conf.d/b.toml", "./conf.d/../conf.d/a.toml"]"#.into(),
            r#"["conf.d/b.toml", "config.toml"]"#.into(),
            "[]".into(),
        ];
        let formats: &[u8] = if is_containerd_2 { &[0, 2, 2, 3, 3, 4] } else { &[0, 2, 2, 2, 3] };
        let root_format = formats[random.usize(..formats.len())];
        let texts = NAMES.map(|name| {
            let is_root = name == NAMES[0];
            let is_odd = !is_root && random.u8(..5) == 0;
            let format = if is_odd { formats[random.usize(..formats.len())] } else { root_format };
            let mut text =
                if format == 0 { String::new() } else { format!("version = {format}\n") };
            if is_root {
                text += &format!("imports = {}\n", imports[random.usize(..imports.len())]);
            } else if name.ends_with("b.toml") && random.bool() {
                text += "imports = ['../more.toml']\n";
            }
            text += &random_plugin(random, format, is_containerd_2);
            match random.u8(..24) {
                0 => format!("\u{feff}{text}"),
                1..4 => text.replace('\n', "\r\n"),
                4 => text.replace("version = 2", "version = '2'"),
                _ => text,
            }
        });
        Self { directory: directory.to_owned(), texts }
    }

    /// Two trees in three get one slip.
    pub fn with_misspellings(random: &mut Rng, directory: &Path, is_containerd_2: bool) -> Self {
        let mut tree = Self::new(random, directory, is_containerd_2);
        let text = &mut tree.texts[if random.bool() { 0 } else { random.usize(1..NAMES.len()) }];
        let possible = MISSPELLINGS.into_iter().filter(|(from, _)| text.contains(from));
        match (random.u8(..6), random.choice(possible.collect::<Vec<_>>())) {
            (0, _) if !text.starts_with('\u{feff}') => {
                text.insert_str(0, &format!("{}\n", TOP_LINES[random.usize(..TOP_LINES.len())]));
            }
            (1, Some((from, to))) => *text = text.replacen(from, to, 1),
            (2 | 3, Some((from, to))) => *text = text.replace(from, to),
            _ => {}
        }
        tree
    }

    pub fn root_file(&self) -> PathBuf {
        self.directory.join(NAMES[0])
    }

    pub fn files(&self) -> impl Iterator<Item = (PathBuf, &str)> {
        NAMES.iter().zip(&self.texts).map(|(name, text)| (self.directory.join(name), text.as_str()))
    }

    /// Writes the files as if `root` were `/`.
    pub fn write(&self, root: &Path) -> io::Result<()> {
        for (path, text) in self.files() {
            let path = root.join(path.strip_prefix("/").unwrap_or(&path));
            fs::create_dir_all(path.with_file_name(""))?;
            fs::write(path, text)?;
        }
        Ok(())
    }
}

impl fmt::Display for Tree {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        NAMES
            .iter()
            .zip(&self.texts)
            .try_for_each(|(name, text)| writeln!(f, "--- {name}\n{}", text.trim_end()))
    }
}

fn random_plugin(random: &mut Rng, format: u8, is_containerd_2: bool) -> String {
    const PLUGINS: [&str; 3] =
        ["cri", "\"io.containerd.grpc.v1.cri\"", "'io.containerd.cri.v1.runtime'"];
    let fitting = match format {
        0 => 0,
        2 => 1,
        _ if is_containerd_2 => 2,
        _ => 1,
    };
    let plugin = PLUGINS[if random.u8(..6) == 0 { random.usize(1..3) } else { fitting }];
    if random.u8(..6) == 0 {
        return "# nothing for CRI\n".to_owned();
    }
    let mut names = vec!["alpha", "runc", "zeta"];
    names.retain(|name| random.u8(..6) < if *name == "runc" { 5 } else { 3 });
    let mut text = format!("[plugins.{plugin}.containerd]\n");
    if let Some(name) = names.last().filter(|_| random.u8(..3) == 0) {
        text += &format!("default_runtime_name = '{name}'\n");
    }
    for name in names {
        let kind = if random.u8(..6) == 0 { "io.containerd.kata.v2" } else { RUNC };
        let table = format!("plugins.{plugin}.containerd.runtimes.{name}");
        text += &format!("[{table}] # note\nruntime_type = \"{kind}\"\n");
        let is_systemd = random.bool();
        text += &match random.u8(..6) {
            0 => String::new(),
            1 => format!("[{table}.options]\n"),
            2 => format!("options = {{ 'SystemdCgroup' = {is_systemd} }}\n"),
            3 => format!("options.SystemdCgroup = {is_systemd}\n"),
            _ => format!("[{table}.options]\n  SystemdCgroup = {is_systemd}\n"),
        };
    }
    text
}
