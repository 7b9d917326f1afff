//! Making a group out of some members of another. Only those members take part.
//!
//! Each member asks the lowest of them, the *leader*, to be admitted. The first member of each
//! server makes that server's shared state, and sends its handle along. Once all have asked for the
//! same list, the leader numbers the group and answers them. These are blocking transfers, so dead
//! ranks, timeouts and calls that wait for each other are handled as everywhere else.

use std::sync::atomic::Ordering::Relaxed;

use super::group::Roster;
use super::messages::{Admission, Blocking, Lent, Outcome, Posting, Role, SUBGROUP_TAG};
use super::{Call, Description, Endpoint, Group, Kind, RankCall, Route, channel};
use crate::local::{Forming, Membership, SharedState};
use crate::{DType, Error, hash};

/// One rank's request for a subgroup.
struct Request<'a> {
    /// The members, as ranks of the parent.
    ranks: &'a [u32],
    roster: Roster,
    call: Call,
}

impl Endpoint {
    pub fn subgroup(&mut self, ranks: &[u32]) -> Result<Self, Error> {
        self.group.check_usable()?;
        let parent = self.group.clone();
        let rank = place_in(ranks, &parent.roster)?;
        let members = ranks
            .iter()
            .map(|&rank| parent.roster.world_rank(rank))
            .collect();
        let lists = hash::of_words(ranks.iter().map(|&rank| rank.into()));
        let description = Description {
            lists,
            ..Description::new(Kind::Subgroup, DType::U32.into(), ranks.len() as u64)
        };
        let request = Request {
            ranks,
            roster: Roster::new(&parent.world, members, rank)?,
            call: description.encode(Route::Staged),
        };
        let (id, state) = match parent.world.creator {
            Some(_) => self.form_among_threads(&request, lists)?,
            None => self.form_by_messages(&request)?,
        };
        let progress = parent.progress.clone();
        let group = Group::new(parent.world.clone(), progress, id, request.roster, state);
        Ok(Self::new(group))
    }

    fn posting(&self, role: Role, peer: u32, call: Call) -> Posting {
        let peer = Some(self.group.roster.world_rank(peer));
        Posting {
            role,
            peer,
            tag: SUBGROUP_TAG,
            call,
            bytes: 0,
        }
    }

    /// Runs one blocking transfer. `None` means that `must_stop` ended it first.
    fn run_transfer(
        &mut self,
        posting: Posting,
        must_stop: impl Fn() -> bool,
    ) -> Result<Option<Outcome>, Error> {
        let transfer = Blocking::post(&self.group, |post| [post(posting)]);
        transfer.wait(&mut Lent::default(), must_stop)?;
        let outcome = transfer.outcome(0);
        drop(transfer);
        match outcome {
            Some(Outcome::PeerIsInCollective) => Err(self.report_mismatch(posting.call)),
            outcome => Ok(outcome),
        }
    }

    fn own_side(&self, call: Call) -> RankCall {
        RankCall::new(self.group.roster.rank, call)
    }

    fn form_by_messages(&mut self, request: &Request<'_>) -> Result<(u64, SharedState), Error> {
        let Request { roster, call, .. } = request;
        let parent = self.group.clone();
        let made =
            (roster.own_index() == 0).then(|| parent.machine().create_state(roster.local.len()));
        let handle = made
            .as_ref()
            .and_then(|made| made.as_ref().ok())
            .map(SharedState::handle);
        let leader = request.ranks.iter().copied().min().unwrap_or(0);
        let admission = if leader == parent.roster.rank {
            self.lead(request, handle)?
        } else {
            match self.run_transfer(self.posting(Role::Join(handle), leader, *call), || false)? {
                Some(Outcome::Admission(admission)) => admission,
                Some(Outcome::Mismatch(other)) => {
                    Admission::Mismatch(self.own_side(*call), parent.side(other))
                }
                _ => unreachable!("nothing else ends a request to join"),
            }
        };
        let made = made.transpose()?;
        match (admission, made) {
            (Admission::Granted { group, .. }, Some(state)) => Ok((group, state)),
            (Admission::Granted { group, state }, None) => {
                let attached = parent.machine().attach_state(state, roster.local.len());
                // The others think that we are in, and can only learn otherwise from the parent.
                let attached = attached.inspect_err(|_| parent.fail_here());
                Ok((group, attached?))
            }
            (Admission::Mismatch(one, other), _) => Err(one.mismatch(other)),
            (Admission::Refused(rank), _) => Err(Error::Refused { rank }),
        }
    }

    /// Hears all members, answers them, and returns the leader's own answer.
    fn lead(&mut self, request: &Request<'_>, own_state: Option<u64>) -> Result<Admission, Error> {
        let me = self.group.roster.rank;
        let own = self.own_side(request.call);
        let mut states = vec![None; request.ranks.len()];
        states[request.roster.rank as usize] = own_state;
        // The place, the rank and the offer of each member that waits for an answer.
        let mut asking = Vec::new();
        let mut objection = None;
        for (place, &rank) in (0..).zip(request.ranks).filter(|&(_, &rank)| rank != me) {
            let other =
                match self.run_transfer(self.posting(Role::AwaitJoin, rank, own.call), || false)? {
                    Some(Outcome::Asked(offer)) => {
                        asking.push((place, rank, offer.id));
                        states[place as usize] = offer.state;
                        RankCall::new(rank, offer.call)
                    }
                    Some(Outcome::Mismatch(other)) => self.group.side(other),
                    _ => unreachable!("nothing else ends the wait for a request"),
                };
            let is_asking = asking.last().is_some_and(|asked| asked.0 == place);
            let differs = !is_asking || other.call != own.call;
            objection = objection.or(differs.then_some(Admission::Mismatch(own, other)));
        }

        let id = self.next_group_id();
        let state_owner = |place: u32| request.roster.first_local_to(place) as usize;
        let stateless = (0..request.ranks.len() as u32)
            .map(state_owner)
            .find(|&owner| states[owner].is_none());
        let objection =
            objection.or(stateless.map(|owner| Admission::Refused(request.ranks[owner])));
        let answer = |place: u32| match (objection, &id, states[state_owner(place)]) {
            (None, &Ok(group), Some(state)) => Admission::Granted { group, state },
            _ => objection.unwrap_or(Admission::Refused(me)),
        };
        let answers = asking.into_iter().map(|(place, rank, offer)| {
            self.posting(Role::Admit(offer, answer(place)), rank, own.call)
        });
        Blocking::post(&self.group, |post| answers.map(post).collect::<Vec<_>>())
            .wait(&mut Lent::default(), || false)?;
        let own_answer = answer(request.roster.rank);
        id.map(|_| own_answer)
    }

    /// An id that no other rank will choose.
    fn next_group_id(&self) -> Result<u64, Error> {
        let world = &self.group.world;
        let earlier = world.groups_led.fetch_add(1, Relaxed);
        let id = channel::FIRST_GROUP
            + earlier * world.links.places.len() as u64
            + u64::from(world.links.rank);
        match &world.links.network {
            Some(connection) if id >= connection.network.channels() => Err(Error::Setup(format!(
                "the network has too few tags for rank {} to be the lowest of more than {earlier} groups",
                world.links.rank
            ))),
            _ => Ok(id),
        }
    }

    /// Threads need no leader, which lets the thread that made the job cut the subgroups of all its
    /// ranks, one after the other, before it hands them out.
    fn form_among_threads(
        &mut self,
        request: &Request<'_>,
        list: u64,
    ) -> Result<(u64, SharedState), Error> {
        let parent = self.group.clone();
        let registry = parent.machine().registry().expect("a job of threads");
        let earlier = self.subgroups.get(&list).copied().unwrap_or(0);
        let id = hash::of_words([parent.id, list, earlier]);
        let forming = registry.find(id, request.ranks.len())?;
        let advance = |stage| {
            parent
                .world
                .messages()
                .set_asked(id, stage != Membership::Absent);
            registry.advance(id, &forming, request.roster.own_index(), stage);
            for &member in request.roster.members.iter() {
                parent.machine().inbox(member as usize).doorbell.ring();
            }
        };
        let is_creator = parent.world.creator == Some(std::thread::current().id());
        for stage in [Membership::Asked, Membership::Confirmed] {
            advance(stage);
            if !is_creator {
                self.await_threads(request, id, &forming, stage)
                    .inspect_err(|_| advance(Membership::Absent))?;
            }
        }
        self.subgroups.insert(list, earlier + 1);
        Ok((id, forming.state.clone()))
    }

    fn await_threads(
        &mut self,
        request: &Request<'_>,
        id: u64,
        forming: &Forming,
        stage: Membership,
    ) -> Result<(), Error> {
        for (member, &rank) in request.ranks.iter().enumerate() {
            let is_there = || forming.has_reached(member, stage);
            if is_there() {
                continue;
            }
            let posting = self.posting(Role::AwaitThread(id), rank, request.call);
            if let Some(Outcome::Mismatch(other)) = self.run_transfer(posting, is_there)? {
                return Err(self.own_side(request.call).mismatch(self.group.side(other)));
            }
        }
        Ok(())
    }
}

/// Checks a list of ranks of `parent`, and returns this rank's place in it.
fn place_in(ranks: &[u32], parent: &Roster) -> Result<u32, Error> {
    let refuse = |why: String| Err(Error::Setup(format!("a subgroup {why}")));
    let mut sorted = ranks.to_vec();
    sorted.sort_unstable();
    if let Some(outside) = sorted.last().filter(|&&last| last >= parent.ranks()) {
        return refuse(format!(
            "lists rank {outside} of a job of {}",
            parent.ranks()
        ));
    }
    if let Some(twice) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
        return refuse(format!("lists rank {} twice", twice[0]));
    }
    match ranks.iter().position(|&rank| rank == parent.rank) {
        Some(place) => Ok(place as u32),
        None => refuse(format!(
            "is made by its members, and rank {} is not among {ranks:?}",
            parent.rank
        )),
    }
}
