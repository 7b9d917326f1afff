//! Two ways to average the gradients of a step's micro-batches: ours, and the usual one.

use anyhow::Result;
use shardwright_det_runtime::{Accumulator, Communicator, Op, Partition};

/// A step always has this many micro-batches, however many ranks share them.
pub const LEAVES: u64 = 24;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Method {
    /// One tree over the micro-batches
    Tree,
    /// The control: each rank adds its own from left to right, and a ring adds the ranks
    Ring,
}

/// The running mean of one tensor.
pub enum Mean {
    Tree(Accumulator<f32>),
    Ring(Vec<f32>),
}

impl Mean {
    pub fn new(method: Method, group: &Communicator, len: usize) -> Result<Self> {
        Ok(match method {
            Method::Tree => Self::Tree(group.accumulator(
                Partition::even(LEAVES, group.ranks())?,
                len,
                Op::Mean,
            )?),
            Method::Ring => Self::Ring(vec![0.0; len]),
        })
    }

    pub fn push(&mut self, leaf: &[f32]) -> Result<()> {
        match self {
            Self::Tree(leaves) => leaves.push(leaf)?,
            Self::Ring(sum) => add(sum, leaf),
        }
        Ok(())
    }

    /// This rank's run of `counts`, of the mean over all ranks.
    pub fn scatter(self, group: &mut Communicator, counts: Partition<'_>) -> Result<Vec<f32>> {
        let (rank, ranks) = (group.rank(), group.ranks());
        match self {
            Self::Tree(mut leaves) => {
                let mut shard = vec![0.0; counts.count(rank) as usize];
                group.reduce_scatter_leaves(&mut leaves, &mut shard, counts)?;
                Ok(shard)
            }
            Self::Ring(mut sum) => {
                let behind = |steps: u32| (rank + ranks - steps) % ranks;
                for step in 1..ranks {
                    let sent = run(counts, behind(step));
                    let received = run(counts, behind(step + 1));
                    let mut partial = vec![0.0; received.len()];
                    group.send_receive(&sum[sent], (rank + 1) % ranks, &mut partial, behind(1))?;
                    add(&mut sum[received], &partial);
                }
                Ok(sum[run(counts, rank)]
                    .iter()
                    .map(|total| total / LEAVES as f32)
                    .collect())
            }
        }
    }
}

pub fn run(counts: Partition<'_>, rank: u32) -> std::ops::Range<usize> {
    counts.range(rank).start as usize..counts.range(rank).end as usize
}

fn add(sum: &mut [f32], more: &[f32]) {
    sum.iter_mut()
        .zip(more)
        .for_each(|(sum, more)| *sum += more);
}
