//! Finds the spec that the user means: a file, a bundle or a running container.

use std::io::Read;
use std::path::Path;

use anyhow::{Result, bail};
use cgward_guard::container::RuntimeOptions;
use cgward_host::bundle_state::BundleState;
use cgward_host::files::LiveFiles;
use cgward_policy::Driver;
use cgward_policy::spec::{MAX_SPEC_BYTES, Spec};

use crate::exit::Misuse;
use crate::options::Global;
use cgward_inventory::Inventory;

pub struct Source {
    pub spec: Spec,
    /// The handler's driver, where a bundle records it.
    pub handler: Option<Driver>,
    /// What a cgward shim has decided for it already.
    pub state: Option<BundleState>,
}

/// The name, if it is that of a pod or a container and no path.
pub fn as_id(name: &Path) -> Option<&str> {
    let text = name.to_str()?;
    let first = Path::new(text.split('/').next().unwrap_or_default());
    let is_path = name.is_absolute() || first.exists() || text.matches('/').count() > 2;
    (!is_path && !text.ends_with(".json") && text != "-").then_some(text)
}

pub async fn find(name: &Path, global: &Global) -> Result<Source> {
    if name.is_dir() {
        return in_bundle(Some(name), || read_spec(&name.join("config.json")));
    }
    let Some(id) = as_id(name) else {
        return in_bundle(None, || read_spec(name));
    };
    let inventory = Inventory::list(global.sources().await, Some(id)).await;
    let inventory = inventory.map_err(|error| {
        let taken = format!("{id} is no file, so it was taken for a pod or a container");
        // With a slash it is more likely a mistyped path, whether or not containerd answers.
        if id.contains('/') {
            Misuse(format!("{taken}: {error:#}")).into()
        } else {
            error.context(taken)
        }
    })?;
    if let Some(unseen) = inventory.unseen.first() {
        bail!("{}: {}", unseen.subject, unseen.why);
    }
    let is_pod = inventory.selection.as_ref().is_some_and(|selection| selection.is_whole_pod);
    let tasks: Vec<_> =
        inventory.tasks.iter().filter(|task| !(is_pod && task.is_sandbox())).collect();
    let [task] = tasks[..] else {
        let message = format!("the pod {id} runs {} containers", tasks.len());
        return Err(Misuse(message + "; name one as NAMESPACE/POD/CONTAINER").into());
    };
    let spec = inventory.sources.spec(&task.container.namespace, &task.container.id).await?;
    in_bundle(task.container.bundle.as_deref(), || Ok(spec))
}

/// The shim rewrites a bundle's `config.json`, and keeps what was asked in its own file.
fn in_bundle(bundle: Option<&Path>, spec: impl FnOnce() -> Result<Spec>) -> Result<Source> {
    if let Some(state) =
        bundle.map(|bundle| BundleState::load(&LiveFiles, bundle)).transpose()?.flatten()
    {
        return Ok(Source {
            spec: state.spec.clone(),
            handler: Some(state.handler_driver),
            state: Some(state),
        });
    }
    let handler = bundle.and_then(driver_in_options);
    Ok(Source { spec: spec()?, handler, state: None })
}

/// The driver in the `options.json` that the stock shim leaves in a bundle.
fn driver_in_options(bundle: &Path) -> Option<Driver> {
    let options = RuntimeOptions::of_bundle(&LiveFiles, bundle).ok();
    let options = options.filter(|_| bundle.join("options.json").exists())?;
    Some(Driver::from_systemd_cgroup(options.systemd_cgroup))
}

fn read_spec(path: &Path) -> Result<Spec> {
    let misuse = |wrong: String| {
        Misuse(format!(
            "{}: {wrong}; give a container's config.json, its bundle or its id",
            path.display()
        ))
    };
    let mut bytes = Vec::new();
    let limit = MAX_SPEC_BYTES as u64 + 1;
    // `files::read_limited` would not wait for a pipe, such as the one from `<(ctr oci spec)`.
    let read = match path == Path::new("-") {
        true => std::io::stdin().take(limit).read_to_end(&mut bytes),
        false => {
            std::fs::File::open(path).and_then(|file| file.take(limit).read_to_end(&mut bytes))
        }
    };
    if read.map_err(|error| misuse(error.to_string()))? > MAX_SPEC_BYTES {
        return Err(misuse(format!("larger than the limit of {MAX_SPEC_BYTES} bytes")).into());
    }
    if cgward_node::text::is_utf16(&bytes) {
        return Err(
            Misuse(format!("{}: the file is UTF-16; save it as UTF-8", path.display())).into()
        );
    }
    let spec =
        Spec::parse(&bytes).map_err(|error| misuse(format!("not a runtime spec: {error}")))?;
    if !Spec::looks_like_one(&bytes) {
        return Err(misuse(
            "not a runtime spec: it has neither \"ociVersion\" nor \"linux\"".to_owned(),
        )
        .into());
    }
    Ok(spec)
}
