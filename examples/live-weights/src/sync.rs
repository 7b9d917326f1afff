//! Moves shards between layouts, in messages of a bounded size.

use std::ops::Range;

use shardwright_det_runtime::Communicator;
use shardwright_reshard_math::{ElementSize, Plan, Run, Transfer};

/// One tensor on one rank: its plan, the shard that the rank has, and room for the one it gets.
pub struct Weight<'a> {
    pub plan: Plan<'a>,
    pub element: ElementSize,
    pub source: &'a [u8],
    pub target: &'a mut [u8],
}

/// What one rank sent.
#[derive(Default)]
pub struct Sent {
    pub bytes: usize,
    pub largest_message: usize,
}

/// Fills every target. Small transfers share a bucket and large ones span several, so the only
/// memory beyond the shards is two buckets.
pub fn sync(
    world: &mut Communicator,
    weights: &mut [Weight<'_>],
    bucket_bytes: usize,
) -> anyhow::Result<Sent> {
    let (rank, ranks) = (world.rank(), world.ranks());
    let (mut sends, mut receives) = (Vec::new(), Vec::new());
    for (index, weight) in weights.iter().enumerate() {
        let with_runs = |transfer: Transfer| {
            anyhow::Ok((
                transfer.from,
                transfer.to,
                index,
                transfer.runs(weight.element)?,
            ))
        };
        // A rank that is not in a layout has no transfer on that side.
        for transfer in weight.plan.sends(rank).into_iter().flatten() {
            sends.push(with_runs(transfer)?);
        }
        for transfer in weight.plan.receives(rank).into_iter().flatten() {
            receives.push(with_runs(transfer)?);
        }
    }
    for (_, _, index, runs) in receives.iter().filter(|transfer| transfer.0 == rank) {
        let Weight { source, target, .. } = &mut weights[*index];
        runs.clone().copy(source, target)?;
    }

    let (mut outgoing, mut incoming, mut sent) = (Vec::new(), Vec::new(), Sent::default());
    // Each round is a ring, so every rank's partner is in the same round.
    for shift in 1..ranks {
        let (to, from) = ((rank + shift) % ranks, (rank + ranks - shift) % ranks);
        let leaving = sends.iter().filter(|transfer| transfer.1 == to);
        let mut leaving = Buckets::new(leaving.flat_map(|(.., index, runs)| {
            runs.clone().map(|run| (*index, bytes(run.source, run)))
        }));
        let arriving = receives.iter().filter(|transfer| transfer.0 == from);
        let mut arriving = Buckets::new(arriving.flat_map(|(.., index, runs)| {
            runs.clone().map(|run| (*index, bytes(run.target, run)))
        }));
        loop {
            outgoing.clear();
            for (index, bytes) in leaving.next(bucket_bytes) {
                outgoing.extend_from_slice(&weights[index].source[bytes]);
            }
            let places = arriving.next(bucket_bytes);
            incoming.resize(places.iter().map(|(_, bytes)| bytes.len()).sum(), 0);
            match (outgoing.is_empty(), incoming.is_empty()) {
                (true, true) => break,
                (false, true) => world.send(&outgoing, to)?,
                (true, false) => world.receive(&mut incoming, from)?,
                (false, false) => world.send_receive(&outgoing, to, &mut incoming, from)?,
            }
            let mut rest = incoming.as_slice();
            for (index, bytes) in places {
                let piece;
                (piece, rest) = rest.split_at(bytes.len());
                weights[index].target[bytes].copy_from_slice(piece);
            }
            sent = Sent {
                bytes: sent.bytes + outgoing.len(),
                largest_message: sent.largest_message.max(outgoing.len()),
            };
        }
    }
    Ok(sent)
}

fn bytes(start: u64, run: Run) -> Range<usize> {
    start as usize..(start + run.len) as usize
}

/// A weight's index, and some bytes of its shard.
type Piece = (usize, Range<usize>);

/// Cuts a stream of pieces into buckets. Both ends of a pair cut theirs at the same places.
struct Buckets<I: Iterator<Item = Piece>>(std::iter::Peekable<I>);

impl<I: Iterator<Item = Piece>> Buckets<I> {
    fn new(pieces: I) -> Self {
        Self(pieces.peekable())
    }

    fn next(&mut self, mut room: usize) -> Vec<Piece> {
        let mut bucket = Vec::new();
        while let Some((index, bytes)) = self.0.peek_mut().filter(|_| room > 0) {
            let taken = room.min(bytes.len());
            bucket.push((*index, bytes.start..bytes.start + taken));
            (bytes.start, room) = (bytes.start + taken, room - taken);
            self.0.next_if(|(_, rest)| rest.is_empty());
        }
        bucket
    }
}
