//! Send and receive on a board.
//!
//! A sender puts numbered pieces in its own outbox, and the receiver takes them. The first piece
//! only describes the message; the receiver answers with its own description, so both see a
//! mismatch. Release stores of the two counters hand a slot over, each way.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use super::board::{Apart, Board};
use super::fault::Fault;
use super::{Incoming, Neighbours, Outgoing};
use crate::Call;

const SLOT_BYTES: usize = 128 << 10;

/// The counter of posted pieces shares its word with the receiver's seat, to be read at once.
const SEAT_BITS: u32 = 12;
const _: () = assert!(super::board::MAX_RANKS <= 1 << SEAT_BITS);

#[repr(C)]
pub struct Outbox {
    posted: Apart<AtomicU64>,
    offer: UnsafeCell<Call>,
    taken: Apart<AtomicU64>,
    answer: UnsafeCell<Call>,
    slots: Apart<[UnsafeCell<[u8; SLOT_BYTES]>; 2]>,
}

impl Outbox {
    fn slot(&self, piece: u64) -> *mut u8 {
        self.slots.0[piece as usize % 2].get().cast()
    }
}

struct Sender<'a> {
    outbox: &'a Outbox,
    to: usize,
    call: Call,
    rest: &'a [u8],
    posted: u64,
    answer: Option<Call>,
}

impl<'a> Sender<'a> {
    fn offer(outbox: &'a Outbox, to: usize, call: Call, rest: &'a [u8]) -> Self {
        // SAFETY: all earlier pieces were taken, so nobody reads the offer.
        unsafe { outbox.offer.get().write(call) };
        let mut sender = Self {
            outbox,
            to,
            call,
            rest,
            posted: outbox.posted.0.load(Relaxed) >> SEAT_BITS,
            answer: None,
        };
        sender.post();
        sender
    }

    fn post(&mut self) {
        self.posted += 1;
        self.outbox
            .posted
            .0
            .store(self.posted << SEAT_BITS | self.to as u64, Release);
    }

    fn can_advance(&self) -> bool {
        let is_streaming = self.answer.is_some() && !self.rest.is_empty();
        self.posted - self.outbox.taken.0.load(Acquire) <= is_streaming.into()
    }

    /// Takes one step, and returns the answer when the receiver has everything.
    fn advance(&mut self) -> Option<Call> {
        if self.answer.is_none() {
            // SAFETY: the receiver wrote it before it took the offer.
            self.answer = Some(unsafe { self.outbox.answer.get().read() });
        }
        if self.answer != Some(self.call) || self.rest.is_empty() {
            return self.answer;
        }
        let piece;
        (piece, self.rest) = self.rest.split_at(self.rest.len().min(SLOT_BYTES));
        // SAFETY: at most one piece is still to be taken, and it is in the other slot.
        unsafe {
            self.outbox
                .slot(self.posted + 1)
                .copy_from_nonoverlapping(piece.as_ptr(), piece.len())
        };
        self.post();
        None
    }
}

struct Receiver<'a> {
    outbox: &'a Outbox,
    from: usize,
    me: usize,
    call: Call,
    rest: &'a mut [u8],
    offer: Option<Call>,
}

impl Receiver<'_> {
    fn can_advance(&self) -> bool {
        let posted = self.outbox.posted.0.load(Acquire);
        posted % (1 << SEAT_BITS) == self.me as u64
            && posted >> SEAT_BITS > self.outbox.taken.0.load(Acquire)
    }

    /// Takes one piece, and returns the offer after the last.
    fn advance(&mut self) -> Option<Call> {
        let piece = self.outbox.taken.0.load(Relaxed) + 1;
        // SAFETY: the piece is posted for us, and the sender leaves it alone until it is taken.
        unsafe {
            if self.offer.is_none() {
                self.offer = Some(self.outbox.offer.get().read());
                self.outbox.answer.get().write(self.call);
            } else {
                let (len, rest) = (
                    self.rest.len().min(SLOT_BYTES),
                    std::mem::take(&mut self.rest),
                );
                rest.as_mut_ptr()
                    .copy_from_nonoverlapping(self.outbox.slot(piece), len);
                self.rest = &mut rest[len..];
            }
        }
        self.outbox.taken.0.store(piece, Release);
        self.offer
            .filter(|&offer| offer != self.call || self.rest.is_empty())
    }
}

impl Board {
    /// Moves both messages, and returns how the other ends described them.
    pub fn transfer(
        &self,
        neighbours: &Neighbours,
        send: Option<Outgoing<'_>>,
        receive: Option<Incoming<'_>>,
    ) -> Result<[Call; 2], Fault> {
        let mut sender = send.map(|(to, call, data)| {
            Sender::offer(&self.seat(self.me).outbox, self.seat_of(to), call, data)
        });
        let mut receiver = receive.map(|(from, call, rest)| {
            let from = self.seat_of(from);
            Receiver {
                outbox: &self.seat(from).outbox,
                from,
                me: self.me,
                call,
                rest,
                offer: None,
            }
        });
        let mut other_ends = [Call::REFUSED; 2];
        loop {
            fence(SeqCst);
            self.bell().ring();
            let peers = [
                receiver.as_ref().map(|receiver| receiver.from),
                sender.as_ref().map(|sender| sender.to),
            ];
            if peers == [None; 2] {
                return Ok(other_ends);
            }
            let ready = || {
                (
                    sender.as_ref().is_some_and(Sender::can_advance),
                    receiver.as_ref().is_some_and(Receiver::can_advance),
                )
            };
            if ready() == (false, false) {
                self.wait(neighbours, || {
                    if ready() == (false, false) {
                        peers
                    } else {
                        [None; 2]
                    }
                    .into_iter()
                    .flatten()
                })?;
            }
            let (can_send, can_receive) = ready();
            if let Some(answer) = sender
                .as_mut()
                .filter(|_| can_send)
                .and_then(Sender::advance)
            {
                (other_ends[0], sender) = (answer, None);
            }
            if let Some(offer) = receiver
                .as_mut()
                .filter(|_| can_receive)
                .and_then(Receiver::advance)
            {
                (other_ends[1], receiver) = (offer, None);
            }
        }
    }
}
