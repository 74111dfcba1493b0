//! Repairs in a row share what they know of the other pods, until systemd reloads.

use cgward_guard::apply::{Gate, Purpose, Realized, Scope};
use cgward_guard::observe::Observer;
use cgward_policy::finding::Subject;
use cgward_sim::actors::describe;
use cgward_sim::host::block_on;
use cgward_sim::kernel::Knob;
use cgward_sim::node::SimNode;
use cgward_sim::runtime::Request;
use cgward_sim::sequence::{NodeKind, Place, Setup, Step};

const MIB: u64 = 1 << 20;

fn take(node: &mut SimNode, step: Step) {
    assert!(node.take(&step, None).unwrap());
}

/// Gives the container's unit a wrong limit, and repairs that. Returns the operations that it took.
fn tamper_and_repair(node: &mut SimNode, realized: &Realized, before: &[Step]) -> usize {
    take(node, Step::SetProperty(Place::Container(1), Knob::Memory, 48 * MIB));
    before.iter().for_each(|step| take(node, step.clone()));
    let (host, subject) = (node.host(), Subject::default());
    let observer = block_on(Observer::new(host)).unwrap();
    let seen = block_on(observer.container(&describe(host, 1))).unwrap().unwrap().limits.unwrap();
    let gate = Gate::new(host, Purpose::Fix, &subject, Default::default()).among(realized);
    let operations = host.world().injection.operations;
    let applied = block_on(gate.apply(&seen, Scope::default()));
    assert!(!applied.actions.is_empty() && applied.failures.messages().is_empty(), "{applied:?}");
    host.world().injection.operations - operations
}

#[test]
fn a_pod_with_nothing_to_lose_is_read_once_and_again_after_a_reload() {
    let setup = Setup { pod_millicores: None, ..Setup::stock(NodeKind::V2Systemd257) };
    let (mut node, realized) = (SimNode::new(setup, 4000), Realized::default());
    let request = Request([(Knob::Memory, 64 * MIB)].into());
    // The other pod's quota is rounded to its unit's, so it has nothing more to lose.
    for step in [Step::Create { request, has_gpu: false }, Step::Reload, Step::StartUnit] {
        take(&mut node, step);
    }
    let [first, second] = [(); 2].map(|()| tamper_and_repair(&mut node, &realized, &[]));
    assert!(second < first, "{first} operations, then {second}");

    let exact = [Step::WriteFile(Place::Neighbour, Knob::Quota, 11_700), Step::Reload];
    tamper_and_repair(&mut node, &realized, &exact);
    let world = node.host().world();
    let mut quotas = world.kernel.cgroups.values().filter_map(|it| it.values.get(&Knob::Quota));
    assert!(quotas.any(|&quota| quota == 11_700), "the other pod's quota was reset");
}
