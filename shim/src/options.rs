//! A handler's runc options, from each form in which containerd sends them.

use std::path::Path;

use cgward_host::files::read_limited;
use cgward_proto::runtime_options::Options as GenericOptions;
use containerd_shim_protos::shim::oci::Options as RuncOptions;
use protobuf::Message;
use protobuf::well_known_types::any::Any;
use serde::{Deserialize, Serialize};
use toml::de::{DeTable, DeValue};

use crate::error::{Error, Result};

/// The most that options may take, as a message or as a file.
pub const SIZE_LIMIT: usize = 64 << 10;

const RUNC_TYPE: &str = "containerd.runc.v1.Options";
/// The two names of the message that CRI sends to a handler whose type is not
/// `io.containerd.runc.v2`.
const GENERIC_TYPES: [&str; 2] = ["runtimeoptions.v1.Options", "cri.runtimeoptions.v1.Options"];

/// Serialized, this is the stock shim's `options.json`, so either shim can clean up after the other.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct Options {
    pub no_pivot_root: bool,
    pub no_new_keyring: bool,
    pub shim_cgroup: String,
    pub io_uid: u32,
    pub io_gid: u32,
    pub binary_name: String,
    pub root: String,
    pub systemd_cgroup: bool,
    pub criu_work_path: String,
}

/// The message name in a type URL, which may or may not start with a host.
pub(crate) fn type_name(any: &Any) -> &str {
    any.type_url.rsplit('/').next().unwrap_or_default()
}

impl Options {
    pub(crate) fn are_in(any: &Any) -> bool {
        type_name(any) == RUNC_TYPE || Self::are_generic(any)
    }

    pub(crate) fn are_generic(any: &Any) -> bool {
        GENERIC_TYPES.contains(&type_name(any))
    }

    /// Decodes either message, and reads the file that a generic one names.
    pub fn from_any(any: Option<&Any>) -> Result<Self> {
        let Some(any) = any.filter(|any| !any.value.is_empty()) else {
            return Ok(Self::default());
        };
        if any.value.len() > SIZE_LIMIT {
            return Err(invalid(format_args!(
                "{} bytes are more than the limit of {SIZE_LIMIT}",
                any.value.len()
            )));
        }
        let name = type_name(any);
        let undecodable = |error| invalid(format_args!("not a valid {name}: {error}"));
        if name == RUNC_TYPE {
            return RuncOptions::parse_from_bytes(&any.value).map(Self::from).map_err(undecodable);
        }
        if !Self::are_generic(any) {
            return Err(invalid(format_args!("the type {name:.100} is not {RUNC_TYPE}")));
        }
        let generic = GenericOptions::parse_from_bytes(&any.value).map_err(undecodable)?;
        if generic.config_path.is_empty() {
            return Self::from_toml(&generic.config_body).map_err(invalid);
        }
        read_limited(Path::new(&generic.config_path), SIZE_LIMIT)
            .map_err(|error| error.to_string())
            .and_then(|toml| Self::from_toml(&toml))
            .map_err(|error| invalid(format_args!("ConfigPath {}: {error}", generic.config_path)))
    }

    /// Reads an options table. `SystemdCgroup` and `systemd_cgroup` are the same key, and unknown
    /// keys are ignored, as containerd ignores them for the stock shim.
    pub fn from_toml(toml: &[u8]) -> Result<Self, String> {
        let text = str::from_utf8(toml).map_err(|_| "the text is not UTF-8")?;
        let table = DeTable::parse(text).map_err(|error| {
            let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
            format!("line {}: {}", before.matches('\n').count() + 1, error.message())
        })?;
        let mut options = Self::default();
        for (key, value) in table.get_ref() {
            let key = key.get_ref();
            options.set(key, value.get_ref()).map_err(|kind| format!("{key} must be {kind}"))?;
        }
        Ok(options)
    }

    /// On failure, says what kind of value the key takes.
    fn set(&mut self, key: &str, value: &DeValue) -> Result<(), &'static str> {
        let flag = || value.as_bool().ok_or("true or false");
        let text = || value.as_str().map(String::from).ok_or("a string");
        let id = || {
            let number = value.as_integer().map(|n| u32::from_str_radix(n.as_str(), n.radix()));
            number.and_then(Result::ok).ok_or("a number from 0 to 4294967295")
        };
        match key.replace(['_', '-'], "").to_ascii_lowercase().as_str() {
            "nopivotroot" => self.no_pivot_root = flag()?,
            "nonewkeyring" => self.no_new_keyring = flag()?,
            "shimcgroup" => self.shim_cgroup = text()?,
            "iouid" => self.io_uid = id()?,
            "iogid" => self.io_gid = id()?,
            "binaryname" => self.binary_name = text()?,
            "root" => self.root = text()?,
            "systemdcgroup" => self.systemd_cgroup = flag()?,
            "criuworkpath" => self.criu_work_path = text()?,
            _ => {}
        }
        Ok(())
    }
}

impl From<RuncOptions> for Options {
    fn from(options: RuncOptions) -> Self {
        Self {
            no_pivot_root: options.no_pivot_root,
            no_new_keyring: options.no_new_keyring,
            shim_cgroup: options.shim_cgroup,
            io_uid: options.io_uid,
            io_gid: options.io_gid,
            binary_name: options.binary_name,
            root: options.root,
            systemd_cgroup: options.systemd_cgroup,
            criu_work_path: options.criu_work_path,
        }
    }
}

fn invalid(fault: impl std::fmt::Display) -> Error {
    Error::invalid(format_args!(
        "runtime options: {fault}; correct the handler's options in containerd's configuration"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode(type_url: &str, message: &impl Message) -> Result<Options> {
        let value = message.write_to_bytes().unwrap();
        Options::from_any(Some(&Any { type_url: type_url.into(), value, ..Any::default() }))
    }

    fn crun() -> Options {
        Options {
            binary_name: "crun".into(),
            systemd_cgroup: true,
            io_uid: 16,
            ..Options::default()
        }
    }

    #[test]
    fn every_form_gives_the_same_options() {
        let typed = RuncOptions {
            binary_name: "crun".into(),
            systemd_cgroup: true,
            io_uid: 16,
            ..RuncOptions::default()
        };
        assert_eq!(decode(RUNC_TYPE, &typed), Ok(crun()));
        assert_eq!(decode(&format!("type.googleapis.com/{RUNC_TYPE}"), &typed), Ok(crun()));

        let toml = "BinaryName = 'crun'\nSystemdCgroup = true\nIoUid = 16\nCriuPath = ''\n";
        let body = GenericOptions { config_body: toml.into(), ..GenericOptions::default() };
        assert_eq!(decode(GENERIC_TYPES[0], &body), Ok(crun()));

        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), toml).unwrap();
        let config_path = file.path().to_str().unwrap().into();
        let path = GenericOptions { config_path, ..GenericOptions::default() };
        assert_eq!(decode(GENERIC_TYPES[1], &path), Ok(crun()));
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let toml =
            "\u{feff}# ours\r\nbinary_name = \"crun\"\r\nsystemd-cgroup=true\r\nio_uid = 0x10";
        assert_eq!(Options::from_toml(toml.as_bytes()), Ok(crun()));
    }

    #[test]
    fn a_fault_is_named() {
        let fault = |toml: &str| Options::from_toml(toml.as_bytes()).unwrap_err();
        assert_eq!(fault("SystemdCgroup = 'true'"), "SystemdCgroup must be true or false");
        assert!(fault("IoUid = -1").starts_with("IoUid must be a number"));
        assert!(fault("Root = ''\nRoot = ''").starts_with("line 2: "));

        let huge = RuncOptions { root: "x".repeat(SIZE_LIMIT), ..RuncOptions::default() };
        assert!(decode(RUNC_TYPE, &huge).unwrap_err().message.contains("limit of 65536"));
        let small = RuncOptions { io_uid: 1, ..RuncOptions::default() };
        assert!(decode("other.Options", &small).unwrap_err().message.contains("other.Options"));
    }
}
