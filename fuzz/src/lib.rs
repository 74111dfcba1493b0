//! A fuzz target for each source of input. A finding is a panic, an overflow, a hang or a broken
//! assertion.

mod containerd;
mod files;
mod kernel;
mod nri;
mod requests;
mod spec;

pub type Target = fn(&[u8]);

/// Each has its first inputs under `seeds/NAME`.
pub const TARGETS: [(&str, Target); 6] = [
    ("spec", spec::fuzz),
    ("requests", requests::fuzz),
    ("kernel", kernel::fuzz),
    ("files", files::fuzz),
    ("containerd", containerd::fuzz),
    ("nri", nri::fuzz),
];

#[cfg(test)]
mod tests {
    /// The inputs of past findings are among the seeds.
    #[test]
    fn no_seed_is_a_finding() {
        for (name, target) in super::TARGETS {
            let directory = format!("{}/seeds/{name}", env!("CARGO_MANIFEST_DIR"));
            let seeds: Vec<_> = std::fs::read_dir(directory).unwrap().flatten().collect();
            assert!(!seeds.is_empty(), "{name} has no seeds");
            seeds.iter().for_each(|seed| target(&std::fs::read(seed.path()).unwrap()));
        }
    }
}
