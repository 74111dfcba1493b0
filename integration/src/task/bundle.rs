//! Bundles made by hand.

use anyhow::Result;
use containerd_shim_protos::api::{CreateTaskRequest, Mount};
use containerd_shim_protos::protobuf::Message;
use containerd_shim_protos::shim::oci::Options;
use serde_json::{Value, json};

use super::any;
use crate::cri::merge;
use crate::trial::Trial;

pub struct Bundle {
    pub id: String,
    pub path: String,
}

pub fn mount(kind: &str, source: &str, options: &[&str]) -> Mount {
    let options = options.iter().map(|option| option.to_string()).collect();
    Mount { type_: kind.into(), source: source.into(), options, ..Mount::default() }
}

impl Bundle {
    /// A container that runs `script` in busybox, in namespaces of its own.
    pub fn new(t: &Trial, id: &str, script: &str) -> Result<Self> {
        Self::with(t, id, script, json!({}))
    }

    /// The same, with `patch` merged into its spec.
    pub fn with(t: &Trial, id: &str, script: &str, patch: Value) -> Result<Self> {
        let mut spec = json!({
            "ociVersion": "1.0.2",
            "root": {"path": "rootfs"},
            "process": {"args": ["sh", "-c", script], "cwd": "/", "env": ["PATH=/bin"], "user": {}},
            "mounts": [
                {"destination": "/proc", "type": "proc", "source": "proc"},
                {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
                {"destination": "/dev/pts", "type": "devpts", "source": "devpts",
                 "options": ["newinstance", "ptmxmode=0666"]},
            ],
            "linux": {
                "cgroupsPath": format!("/direct/{id}"),
                "namespaces": [{"type": "mount"}, {"type": "pid"}],
            },
        });
        merge(&mut spec, patch);
        let bundle = Self { id: id.into(), path: format!("/var/lib/direct/{id}") };
        let script = r#"mkdir -p "$1"; cd "$1"; mkdir rootfs upper scratch work
            printf %s "$2" >config.json"#;
        t.sh_with(script, &[&bundle.path, &spec.to_string()])?;
        Ok(bundle)
    }

    pub fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.path)
    }

    /// An overlay with these lower layers, and its upper one in the bundle.
    pub fn overlay(&self, layers: &str) -> Mount {
        let [upper, scratch] = ["upper", "scratch"].map(|name| self.file(name));
        let options = [
            format!("lowerdir={layers}"),
            format!("upperdir={upper}"),
            format!("workdir={scratch}"),
        ];
        mount("overlay", "overlay", &options.each_ref().map(String::as_str))
    }

    /// A request to create the container, with its output going to [`Self::output`].
    pub fn request(&self) -> CreateTaskRequest {
        let log = format!("file://{}", self.file("output"));
        CreateTaskRequest {
            id: self.id.clone(),
            bundle: self.path.clone(),
            rootfs: vec![self.overlay("/lab/busybox")],
            stdout: log.clone(),
            stderr: log,
            ..CreateTaskRequest::default()
        }
    }

    /// The same, with another runtime than runc.
    pub fn request_with_runtime(&self, binary: &str) -> Result<CreateTaskRequest> {
        self.request_with(Options { binary_name: binary.into(), ..Options::default() })
    }

    /// The same, under the systemd driver.
    pub fn request_with_systemd(&self, binary: &str) -> Result<CreateTaskRequest> {
        self.request_with(Options {
            binary_name: binary.into(),
            systemd_cgroup: true,
            ..Options::default()
        })
    }

    fn request_with(&self, options: Options) -> Result<CreateTaskRequest> {
        let options = any("containerd.runc.v1.Options", options.write_to_bytes()?);
        Ok(CreateTaskRequest { options: Some(options).into(), ..self.request() })
    }

    pub fn output(&self, t: &Trial) -> Result<String> {
        Ok(t.read_optional(self.file("output"))?.unwrap_or_default())
    }
}
