//! Communicators for the named groups of a plan.

use shardwright_comm_groups::{Backend, Creation, Fingerprint, Rank, Settings};

use crate::{Communicator, Error, Partition};

/// Lets [`Plan::realize`](shardwright_comm_groups::Plan::realize) cut a communicator for each named group. A group of
/// one rank gets one too, so a degree of 1 is no special case. Buffer sizes, modes and platforms only decide what is
/// shared.
///
/// ```
/// use shardwright_comm_groups::{Mesh, Plan};
/// use shardwright_det_runtime::{Communicator, Op, Options, Shape};
///
/// type Failure = Box<dyn std::error::Error + Send + Sync>;
///
/// fn one_rank(world: Communicator) -> Result<i32, Failure> {
///     let mut value = [world.rank() as i32];
///     let mut groups = Plan::for_mesh(&Mesh::new(&[("dp", 3), ("tp", 2)])?)?.realize(world)?;
///     groups.get("dp")?.all_reduce(&mut value, Op::Sum)?;
///     Ok(value[0])
/// }
///
/// let ranks = Communicator::threads(Shape::new(1, 6)?, &Options::default())?;
/// let threads: Vec<_> = ranks.into_iter().map(|world| std::thread::spawn(|| one_rank(world))).collect();
/// for (rank, thread) in threads.into_iter().enumerate() {
///     assert_eq!(thread.join().unwrap()?, [0 + 2 + 4, 1 + 3 + 5][rank % 2]);
/// }
/// # Ok::<(), Failure>(())
/// ```
impl Backend for Communicator {
    type Error = Error;

    fn place(&self) -> (Rank, u32) {
        (Rank(self.rank()), self.ranks())
    }

    fn compare(&mut self, ours: Fingerprint) -> Result<Option<(Rank, Fingerprint)>, Error> {
        let mut all = vec![ours.0; self.ranks() as usize];
        let one_each = Partition::even(self.ranks().into(), self.ranks())?;
        self.all_gather(&mut all, one_each)?;
        let mut theirs = (0..).map(Rank).zip(all.into_iter().map(Fingerprint));
        Ok(theirs.find(|&(_, theirs)| theirs != ours))
    }

    fn create(&mut self, creation: &Creation<'_>) -> Result<Option<Self>, Error> {
        if creation.members.position(Rank(self.rank())).is_none() {
            return Ok(None);
        }
        let ranks: Vec<u32> = creation.members.ranks().map(|rank| rank.0).collect();
        self.subgroup(&ranks).map(Some)
    }

    fn duplicate(&mut self, _: Settings, _: usize) -> Result<Option<Self>, Error> {
        self.subgroup(&Vec::from_iter(0..self.ranks())).map(Some)
    }

    fn alone(&mut self) -> Result<Option<Self>, Error> {
        self.subgroup(&[self.rank()]).map(Some)
    }
}

#[cfg(test)]
mod tests {
    use shardwright_comm_groups::{AxisOrder, Meshes, Parallelism, Plan, RealizeError};

    use crate::{Communicator, Op, Options, Shape};

    fn on_eight_ranks(body: impl Fn(Communicator) + Sync) {
        let ranks = Communicator::threads(Shape::new(2, 4).unwrap(), &Options::default()).unwrap();
        std::thread::scope(|scope| {
            ranks
                .into_iter()
                .for_each(|world| drop(scope.spawn(|| body(world))))
        });
    }

    fn plan(tp: u32) -> Plan<'static> {
        let degrees = Parallelism {
            tp,
            pp: 2,
            ep: 2,
            ..Default::default()
        };
        let mut plan = Plan::new(8).unwrap();
        plan.add_usual(&Meshes::new(8, degrees, AxisOrder::default()).unwrap())
            .unwrap();
        plan.add_control_groups(tp, 1).unwrap();
        plan
    }

    #[test]
    fn every_name_sums_over_its_own_members() {
        let plan = plan(2);
        on_eight_ranks(|world| {
            let rank = super::Rank(world.rank());
            let mut groups = plan.realize(world).unwrap();
            for place in plan.memberships(rank) {
                let (group, mut bits) = (groups.get(place.family).unwrap(), [1i32 << rank.0]);
                group.all_reduce(&mut bits, Op::Sum).unwrap();
                let members: i32 = place.members.ranks().map(|rank| 1 << rank.0).sum();
                assert_eq!(
                    (bits[0], group.rank()),
                    (members, place.position),
                    "{}",
                    place.family
                );
            }
        });
    }

    #[test]
    fn owned_groups_work_side_by_side_also_where_their_names_share() {
        let plan = plan(2);
        // `dp` and `dp-cp` are equal groups, and `cp` is a lone rank.
        let names = ["tp", "dp", "dp-cp", "cp", "cp"];
        on_eight_ranks(|world| {
            let rank = super::Rank(world.rank());
            let groups = plan.realize(world).unwrap();
            assert!(size_of_val(&groups) <= 32);
            let groups = groups.into_groups(names).unwrap();
            let mut backgrounds = groups
                .map(|group| group.into_background().unwrap())
                .into_iter()
                .zip(names)
                .collect::<Vec<_>>();
            // Ranks start them in different orders, and with different lengths, which one communicator would refuse.
            backgrounds.rotate_left(rank.0 as usize % names.len());
            let sums = Vec::from_iter(backgrounds.iter().map(|(group, name)| {
                let bits = vec![1i32 << rank.0; name.len()];
                group.start(bits, |group, bits| group.all_reduce(bits, Op::Sum))
            }));
            for (sum, (_, name)) in sums.into_iter().zip(&backgrounds) {
                let place = plan.membership(name, rank).unwrap().unwrap();
                let members: i32 = place.members.ranks().map(|rank| 1 << rank.0).sum();
                assert_eq!(sum.wait().unwrap(), vec![members; name.len()]);
            }
        });
    }

    #[test]
    fn an_unknown_name_gives_no_groups() {
        on_eight_ranks(|world| {
            let groups = plan(2).realize(world).unwrap();
            let error = groups.into_groups(["tp", "tensor"]).unwrap_err();
            assert!(
                error
                    .to_string()
                    .starts_with("no groups are named \"tensor\""),
                "{error}"
            );
        });
    }

    #[test]
    fn one_rank_with_another_plan_is_an_error_on_all() {
        on_eight_ranks(|world| {
            let error = plan(if world.rank() == 5 { 1 } else { 2 })
                .realize(world)
                .unwrap_err();
            assert!(matches!(error, RealizeError::PlansDiffer { .. }), "{error}");
        });
    }
}
