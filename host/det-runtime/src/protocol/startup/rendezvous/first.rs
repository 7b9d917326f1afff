//! The first rank's side of the rendezvous.

use std::time::{Duration, Instant};

use super::message::{Greeting, LINGER, Message, Refusal, receive, send};
use crate::Error;
use crate::local::Machine;
use crate::local::shm::{Listener, Socket};
use crate::options::{Deadline, POLL_INTERVAL};
use crate::protocol::startup::{JobName, Waiting};

/// A death must be reported within a second, also by the rank that stays to tell latecomers.
const LINGER_AFTER_DEATH: Duration = Duration::from_millis(500);
/// If one rank was waiting before another's process had even started, it may be left over from an
/// earlier launch. The start is put off this long, for the rightful holder of its rank to turn up.
const DUPLICATE_RANK_WAIT: Duration = Duration::from_millis(1500);

struct Guest {
    socket: Socket,
    greeting: Option<Greeting>,
    is_ready: bool,
    was_refused: bool,
}

struct Gathering<'a> {
    job: JobName<'a>,
    ranks: &'a [u32],
    own: Greeting,
    machine: Result<Machine, Error>,
    guests: Vec<Guest>,
    /// For each place, the process that has claimed it.
    claims: Vec<Option<u32>>,
    /// The earliest deadline of any rank.
    end: Instant,
    refusal: Option<Refusal>,
}

/// Makes the job's memory, and returns it once all other ranks have joined it.
pub fn gather(
    listener: Listener,
    job: JobName<'_>,
    ranks: &[u32],
    own: Greeting,
    deadline: &mut Deadline,
) -> Result<Machine, Error> {
    let mut gathering = Gathering {
        job,
        ranks,
        own,
        machine: Machine::create_shared(ranks.len(), own.settings.scratch_bytes),
        guests: Vec::new(),
        claims: (0..ranks.len())
            .map(|place| (place == 0).then_some(own.process))
            .collect(),
        end: Instant::now() + deadline.remaining(),
        refusal: None,
    };
    if let Err(error) = &gathering.machine {
        gathering.refuse(Refusal::because_of(error, ranks[0]));
    }
    let mut complete_since = None;
    loop {
        gathering.spread_refusal(deadline)?;
        let is_late = Instant::now() >= gathering.end;
        if gathering.refusal.is_some() {
            if is_late || gathering.claims.iter().all(Option::is_some) {
                break;
            }
        } else if let Some(missing) = gathering.first_missing() {
            if is_late {
                gathering.refuse(Refusal::Late(missing));
                continue;
            }
        } else {
            let waited = complete_since.get_or_insert_with(Instant::now).elapsed();
            if is_late || waited >= DUPLICATE_RANK_WAIT || !gathering.may_hold_a_leftover() {
                break;
            }
        }
        if deadline.is_interrupted() {
            return Err(Error::Interrupted);
        }
        if gathering.refusal.is_none()
            && let Err(error) = (job.check)(Waiting::ForOthers)
        {
            gathering.refuse(Refusal::because_of(&error, ranks[0]));
            gathering.machine = Err(error);
        }
        let (readable, newcomer) = listener.wait(
            gathering.guests.iter().map(|guest| &guest.socket),
            POLL_INTERVAL,
        )?;
        for place in (0..readable.len()).rev().filter(|&place| readable[place]) {
            gathering.hear(place, deadline)?;
        }
        let newcomer = newcomer.map(|socket| Guest {
            socket,
            greeting: None,
            is_ready: false,
            was_refused: false,
        });
        gathering.guests.extend(newcomer);
    }
    // The name is free again before anyone can go on to start another job under it.
    drop(listener);
    let machine = gathering.machine?;
    if let Some(refusal) = gathering.refusal {
        return Err(refusal.into_error(deadline));
    }
    for guest in gathering.guests.iter().filter(|guest| guest.is_ready) {
        send(&guest.socket, &Message::Start, &[], deadline)?;
    }
    Ok(machine)
}

impl Gathering<'_> {
    fn refuse(&mut self, refusal: Refusal) {
        let linger = if matches!(refusal, Refusal::Gone(_)) {
            LINGER_AFTER_DEATH
        } else {
            LINGER
        };
        self.end = self.end.min(Instant::now() + linger);
        self.refusal.get_or_insert(refusal);
    }

    fn spread_refusal(&mut self, deadline: &mut Deadline) -> Result<(), Error> {
        let Some(refusal) = &self.refusal else {
            return Ok(());
        };
        for guest in self.guests.iter_mut().filter(|guest| !guest.was_refused) {
            guest.was_refused = true;
            let message = Message::Refusal(refusal.clone());
            send(&guest.socket, &message, &[], deadline)?;
        }
        Ok(())
    }

    fn greetings(&self) -> impl Iterator<Item = &Greeting> + Clone {
        self.guests
            .iter()
            .filter_map(|guest| guest.greeting.as_ref())
    }

    /// A rank that has not come or is not ready.
    fn first_missing(&self) -> Option<u32> {
        let absent = self.claims.iter().position(Option::is_none);
        let unready = || {
            self.guests
                .iter()
                .filter(|guest| !guest.is_ready)
                .find_map(|guest| guest.greeting)
        };
        absent
            .or_else(|| Some(unready()?.index))
            .map(|place| self.ranks[place])
    }

    fn may_hold_a_leftover(&self) -> bool {
        let times = self
            .greetings()
            .chain([&self.own])
            .map(|greeting| greeting.times);
        let first_wait = times.clone().map(|times| times.now).min();
        let last_start = times.map(|times| times.started).max();
        // The system only knows a process's start to a hundredth of a second, and rounds it down.
        self.job.may_be_reused
            && first_wait.map(|first| first + Duration::from_millis(30)) < last_start
    }

    fn hear(&mut self, place: usize, deadline: &mut Deadline) -> Result<(), Error> {
        let guest = &mut self.guests[place];
        match (receive(&guest.socket)?.0, guest.greeting) {
            (Some(Message::Greeting(greeting)), None) => {
                guest.greeting = Some(greeting);
                self.end = self.end.min(Instant::now() + greeting.remaining_timeout);
                if let Err(why) = self.admit(&greeting) {
                    self.refuse(Refusal::Setup(why));
                }
                if let (Ok(machine), None) = (&self.machine, &self.refusal) {
                    let socket = &self.guests[place].socket;
                    send(socket, &Message::Welcome, &machine.descriptors(), deadline)?;
                }
            }
            (Some(Message::Ready), Some(_)) => guest.is_ready = true,
            (Some(Message::Refusal(refusal)), _) => self.refuse(refusal),
            (_, greeting) => {
                self.guests.swap_remove(place);
                if let Some(greeting) = greeting.filter(|_| self.refusal.is_none()) {
                    self.refuse(Refusal::Gone(self.ranks[greeting.index]));
                }
            }
        }
        Ok(())
    }

    /// Gives the sender of `greeting` its place, or says why it cannot have it.
    fn admit(&mut self, greeting: &Greeting) -> Result<(), String> {
        let rank = self
            .ranks
            .get(greeting.index)
            .copied()
            .unwrap_or(greeting.index as u32);
        let rival = self
            .claims
            .get_mut(greeting.index)
            .and_then(|claim| claim.replace(greeting.process));
        let (ours, theirs) = (self.own.settings, greeting.settings);
        if ours != theirs {
            return Err(format!(
                "ranks differ in their shape, scratch or version: rank {} has {} ranks on {} servers and {} bytes of \
                 scratch, and rank {rank} has {} on {} and {}",
                self.ranks[0],
                ours.ranks,
                ours.servers,
                ours.scratch_bytes,
                theirs.ranks,
                theirs.servers,
                theirs.scratch_bytes
            ));
        }
        let Some(rival) = rival else { return Ok(()) };
        let job: String = self.job.text.chars().take(80).collect();
        Err(format!(
            "two processes of job {job:?} claim to be rank {rank}: {rival} and {}; \
             one may be left over from an earlier launch",
            greeting.process
        ))
    }
}
