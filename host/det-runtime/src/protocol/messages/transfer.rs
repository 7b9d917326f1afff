//! Waiting for transfers: those of a blocking call, and those that a handle stands for.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::Messages;
use super::matching::{Lent, Outcome, OwnedBuffer, Posting, Role, State};
use crate::local::spin_until;
use crate::options::pause_polling;
use crate::protocol::watch::{Goal, Watch};
use crate::protocol::{ANY_RANK, Description, Endpoint, Group, Kind, RankCall, Route};
use crate::{DType, Error, lock};

/// A blocked transfer first looks for a deadlock after this long, and then ever less often.
const FIRST_PROBE_DELAY: Duration = Duration::from_millis(20);
const LONGEST_PROBE_INTERVAL: Duration = Duration::from_millis(400);

/// A message to send: to whom, its type, and its bytes.
pub type Outgoing<'a> = (u32, DType, &'a [u8]);
/// A message to receive: from whom, its type, and room for its bytes.
pub type Incoming<'a> = (u32, DType, &'a mut [u8]);

impl Group {
    /// Describes a send or a receive. Its `peer` is a rank of the group, or `None` for any.
    pub fn posting(
        &self,
        role: Role,
        peer: Option<u32>,
        tag: u32,
        dtype: DType,
        bytes: usize,
    ) -> Result<Posting, Error> {
        let (rank, ranks) = (self.roster.rank, self.roster.ranks());
        match peer {
            Some(peer) if peer >= ranks || peer == rank => {
                return Err(Error::Setup(format!(
                    "rank {rank} of {ranks} has no peer {peer}"
                )));
            }
            None if ranks == 1 => return Err(Error::Setup("the only rank has no peer".into())),
            _ => {}
        }
        let other = peer.unwrap_or(ANY_RANK);
        let kind = match role {
            Role::Send => Kind::Send { to: other },
            _ => Kind::Receive { from: other },
        };
        let mut description = Description::new(kind, dtype.into(), bytes as u64 / dtype.size());
        description.leaves_or_tag = tag;
        let peer = peer.map(|peer| self.roster.world_rank(peer));
        Ok(Posting {
            role,
            peer,
            tag: tag.into(),
            call: description.encode(Route::Staged),
            bytes,
        })
    }

    /// One side of a mismatch, with its world rank turned into a rank of this group.
    pub(in crate::protocol) fn side(&self, side: RankCall) -> RankCall {
        let rank = self.roster.rank_of(side.rank);
        RankCall::new(rank.unwrap_or(side.rank), side.call)
    }

    fn mismatch(&self, posting: &Posting, other: RankCall) -> Error {
        RankCall::new(self.roster.rank, posting.call).mismatch(self.side(other))
    }
}

/// How some transfers stand.
#[derive(Default)]
struct Status {
    /// The world ranks that the first two unfinished ones wait for; `None` stands for any.
    awaited: [Option<Option<u32>>; 2],
    /// Grows with every step that any of them takes.
    progress: usize,
}

impl Messages {
    fn post(&mut self, group: u64, posting: Posting, buffer: Option<Box<dyn OwnedBuffer>>) -> u64 {
        self.matcher.post(&mut self.outbox, group, posting, buffer)
    }

    fn status(&mut self, ids: &[u64]) -> Status {
        let mut status = Status::default();
        let mut places = status.awaited.iter_mut();
        for &id in ids {
            let Some(transfer) = self.matcher.find(id) else {
                continue;
            };
            let peer = transfer.posting.peer;
            let (steps, awaited) = match transfer.state {
                State::Unmatched => (0, Some(peer)),
                State::Moving { bytes, .. } => (1 + bytes, Some(peer)),
                // Nothing may move our last packets once the caller has gone on.
                State::Over(_) => {
                    let unsent = self
                        .outbox
                        .held_up_by(id)
                        .or(peer.filter(|&peer| self.wire.is_sending_to(peer)));
                    (2 + transfer.posting.bytes, unsent.map(Some))
                }
            };
            status.progress += steps;
            if let Some(place) = awaited.and_then(|_| places.next()) {
                *place = awaited;
            }
        }
        status
    }
}

/// One wait for some transfers, which can be left and taken up again.
struct TransferWait {
    watch: Watch,
    progress: usize,
    next_probe: Duration,
}

impl TransferWait {
    fn new(watch: Watch) -> Self {
        Self {
            watch,
            progress: 0,
            next_probe: FIRST_PROBE_DELAY,
        }
    }

    /// Moves packets until the transfers are over, which gives true, or until `must_stop`.
    fn run(
        &mut self,
        group: &Group,
        ids: &[u64],
        lent: &mut Lent<'_>,
        must_stop: impl Fn() -> bool,
    ) -> Result<bool, Error> {
        let links = &group.world.links;
        let doorbell = &links.machine.own_inbox().doorbell;
        lent.transfers = ids.len();
        loop {
            let rings = doorbell.rings();
            // This is read first, so that what a peer sent before it made this true is seen below.
            let must_stop = must_stop();
            let mut messages = group.world.messages();
            if self.watch.waited() >= self.next_probe {
                self.next_probe += self.next_probe.min(LONGEST_PROBE_INTERVAL);
                let messages = &mut *messages;
                let collectives = group.collectives.load(Relaxed);
                messages
                    .matcher
                    .send_probes(&mut messages.outbox, group.id, &[], collectives);
            }
            let has_moved = messages.progress(links, lent);
            let status = messages.status(ids);
            let Some(first) = status.awaited[0] else {
                return Ok(true);
            };
            let sleep = messages.longest_sleep(links, self.watch.waited());
            drop(messages);

            if std::mem::replace(&mut self.progress, status.progress) != status.progress {
                self.watch.note_progress();
                self.next_probe = FIRST_PROBE_DELAY;
            }
            self.check(group, &status)?;
            if must_stop {
                return Ok(false);
            }
            if has_moved {
                continue;
            }
            if first.and_then(|peer| links.through_memory(peer)).is_none()
                && links.network.is_some()
            {
                pause_polling(self.watch.waited());
                continue;
            }
            let shares_processor = || {
                let peer =
                    first.and_then(|peer| group.roster.local_index(group.roster.rank_of(peer)?));
                group
                    .state
                    .shares_processor(group.roster.own_index(), peer.into_iter())
            };
            let has_rung = || doorbell.rings() != rings;
            if self.watch.waited() > FIRST_PROBE_DELAY || !spin_until(has_rung, shares_processor) {
                doorbell.sleep_while(|| !has_rung(), sleep);
            }
        }
    }

    fn check(&mut self, group: &Group, status: &Status) -> Result<(), Error> {
        let roster = &group.roster;
        if status.awaited[0] == Some(None) {
            let others = (0..roster.ranks()).filter(|&rank| rank != roster.rank);
            return self.watch.check(Goal::AnySender, others);
        }
        let peers = status.awaited.into_iter().flatten().flatten();
        let missing = peers.filter_map(|peer| roster.rank_of(peer));
        self.watch.check(Goal::Transfer, missing)
    }
}

/// The transfers of one blocking call. However the call ends, none of them outlives it.
pub struct Blocking<'g, I: AsRef<[u64]>> {
    group: &'g Arc<Group>,
    ids: I,
}

impl<'g, I: AsRef<[u64]>> Blocking<'g, I> {
    /// `post_all` gets a function that starts one transfer, and returns their numbers.
    pub fn post(
        group: &'g Arc<Group>,
        post_all: impl FnOnce(&mut dyn FnMut(Posting) -> u64) -> I,
    ) -> Self {
        let mut messages = group.world.messages();
        let ids = post_all(&mut |posting| messages.post(group.id, posting, None));
        Self { group, ids }
    }

    /// Waits until the transfers are over, or until `must_stop`.
    pub fn wait(&self, lent: &mut Lent<'_>, must_stop: impl Fn() -> bool) -> Result<(), Error> {
        TransferWait::new(Watch::new(self.group))
            .run(self.group, self.ids.as_ref(), lent, must_stop)
            .map(drop)
    }

    /// How the transfer at this place ended, if it has.
    pub fn outcome(&self, place: usize) -> Option<Outcome> {
        let mut messages = self.group.world.messages();
        match messages.matcher.find(self.ids.as_ref()[place])?.state {
            State::Over(outcome) => Some(outcome),
            State::Unmatched | State::Moving { .. } => None,
        }
    }
}

impl<I: AsRef<[u64]>> Drop for Blocking<'_, I> {
    fn drop(&mut self) {
        let mut messages = self.group.world.messages();
        for &id in self.ids.as_ref() {
            messages.matcher.remove(id);
        }
    }
}

impl Endpoint {
    /// Sends, receives or does both, and returns when that is done.
    pub fn transfer(
        &mut self,
        send: Option<Outgoing<'_>>,
        receive: Option<Incoming<'_>>,
    ) -> Result<(), Error> {
        let group = &self.group;
        group.check_usable()?;
        let describe = |role, peer, dtype, bytes| group.posting(role, Some(peer), 0, dtype, bytes);
        let postings = [
            send.map(|(to, dtype, data)| describe(Role::Send, to, dtype, data.len()))
                .transpose()?,
            receive
                .as_ref()
                .map(|(from, dtype, room)| describe(Role::Receive, *from, *dtype, room.len()))
                .transpose()?,
        ];
        // No transfer has the number zero.
        let call = Blocking::post(group, |post| {
            postings.map(|posting| posting.map_or(0, &mut *post))
        });
        let mut lent = Lent {
            send: send.map(|(.., data)| (call.ids[0], data)),
            receive: receive.map(|(.., room)| (call.ids[1], room)),
            transfers: 0,
        };
        call.wait(&mut lent, || false)?;
        let outcomes = [0, 1].map(|place| postings[place].zip(call.outcome(place)));
        drop(call);
        let mut result = Ok(());
        for (posting, outcome) in outcomes.into_iter().flatten() {
            match outcome {
                Outcome::PeerIsInCollective => return Err(self.report_mismatch(posting.call)),
                Outcome::Mismatch(other) => {
                    result = result.and(Err(self.group.mismatch(&posting, other)))
                }
                Outcome::Complete | Outcome::Asked(_) | Outcome::Admission(_) => {}
            }
        }
        result
    }
}

/// A transfer that owns its buffer, and goes on while its caller does something else.
pub struct Started {
    group: Arc<Group>,
    id: u64,
    /// That of the call that started it.
    timeout: Duration,
    wait: Mutex<Option<TransferWait>>,
}

impl Started {
    /// Gives the buffer back if the transfer cannot start.
    pub fn new(
        group: &Arc<Group>,
        posting: Posting,
        buffer: Box<dyn OwnedBuffer>,
    ) -> Result<Self, (Error, Box<dyn OwnedBuffer>)> {
        if let Err(error) = group
            .check_usable()
            .and_then(|()| group.progress.start(&group.world))
        {
            return Err((error, buffer));
        }
        let mut messages = group.world.messages();
        let id = messages.post(group.id, posting, Some(buffer));
        messages.progress(&group.world.links, &mut Lent::default());
        drop(messages);
        group.progress.wake();
        Ok(Self {
            group: group.clone(),
            id,
            timeout: group.timeout(),
            wait: Mutex::new(None),
        })
    }

    /// Waits until the transfer is over, which gives true, or until `must_stop`.
    pub fn wait(&self, must_stop: impl Fn() -> bool) -> Result<bool, Error> {
        self.group.check_owner()?;
        let mut kept = lock(&self.wait);
        let watch = || Watch::with_timeout(&self.group, self.timeout);
        let wait = kept.get_or_insert_with(|| TransferWait::new(watch()));
        let is_over = wait.run(&self.group, &[self.id], &mut Lent::default(), must_stop);
        if !matches!(is_over, Ok(false)) {
            *kept = None;
        }
        is_over.map_err(|error| error.with_timeout(self.timeout))
    }

    /// Waits, and returns the buffer with the rank at the other end or the error.
    ///
    /// # Panics
    /// In a forked child, where the buffer is behind a lock that may never open.
    pub fn finish(self) -> (Box<dyn OwnedBuffer>, Result<u32, Error>) {
        assert!(self.group.check_owner().is_ok(), "{}", Error::Forked);
        let waited = self.wait(|| false);
        let transfer = self.group.world.messages().matcher.remove(self.id);
        let transfer = transfer.expect("a transfer with a handle");
        let peer = transfer
            .posting
            .peer
            .and_then(|peer| self.group.roster.rank_of(peer));
        let result = waited.and_then(|_| match transfer.state {
            State::Over(Outcome::Mismatch(other)) => {
                Err(self.group.mismatch(&transfer.posting, other))
            }
            _ => Ok(peer.expect("a matched peer")),
        });
        (transfer.buffer.expect("an owned buffer"), result)
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        if self.group.check_owner().is_err() {
            return;
        }
        let mut messages = self.group.world.messages();
        if let Some(transfer) = messages.matcher.find(self.id) {
            transfer.is_detached = true;
            drop(messages);
            self.group.progress.wake();
        }
    }
}
