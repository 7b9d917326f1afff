//! Which boxes of which tensors each rank holds.

use shardwright_comm_groups::{AxisOrder, Meshes, Parallelism};
use shardwright_det_pipeline::Partition;
use shardwright_reshard_math::{Layout, Ranks, Shard};

use crate::error::{Error, Result};
use crate::table::{self, Table};
use crate::{
    AnyConfig, Dtype, ExpertStorage, ModelConfig, Rules, Sharding, TensorInfo, model_tensors,
};

/// The boxes of each named tensor on each rank. It needs no checkpoint, and holds nothing for each
/// rank, so a job of a million costs what one of eight does.
///
/// `shardwright-reshard-io` writes rank files by the same placements, and loads their shards.
#[derive(Clone, Debug)]
pub struct Placements {
    /// Sorted by name.
    tensors: Vec<TensorInfo>,
    table: Table,
}

impl Placements {
    /// Places the [`model_tensors`] of a config by the built-in rules, under the names of its saved files.
    ///
    /// # Errors
    /// As [`model_tensors`] and [`Placements::of_tensors`].
    pub fn new(config: &ModelConfig, dtype: Dtype, sharding: &Sharding) -> Result<Self> {
        let tensors = model_tensors(config, dtype, ExpertStorage::Separate)?;
        Self::of_tensors(tensors, Some(config), sharding, &Rules::default())
    }

    /// Places any tensors, such as a state dict's or a checkpoint's. Only rules that cut by heads,
    /// and tied embeddings, need the config.
    ///
    /// # Errors
    /// If a name is given twice, the sharding does not suit the model, or a tensor has no rule or
    /// cannot be cut that way.
    pub fn of_tensors(
        tensors: impl IntoIterator<Item = TensorInfo>,
        config: Option<&ModelConfig>,
        sharding: &Sharding,
        rules: &Rules,
    ) -> Result<Self> {
        let mut tensors = Vec::from_iter(tensors);
        sort_by_name(&mut tensors, TensorInfo::name)?;
        let model = config.map(AnyConfig::from).unwrap_or_default();
        // Only a config can tell that the model has no experts.
        let place = if config.is_some() {
            Table::new
        } else {
            Table::of_any_part
        };
        let table = place(&Vec::from_iter(&tensors), &model, sharding, rules)?;
        Ok(Self { tensors, table })
    }

    /// Names the rows of a table. `tensors` must be those that it was made from.
    pub fn of_table(tensors: Vec<TensorInfo>, table: Table) -> Self {
        Self { tensors, table }
    }

    /// Takes placements as a framework reports them, in a job of `ranks`: each tensor's name,
    /// element type and layout, and the rank at each position of that layout's mesh.
    ///
    /// # Errors
    /// If a name is given twice, or a list of ranks does not fit its mesh or the job.
    pub fn of_layouts<Name: AsRef<str>>(
        ranks: u32,
        layouts: impl IntoIterator<Item = (Name, Dtype, Layout, Vec<u32>)>,
    ) -> Result<Self> {
        let meshes = Meshes::new(ranks, Parallelism::default(), AxisOrder::default());
        let mut builder = table::Builder::new(&meshes.map_err(Error::options)?);
        let mut layouts = Vec::from_iter(layouts);
        sort_by_name(&mut layouts, |(name, ..)| name.as_ref())?;
        let mut tensors = Vec::with_capacity(layouts.len());
        for (name, dtype, layout, holders) in layouts {
            let name = name.as_ref();
            Ranks::listed(layout.mesh(), &holders).map_err(|error| Error::tensor(name, error))?;
            if let Some(rank) = holders.iter().find(|&&rank| rank >= ranks) {
                let problem = format!("there is no rank {rank} among {ranks} ranks");
                return Err(Error::tensor(name, problem));
            }
            let tensor = TensorInfo::new(name, dtype, layout.shape())?;
            builder.push(&tensor, layout, table::Ranks::Listed(holders.into()))?;
            tensors.push(tensor);
        }
        Ok(Self::of_table(tensors, builder.table))
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.table.ranks()
    }

    /// Every tensor, in the order of their names.
    pub fn tensors(&self) -> impl ExactSizeIterator<Item = PlacedTensor<'_>> + Clone {
        (0..self.tensors.len()).map(|number| PlacedTensor {
            placements: self,
            number,
        })
    }

    /// The tensor with this name.
    pub fn tensor(&self, name: &str) -> Option<PlacedTensor<'_>> {
        let found = self.tensors.binary_search_by_key(&name, TensorInfo::name);
        Some(PlacedTensor {
            placements: self,
            number: found.ok()?,
        })
    }

    /// The tensors that a rank holds, in the order of their names, with its shard of each. Under
    /// FSDP a shard may be empty.
    pub fn held_by(
        &self,
        rank: u32,
    ) -> impl Iterator<Item = (PlacedTensor<'_>, Shard<'_>)> + Clone {
        let on_rank = self.table.on_rank(rank);
        self.tensors()
            .filter_map(move |tensor| Some((tensor, on_rank.shard(tensor.number)?)))
    }
}

fn sort_by_name<T>(items: &mut [T], name: impl Fn(&T) -> &str) -> Result<()> {
    items.sort_unstable_by(|a, b| name(a).cmp(name(b)));
    let mut pairs = items.windows(2);
    match pairs.find(|pair| name(&pair[0]) == name(&pair[1])) {
        Some(pair) => Err(Error::tensor(name(&pair[0]), "given twice")),
        None => Ok(()),
    }
}

/// One tensor of some [`Placements`].
#[derive(Clone, Copy)]
pub struct PlacedTensor<'a> {
    placements: &'a Placements,
    number: usize,
}

impl std::fmt::Debug for PlacedTensor<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PlacedTensor")
            .field("info", self.info())
            .field("placement", &self.placements.table.describe(self.number))
            .finish()
    }
}

impl<'a> PlacedTensor<'a> {
    /// Its name, element type and whole shape.
    pub fn info(&self) -> &'a TensorInfo {
        &self.placements.tensors[self.number]
    }

    /// How it is cut. The mesh has a position for each rank that holds some of it.
    pub fn layout(&self) -> &'a Layout {
        self.placements.table.layout(self.number)
    }

    /// The rank at each position of that mesh, as [`Ranks::listed`] takes them.
    pub fn ranks(&self) -> Vec<u32> {
        self.placements.table.ranks_of(self.number)
    }

    /// What a rank holds of it, or `None` if it is on other stages or other expert ranks.
    /// [`Shard::blocks`] has the boxes.
    pub fn shard(&self, rank: u32) -> Option<Shard<'a>> {
        self.placements.table.on_rank(rank).shard(self.number)
    }

    /// Under FSDP, how the members of a rank's `dp-shard` group, or for an expert its `edp-shard`
    /// group, share what they hold together: the counts of their reduce-scatter and all-gather.
    ///
    /// `None` if the rank does not hold the tensor, or no [`Sharding::fsdp`] cuts it.
    pub fn partition(&self, rank: u32) -> Option<Partition<'static>> {
        let axis = self.placements.table.fsdp_axis(self.number)?;
        self.shard(rank)?.partition(axis)
    }
}
