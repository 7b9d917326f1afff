//! Ranks that are threads of one process.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError};

use shardwright_det_pipeline::Shape;

use super::board::{Board, Layout};
use super::{Endpoint, Neighbours, Servers};
use crate::{Error, Options};

/// The members of a subgroup, and how many such subgroups there have been.
pub type SubgroupKey = (Vec<u32>, u64);

/// The ends of subgroups that some members have yet to claim.
#[derive(Default)]
pub struct Registry(Mutex<HashMap<SubgroupKey, Vec<Option<Endpoint>>>>);

impl Registry {
    pub fn claim(
        &self,
        key: SubgroupKey,
        rank: usize,
        shape: Shape<'_>,
        options: &Options,
    ) -> Result<Endpoint, Error> {
        let mut unclaimed = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let mut ends = match unclaimed.entry(key) {
            Entry::Occupied(ends) => ends,
            Entry::Vacant(place) => place.insert_entry(
                Endpoint::threads(shape, options)?
                    .into_iter()
                    .map(Some)
                    .collect(),
            ),
        };
        let own = ends.get_mut()[rank]
            .take()
            .expect("a rank never uses a key twice");
        if ends.get().iter().all(Option::is_none) {
            ends.remove();
        }
        Ok(own)
    }
}

/// A board in ordinary memory, as each of `ranks` sees it.
pub fn boards(ranks: Range<u32>, options: &Options) -> Result<impl Iterator<Item = Board>, Error> {
    const ALIGNMENT: usize = 4096;
    let (layout, timeout) = (Layout::new(ranks.len(), options)?, options.timeout);
    let mut memory: Vec<u8> =
        super::zeroed((layout.bytes as u64).saturating_add(ALIGNMENT as u64))?;
    let start = memory
        .as_mut_ptr()
        .map_addr(|address| address.next_multiple_of(ALIGNMENT));
    let (start, memory) = (
        NonNull::new(start).expect("an allocation"),
        Arc::new(memory),
    );
    // SAFETY: aligned zeros that the vector keeps alive and is never again asked for, and one
    // board for each rank.
    Ok(ranks.clone().map(move |rank| unsafe {
        Board::new(start, memory.clone(), layout, ranks.clone(), rank, timeout)
    }))
}

impl Endpoint {
    pub fn threads(shape: Shape<'_>, options: &Options) -> Result<Vec<Self>, Error> {
        let boards = boards(0..shape.ranks(), options)?;
        let (servers, registry) = (Servers::new(shape), Arc::new(Registry::default()));
        let endpoint = |(rank, board)| {
            Self::new(
                rank,
                servers.clone(),
                *options,
                board,
                Neighbours::Threads(registry.clone()),
            )
        };
        Ok((0..).zip(boards).map(endpoint).collect())
    }
}
