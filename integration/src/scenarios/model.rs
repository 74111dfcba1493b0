//! Holds the simulated node to the real one: both take the same seeded sequences, and after each
//! step every file that the model has must agree.

use cgward_sim::kernel::{Knob, MAX};
use cgward_sim::node::{NEIGHBOUR_MILLICORES, SimNode};
use cgward_sim::runtime::{self, Request};
use cgward_sim::sequence::{NodeKind, Place, Sequence, Step};
use cgward_sim::strategy::for_replay;
use cgward_sim::systemd::property_of;

use crate::prelude::*;

const NODES: &[&str] = &["v1", "v2-252", "v2"];

/// Fifty sequences, in parts, so that a run which is cut short need not start again.
pub const SCENARIOS: &[Scenario] = &[
    Scenario::single("model/replay-1", |t| replay_part(t, 0)).long_on(NODES),
    Scenario::single("model/replay-2", |t| replay_part(t, 1)).long_on(NODES),
    Scenario::single("model/replay-3", |t| replay_part(t, 2)).long_on(NODES),
    Scenario::single("model/replay-4", |t| replay_part(t, 3)).long_on(NODES),
    Scenario::single("model/replay-5", |t| replay_part(t, 4)).long_on(NODES),
];
const SEQUENCES_IN_A_PART: u64 = 10;

fn replay_part(t: &Trial, part: u64) -> Result<()> {
    let node = match (t.node.cgroup_v2, t.node.name) {
        (false, _) => NodeKind::V1,
        (true, "v2-252") => NodeKind::V2Systemd252,
        (true, _) => NodeKind::V2Systemd257,
    };
    let tasks_max = t.sh("systemctl show --value --property DefaultTasksMax")?.parse()?;
    let neighbour = t.pod().cpu(NEIGHBOUR_MILLICORES.cast_signed() * 100, 100_000).prepare()?;
    let (mut files, mut disagreements) = (0, 0);
    let numbers = chosen_sequences(part)?;
    for &number in &numbers {
        let sequence = for_replay(node, 1000 * node as u64 + number);
        match replay(t, &sequence, &neighbour, tasks_max) {
            Ok(compared) => files += compared,
            Err(error) => {
                disagreements += 1;
                t.note(format!("sequence {number}, {:?}: {error:#}", sequence.setup));
            }
        }
    }
    ensure!(disagreements == 0, "{disagreements} of the sequences {numbers:?} disagree");
    t.note(format!("the sequences {numbers:?} agree, in {files} readings of a file"));
    Ok(())
}

/// Those of the part, unless `CGWARD_LAB_SEQUENCES` lists others, as in `3,17`.
fn chosen_sequences(part: u64) -> Result<Vec<u64>> {
    let Ok(list) = std::env::var("CGWARD_LAB_SEQUENCES") else {
        return Ok((part * SEQUENCES_IN_A_PART..(part + 1) * SEQUENCES_IN_A_PART).collect());
    };
    let numbers = list.split(',').map(str::parse).collect::<Result<_, _>>();
    numbers.with_context(|| {
        format!("CGWARD_LAB_SEQUENCES is {list:?}, and must be numbers such as 3,17")
    })
}

/// Returns how many files it compared.
fn replay(t: &Trial, sequence: &Sequence, neighbour: &Pod, tasks_max: u64) -> Result<usize> {
    let setup = &sequence.setup;
    let mut pod = t
        .pod()
        .shim(if setup.has_cgward_shim { Shim::Cgward } else { Shim::Stock })
        .driver(if setup.has_systemd_driver { Driver::Systemd } else { Driver::Cgroupfs })
        .runtime(match setup.runtime {
            runtime::Runtime::Runc11 => Runtime::Runc,
            runtime::Runtime::Runc14 => Runtime::Runc14,
            runtime::Runtime::Crun => Runtime::Crun,
        });
    if let Some(millicores) = setup.pod_millicores {
        pod = pod.cpu(millicores.cast_signed() * 100, 100_000);
    }
    let pod = pod.run()?;
    let mut real = RealNode { t, pod: &pod, neighbour, runtime: setup.runtime, apps: Vec::new() };
    // The sandbox's arrival may have made systemd write its rounded quotas.
    let quotas =
        [(Place::Pod, setup.pod_millicores), (Place::Neighbour, Some(NEIGHBOUR_MILLICORES))];
    for (place, millicores) in quotas {
        let quota = millicores.map_or(MAX, |millicores| millicores * 100);
        real.take(&Step::WriteFile(place, Knob::Quota, quota), "")?;
    }

    let mut model = SimNode::new(setup.clone(), tasks_max);
    let (mut taken, mut compared) = (Vec::new(), 0);
    let mut follow = || {
        for (step, _) in &sequence.steps {
            let Some(step) = model.resolve(step) else { continue };
            taken.push(step.clone());
            // On v1, which quotas the kernel refuses at a reload depends on systemd's order of
            // units, which is random. After a second reload the files are the same in any order.
            let times = if matches!(step, Step::Reload) && !t.node.cgroup_v2 { 2 } else { 1 };
            for _ in 0..times {
                let expected = model.take(&step, None)?;
                let outcome = real.take(&step, &model.limits_subgroup());
                ensure!(
                    outcome.is_ok() == expected,
                    "in the model it succeeds: {expected}; {outcome:?}"
                );
            }
            compared += real.compare(&model)?;
        }
        Ok(())
    };
    let followed = follow().with_context(|| format!("after {taken:?}"));
    pod.remove()?;
    if let Some(slice) = pod.slice() {
        t.sh(format!("exec systemctl stop {slice}"))?;
    }
    if taken.iter().any(|step| {
        matches!(
            step,
            Step::WriteFile(Place::Neighbour, ..) | Step::SetProperty(Place::Neighbour, ..)
        )
    }) {
        recreate_slice(t, neighbour)?;
    }
    followed.map(|()| compared)
}

fn recreate_slice(t: &Trial, pod: &Pod) -> Result<()> {
    t.sh(format!("exec systemctl stop {}", pod.slice().context("a slice")?))?;
    let quota = (NEIGHBOUR_MILLICORES * 100).to_string();
    let script = include_str!("../../guest/tools/pod-cgroup.sh");
    t.sh_with(script, &[&pod.parent, "", &quota, "100000", ""]).map(drop)
}

struct RealNode<'a> {
    t: &'a Trial,
    pod: &'a Pod<'a>,
    neighbour: &'a Pod<'a>,
    runtime: runtime::Runtime,
    /// The model counts the sandbox as container 0, so these are from 1.
    apps: Vec<Container<'a>>,
}

impl<'a> RealNode<'a> {
    /// The cgroup of a place's unit, and `subgroup` below that if it is a container's.
    fn cgroup(&self, place: Place, subgroup: &str) -> Cgroup<'a> {
        let id = match place {
            Place::Pod => return Cgroup::at(self.t, &self.pod.parent),
            Place::Neighbour => return Cgroup::at(self.t, &self.neighbour.parent),
            Place::Sandbox => &self.pod.id,
            Place::Container(number) => &self.apps[number - 1].id,
        };
        let name = self.pod.slice().map_or(id.clone(), |_| format!("cri-containerd-{id}.scope"));
        Cgroup::at(self.t, &format!("{}/{name}{subgroup}", self.pod.parent))
    }

    /// `subgroup` is where the runtime keeps a container's limits, below its scope.
    fn take(&mut self, step: &Step, subgroup: &str) -> Result<()> {
        let (t, is_v2) = (self.t, self.t.node.cgroup_v2);
        match step {
            Step::Create { request, .. } => {
                self.apps.push(self.pod.container().resources(through_cri(request)).run()?);
            }
            Step::Resize(number, request) => self.apps[number - 1].update(through_cri(request))?,
            Step::UpdateRuntime(number, request) => {
                let program = match self.runtime {
                    runtime::Runtime::Runc11 => "runc",
                    runtime::Runtime::Runc14 => "/lab/runc/runc",
                    runtime::Runtime::Crun => "crun",
                };
                let driver = self.pod.slice().map_or("", |_| "--systemd-cgroup");
                let mut resources = request.to_json();
                resources
                    .as_object_mut()
                    .context("an object")?
                    .retain(|_, value| *value != json!({}));
                t.write("/tmp/resources.json", resources.to_string())?;
                t.sh(format!(
                    "exec {program} --root /run/containerd/runc/k8s.io {driver} update -r /tmp/resources.json {}",
                    self.apps[number - 1].id
                ))?;
            }
            Step::Reload => drop(t.sh("exec systemctl daemon-reload")?),
            Step::StartUnit => {
                let slice = self.pod.slice().or(self.neighbour.slice()).context("a slice")?;
                t.sh(format!("exec systemd-run --quiet --scope --slice={slice} true"))?;
            }
            Step::WriteFile(place, knob, value) => {
                let file = knob.file(is_v2).context("the step is resolved")?;
                self.cgroup(*place, subgroup).write(file, &knob.text(*value, is_v2))?;
            }
            Step::SetProperty(place, knob, value) => {
                let name = property_of(*knob, is_v2).context("the step is resolved")?;
                let setting = match (knob, *value) {
                    (Knob::Quota, MAX) => "CPUQuota=".to_owned(),
                    (Knob::Quota, quota) => format!("CPUQuota={}%", quota / 1000),
                    _ => format!("{name}={value}"),
                };
                let path = self.cgroup(*place, "").path;
                let unit = path.rsplit('/').next().context("a unit")?;
                t.sh(format!("exec systemctl set-property --runtime {unit} {setting}"))?;
            }
            Step::Fix(number) => {
                drop(t.cgward(&format!("fix --container {}", self.apps[number - 1].id))?)
            }
            _ => bail!("the lab cannot take {step:?}"),
        }
        Ok(())
    }

    /// systemd's queue and the shim's write-back finish a moment after a step, so this waits for
    /// agreement. A difference that lasts is an error.
    fn compare(&self, model: &SimNode) -> Result<usize> {
        let apps = (1..=self.apps.len()).map(Place::Container);
        let places = [Place::Pod, Place::Neighbour, Place::Sandbox].into_iter().chain(apps);
        let files = places.flat_map(|place| {
            let files = model.files(place).into_iter();
            files.map(move |(below, file, text)| (place, below, file, text))
        });
        let files: Vec<_> = files.collect();
        let paths =
            files.iter().map(|(place, below, file, _)| self.cgroup(*place, below).path_of(file));
        let paths: Vec<String> = paths.collect();
        let mut differences = Vec::new();
        let agreed =
            crate::trial::wait_for(std::time::Duration::from_secs(10), "they agree", || {
                let pairs = files.iter().zip(self.t.read_all(&paths)?);
                let differing =
                    pairs.filter(|((.., expected), found)| found.as_ref() != Some(expected));
                let describe = |((place, below, file, expected), found): (
                    &(_, _, _, _),
                    Option<String>,
                )| {
                    format!(
                        "{place:?}{below} {file}: {expected} in the model, {found:?} on the node"
                    )
                };
                differences = differing.map(describe).collect();
                Ok(differences.is_empty())
            });
        agreed.map(|()| files.len()).with_context(|| differences.join("; "))
    }
}

fn through_cri(request: &Request) -> Value {
    let fields = [
        (Knob::Weight, "cpu_shares"),
        (Knob::Period, "cpu_period"),
        (Knob::Quota, "cpu_quota"),
        (Knob::Memory, "memory_limit_in_bytes"),
        (Knob::Swap, "memory_swap_limit_in_bytes"),
    ];
    let numbers =
        fields.into_iter().filter_map(|(knob, field)| Some((field, json!(request.get(knob)?))));
    numbers.chain([("unified", request.unified())]).collect()
}
