//! A test case: a node, a pod, and what happens to them.

use crate::kernel::Knob;
use crate::runtime::{Request, Runtime};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeKind {
    /// cgroup v1 and systemd 252.
    V1,
    V2Systemd252,
    V2Systemd257,
}

#[derive(Clone, Debug)]
pub struct Setup {
    pub node: NodeKind,
    pub runtime: Runtime,
    pub has_cgward_shim: bool,
    pub has_systemd_driver: bool,
    /// The pod's CPU limit. Its file holds that exactly, and its unit the next whole percent.
    pub pod_millicores: Option<u64>,
    /// What `ignore` lists in cgward's configuration.
    pub ignore: Vec<&'static str>,
}

#[derive(Clone, Debug)]
pub struct Sequence {
    pub setup: Setup,
    pub steps: Vec<(Step, Option<Fault>)>,
}

/// Picks one of the pod's containers, counting round. A step on a pod without any does nothing.
pub type Pick = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Container(Pick),
    Sandbox,
    Pod,
    /// The slice of another pod.
    Neighbour,
}

#[derive(Clone, Debug)]
pub enum Step {
    /// With `has_gpu`, a hook grants a device without telling systemd.
    Create {
        request: Request,
        has_gpu: bool,
    },
    /// Through CRI: containerd stores the merged resources, and sends all of them.
    Resize(Pick, Request),
    /// `Task.Update` alone, as `docker update` sends it: containerd's copy of the spec goes stale.
    UpdateTask(Pick, Request),
    /// `runc update` or `crun update`, past the shim as well.
    UpdateRuntime(Pick, Request),
    Reload,
    /// A unit starts and ends in the pod's slice, which makes systemd realize its neighbours.
    StartUnit,
    WriteFile(Place, Knob, u64),
    SetProperty(Place, Knob, u64),
    Fix(Pick),
    /// So many scans of an agent with `--repair`.
    Agent(usize),
    /// The workload takes all the memory that its limit allows.
    UseMemory(Pick),
    Pause(Pick),
    MoveProcess(Pick),
    /// containerd now says that the container runs under gVisor.
    Sandbox(Pick),
    /// From now on, another process undoes each write to this file.
    Rival(Pick, Knob, u64),
}

/// Strikes at the given one of the operations that cgward makes on the node during a step.
#[derive(Clone, Debug)]
pub struct Fault {
    /// As a share, in thousandths, of the operations that the step makes without the fault.
    pub at: usize,
    pub kind: FaultKind,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FaultKind {
    /// That one operation fails.
    Error,
    /// That and every later read of a cgroup file fails.
    ReadsFail,
    /// That and every later write of a limit fails.
    WritesFail,
    /// From then on systemd cannot be reached.
    BusOutage,
    /// From then on systemd carries out calls, but its answers do not arrive.
    BusTimeout,
    /// Any signal that ends a process unless it is blocked.
    Signal,
    Kill,
    /// The container is resized through CRI just then.
    Resize(Request),
    /// The runtime's update fails partway, which the shim must roll back.
    RuntimeFails,
}
