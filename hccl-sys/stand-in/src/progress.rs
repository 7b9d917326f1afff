//! Running queued work, which happens only while some thread waits.

use std::ops::Range;
use std::time::{Duration, Instant};

use shardwright_det_pipeline::{Reduction, arithmetic};

use crate::chip::saturate;
use crate::state::{CHANGED, Locked, State};
use crate::status::{DEVICE, Outcome, Status, refuse};
use crate::work::{Call, Pattern, Seat, Transfers, Work};

/// What a staging buffer holds where nothing was received.
const STALE_BYTE: u8 = 0x5a;

impl State {
    /// Runs one operation, or one transfer, on any stream that can go on.
    fn step(&mut self, handles: &[usize]) -> bool {
        // A step of Knuth's linear congruential generator.
        self.random = self
            .random
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1_442_695_040_888_963_407);
        let start = (self.random >> 33) as usize;
        (0..handles.len()).any(|offset| self.advance(handles[(start + offset) % handles.len()]))
    }

    fn advance(&mut self, handle: usize) -> bool {
        let Some(work) = self.streams[&handle].queue.front() else {
            return false;
        };
        if matches!(*work, Work::Wait { stream, number } if !self.has_reached(stream, number)) {
            return false;
        }
        match work.clone() {
            Work::Copy { source, target } => {
                let bytes = self.read(&source);
                self.write(target, &bytes);
            }
            Work::Fill { target, byte } => self.write(target.start, &vec![byte; target.len()]),
            Work::Reduce {
                source,
                target,
                reduction,
            } => self.reduce(handle, &source, &target, reduction),
            Work::Transfers(transfers) if !transfers.is_done() => {
                return self.deliver(handle, &transfers);
            }
            Work::AllToAllV { seat, .. } => return self.all_to_all_v(seat),
            Work::Collective { seat, call, .. } => return self.collective(seat, call),
            Work::Wait { .. } | Work::Transfers(_) => {}
        }
        self.finish(handle);
        true
    }

    /// The stream carries on after a failed addition, and only remembers it.
    fn reduce(
        &mut self,
        handle: usize,
        source: &Range<usize>,
        target: &Range<usize>,
        reduction: Reduction,
    ) {
        let number =
            (self.streams[&handle].device == 0).then(|| self.count("additions of device 0"));
        if number.is_some() && number.as_ref() == self.options.get("fail addition") {
            self.streams.get_mut(&handle).unwrap().has_failed = true;
            return;
        }
        *self.counts.entry("bytes added".into()).or_default() += target.len() as u64;
        let mut sum = self.read(target);
        arithmetic::combine(reduction, &mut sum, &self.read(source));
        if self.saturates() || self.option("hidden saturation") {
            saturate(reduction.dtype(), &mut sum);
        }
        if self.option("wrong sums") {
            sum[0] ^= 1;
        }
        self.write(target.start, &sum);
    }

    /// Delivers the send that `ours`, on stream `handle`, has under way, if its peer is ready for it.
    fn deliver(&mut self, handle: usize, ours: &Transfers) -> bool {
        let Some(send) = ours.send() else {
            return false;
        };
        let peer = Seat {
            rank: send.peer,
            ..ours.seat
        };
        let Some((other, Work::Transfers(theirs))) = self.front(peer) else {
            return false;
        };
        let Some(receive) = theirs
            .receive()
            .filter(|receive| receive.peer == ours.seat.rank)
            .cloned()
        else {
            return false;
        };
        if (send.bytes.len(), send.dtype, ours.is_batch)
            == (receive.bytes.len(), receive.dtype, theirs.is_batch)
        {
            let bytes = self.read(&send.bytes);
            self.write(receive.bytes.start, &bytes);
        } else {
            self.violations.push(format!(
                "mismatch: rank {} sends what rank {} does not expect",
                ours.seat.rank, send.peer
            ));
        }
        self.first_transfers(handle).sends.pop_front();
        self.first_transfers(other).receives.pop_front();
        true
    }

    fn first_transfers(&mut self, handle: usize) -> &mut Transfers {
        match self
            .streams
            .get_mut(&handle)
            .and_then(|stream| stream.queue.front_mut())
        {
            Some(Work::Transfers(transfers)) => transfers,
            _ => unreachable!("they were just found there"),
        }
    }

    fn finish(&mut self, handle: usize) {
        let stream = self.streams.get_mut(&handle).unwrap();
        stream.queue.pop_front();
        stream.done += 1;
    }

    /// The stream on which a rank's operation of this communicator is first, and that operation.
    fn front(&self, seat: Seat) -> Option<(usize, &Work)> {
        let comm = self.comms.get(self.seats.get(&(seat.group, seat.rank))?)?;
        comm.streams
            .iter()
            .find_map(|handle| match self.streams.get(handle)?.queue.front()? {
                work @ (Work::Transfers(Transfers { seat: found, .. })
                | Work::AllToAllV { seat: found, .. }
                | Work::Collective { seat: found, .. })
                    if *found == seat =>
                {
                    Some((*handle, work))
                }
                _ => None,
            })
    }

    fn all_to_all_v(&mut self, seat: Seat) -> bool {
        let parts = (0..seat.ranks).map(|rank| match self.front(Seat { rank, ..seat })? {
            (
                handle,
                Work::AllToAllV {
                    sends,
                    receives,
                    span,
                    ..
                },
            ) => Some((handle, sends.clone(), receives.clone(), span.clone())),
            _ => None,
        });
        let Some(parts) = parts.collect::<Option<Vec<_>>>() else {
            return false;
        };
        for (to, (handle, _, receives, span)) in parts.iter().enumerate() {
            self.write(span.start, &vec![STALE_BYTE; span.len()]);
            for (from, (_, sends, ..)) in parts.iter().enumerate() {
                if sends[to].len() == receives[from].len() {
                    let bytes = self.read(&sends[to]);
                    self.write(receives[from].start, &bytes);
                } else {
                    self.violations.push(format!(
                        "mismatch: rank {from} sends what rank {to} does not expect"
                    ));
                }
            }
            self.finish(*handle);
        }
        true
    }

    /// Sums go from rank 0 up, which is none of our orders.
    fn collective(&mut self, seat: Seat, call: Call) -> bool {
        let parts = (0..seat.ranks).map(|rank| match self.front(Seat { rank, ..seat })? {
            (
                handle,
                Work::Collective {
                    call: theirs,
                    source,
                    target,
                    ..
                },
            ) if *theirs == call => Some((handle, source.clone(), target.clone())),
            _ => None,
        });
        let Some(parts) = parts.collect::<Option<Vec<_>>>() else {
            return false;
        };
        let inputs: Vec<_> = parts
            .iter()
            .map(|(_, source, _)| self.read(source))
            .collect();
        let mut whole = inputs[0].clone();
        match call.pattern {
            Pattern::AllReduce(how) | Pattern::ReduceScatter(how) => {
                inputs[1..]
                    .iter()
                    .for_each(|input| arithmetic::combine(how, &mut whole, input));
            }
            Pattern::Broadcast(root) => whole.clone_from(&inputs[root as usize]),
            Pattern::AllGather => whole = inputs.concat(),
        }
        for (rank, (handle, _, target)) in parts.into_iter().enumerate() {
            let output = match call.pattern {
                Pattern::ReduceScatter(_) => &whole[rank * call.size..],
                _ => &whole,
            };
            self.write(target.start, &output[..target.len()]);
            self.finish(handle);
        }
        true
    }

    /// What the ranks on this thread's device are waiting for.
    fn blockers(&self) -> String {
        let here = DEVICE.get();
        let fronts = self
            .streams
            .values()
            .filter(|stream| Some(stream.device) == here)
            .filter_map(|stream| stream.queue.front());
        let lines = fronts.filter_map(|work| match work {
            Work::Transfers(transfers) => transfers.blocker(),
            Work::AllToAllV { seat, .. } => Some(format!(
                "rank {} waits for all to call an all-to-all",
                seat.rank
            )),
            Work::Collective { seat, call, .. } => {
                Some(format!("rank {} waits for all to call {call:?}", seat.rank))
            }
            _ => None,
        });
        lines.collect::<Vec<_>>().join("; ")
    }
}

/// Runs work until `is_done`. It fails after `limit`, or at once when all threads wait and nothing can run.
pub fn wait(
    mut state: Locked,
    limit: Option<Duration>,
    timeout: impl Status,
    is_done: impl Fn(&State) -> bool,
) -> Outcome<Locked> {
    let started = Instant::now();
    let standstills = state.standstills;
    let mut seen = None;
    while state.standstills == standstills {
        let busy: Vec<usize> = state
            .streams
            .iter()
            .filter(|(_, stream)| !stream.queue.is_empty())
            .map(|(&handle, _)| handle)
            .collect();
        let mut has_run = false;
        while !is_done(&state) && state.step(&busy) {
            has_run = true;
        }
        if has_run {
            state.changed();
        }
        if is_done(&state) {
            return Ok(state);
        }
        if seen.replace(state.epoch) != Some(state.epoch) {
            state.stuck += 1;
        }
        let is_standstill = Some(state.stuck) == state.threads;
        if is_standstill || limit.is_some_and(|limit| started.elapsed() > limit) {
            state.standstills += u64::from(is_standstill);
            state.changed();
            break;
        }
        // Queuing wakes nobody, so look again now and then.
        state = CHANGED
            .wait_timeout(state, Duration::from_millis(50))
            .unwrap()
            .0;
    }
    let why = state.blockers();
    if limit.is_none() {
        state
            .violations
            .push(format!("a wait without a timeout hangs: {why}"));
    }
    Err(refuse(timeout, why))
}
