//! From a plan to live communicators.

use core::fmt;

use shardwright_topology::Rank;

use crate::error::MAX_FAMILIES;
use crate::{CommunicatorId, Creation, Fingerprint, Membership, Plan, PlanError, Settings, Text};

/// A communicator from which others can be cut. [`Plan::realize`] calls these on the one of the whole job.
pub trait Backend: Sized {
    /// What the library reports.
    type Error;

    /// The caller's rank, and the number of ranks.
    fn place(&self) -> (Rank, u32);

    /// Compares fingerprints with all ranks, and gives one that has another, if any has.
    ///
    /// # Errors
    /// If the ranks cannot communicate.
    fn compare(&mut self, ours: Fingerprint) -> Result<Option<(Rank, Fingerprint)>, Self::Error>;

    /// Takes this rank's part in one creation. All ranks are called, so that a library may need them all. It gives
    /// `None` to a rank that is no member, and for a kind of group that the back end does not serve.
    ///
    /// # Errors
    /// If the communicator cannot be made.
    fn create(&mut self, creation: &Creation<'_>) -> Result<Option<Self>, Self::Error>;

    /// Takes this rank's part in all creations of one family, whose groups have no rank in common, and gives the
    /// communicator of the one that it is in. A library that makes them all in one call overrides this.
    ///
    /// # Errors
    /// If a communicator cannot be made.
    fn create_family<'p>(
        &mut self,
        creations: impl Iterator<Item = Creation<'p>>,
    ) -> Result<Option<Self>, Self::Error> {
        let (rank, _) = self.place();
        let mut own = None;
        for creation in creations {
            let created = self.create(&creation)?;
            if creation.members.position(rank).is_some() {
                own = created;
            }
        }
        Ok(own)
    }

    /// Another communicator of the same ranks, if the back end can make one. All of them are called, with the same
    /// `settings` and the same number of the `copy`.
    ///
    /// # Errors
    /// If the communicator cannot be made.
    fn duplicate(&mut self, settings: Settings, copy: usize) -> Result<Option<Self>, Self::Error> {
        let _ = (settings, copy);
        Ok(None)
    }

    /// A communicator of the caller alone, if one costs next to nothing. It then serves all groups of one rank, and
    /// programs need no special case for a degree of 1.
    ///
    /// # Errors
    /// If the communicator cannot be made.
    fn alone(&mut self) -> Result<Option<Self>, Self::Error> {
        Ok(None)
    }

    /// The library's own name for this communicator, which fused kernels take.
    fn name(&self) -> Option<&str> {
        None
    }
}

/// One rank's communicators, by the names of a [`Plan`]. They are dropped in reverse order of creation, the world last.
pub struct Communicators<'a, B> {
    plan: Large<Plan<'a>>,
    rank: Rank,
    /// Each with the family that created it; `None` for the one that serves lone ranks.
    live: Large<heapless::Vec<(Option<u32>, B), MAX_FAMILIES>>,
}

/// Tens of kilobytes, which lie on the heap if there is one.
#[cfg(feature = "alloc")]
type Large<T> = alloc::boxed::Box<T>;
#[cfg(not(feature = "alloc"))]
type Large<T> = T;

#[allow(clippy::useless_conversion, reason = "it boxes only with a heap")]
fn large<T>(value: T) -> Large<T> {
    value.into()
}

impl<'a> Plan<'a> {
    /// Checks that all ranks have this plan, then creates its communicators from that of the whole job. All
    /// ranks call this.
    ///
    /// # Errors
    /// If ranks have different plans, the plan is for another number of ranks, or the back end fails. Every
    /// communicator is then dropped, `world` too.
    pub fn realize<B: Backend>(
        &self,
        mut world: B,
    ) -> Result<Communicators<'a, B>, RealizeError<B::Error>> {
        let (rank, running) = world.place();
        let ours = self.fingerprint();
        // First, so that no rank leaves while the others wait for it.
        if let Some((rank, theirs)) = world.compare(ours).map_err(RealizeError::Backend)? {
            return Err(RealizeError::PlansDiffer { rank, theirs, ours });
        }
        let planned = self.world();
        if running != planned {
            return Err(RealizeError::WorldMismatch { planned, running });
        }
        let mut all = Communicators {
            plan: large(self.clone()),
            rank,
            live: large(heapless::Vec::new()),
        };
        all.keep(Some(CommunicatorId::WORLD.family), Some(world));
        let mut creations = self.creations().peekable();
        while let Some(family) = creations.peek().map(|creation| creation.id.family) {
            let is_in_family = |creation: &Creation<'_>| creation.id.family == family;
            let mut groups = core::iter::from_fn(|| creations.next_if(is_in_family));
            let created = all.world().create_family(&mut groups);
            all.keep(Some(family), created.map_err(RealizeError::Backend)?);
            // The back end may have stopped at its own group.
            groups.for_each(drop);
        }
        let mut places = self.memberships(rank);
        if places.any(|place| place.communicator.is_none()) {
            let alone = all.world().alone().map_err(RealizeError::Backend)?;
            all.keep(None, alone);
        }
        Ok(all)
    }
}

impl<'a, B: Backend> Communicators<'a, B> {
    fn keep(&mut self, family: Option<u32>, communicator: Option<B>) {
        // A rank is in at most one group of each family, so there is room.
        self.live
            .extend(communicator.map(|communicator| (family, communicator)));
    }

    /// The communicator of the whole job.
    pub fn world(&mut self) -> &mut B {
        &mut self.live[0].1
    }

    /// The communicator of this rank's group under a name.
    ///
    /// # Errors
    /// If the name is unknown, or this rank has no communicator for it.
    pub fn get(&mut self, name: &str) -> Result<&mut B, PlanError> {
        match self.slot(name)? {
            Some((slot, _)) => Ok(&mut self.live[slot].1),
            None => Err(self.lacks(name)),
        }
    }

    /// Gives up the communicators of some names, which then work side by side and on any thread that the back end
    /// allows. All ranks call this with the same names. The other communicators are dropped.
    ///
    /// Where two names share a communicator, the later gets a [duplicate](Backend::duplicate).
    ///
    /// # Errors
    /// If a name is unknown, this rank has no communicator for it, or the back end fails to make a duplicate.
    pub fn into_groups<const N: usize>(
        mut self,
        names: [&str; N],
    ) -> Result<[B; N], RealizeError<B::Error>> {
        let mut wanted = heapless::Vec::<_, N>::new();
        for name in names {
            let found = self.slot(name).map_err(RealizeError::Plan)?;
            let (slot, place) = found.ok_or(RealizeError::Plan(self.lacks(name)))?;
            wanted.extend([(self.live[slot].0, place.settings)]);
        }
        let mut groups = heapless::Vec::<B, N>::new();
        for (copy, &(creator, settings)) in wanted.iter().enumerate() {
            let holder = wanted[..copy]
                .iter()
                .position(|&(other, _)| other == creator);
            let group = match holder {
                Some(holder) => groups[holder].duplicate(settings, copy),
                None => Ok(self.take(creator)),
            };
            let group = group.map_err(RealizeError::Backend)?;
            groups.extend([group.ok_or(RealizeError::Plan(self.lacks(names[copy])))?]);
        }
        let all = groups.into_array();
        Ok(all.unwrap_or_else(|_| unreachable!("each name has added one")))
    }

    fn take(&mut self, creator: Option<u32>) -> Option<B> {
        let slot = self
            .live
            .iter()
            .position(|&(family, _)| family == creator)?;
        Some(self.live.remove(slot).1)
    }

    fn lacks(&self, name: &str) -> PlanError {
        PlanError::NoCommunicator {
            name: Text::new(name),
            rank: self.rank,
        }
    }

    /// This rank's place under a name, or `None` if it is in none of those groups.
    ///
    /// # Errors
    /// If the name is unknown.
    pub fn membership(&self, name: &str) -> Result<Option<Membership<'_>>, PlanError> {
        self.plan.membership(name, self.rank)
    }

    /// The library's name for this rank's communicator, if there is one and
    /// [`Options::keep_name`](crate::Options::keep_name) asked for it.
    ///
    /// # Errors
    /// If the name is unknown.
    pub fn backend_name(&self, name: &str) -> Result<Option<&str>, PlanError> {
        let kept = self
            .slot(name)?
            .filter(|(_, place)| place.settings.keep_name && place.communicator.is_some());
        Ok(kept.and_then(|(slot, _)| self.live[slot].1.name()))
    }

    /// The plan that was realised.
    pub fn plan(&self) -> &Plan<'a> {
        &self.plan
    }

    fn slot(&self, name: &str) -> Result<Option<(usize, Membership<'_>)>, PlanError> {
        Ok(self.membership(name)?.and_then(|place| {
            let creator = place.communicator.map(|id| id.family);
            let slot = self.live.iter().position(|&(family, _)| family == creator);
            Some((slot?, place))
        }))
    }
}

impl<B> Drop for Communicators<'_, B> {
    fn drop(&mut self) {
        while self.live.pop().is_some() {}
    }
}

impl<B> fmt::Debug for Communicators<'_, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Communicators")
            .field("rank", &self.rank)
            .field("live", &self.live.len())
            .finish_non_exhaustive()
    }
}

/// Why [`Plan::realize`] or [`Communicators::into_groups`] failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields are named for the numbers they carry")]
#[allow(
    clippy::large_enum_variant,
    reason = "there is no heap to put the names on"
)]
pub enum RealizeError<E> {
    /// Another `rank` has another plan. Every rank gets this error, and nothing was created.
    #[non_exhaustive]
    PlansDiffer {
        rank: Rank,
        theirs: Fingerprint,
        ours: Fingerprint,
    },
    /// The plan is for another number of ranks than the job has.
    #[non_exhaustive]
    WorldMismatch { planned: u32, running: u32 },
    /// A name is unknown, or has no communicator on this rank.
    Plan(PlanError),
    /// The back end failed.
    Backend(E),
}

impl<E: fmt::Display> fmt::Display for RealizeError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::PlansDiffer { rank, theirs, ours } => write!(
                f,
                "ranks disagree about their groups: the plan is {ours} here and {theirs} on rank {rank}"
            ),
            Self::WorldMismatch { planned, running } => {
                write!(
                    f,
                    "the groups are planned for {planned} ranks, but the job has {running}"
                )
            }
            Self::Plan(error) => error.fmt(f),
            Self::Backend(error) => error.fmt(f),
        }
    }
}

impl<E: core::error::Error> core::error::Error for RealizeError<E> {
    fn source(&self) -> Option<&(dyn core::error::Error + 'static)> {
        match self {
            Self::Backend(error) => error.source(),
            _ => None,
        }
    }
}
