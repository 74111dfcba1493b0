//! `driver` and `cgroup-path`: who makes the cgroup, and where.

use crate::Driver;
use crate::config::Rule;
use crate::node::{Node, Systemd};
use crate::path::{Location, crun_only_location, form_of, locate};
use crate::verdict::{Fault, Judge, RuleRefusal, quoted};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placement {
    pub driver: Driver,
    /// The driver that the path was written for.
    pub form: Option<Driver>,
    /// `None` where only the runtime knows: the path is empty, malformed or for the other driver.
    pub location: Option<Location>,
    /// The `cgroupsPath` to give the runtime, if not the one asked.
    pub new_path: Option<String>,
}

/// What a pod's first container was given, which all its later ones get too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Precedent {
    form: Option<Driver>,
    driver: Driver,
    followed_path: bool,
}

impl Placement {
    /// Leaves everything to the runtime.
    pub fn unchecked(driver: Driver) -> Self {
        Self { driver, form: None, location: None, new_path: None }
    }

    /// For crun under the systemd driver, given a path that runc would refuse or read differently.
    pub fn of_crun_only_path(path: &str, handler: Driver, node: &Node) -> Option<Self> {
        let has_systemd = handler == Driver::Systemd && node.systemd != Systemd::Absent;
        let location = crun_only_location(path, node.rootless).filter(|_| has_systemd)?;
        Some(Self { form: Some(handler), location: Some(location), ..Self::unchecked(handler) })
    }

    pub fn unit(&self) -> Option<&str> {
        self.location.as_ref()?.unit.as_deref()
    }

    pub fn precedent(&self) -> Precedent {
        let followed_path = self.form == Some(self.driver) || self.new_path.is_some();
        Precedent { form: self.form, driver: self.driver, followed_path }
    }
}

pub fn place(
    path: &str,
    handler: Driver,
    precedent: Option<Precedent>,
    node: &Node,
    judge: &mut Judge,
) -> Result<Placement, RuleRefusal> {
    let Some(form) = form_of(path, handler) else { return Ok(Placement::unchecked(handler)) };
    let asked = format!("cgroupsPath is {}", quoted(path));
    let location = match locate(path, form, node.rootless) {
        Ok(location) => Some(location),
        Err(wrong) => {
            let remedy = "correct the pod's cgroup parent, or the container's id";
            judge.fatal(Fault::new(Rule::CgroupPath, &asked, wrong, remedy))?;
            None
        }
    };
    let fitting = if node.systemd == Systemd::Absent { Driver::Cgroupfs } else { form };
    let precedent = precedent.filter(|precedent| precedent.form == Some(form));
    let driver = precedent.map_or(handler, |precedent| precedent.driver);
    let agrees = handler == form && form == fitting;
    let repair = || match &location {
        Some(location) if form != fitting => format!("use the directory {}", location.path),
        _ => format!("use the {fitting} driver"),
    };
    let follows_path = match precedent {
        Some(precedent) => {
            if precedent.followed_path && !agrees {
                judge.inherited(mismatch(&asked, form, handler, fitting), &repair());
            }
            precedent.followed_path
        }
        None => agrees || judge.repairable(mismatch(&asked, form, handler, fitting), &repair())?,
    };
    if !follows_path {
        if precedent.is_some() {
            let wrong = format!(
                "its pod was started with the {driver} driver, which cannot change while it runs"
            );
            judge.report(Fault::new(
                Rule::Driver,
                asked,
                wrong,
                "delete the pod and let it be created again",
            ));
        }
        return Ok(Placement { form: Some(form), ..Placement::unchecked(driver) });
    }
    let driver = precedent.map_or(fitting, |precedent| precedent.driver);
    let location = location
        .map(|location| Location { unit: location.unit.filter(|_| driver == form), ..location });
    let new_path =
        location.as_ref().filter(|_| driver != form).map(|location| location.path.clone());
    Ok(Placement { driver, form: Some(form), location, new_path })
}

fn mismatch(asked: &str, form: Driver, handler: Driver, fitting: Driver) -> Fault {
    let asked = format!("{asked}, which is for the {form} driver");
    if form != fitting {
        return Fault::new(
            Rule::Driver,
            asked,
            "this node does not run systemd",
            "set the kubelet's cgroupDriver to cgroupfs",
        );
    }
    let wanted = form == Driver::Systemd;
    let wrong = format!("the handler has SystemdCgroup = {}, the {handler} driver", !wanted);
    let remedy = format!(
        "set SystemdCgroup = {wanted} on the handler, or the kubelet's cgroupDriver to {handler}"
    );
    Fault::new(Rule::Driver, asked, wrong, remedy)
}
