//! One end of a sync: a model's placements, on some ranks of the job.

use std::collections::HashMap;

use shardwright_placement::math::{Dims, LayoutError, Mesh, Ranks, Region, Shard, Window};
use shardwright_placement::{PlacedTensor, Placements, TensorInfo};

use crate::Naming;
use crate::error::{Error, Result};
use crate::naming::Array;

/// Where weights come from, or go to. The two sides of a sync may share all, some or none of their
/// ranks.
#[derive(Clone, Debug)]
#[must_use]
pub struct Side<'a> {
    pub(crate) placements: &'a Placements,
    ranks: OnRanks<'a>,
    naming: Naming,
}

#[derive(Clone, Copy, Debug)]
enum OnRanks<'a> {
    From(u32),
    Listed(&'a [u32]),
}

impl<'a> Side<'a> {
    /// These placements on the job's first ranks, with each shard an array under its tensor's name.
    pub fn new(placements: &'a Placements) -> Self {
        Self {
            placements,
            ranks: OnRanks::From(0),
            naming: Naming::default(),
        }
    }

    /// Rank `r` of the placements is the job's rank `first + r`.
    pub fn starting_at(self, first: u32) -> Self {
        let ranks = OnRanks::From(first);
        Self { ranks, ..self }
    }

    /// Rank `r` of the placements is the job's rank `ranks[r]`.
    pub fn on_ranks(self, ranks: &'a [u32]) -> Self {
        let ranks = OnRanks::Listed(ranks);
        Self { ranks, ..self }
    }

    /// Renames and joins each rank's shards.
    pub fn with_naming(self, naming: Naming) -> Self {
        Self { naming, ..self }
    }

    /// The job's rank for each rank of the placements. `side` is its name in errors.
    pub(crate) fn job_ranks(&self, side: &str, job: u32) -> Result<Ranks<'a>> {
        let count = self.placements.ranks();
        let ranks = Mesh::new(&[count]).and_then(|mesh| match self.ranks {
            OnRanks::From(first) => Ranks::starting_at(&mesh, first),
            OnRanks::Listed(ranks) => Ranks::listed(&mesh, ranks),
        });
        let ranks =
            ranks.map_err(|error| Error::options(format!("the {side}'s ranks: {error}")))?;
        match (0..count).filter_map(|rank| ranks.rank(rank)).max() {
            Some(last) if last >= job => Err(Error::options(format!(
                "the {side}'s {count} ranks reach rank {last}, but the job has {job} ranks"
            ))),
            _ => Ok(ranks),
        }
    }

    /// The arrays of one rank of the placements that hold any tensor which `is_synced`.
    pub(crate) fn arrays(
        &self,
        rank: Option<u32>,
        is_synced: impl Fn(&str) -> bool,
    ) -> Result<Arrays<'a>> {
        // A rule that suits no rank must fail on all of them, and not only on those that it touches.
        if !self.naming.is_empty() {
            let first = |tensor: PlacedTensor<'a>| Some((tensor, tensor.layout().shard(0).ok()?));
            let all = Vec::from_iter(self.placements.tensors().filter_map(first));
            self.naming.apply(unjoined(&all), true)?;
        }
        let held = Vec::from_iter(
            rank.into_iter()
                .flat_map(|rank| self.placements.held_by(rank)),
        );
        let name_of = |shard: usize| held[shard].0.info().name();
        let mut arrays = Arrays::default();
        for array in self.naming.apply(unjoined(&held), false)? {
            if !array
                .shards
                .iter()
                .any(|&(shard, _)| is_synced(name_of(shard)))
            {
                continue;
            }
            let info = TensorInfo::new(&array.name, array.dtype, &array.shape);
            let info = info.map_err(Error::options)?;
            for (shard, start) in array.shards {
                arrays
                    .homes
                    .insert(name_of(shard), (arrays.infos.len(), start));
            }
            arrays.infos.push(info);
        }
        Ok(arrays)
    }
}

fn unjoined(shards: &[(PlacedTensor<'_>, Shard<'_>)]) -> Vec<Array> {
    let array = |(index, (tensor, shard)): (usize, &(PlacedTensor<'_>, Shard<'_>))| Array {
        name: tensor.info().name().to_owned(),
        dtype: tensor.info().dtype(),
        shape: shard.shape().to_vec(),
        shards: vec![(index, vec![0; shard.shape().len()])],
    };
    shards.iter().enumerate().map(array).collect()
}

/// One rank's arrays on one side.
#[derive(Default)]
pub(crate) struct Arrays<'a> {
    pub infos: Vec<TensorInfo>,
    /// For each tensor, the array that its shard is in, and where the shard starts there.
    homes: HashMap<&'a str, (usize, Vec<u64>)>,
}

impl Arrays<'_> {
    pub fn holds(&self, tensor: &str) -> bool {
        self.homes.contains_key(tensor)
    }

    /// The array that holds a tensor's shard, and where a window of the shard lies in it.
    pub fn locate(
        &self,
        tensor: &str,
        window: &Window,
    ) -> std::result::Result<(usize, Window), LayoutError> {
        let (array, origin) = &self.homes[tensor];
        let within = with_dims(window, origin.len())?;
        let region = within.region();
        let start = Vec::from_iter(origin.iter().zip(region.start()).map(|(a, b)| a + b));
        let shape = Dims::new(self.infos[*array].shape())?;
        Ok((
            *array,
            Window::new(shape, Region::new(&start, region.size())?)?,
        ))
    }
}

/// The same elements, with dimensions of length 1 in front until there are `dims`.
pub(crate) fn with_dims(window: &Window, dims: usize) -> std::result::Result<Window, LayoutError> {
    let padded = |values: &[u64], filler| {
        let added = std::iter::repeat_n(filler, dims.saturating_sub(values.len()));
        Vec::from_iter(added.chain(values.iter().copied()))
    };
    let region = window.region();
    Window::new(
        Dims::new(&padded(window.shape(), 1))?,
        Region::new(&padded(region.start(), 0), &padded(region.size(), 1))?,
    )
}
