//! What the leaves of a sum are, which of them a rank holds, and when it adds them.

use pyo3::prelude::*;
use shardwright_det_pipeline::{LeafRun, Partition};

use crate::arguments::value_error;
use crate::memory::Memory;

/// The start and end of each of `parts` consecutive runs of `total` items.
#[pyfunction]
pub fn even_runs(total: u64, parts: u32) -> PyResult<Vec<(u64, u64)>> {
    let partition = Partition::even(total, parts).map_err(value_error)?;
    let runs = (0..parts).map(|part| partition.range(part));
    Ok(runs.map(|run| (run.start, run.end)).collect())
}

/// For each leaf of `start..end`, how often the top two partial sums merge once it is pushed.
#[pyfunction]
pub fn merges(start: u64, end: u64, total: u64) -> PyResult<Vec<u32>> {
    let run = LeafRun::new(start..end, total).map_err(value_error)?;
    let folds = run.leaves().filter_map(|leaf| run.fold(leaf));
    Ok(folds.map(|fold| fold.merges.into()).collect())
}

/// An even deal of leaves, once each rank has sent its leading subtrees to the rank before it.
#[pyclass(frozen, get_all)]
pub struct Handover {
    /// How many leaves each rank then holds.
    counts: Vec<u64>,
    /// For each subtree that this rank sends, how many of its own leaves it has added by then.
    sent_after: Vec<u64>,
    /// For each subtree that it receives, how often the top two partial sums merge once that is pushed.
    merges: Vec<u32>,
}

#[pymethods]
impl Handover {
    #[new]
    fn new(total: u64, ranks: u32, rank: u32) -> PyResult<Self> {
        let deal = Partition::even(total, ranks).map_err(value_error)?;
        let run = |leaves| LeafRun::new(leaves, total).map_err(value_error);
        let leading = |rank| run(deal.range(rank)).map(LeafRun::leading);
        let held = |rank: u32| -> PyResult<_> {
            Ok(leading(rank)?.leaves().end..leading(rank.saturating_add(1))?.leaves().end)
        };
        let counts = (0..ranks).map(|rank| held(rank).map(|leaves| leaves.end - leaves.start));
        let first = deal.range(rank).start;
        let sent = leading(rank)?.subtrees();
        let joined = run(held(rank)?)?;
        let received = leading(rank.saturating_add(1))?.subtrees();
        let folds = received.filter_map(|leaves| joined.fold_subtree(leaves));
        Ok(Self {
            counts: counts.collect::<PyResult<_>>()?,
            sent_after: sent.map(|leaves| leaves.end - first).collect(),
            merges: folds.map(|fold| fold.merges.into()).collect(),
        })
    }
}

/// The pieces of one dimension of a block.
#[pyclass(frozen)]
pub struct Pieces(shardwright_placement::Pieces);

#[pymethods]
impl Pieces {
    #[staticmethod]
    fn slices(width: u64, most: u32) -> PyResult<Self> {
        let pieces = shardwright_placement::Pieces::slices(width, most);
        pieces.map(Self).map_err(value_error)
    }

    #[staticmethod]
    fn groups(width: u64, groups: u32) -> PyResult<Self> {
        let pieces = shardwright_placement::Pieces::groups(width, groups);
        pieces.map(Self).map_err(value_error)
    }

    /// The start and end of each piece.
    fn columns(&self) -> Vec<(u64, u64)> {
        let runs = (0..self.0.count()).filter_map(|piece| self.0.columns(piece));
        runs.map(|run| (run.start, run.end)).collect()
    }
}

/// Merges the top of a stack of f32 partial sums into `lowest` in one pass over memory, from the top down.
#[pyfunction]
pub fn merge_stack(py: Python<'_>, mut lowest: Memory, higher: Vec<Memory>) -> PyResult<()> {
    const BLOCK: usize = 512;
    lowest.check()?;
    for level in &higher {
        level.check()?;
        if level.overlaps(&lowest) || level.len() != lowest.len() {
            return Err(value_error("partial sums must be apart and equally long"));
        }
    }
    let lowest: &mut [f32] = bytemuck::try_cast_slice_mut(&mut lowest).map_err(value_error)?;
    let higher = higher.iter().map(|level| bytemuck::try_cast_slice(level));
    let higher: Vec<&[f32]> = higher.collect::<Result<_, _>>().map_err(value_error)?;
    let add = |sums: &mut [f32], terms: &[f32]| {
        sums.iter_mut()
            .zip(terms)
            .for_each(|(sum, term)| *sum += term);
    };
    py.detach(|| {
        for (index, block) in lowest.chunks_mut(BLOCK).enumerate() {
            let mut sums = [-0.0; BLOCK];
            for level in higher.iter().rev() {
                add(&mut sums, &level[index * BLOCK..]);
            }
            add(block, &sums);
        }
    });
    Ok(())
}
