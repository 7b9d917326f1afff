//! Deciding, for each tensor, which ranks hold it and how it is cut among them.

use std::collections::HashMap;

use shardwright_reshard_math::{Layout, Runs, Shard, Split, Window};

use super::ReshardOptions;
use super::grid::{DENSE_FSDP_AXIS, EP_AXIS, EXPERT_FSDP_AXIS, Grid, TP_AXIS};
use crate::error::{Error, Result};
use crate::formats::manifest;
use crate::model::Model;
use crate::rules::{Cutter, Kind, Name, Role, Rule, Stage};
use crate::{Checkpoint, TensorInfo};

#[derive(Clone, Copy, Debug)]
enum Stages {
    One(u32),
    FirstAndLast,
    All,
}

#[derive(Clone, Copy, Debug)]
struct Placement {
    layout: u32,
    stages: Stages,
    /// For a tensor that is part of one expert.
    expert_group: Option<u32>,
}

/// The placement of each tensor of a checkpoint, in its order.
#[derive(Debug)]
pub(super) struct Placements {
    pub grid: Grid,
    pub notes: Vec<String>,
    /// Tensors that are cut alike share one.
    layouts: Vec<Layout>,
    tensors: Vec<Placement>,
}

struct Placer<'a> {
    options: &'a ReshardOptions,
    grid: Grid,
    cutter: Cutter<'a>,
    layers: u32,
    experts: u32,
}

impl Placements {
    pub fn new(source: &Checkpoint, options: &ReshardOptions) -> Result<Self> {
        let grid = Grid::new(options)?;
        let needs_model = options.tp.is_some() || grid.pp > 1 || grid.ep > 1;
        let model = if needs_model {
            Model::of(source)?
        } else {
            Model::default()
        };
        let placer = Placer::new(source, &model, grid, options)?;
        let (mut layouts, mut numbers, mut tensors) = (Vec::new(), HashMap::new(), Vec::new());
        for tensor in source.tensors() {
            let (layout, stages, expert_group) = placer
                .place(tensor)
                .map_err(|problem| Error::tensor(tensor.name(), problem))?;
            check_whole_bytes(tensor, &layout)?;
            let layout = *numbers.entry(layout).or_insert_with(|| {
                layouts.push(layout);
                layouts.len() as u32 - 1
            });
            tensors.push(Placement {
                layout,
                stages,
                expert_group,
            });
        }
        if grid.ep > 1
            && placer.experts == 0
            && !layouts
                .iter()
                .any(|layout| layout.splits().contains(&BY_EXPERT))
        {
            return Err(Error::options(format!(
                "ep is {}, but no tensor belongs to an expert",
                grid.ep
            )));
        }
        Ok(Self {
            grid,
            notes: model.warnings.clone(),
            layouts,
            tensors,
        })
    }

    pub fn layout(&self, tensor: usize) -> &Layout {
        &self.layouts[self.tensors[tensor].layout as usize]
    }

    /// What a rank holds of a tensor, if it has the tensor at all.
    pub fn shard(&self, tensor: usize, rank: u32) -> Option<Shard<'_>> {
        let (placement, (stage, position)) = (&self.tensors[tensor], self.grid.locate(rank));
        let on_stage = match placement.stages {
            Stages::One(only) => stage == only,
            Stages::FirstAndLast => stage == 0 || stage == self.grid.pp - 1,
            Stages::All => true,
        };
        let in_group = placement
            .expert_group
            .is_none_or(|group| group == self.grid.expert_group(position));
        (on_stage && in_group).then(|| self.layout(tensor).shard(position).ok())?
    }

    /// Whether PyTorch's record of offsets can describe every shard on every rank.
    pub fn suit_torch(&self) -> bool {
        self.layouts
            .iter()
            .flat_map(shards)
            .all(|shard| manifest::torch_region(&shard).is_some())
    }

    /// How a tensor is dealt out, in words.
    pub fn describe(&self, tensor: usize) -> String {
        let (placement, layout) = (&self.tensors[tensor], self.layout(tensor));
        let cuts = layout
            .splits()
            .iter()
            .filter(|split| layout.mesh().sizes()[split.axis()] > 1);
        let mut words: Vec<String> = cuts
            .map(|split| match split.axis() {
                TP_AXIS => format!("tp cuts dim {}", split.dim()),
                _ if *split == BY_EXPERT => "ep cuts dim 0".into(),
                _ => "fsdp cuts dim 0".into(),
            })
            .collect();
        words.extend(placement.expert_group.map(|_| "on one ep rank".into()));
        match placement.stages {
            Stages::One(stage) if self.grid.pp > 1 => words.push(format!("stage {stage}")),
            Stages::FirstAndLast => words.push("first and last stage".into()),
            _ => {}
        }
        if words.is_empty() {
            "whole".into()
        } else {
            words.join(", ")
        }
    }
}

/// Deals out the experts of a stacked tensor.
const BY_EXPERT: Split = Split::balanced(0, EP_AXIS);

fn shards(layout: &Layout) -> impl Iterator<Item = Shard<'_>> {
    (0..layout.mesh().positions()).filter_map(|position| layout.shard(position).ok())
}

/// With elements narrower than a byte, every run of every shard must start and end on one.
fn check_whole_bytes(tensor: &TensorInfo, layout: &Layout) -> Result<()> {
    let element = tensor.dtype.size();
    if element.bits().is_multiple_of(8) {
        return Ok(());
    }
    let fault = |error: &dyn std::fmt::Display| {
        Error::tensor(
            tensor.name(),
            format!("{} {:?}: {error}", tensor.dtype, tensor.shape),
        )
    };
    for block in shards(layout).flat_map(|shard| shard.blocks()) {
        let whole = Window::new(tensor.shape, block.region).map_err(|error| fault(&error))?;
        Runs::new(element, &whole, &block.window).map_err(|error| fault(&error))?;
    }
    Ok(())
}

impl<'a> Placer<'a> {
    fn new(
        source: &'a Checkpoint,
        model: &'a Model,
        grid: Grid,
        options: &'a ReshardOptions,
    ) -> Result<Self> {
        let count_in_names = |number: fn(&Name<'_>) -> Option<u32>| {
            source
                .tensors()
                .filter_map(|tensor| number(&Name::new(tensor.name())))
                .max()
                .map_or(0, |last| last.saturating_add(1))
        };
        let layers = if grid.pp > 1 {
            model
                .layers
                .unwrap_or_else(|| count_in_names(|name| name.layer()))
        } else {
            1
        };
        let named_experts = if grid.ep > 1 {
            count_in_names(|name| name.expert())
        } else {
            0
        };
        let experts = model
            .experts
            .filter(|_| named_experts > 0)
            .unwrap_or(named_experts);
        if grid.pp > layers {
            return Err(Error::options(format!(
                "pp is {}, but the model has {layers} layers",
                grid.pp
            )));
        }
        let cutter = Cutter {
            checkpoint: source,
            model,
            tp: grid.tp,
            axis: TP_AXIS,
            vocab_multiple: options.vocab_multiple,
        };
        Ok(Self {
            options,
            grid,
            cutter,
            layers,
            experts,
        })
    }

    fn place(&self, tensor: &TensorInfo) -> Result<(Layout, Stages, Option<u32>), String> {
        let (grid, name) = (&self.grid, Name::new(tensor.name()));
        let found = self
            .options
            .rules
            .find(&name, &self.cutter.model.model_type);
        let rule = found.map(|(rule, _)| rule);
        let is_one_number =
            tensor.shape.is_empty() || (name.role == Role::Number && tensor.shape.elements() == 1);

        let (mut splits, mut expert_group) = (Vec::new(), None);
        if grid.ep > 1 {
            if let Some(expert) = name.expert() {
                self.check_experts(self.experts.into(), expert)?;
                expert_group = Some(grid.group_of(expert, self.experts));
            } else if rule.is_some_and(|rule| rule.stacked_experts) && tensor.shape.elements() != 1
            {
                self.check_experts(tensor.shape[0], 0)?;
                splits.push(BY_EXPERT);
            } else if name.mentions_experts() && rule.is_none() && !is_one_number {
                return Err("it has no expert's number in its name, and no rule with stacked_experts covers it".into());
            }
        }
        let is_expert = expert_group.is_some() || !splits.is_empty();
        let (mesh, fsdp_axis) = if is_expert {
            (grid.experts, EXPERT_FSDP_AXIS)
        } else {
            (grid.dense, DENSE_FSDP_AXIS)
        };
        if self.options.tp.is_some() {
            splits.extend(self.cutter.split(tensor, &name, found)?);
        }
        if grid.fsdp > 1 && !tensor.shape.is_empty() {
            splits.push(Split::chunks(0, fsdp_axis));
        }
        let layout =
            Layout::new(tensor.shape(), mesh, &splits).map_err(|error| error.to_string())?;
        Ok((
            layout,
            self.stages(&name, rule, is_one_number)?,
            expert_group,
        ))
    }

    fn check_experts(&self, experts: u64, expert: u32) -> Result<(), String> {
        if experts < self.grid.ep.into() {
            Err(format!(
                "ep is {}, but there are {experts} experts",
                self.grid.ep
            ))
        } else if experts <= expert.into() {
            Err(format!("the config has only {experts} experts"))
        } else {
            Ok(())
        }
    }

    fn stages(
        &self,
        name: &Name<'_>,
        rule: Option<&Rule>,
        is_one_number: bool,
    ) -> Result<Stages, String> {
        let is_tied = self.cutter.model.tied_embeddings
            && rule.is_some_and(|rule| rule.kind == Kind::Vocabulary);
        Ok(match (rule.and_then(|rule| rule.stage), name.layer()) {
            _ if self.grid.pp == 1 => Stages::All,
            (Some(Stage::First), _) if is_tied => Stages::FirstAndLast,
            (Some(Stage::First), _) => Stages::One(0),
            (Some(Stage::Last), _) => Stages::One(self.grid.pp - 1),
            (Some(Stage::All), _) => Stages::All,
            (None, Some(layer)) => Stages::One(self.grid.stage_of(layer, self.layers)),
            (None, None) if is_one_number => Stages::All,
            (None, None) => return Err("it is in no numbered layer, and no rule gives it a stage (\"first\", \"last\" or \"all\")".into()),
        })
    }
}
