//! What `bench` runs: one rank's data for a collective, the call, and what must come out.

use shardwright_det_runtime::{Communicator, Element, Error, Operation, Partition, Reduce, oracle};

use crate::CollectiveKind;

/// The data repeats after this prime number of elements, which keeps the oracle quick.
const PERIOD: usize = 65_521;
const ROOT: u32 = 0;

pub struct Workload<T> {
    collective: CollectiveKind,
    how: Reduce,
    rank: u32,
    counts: Partition<'static>,
    /// One period of each rank's input.
    inputs: Vec<Vec<T>>,
    /// What an all-to-all sends to each rank, and receives from each.
    send_counts: Vec<usize>,
    receive_counts: Vec<usize>,
}

impl<T: Element> Workload<T> {
    pub fn new(
        world: &Communicator,
        collective: CollectiveKind,
        len: usize,
        how: Reduce,
    ) -> Result<Self, Error> {
        let (rank, ranks) = (world.rank(), world.ranks());
        let counts = Partition::even(len as u64, ranks)?;
        Ok(Self {
            collective,
            how,
            rank,
            counts,
            inputs: (0..ranks)
                .map(|rank| oracle::sample_leaf(rank.into(), len.min(PERIOD)))
                .collect(),
            send_counts: (0..ranks).map(|to| counts.count(to) as usize).collect(),
            receive_counts: vec![counts.count(rank) as usize; ranks as usize],
        })
    }

    /// Only an all-to-all cannot work in place.
    pub fn separate_output_len(&self) -> usize {
        match self.collective {
            CollectiveKind::AllToAll => self.receive_counts.iter().sum(),
            _ => 0,
        }
    }

    pub fn fill(&self, buffer: &mut [T]) {
        let input = self.inputs[self.rank as usize].iter().cycle();
        buffer
            .iter_mut()
            .zip(input)
            .for_each(|(to, from)| *to = *from);
    }

    #[inline]
    pub fn call(
        &self,
        world: &mut Communicator,
        buffer: &mut [T],
        output: &mut [T],
    ) -> Result<(), Error> {
        let Self { counts, how, .. } = *self;
        let in_place = match self.collective {
            CollectiveKind::AllReduce => return world.all_reduce(buffer, how),
            CollectiveKind::AllToAll if buffer.len().is_multiple_of(self.inputs.len()) => {
                return world.all_to_all(buffer, output);
            }
            CollectiveKind::AllToAll => {
                return world.all_to_all_v(buffer, &self.send_counts, output, &self.receive_counts);
            }
            CollectiveKind::ReduceScatter => Operation::ReduceScatter { counts, how },
            CollectiveKind::Reduce => Operation::Reduce { root: ROOT, how },
            CollectiveKind::AllGather => Operation::AllGather { counts },
            CollectiveKind::Broadcast => Operation::Broadcast { root: ROOT },
            CollectiveKind::Gather => Operation::Gather { counts, root: ROOT },
            CollectiveKind::Scatter => Operation::Scatter { counts, root: ROOT },
        };
        world.run_bytes(in_place, T::DTYPE, None, bytemuck::cast_slice_mut(buffer))
    }

    /// How many elements of this rank's result have other bits than they should, after one call.
    pub fn count_wrong(
        &self,
        world: &Communicator,
        buffer: &[T],
        output: &[T],
    ) -> Result<u64, Error> {
        let run = |rank: u32| {
            self.counts.range(rank).start as usize..self.counts.range(rank).end as usize
        };
        let own = run(self.rank);
        let senders = || (0..).zip(&self.inputs);
        let sum = || {
            oracle::reduce(
                &self.inputs,
                self.how,
                world.shape().ranks_of(0).len() as u32,
            )
        };
        let root_input = &self.inputs[ROOT as usize];
        Ok(match self.collective {
            CollectiveKind::Reduce | CollectiveKind::Gather if self.rank != ROOT => {
                differences(buffer, &self.inputs[self.rank as usize], 0)
            }
            CollectiveKind::AllReduce | CollectiveKind::Reduce => differences(buffer, &sum()?, 0),
            CollectiveKind::ReduceScatter => differences(&buffer[own.clone()], &sum()?, own.start),
            CollectiveKind::Broadcast => differences(buffer, root_input, 0),
            CollectiveKind::Scatter => differences(&buffer[own.clone()], root_input, own.start),
            CollectiveKind::AllGather | CollectiveKind::Gather => senders()
                .map(|(from, input)| differences(&buffer[run(from)], input, run(from).start))
                .sum(),
            CollectiveKind::AllToAll => {
                let from = |rank: u32| &output[rank as usize * own.len()..][..own.len()];
                senders()
                    .map(|(rank, input)| differences(from(rank), input, own.start))
                    .sum()
            }
        })
    }

    /// The share of the buffer that crosses the busiest link, by the convention of NCCL's benchmarks.
    pub fn bus_factor(&self) -> f64 {
        let others = 1.0 - 1.0 / self.inputs.len() as f64;
        match self.collective {
            CollectiveKind::AllReduce => 2.0 * others,
            CollectiveKind::Reduce | CollectiveKind::Broadcast => others.ceil(),
            CollectiveKind::ReduceScatter
            | CollectiveKind::AllGather
            | CollectiveKind::AllToAll
            | CollectiveKind::Gather
            | CollectiveKind::Scatter => others,
        }
    }
}

/// Compares `found` with the endless repetition of `period`, from its element `start` on.
fn differences<T: Element>(found: &[T], period: &[T], start: usize) -> u64 {
    let differs = |&(index, element): &(usize, &T)| {
        bytemuck::bytes_of(element) != bytemuck::bytes_of(&period[index % PERIOD])
    };
    (start..).zip(found).filter(differs).count() as u64
}
