//! Leaves that are dealt round robin and summed shard by shard, as FSDP needs.
//!
//! In each round the ranks hold consecutive leaves. An all-to-all gives every rank its shard of each
//! of them, and it pushes those in order. So it computes the whole canonical tree, on its shard alone.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use shardwright_det_pipeline::Collective;

use crate::execute::Request;
use crate::local::zeroed;
use crate::protocol::{Description, Kind};
use crate::{Accumulator, Communicator, Element, Error, Order, Partition, Reduce};

/// Shards are exchanged in windows that together take about this much, so that a rank never holds
/// all that it receives in a round, and adds it while it is cached.
const EXCHANGE_BYTES: usize = 512 << 10;
const SHORTEST_WINDOW_BYTES: usize = 4 << 10;

/// One rank's shard of a sum whose leaves are dealt round robin: of `n` ranks, rank `r` computes
/// leaves `r`, `r + n` and so on. It keeps O(log leaves) shards, and no whole leaf. The bits are those
/// of the canonical order.
///
/// [`Communicator::round_robin`] makes one.
#[derive(Debug)]
pub struct RoundRobin<T> {
    rank: u32,
    leaves: u64,
    how: Reduce,
    /// Where each rank's shard ends.
    shard_ends: Vec<u64>,
    next_round: u64,
    window_len: usize,
    /// One for each window of the longest shard; those past the end of ours are empty.
    sums: Vec<Accumulator<T>>,
    /// One window for each rank.
    outgoing: Vec<T>,
    incoming: Vec<T>,
}

/// The elements of `shard` in its window number `index`.
fn window(shard: Range<u64>, index: usize, window_len: usize) -> Range<usize> {
    let end = shard.end as usize;
    let start = (shard.start as usize + index * window_len).min(end);
    start..(start + window_len).min(end)
}

impl<T: Element> RoundRobin<T> {
    fn ranks(&self) -> u64 {
        self.shard_ends.len() as u64
    }

    fn shards(&self) -> Result<Partition<'_>, Error> {
        Ok(Partition::from_ends(&self.shard_ends)?)
    }

    fn round_count(&self) -> u64 {
        self.leaves.div_ceil(self.ranks())
    }

    /// For each round, the leaf that this rank computes. In the last, some ranks may have none.
    pub fn rounds(&self) -> impl Iterator<Item = Option<u64>> + use<T> {
        let Self { rank, leaves, .. } = *self;
        let ranks = self.ranks();
        (0..self.round_count())
            .map(move |round| Some(round * ranks + u64::from(rank)).filter(|&leaf| leaf < leaves))
    }

    /// Writes this rank's shard of the result, and starts afresh. Only the caller takes part.
    ///
    /// # Errors
    /// A round is missing, or `shard` has the wrong length. Nothing has changed then.
    pub fn finish(&mut self, shard: &mut [T]) -> Result<(), Error> {
        let rounds = self.next_round as usize;
        Error::check_length("run of rounds", rounds, self.round_count())?;
        Error::check_length("shard", shard.len(), self.shards()?.count(self.rank))?;
        for (sum, target) in self.sums.iter().zip(shard.chunks_mut(self.window_len)) {
            sum.finish_alone(target)?;
        }
        self.clear();
        Ok(())
    }

    /// Forgets the rounds so far. All ranks must do so, or none.
    pub fn clear(&mut self) {
        self.next_round = 0;
        self.sums.iter_mut().for_each(Accumulator::clear);
    }

    /// The leaf that this rank brings to the next round, once it is known to be what that needs.
    fn checked<'l>(
        &self,
        world: &Communicator,
        leaf: Option<&'l [T]>,
    ) -> Result<Option<&'l [T]>, Error> {
        if (self.rank, self.ranks()) != (world.rank(), world.ranks().into()) {
            return Err(Error::Setup(
                "the round-robin sum was made for another rank".into(),
            ));
        }
        match self.rounds().nth(self.next_round as usize) {
            None => Err(Error::Length {
                what: "run of rounds",
                given: self.next_round + 1,
                needed: self.round_count(),
            }),
            Some(None) => Ok(None),
            Some(Some(number)) => {
                let leaf = leaf.ok_or_else(|| {
                    Error::Setup(format!("rank {} must bring leaf {number}", self.rank))
                })?;
                Error::check_length("leaf", leaf.len(), self.shards()?.total())?;
                Ok(Some(leaf))
            }
        }
    }
}

impl Communicator {
    /// A sum of so many `leaves`, dealt round robin, of which this rank gets its run of `counts`.
    /// Only the caller takes part in this call.
    ///
    #[doc = example!(on 3 ranks)]
    /// let shards = Partition::even(6, 3)?;
    /// let mut sum = world.round_robin(8, shards, Op::Mean)?;
    /// for micro_batch in sum.rounds() {
    ///     let gradient = micro_batch.map(|number| [number as f32; 6]);
    ///     world.reduce_round(&mut sum, gradient.as_ref().map(|gradient| &gradient[..]))?;
    /// }
    /// let mut shard = [0.0; 2];
    /// sum.finish(&mut shard)?;
    /// assert_eq!(shard, [3.5; 2]);
    #[doc = example!(end)]
    ///
    /// # Errors
    /// There is no leaf, `counts` is for another number of ranks, the type has no such reduction,
    /// the order is not the canonical one, or there is too little memory.
    pub fn round_robin<T: Element>(
        &self,
        leaves: u64,
        counts: Partition<'_>,
        how: impl Into<Reduce>,
    ) -> Result<RoundRobin<T>, Error> {
        let how = how.into();
        let ranks = self.ranks();
        Error::check_length("list of counts", counts.parts() as usize, ranks.into())?;
        if how.order != Order::Canonical {
            return Err(Error::Setup(format!(
                "leaves that are dealt round robin have no {} order",
                how.order
            )));
        }
        // Taking the room first refuses a shard that no memory could hold before it is cut up.
        let longest = (0..ranks).map(|rank| counts.count(rank)).max().unwrap_or(0);
        let longest = zeroed::<T>(longest)?.len().max(1);
        let window_bytes = (EXCHANGE_BYTES / ranks as usize).max(SHORTEST_WINDOW_BYTES);
        let window_len = longest.min(window_bytes / size_of::<T>());
        let all_leaves = Partition::even(leaves, 1)?;
        let sum = |index| {
            let len = window(counts.range(self.rank()), index, window_len).len();
            Accumulator::new(all_leaves, 0, len, how, self.group().options().simd)
        };
        let exchange_len = window_len as u64 * u64::from(ranks);
        Ok(RoundRobin {
            rank: self.rank(),
            leaves,
            how,
            shard_ends: counts.ends().collect(),
            next_round: 0,
            window_len,
            sums: (0..longest.div_ceil(window_len))
                .map(sum)
                .collect::<Result<_, _>>()?,
            outgoing: zeroed(exchange_len)?,
            incoming: zeroed(exchange_len)?,
        })
    }

    /// Adds the next round to `sum`. `leaf` is this rank's whole leaf of that round; a rank that has
    /// none may give `None`, and what else it gives is ignored.
    ///
    /// # Errors
    /// As for any call. Also, the leaf is missing or has the wrong length, or all rounds are in.
    pub fn reduce_round<T: Element>(
        &mut self,
        sum: &mut RoundRobin<T>,
        leaf: Option<&[T]>,
    ) -> Result<(), Error> {
        let leaf = sum
            .checked(self, leaf)
            .map_err(|why| self.executor.endpoint.refuse(why))?;
        let senders = sum.ranks().min(sum.leaves - sum.next_round * sum.ranks());
        let window_len = sum.window_len;
        let (outgoing, incoming) = (&mut sum.outgoing, &mut sum.incoming);
        let shards = Partition::from_ends(&sum.shard_ends)?;
        let round = Description {
            how: sum.how,
            leaves_or_tag: sum.leaves as u32,
            lists: sum.next_round,
            ..Description::new(Kind::Round, T::DTYPE.into(), shards.total())
        };
        let counts = Partition::even(outgoing.len() as u64, self.ranks())?;
        let request = Request::moving(Collective::AllToAll, counts, T::DTYPE.into())?;
        let request = request.within(round, Some(shards));
        for (index, accumulator) in sum.sums.iter_mut().enumerate() {
            for (rank, room) in (0..).zip(outgoing.chunks_mut(window_len)) {
                let elements = window(shards.range(rank), index, window_len);
                if let Some(leaf) = leaf {
                    room[..elements.len()].copy_from_slice(&leaf[elements]);
                }
            }
            let (input, output) = (cast_slice(outgoing), cast_slice_mut(incoming));
            self.executor.run(Ok(request), Some(input), output)?;
            for received in incoming.chunks(window_len).take(senders as usize) {
                accumulator.push(&received[..accumulator.elements])?;
            }
        }
        sum.next_round += 1;
        Ok(())
    }
}
