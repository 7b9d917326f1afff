//! Conflicting uses of memory within one stage.

use alloc::vec::Vec;

use super::{Flaw, Position, Unsound};
use crate::Region;

/// One step's use of one region of `owner`'s memory.
#[derive(Clone, Copy)]
pub(super) struct Use {
    pub by: Position,
    pub owner: u32,
    pub region: Region,
    pub writes: bool,
}

impl Use {
    pub fn new(by: Position, owner: u32, region: Region, writes: bool) -> Self {
        Self {
            by,
            owner,
            region,
            writes,
        }
    }
}

/// Fails on two overlapping uses, one of them a write, that `is_safe` does not excuse.
pub(super) fn check(uses: &mut [Use], is_safe: impl Fn(&Use, &Use) -> bool) -> Result<(), Unsound> {
    let buffer = |used: &Use| (used.owner, used.region.buffer);
    uses.sort_by_key(|used| (buffer(used), used.region.bytes().start));
    let mut open: Vec<&Use> = Vec::new();
    for used in uses.iter() {
        open.retain(|other| {
            buffer(other) == buffer(used) && other.region.bytes().end > used.region.bytes().start
        });
        if let Some(other) = open
            .iter()
            .find(|other| (used.writes || other.writes) && !is_safe(other, used))
        {
            let order = |used: &Use| (used.by.step, used.by.rank);
            let (first, second) = if order(other) < order(used) {
                (*other, used)
            } else {
                (used, *other)
            };
            return Err(second
                .by
                .blame(second.region, Flaw::Race { with: first.by }));
        }
        open.push(used);
    }
    Ok(())
}
