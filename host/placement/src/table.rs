//! The placement of each tensor of a list, by its number in that list.

use std::collections::{BTreeMap, HashMap};

use shardwright_comm_groups::Meshes;
use shardwright_cost_model::Stages;
use shardwright_reshard_math::{Layout, Shard};

use crate::error::{Error, Result};
use crate::grid::{FSDP_AXIS, Grid, Holders, OnStages, Part, RankCoordinates, TP_AXIS};
use crate::placer::Placer;
use crate::rules::{ModelRules, Refusal};
use crate::uncovered::Uncovered;
use crate::{AnyConfig, Rules, Sharding, TensorInfo, byte_runs};

type Degrees = BTreeMap<String, u32>;

#[derive(Clone, Debug)]
pub(crate) enum Ranks {
    Planned(Holders),
    Listed(Box<[u32]>),
}

#[derive(Clone, Debug)]
struct Row {
    layout: u32,
    ranks: Ranks,
}

/// [`Placements`](crate::Placements) without the names, for a caller that keeps its own list of tensors. They
/// go by their numbers in that list, and a number past its end panics.
#[derive(Clone, Debug)]
pub struct Table {
    grid: Grid,
    degrees: Degrees,
    /// Tensors that are cut alike share one.
    layouts: Vec<Layout>,
    rows: Vec<Row>,
    model_has_experts: bool,
}

/// Fills a table, one tensor at a time.
pub(crate) struct Builder {
    pub table: Table,
    numbers: HashMap<Layout, u32>,
}

impl Builder {
    pub fn new(meshes: &Meshes) -> Self {
        Self {
            table: Table {
                grid: Grid::new(meshes),
                degrees: Degrees::new(),
                layouts: Vec::new(),
                rows: Vec::new(),
                model_has_experts: false,
            },
            numbers: HashMap::new(),
        }
    }

    pub fn push(&mut self, tensor: &TensorInfo, layout: Layout, ranks: Ranks) -> Result<()> {
        check_whole_bytes(tensor, &layout)?;
        let layouts = &mut self.table.layouts;
        let layout = *self.numbers.entry(layout).or_insert_with(|| {
            layouts.push(layout);
            layouts.len() as u32 - 1
        });
        self.table.rows.push(Row { layout, ranks });
        Ok(())
    }
}

impl Table {
    /// Places `tensors`, which must be sorted by name.
    ///
    /// # Errors
    /// As [`Placements::of_tensors`](crate::Placements::of_tensors).
    pub fn new(
        tensors: &[&TensorInfo],
        model: &AnyConfig,
        sharding: &Sharding,
        rules: &Rules,
    ) -> Result<Self> {
        let table = Self::of_any_part(tensors, model, sharding, rules)?;
        match sharding.meshes.degrees().ep {
            1 => Ok(table),
            ep => table.require_experts("ep", ep).map(|()| table),
        }
    }

    /// The same for tensors that may be any part of their model, and so need not include its experts.
    pub(crate) fn of_any_part(
        tensors: &[&TensorInfo],
        model: &AnyConfig,
        sharding: &Sharding,
        rules: &Rules,
    ) -> Result<Self> {
        let mut builder = Builder::new(&sharding.meshes);
        let grid = builder.table.grid.clone();
        if !tensors.is_sorted_by_key(|tensor| tensor.name()) {
            return Err(Error::options("the tensors are not sorted by name"));
        }
        let rules = if sharding.needs_model() {
            rules.for_model(model)
        } else {
            ModelRules::default()
        };
        let placer = Placer::new(tensors, model, sharding, &rules, &grid)?;
        let mut uncovered = Uncovered::default();
        for tensor in tensors {
            let ruling = placer.rules.find(tensor.name());
            match placer.place(tensor, &ruling) {
                Ok((layout, holders)) => builder.push(tensor, layout, Ranks::Planned(holders))?,
                Err(Refusal::Other(problem)) => return Err(Error::tensor(tensor.name(), problem)),
                Err(lack) => {
                    // One rule file should settle everything, so also say if it needs a stage.
                    if let Err(Refusal::NoStage) = placer.on_stages(&ruling, false) {
                        uncovered.add(tensor, &ruling.name, Refusal::NoStage);
                    }
                    uncovered.add(tensor, &ruling.name, lack);
                }
            }
        }
        uncovered.refuse(model)?;
        let mut table = builder.table;
        table.degrees = degrees(sharding, &placer.stages);
        table.model_has_experts = model
            .architecture()
            .is_some_and(|model| model.experts.is_some());
        Ok(table)
    }

    /// Refuses a degree that only experts can use, if neither its tensors nor their config has any.
    ///
    /// # Errors
    /// With the name and the value of that degree.
    pub fn require_experts(&self, degree: &str, value: u32) -> Result<()> {
        let is_expert =
            |row: &Row| matches!(row.ranks, Ranks::Planned(holders) if holders.part != Part::Dense);
        if self.model_has_experts || self.rows.iter().any(is_expert) {
            return Ok(());
        }
        Err(Error::options(format!(
            "{degree} is {value}, but no tensor belongs to an expert"
        )))
    }

    /// The degrees that tell this layout from another of as many ranks, by name.
    pub fn degrees(&self) -> &Degrees {
        &self.degrees
    }

    /// The number of ranks.
    pub fn ranks(&self) -> u32 {
        self.grid.ranks()
    }

    /// How a tensor is cut.
    pub fn layout(&self, tensor: usize) -> &Layout {
        &self.layouts[self.rows[tensor].layout as usize]
    }

    /// The rank at each position of a tensor's layout.
    pub fn ranks_of(&self, tensor: usize) -> Vec<u32> {
        match &self.rows[tensor].ranks {
            Ranks::Planned(holders) => self.grid.ranks_of(*holders),
            Ranks::Listed(ranks) => ranks.to_vec(),
        }
    }

    /// One rank's view of the table, which finds the rank in the meshes only once.
    pub fn on_rank(&self, rank: u32) -> OnRank<'_> {
        OnRank {
            table: self,
            rank,
            coordinates: self.grid.locate(rank),
        }
    }

    /// Every different shard of every different layout.
    pub fn shards(&self) -> impl Iterator<Item = Shard<'_>> {
        self.layouts.iter().flat_map(shards)
    }

    /// The mesh axis along which FSDP would cut a tensor, if the table was planned.
    pub(crate) fn fsdp_axis(&self, tensor: usize) -> Option<usize> {
        matches!(self.rows[tensor].ranks, Ranks::Planned(_)).then_some(FSDP_AXIS)
    }

    /// How a tensor is dealt out, in words.
    pub fn describe(&self, tensor: usize) -> String {
        let Ranks::Planned(Holders { stages, part }) = self.rows[tensor].ranks else {
            return "as given".into();
        };
        let layout = self.layout(tensor);
        let has_own_tp = part != Part::Dense && self.degrees.contains_key("etp");
        let mut words = Vec::new();
        for split in layout.splits() {
            let degree = match split.axis() {
                axis if layout.mesh().sizes()[axis] == 1 => continue,
                TP_AXIS if has_own_tp => "etp",
                TP_AXIS => "tp",
                FSDP_AXIS => "fsdp",
                _ => "ep",
            };
            words.push(format!("{degree} cuts dim {}", split.dim()));
        }
        if matches!(part, Part::Expert(_)) && self.degrees["ep"] > 1 {
            words.push("on one ep rank".into());
        }
        match stages {
            OnStages::One(stage) => words.push(format!("stage {stage}")),
            OnStages::FirstAndLast => words.push("first and last stage".into()),
            OnStages::All => {}
        }
        if words.is_empty() {
            "whole".into()
        } else {
            words.join(", ")
        }
    }
}

/// One rank's part of a [`Table`].
#[derive(Clone, Copy, Debug)]
pub struct OnRank<'a> {
    table: &'a Table,
    rank: u32,
    coordinates: Option<RankCoordinates>,
}

impl<'a> OnRank<'a> {
    /// What the rank holds of a tensor, if it has the tensor at all.
    pub fn shard(&self, tensor: usize) -> Option<Shard<'a>> {
        let position = match &self.table.rows[tensor].ranks {
            Ranks::Planned(holders) => self.table.grid.position(*holders, &self.coordinates?)?,
            Ranks::Listed(ranks) => ranks.iter().position(|&rank| rank == self.rank)? as u32,
        };
        self.table.layout(tensor).shard(position).ok()
    }
}

/// `tp`, `pp`, `ep` and `fsdp`, and whatever else is not as those four imply.
fn degrees(sharding: &Sharding, stages: &Stages<'_>) -> Degrees {
    let (given, [fsdp, expert_fsdp]) = (sharding.meshes.degrees(), sharding.shards());
    let usual_expert_fsdp = if fsdp > 1 { sharding.meshes.edp() } else { 1 };
    let mut degrees: Degrees = [
        ("tp", given.tp, None),
        ("pp", given.pp, None),
        ("ep", given.ep, None),
        ("fsdp", fsdp, None),
        ("etp", sharding.etp(), Some(given.tp)),
        ("vpp", sharding.vpp, Some(1)),
        ("folded", sharding.folded.into(), Some(0)),
        ("expert_fsdp", expert_fsdp, Some(usual_expert_fsdp)),
    ]
    .into_iter()
    .filter(|&(_, degree, usual)| Some(degree) != usual)
    .map(|(name, degree, _)| (name.into(), degree))
    .collect();
    let even = Stages::even(stages.sizes().sum(), given.pp, sharding.vpp);
    if !even.is_ok_and(|even| even.sizes().eq(stages.sizes())) {
        let chunks = stages.sizes().enumerate();
        degrees.extend(chunks.map(|(chunk, layers)| (format!("layers_{chunk}"), layers)));
    }
    degrees
}

fn shards(layout: &Layout) -> impl Iterator<Item = Shard<'_>> {
    (0..layout.mesh().positions()).filter_map(|position| layout.shard(position).ok())
}

/// With elements narrower than a byte, every run of every shard must start and end on one.
fn check_whole_bytes(tensor: &TensorInfo, layout: &Layout) -> Result<()> {
    let element = tensor.dtype().size();
    if element.bits().is_multiple_of(8) {
        return Ok(());
    }
    shards(layout).try_for_each(|shard| byte_runs(tensor, &shard).map(drop))
}
