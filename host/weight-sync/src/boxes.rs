//! Routing for a caller that knows only the boxes which each rank holds, and moves them itself.

use std::collections::BTreeMap;

use shardwright_placement::math::Region;

use crate::error::{Error, Result};

/// One box of a tensor, on one rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HeldBox {
    /// The rank that holds it.
    pub rank: u32,
    /// Where it lies in the whole tensor.
    pub region: Region,
}

/// A part of a tensor that goes from a source box to a target box.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BoxMove {
    /// The source, by its place in the list.
    pub source: usize,
    /// The target, by its place in the list.
    pub target: usize,
    /// Where the part lies in the whole tensor.
    pub region: Region,
}

/// The moves that `rank` takes part in, so that every target of the tensor `name` is filled.
///
/// It serves where [`SyncPlan`](crate::SyncPlan) does not, such as for tensors on a device. Each
/// element moves once. A rank copies what it has, and copies of a source share the sending. Ranks that give
/// the same lists get their common moves in the same order.
///
/// ```
/// use shardwright_placement::math::Region;
/// use shardwright_weight_sync::{HeldBox, box_moves};
///
/// let held = |rank, start: [u64; 2], size: [u64; 2]| {
///     Region::new(&start, &size).map(|region| HeldBox { rank, region })
/// };
/// let rows = [held(0, [0, 0], [2, 4])?, held(1, [2, 0], [2, 4])?];
/// let columns = [held(0, [0, 0], [4, 2])?, held(1, [0, 2], [4, 2])?];
/// let moves = box_moves("w", &rows, &columns, 1)?;
/// assert_eq!(Vec::from_iter(moves.iter().map(|one| (one.source, one.target))), [(1, 0), (0, 1), (1, 1)]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
/// If the sources leave out a part of one of this rank's targets, or overlap there without being
/// equal.
pub fn box_moves(
    name: &str,
    sources: &[HeldBox],
    targets: &[HeldBox],
    rank: u32,
) -> Result<Vec<BoxMove>> {
    let mut copies = BTreeMap::<Region, Vec<usize>>::new();
    for (number, source) in sources.iter().enumerate() {
        copies.entry(source.region).or_default().push(number);
    }
    let is_own = |source: &usize| sources[*source].rank == rank;
    let all = Vec::from_iter(&copies);
    let own = Vec::from_iter(
        copies
            .iter()
            .filter(|(_, holders)| holders.iter().any(is_own)),
    );

    let mut moves = Vec::new();
    for (target, wanted) in targets.iter().enumerate() {
        let receives = wanted.rank == rank;
        let first = moves.len();
        for &(held, holders) in if receives { &all } else { &own } {
            let shared = held.intersect(&wanted.region);
            let Some(region) = shared.map_err(|error| Error::tensor(name, error))? else {
                continue;
            };
            let at_home = holders
                .iter()
                .find(|&&source| sources[source].rank == wanted.rank);
            let source = *at_home.unwrap_or(&holders[wanted.rank as usize % holders.len()]);
            if receives || is_own(&source) {
                moves.push(BoxMove {
                    source,
                    target,
                    region,
                });
            }
        }
        if receives && !tile(&moves[first..], &wanted.region) {
            let problem = format!(
                "the sources do not hold each element of {:?} once",
                wanted.region
            );
            return Err(Error::tensor(name, problem));
        }
    }
    Ok(moves)
}

/// Whether parts of `whole` cover it exactly.
fn tile(parts: &[BoxMove], whole: &Region) -> bool {
    let elements = parts
        .iter()
        .map(|part| u128::from(part.region.size().elements()));
    // They are sorted by their first row, so each can meet only the next few.
    let overlaps = |(at, part): (usize, &BoxMove)| {
        let end = part.region.ranges().next().map(|rows| rows.end);
        let near = parts[at + 1..]
            .iter()
            .take_while(|next| next.region.start().first().copied() <= end);
        near.into_iter()
            .any(|next| matches!(next.region.intersect(&part.region), Ok(Some(_))))
    };
    elements.sum::<u128>() == whole.size().elements().into()
        && !parts.iter().enumerate().any(overlaps)
}
