//! Random resource sets and updates, all of which a node can run: none is refused, and none drifts.

use super::every_resource::RUNTIMES;
use super::snapshot::{self, ensure_unchanged};
use crate::prelude::*;

pub const SCENARIOS: &[Scenario] =
    &[Scenario::single("random/resources", resources).on(&["v2"]).long_on(&["v1", "v2-252"])];

const SEED: u64 = 0x5eed_c6a2d;
const BATCH: usize = 20;

struct Dice(fastrand::Rng);

impl Dice {
    fn between(&mut self, least: i64, most: i64) -> i64 {
        self.0.i64(least..=most)
    }

    fn chance(&mut self) -> bool {
        self.0.bool()
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.0.usize(..choices.len())]
    }

    fn resources(&mut self, cgroup_v2: bool) -> Value {
        let mut set = json!({});
        if self.chance() {
            let odd = self.between(1000, 1_000_000);
            let period = self.pick(&[100_000, 100_000, 5000, 700, 2_000_000, odd]);
            // At least 60% of a CPU, or the runtime's own set-up would crawl.
            set["cpu_quota"] = json!(if self.between(0, 7) == 0 {
                -1
            } else {
                self.between(period * 6 / 10, period * 3)
            });
            set["cpu_period"] = json!(period);
        }
        if self.chance() {
            let any = self.between(2, 262_144);
            set["cpu_shares"] = json!(self.pick(&[2, 102, 1024, any]));
        }
        if self.chance() {
            set["cpuset_cpus"] = json!(self.pick(&["0", "1", "0-1", "1,0"]));
        }
        if self.chance() {
            let memory = self.between(40 * MIB, 300 * MIB);
            let swap = self.between(1, 50 * MIB);
            set["memory_limit_in_bytes"] = json!(memory);
            set["memory_swap_limit_in_bytes"] = json!(self.pick(&[memory, memory, memory + swap]));
        }
        let unified = [
            ("memory.high", 100 * MIB, 400 * MIB),
            ("memory.low", 0, 30 * MIB),
            ("memory.min", 0, 10 * MIB),
            ("memory.oom.group", 0, 1),
            ("pids.max", 50, 5000),
            ("io.weight", 1, 10_000),
            ("cpu.max.burst", 0, 1000),
        ];
        for (key, least, most) in unified {
            if cgroup_v2 && self.between(0, 2) == 0 {
                set["unified"][key] = json!(self.between(least, most).to_string());
            }
        }
        set
    }
}

fn resources(t: &Trial) -> Result<()> {
    let count = t.scale(4, if t.node.name == "v2" { 100 } else { 40 });
    let kinds = RUNTIMES
        .map(|runtime| (runtime, Driver::Systemd))
        .into_iter()
        .chain([(Runtime::Runc14, Driver::Cgroupfs)]);
    let pods =
        in_parallel(2, kinds, |(runtime, driver)| t.pod().runtime(runtime).driver(driver).run())?;
    let mut dice = Dice(fastrand::Rng::with_seed(SEED));
    let cases: Vec<(&Pod, Vec<Value>)> = (pods.iter().cycle().take(count))
        .map(|pod| {
            (pod, (0..dice.between(2, 4)).map(|_| dice.resources(t.node.cgroup_v2)).collect())
        })
        .collect();
    for batch in cases.chunks(BATCH) {
        let apps = in_parallel(3, batch, |(pod, sets)| {
            run_case(pod, sets).with_context(|| format!("{pod:?} with {}", json!(sets)))
        })?;
        let cgroups = apps.iter().map(Container::cgroup).collect::<Result<Vec<_>>>()?;
        let before = cgroups.iter().map(snapshot::take).collect::<Result<Vec<_>>>()?;
        ensure_eq("drift's findings", t.cgward("drift")?.findings_but_void_protections(), vec![])?;
        t.shake(&pods.iter().filter_map(Pod::slice).collect::<Vec<_>>())?;
        for ((cgroup, before), (pod, sets)) in cgroups.iter().zip(&before).zip(batch) {
            ensure_unchanged(
                t,
                before,
                cgroup,
                &format!("{pod:?} with {}, after the shake", json!(sets)),
            )?;
        }
        let pids = apps.iter().map(|app| Ok(app.pid()?.to_string())).collect::<Result<Vec<_>>>()?;
        t.sh(format!("kill -KILL {}", pids.join(" ")))?;
        apps.iter().try_for_each(|app| app.wait().map(drop))?;
    }
    let events = t.cgward("events")?;
    let alarms: Vec<_> =
        events.findings().iter().filter(|event| event["action"] != "repaired").collect();
    let verified = events.findings().iter().filter(|event| event["id"] == "verify");
    verified.for_each(|event| t.note(format!("put right: {}", event["message"])));
    t.note(format!(
        "{count} resource sets, {} updates",
        cases.iter().map(|(_, sets)| sets.len() - 1).sum::<usize>()
    ));
    ensure_eq("events other than repairs", alarms, vec![])
}

fn run_case<'p>(pod: &'p Pod, sets: &[Value]) -> Result<Container<'p>> {
    let app = pod.container().resources(sets[0].clone()).run()?;
    sets[1..].iter().try_for_each(|set| app.update(set.clone()))?;
    Ok(app)
}
