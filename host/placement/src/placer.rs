//! Deciding, for one tensor, which ranks hold it and how it is cut among them.

use shardwright_cost_model::Stages;
use shardwright_families::Stage;
use shardwright_reshard_math::{Layout, Split};

use crate::decoder::Decoder;
use crate::error::Result;
use crate::grid::{EP_AXIS, FSDP_AXIS, Grid, Holders, OnStages, Part, TP_AXIS};
use crate::rules::{Cutter, ModelRules, Name, Refusal, Role, Rule, Ruling};
use crate::{AnyConfig, Sharding, TensorInfo};

/// Deals out the experts of a stacked tensor.
const BY_EXPERT: Split = Split::balanced(0, EP_AXIS);

pub(crate) struct Placer<'a> {
    sharding: &'a Sharding,
    pub rules: &'a ModelRules,
    grid: &'a Grid,
    decoder: Decoder<'a>,
    dense: Cutter<'a>,
    expert: Cutter<'a>,
    pub stages: Stages<'a>,
    ep: u32,
    /// How many experts have tensors of their own.
    experts: u32,
    separates_experts: bool,
    needs_split_rules: bool,
}

impl<'a> Placer<'a> {
    /// `tensors` are sorted by name.
    pub fn new(
        tensors: &'a [&'a TensorInfo],
        model: &'a AnyConfig,
        sharding: &'a Sharding,
        rules: &'a ModelRules,
        grid: &'a Grid,
    ) -> Result<Self> {
        if let Some(known) = &model.known {
            sharding.check_model(known.model())?;
        }
        sharding.check_served(model.tied_embeddings == Some(true))?;
        let decoder = match grid.pp() {
            1 => Decoder::default(),
            _ => Decoder::find(tensors.iter().copied(), rules, model.tied_embeddings),
        };
        let count_in_names = |number: &dyn Fn(&'a str) -> Option<u32>| {
            let numbers = tensors.iter().filter_map(|tensor| number(tensor.name()));
            numbers.max().map_or(0, |last| last.saturating_add(1))
        };
        let decoder_layer = |tensor| {
            let Ruling { name, stage, .. } = rules.find(tensor);
            name.layer()
                .filter(|_| stage.is_none() && !decoder.is_other_stack(&name))
        };
        let layers = match model.layers {
            _ if grid.pp() == 1 && sharding.vpp == 1 && sharding.stage_layers.is_none() => 1,
            Some(layers) => layers,
            None => count_in_names(&decoder_layer),
        };
        let separates_experts = sharding.separates_experts();
        let routed = model.architecture().and_then(|model| model.experts);
        let experts =
            match separates_experts.then(|| count_in_names(&|name| Name::new(name).expert())) {
                None | Some(0) => 0,
                Some(named) => routed.map_or(named, |experts| experts.routed),
            };
        let degrees = sharding.meshes.degrees();
        let cutter = |degree, tp| Cutter {
            tensors,
            model,
            degree,
            tp,
            axis: TP_AXIS,
            vocab_multiple: sharding.vocab_multiple,
        };
        Ok(Self {
            sharding,
            rules,
            grid,
            decoder,
            dense: cutter("tp", degrees.tp),
            expert: match sharding.etp() {
                etp if etp == degrees.tp => cutter("tp", etp),
                etp => cutter("etp", etp),
            },
            stages: sharding.stages(layers)?,
            ep: degrees.ep,
            experts,
            separates_experts,
            needs_split_rules: sharding.needs_split_rules(),
        })
    }

    pub fn place(
        &self,
        tensor: &TensorInfo,
        ruling: &Ruling<'_>,
    ) -> Result<(Layout, Holders), Refusal> {
        let (name, rule) = (&ruling.name, ruling.rule);
        let is_one_number = tensor.shape().is_empty()
            || (name.role == Role::Number && tensor.dims().elements() == 1);

        let part = self.part(tensor, name, rule, is_one_number)?;
        let mut splits = Vec::from_iter((part == Part::Experts).then_some(BY_EXPERT));
        let part = self.as_served(part, ruling)?;
        if self.needs_split_rules {
            let cutter = match (part, &self.sharding.served) {
                (Part::Dense, _) => &self.dense,
                (Part::Served(part), Some(served)) => &Cutter {
                    degree: part.cut.name(),
                    tp: served.meshes.spread(part.cut).size,
                    ..self.dense
                },
                _ => &self.expert,
            };
            splits.extend(cutter.split(tensor, ruling)?);
        }
        if self.sharding.fsdp && !tensor.shape().is_empty() {
            splits.push(Split::chunks(0, FSDP_AXIS));
        }
        let holders = Holders {
            stages: self.on_stages(ruling, is_one_number)?,
            part,
        };
        let layout = Layout::new(tensor.shape(), self.grid.mesh(holders), &splits);
        Ok((layout.map_err(|error| error.to_string())?, holders))
    }

    /// The holders of a part in a deployment, if the sharding is of one.
    fn as_served(&self, part: Part, ruling: &Ruling<'_>) -> Result<Part, Refusal> {
        let Some(served) = self.sharding.served else {
            return Ok(part);
        };
        let problem = match (part, ruling.name.expert()) {
            (Part::Experts, _) if served.redundant > 0 => {
                "a rank's redundant experts are no box of a stacked tensor; give each expert tensors of its own".into()
            }
            (Part::Expert(_), Some(expert)) if expert >= served.routed => {
                format!("the deployment has only {} experts", served.routed)
            }
            _ => return Ok(Part::Served(served.part(part, ruling))),
        };
        Err(Refusal::Other(problem))
    }

    fn part(
        &self,
        tensor: &TensorInfo,
        name: &Name<'_>,
        rule: Option<&Rule>,
        is_one_number: bool,
    ) -> Result<Part, Refusal> {
        if !self.separates_experts {
            Ok(Part::Dense)
        } else if let Some(expert) = name.expert() {
            self.check_experts(self.experts.into(), expert)?;
            Ok(Part::Expert(self.ep_index_of(expert)))
        } else if rule.is_some_and(|rule| rule.cut.stacked_experts) && tensor.dims().elements() != 1
        {
            self.check_experts(tensor.shape()[0], 0)?;
            Ok(Part::Experts)
        } else if name.mentions_experts() && rule.is_none() && !is_one_number {
            Err(Refusal::NoExpert)
        } else {
            Ok(Part::Dense)
        }
    }

    /// Consecutive runs with the spare experts on the first ranks, as in vLLM and as [`BY_EXPERT`].
    fn ep_index_of(&self, expert: u32) -> u32 {
        let (fewest, spare) = (self.experts / self.ep, self.experts % self.ep);
        match expert.checked_sub(spare * fewest + spare) {
            Some(past_longer) => spare + past_longer / fewest,
            None => expert / (fewest + 1),
        }
    }

    fn check_experts(&self, experts: u64, expert: u32) -> Result<(), String> {
        let ep = self.ep;
        if experts < ep.into() {
            Err(format!("ep is {ep}, but there are {experts} experts"))
        } else if experts <= expert.into() {
            Err(format!("the config has only {experts} experts"))
        } else {
            Ok(())
        }
    }

    pub fn on_stages(&self, ruling: &Ruling<'_>, is_one_number: bool) -> Result<OnStages, Refusal> {
        Ok(match (ruling.stage, ruling.name.layer()) {
            _ if self.grid.pp() == 1 => OnStages::All,
            _ if self.decoder.is_tied(ruling) => match self.stages.last_stage() {
                0 => OnStages::One(0),
                _ => OnStages::FirstAndLast,
            },
            (Some(Stage::First), _) => OnStages::One(0),
            (Some(Stage::Last), _) => OnStages::One(self.stages.last_stage()),
            (Some(Stage::All), _) => OnStages::All,
            (None, Some(_)) if self.decoder.is_other_stack(&ruling.name) => {
                return Err(Refusal::NoStage);
            }
            (None, Some(layer)) => OnStages::One(self.stages.stage_of(layer)),
            (None, None) if is_one_number => OnStages::All,
            (None, None) => return Err(Refusal::NoStage),
        })
    }
}
