//! Whether the outcome of one trial is the one that its scenario expects.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::fault::FaultShown;
use crate::scenario::{Kind, Skip};
use crate::trial::Setup;

/// In order of severity: a scenario's verdict is the worst of its trials'.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Ord, Eq, Serialize, Deserialize)]
pub enum Verdict {
    Passed,
    Skipped,
    Failed,
}

/// Returns the verdict, and a description of the outcome to print with it.
pub fn judge(kind: Kind, setup: Setup, outcome: Result<()>) -> (Verdict, String) {
    let must_show_fault = kind == Kind::Fault && setup == Setup::Stock;
    match outcome {
        Err(error) if error.is::<Skip>() => (Verdict::Skipped, format!("skipped: {error}")),
        Ok(()) if must_show_fault => (Verdict::Failed, "FAILS: it does not show the fault".into()),
        Err(error) if must_show_fault && error.is::<FaultShown>() => {
            (Verdict::Passed, format!("shows the fault: {error:#}"))
        }
        Err(error) if must_show_fault => {
            (Verdict::Failed, format!("FAILS, but not with the fault: {error:#}"))
        }
        Ok(()) => (Verdict::Passed, "passes".into()),
        Err(error) => (Verdict::Failed, format!("FAILS: {error:#}")),
    }
}

#[cfg(test)]
mod tests {
    use anyhow::{Context, anyhow};

    use super::Verdict::{Failed, Passed, Skipped};
    use super::*;
    use crate::fault::FaultCheck;
    use crate::scenario::skip;

    fn failure() -> Result<()> {
        Err(anyhow!("write cpu.max: invalid argument"))
    }

    fn on_stock(outcome: Result<()>) -> Verdict {
        judge(Kind::Fault, Setup::Stock, outcome).0
    }

    #[test]
    fn the_stock_shim_must_fail_the_marked_check() {
        assert_eq!(on_stock(failure().is_the_fault()), Passed);
        assert_eq!(on_stock(anyhow::Ok(()).is_the_fault()), Failed);
        assert_eq!(on_stock(failure()), Failed);
    }

    #[test]
    fn a_marked_call_must_fail_with_its_symptom() {
        assert_eq!(on_stock(failure().is_the_fault_if("invalid argument")), Passed);
        assert_eq!(on_stock(failure().is_the_fault_if("no such file")), Failed);
    }

    #[test]
    fn context_keeps_the_mark_and_the_message() {
        let outcome = failure().context("create").is_the_fault().context("with crun");
        let story = "shows the fault: with crun: create: write cpu.max: invalid argument";
        assert_eq!(judge(Kind::Fault, Setup::Stock, outcome), (Passed, story.into()));
    }

    #[test]
    fn a_skip_is_never_taken_for_the_fault() {
        assert_eq!(on_stock(Err(skip("no criu"))), Skipped);
        assert_eq!(on_stock(Err(skip("no criu")).is_the_fault()), Skipped);
    }

    #[test]
    fn every_other_trial_must_pass() {
        for (kind, setup) in [
            (Kind::Fault, Setup::Cgward),
            (Kind::Fault, Setup::Nri),
            (Kind::Regression, Setup::Stock),
            (Kind::Regression, Setup::Cgward),
            (Kind::Single, Setup::Cgward),
        ] {
            assert_eq!(judge(kind, setup, Ok(())).0, Passed);
            assert_eq!(judge(kind, setup, failure()).0, Failed);
            assert_eq!(judge(kind, setup, failure().is_the_fault()).0, Failed);
            assert_eq!(judge(kind, setup, Err(skip("no criu"))).0, Skipped);
        }
    }
}
