//! What a back end is asked, and what a program gets.

use std::cell::RefCell;

use shardwright_comm_groups::{
    Backend, Creation, Family, Fingerprint, Options, Plan, Rank, RealizeError,
};

/// Notes its calls, in a job where rank 3 has the plan `theirs`.
struct Recorder<'l> {
    name: String,
    rank: Rank,
    theirs: Fingerprint,
    log: &'l RefCell<Vec<String>>,
}

impl Backend for Recorder<'_> {
    type Error = &'static str;

    fn place(&self) -> (Rank, u32) {
        (self.rank, 4)
    }

    fn compare(&mut self, ours: Fingerprint) -> Result<Option<(Rank, Fingerprint)>, Self::Error> {
        Ok((ours != self.theirs).then_some((Rank(3), self.theirs)))
    }

    fn create(&mut self, creation: &Creation<'_>) -> Result<Option<Self>, Self::Error> {
        if creation.family == "broken" {
            return Err("no memory");
        }
        self.log.borrow_mut().push(format!("+{}", creation.name()));
        Ok(creation.members.position(self.rank).map(|_| Self {
            name: creation.name().to_string(),
            ..*self
        }))
    }

    fn name(&self) -> Option<&str> {
        Some(&self.name)
    }
}

impl Drop for Recorder<'_> {
    fn drop(&mut self) {
        self.log.borrow_mut().push(format!("-{}", self.name));
    }
}

fn plan() -> Plan<'static> {
    let (mut plan, pairs) = (Plan::new(4).unwrap(), Family::strided(4, 2, 2, 1).unwrap());
    plan.add("tp", pairs).unwrap();
    plan.add_with("ep", pairs, Options::default().keep_name())
        .unwrap();
    plan.add("cp", Family::strided(4, 4, 1, 1).unwrap())
        .unwrap();
    plan.add("all", Family::strided(4, 1, 4, 1).unwrap())
        .unwrap();
    plan.add_control_groups(2, 1).unwrap();
    plan
}

fn world<'l>(rank: u32, theirs: &Plan<'_>, log: &'l RefCell<Vec<String>>) -> Recorder<'l> {
    Recorder {
        name: "world".into(),
        rank: Rank(rank),
        theirs: theirs.fingerprint(),
        log,
    }
}

#[test]
fn every_rank_makes_the_same_calls_and_gets_its_own_communicators() {
    for rank in 0..4 {
        let log = RefCell::default();
        let mut all = plan().realize(world(rank, &plan(), &log)).unwrap();
        assert_eq!(
            log.take(),
            [
                "+tp_0",
                "+tp_1",
                "+dp_leader_group_0",
                "+tp_cpu_group_0",
                "+tp_cpu_group_1"
            ]
        );
        let pair = format!("tp_{}", rank / 2);
        assert_eq!(all.get("ep").unwrap().name, pair);
        assert_eq!(all.get("all").unwrap().name, "world");
        assert_eq!(
            (all.backend_name("ep"), all.backend_name("tp")),
            (Ok(Some(&*pair)), Ok(None))
        );
        assert_eq!(
            all.get("cp").err().unwrap().to_string(),
            format!("rank {rank} has no communicator for \"cp\"")
        );
        assert_eq!(all.get("dp_leader_group").is_ok(), rank % 2 == 0);
        drop(all);
        assert!(log.take().ends_with(&[format!("-{pair}"), "-world".into()]));
    }
}

#[test]
fn nothing_is_created_when_plans_or_sizes_differ() {
    let (log, larger) = (RefCell::default(), Plan::new(8).unwrap());
    let error = plan().realize(world(0, &larger, &log)).unwrap_err();
    assert!(matches!(
        error,
        RealizeError::PlansDiffer { rank: Rank(3), .. }
    ));
    let error = larger.realize(world(0, &larger, &log)).unwrap_err();
    assert_eq!(
        error.to_string(),
        "the groups are planned for 8 ranks, but the job has 4"
    );
    assert_eq!(log.take(), ["-world", "-world"]);
}

#[test]
fn a_failure_drops_what_was_created_newest_first() {
    let (log, mut plan) = (RefCell::default(), plan());
    plan.add("broken", Family::strided(4, 2, 2, 2).unwrap())
        .unwrap();
    assert_eq!(
        plan.realize(world(1, &plan, &log)).unwrap_err(),
        RealizeError::Backend("no memory")
    );
    assert_eq!(log.take()[5..], ["-tp_cpu_group_0", "-tp_0", "-world"]);
}
