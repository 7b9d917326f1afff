//! Fitting a model to a job's degrees.

use shardwright_cost_model::TrainerJob;
use shardwright_families::AnyConfig;

use super::{ExportOptions, Trainer};
use crate::conventions::Training;
use crate::error::{Error, Result};
use crate::megatron::names::{EMBEDDING, HEAD};
use crate::megatron::{self, Args, Dialect, Grid};
use crate::view::Views;

/// Far above any model.
const MAX_LAYERS: u32 = 1 << 16;

pub(super) fn check_degrees(
    grid: &Grid,
    args: &Args,
    dialect: &Dialect,
    experts: u32,
    weights: &Views,
) -> Result<()> {
    let Grid { tp, ep, etp, .. } = *grid;
    let mut faults = Vec::new();
    if let Some(heads) = args
        .count("num_attention_heads")
        .filter(|heads| heads % tp > 0)
    {
        faults.push(format!(
            "tp {tp} does not divide the {heads} attention heads"
        ));
    }
    // Newer versions of Megatron spread one group over several ranks.
    let fits = |groups: u32| {
        groups.is_multiple_of(tp) || (tp.is_multiple_of(groups) && !dialect.is_mindspeed)
    };
    if let Some(groups) = args
        .kv_heads()
        .filter(|&groups| !dialect.is_latent && !fits(groups))
    {
        faults.push(format!(
            "tp {tp} does not divide the {groups} key-value heads"
        ));
    }
    if experts == 0 && (ep > 1 || etp != tp) {
        faults.push("the model has no experts for ep or etp to deal out".into());
    } else if !experts.is_multiple_of(ep) {
        faults.push(format!("ep {ep} does not divide the {experts} experts"));
    }
    let cut = || weights.keys().filter(|_| tp > 1);
    if dialect.is_mindspeed && cut().any(|name| name.ends_with("linear_q_proj.weight")) {
        let fault = "how MindSpeed-LLM cuts latent attention without q_lora_rank is not known, so tp must be 1";
        faults.push(fault.into());
    }
    let unknown = cut().filter(|name| megatron::Cut::of(name, dialect).is_none());
    for name in unknown.take(8) {
        faults.push(format!("how tp cuts tensor {name:?} is not known"));
    }
    if faults.is_empty() {
        Ok(())
    } else {
        Err(Error::options(faults.join("; ")))
    }
}

/// Padding rows are trained like any other, so those that the source has are kept where they fit. If the vocabulary's
/// size is not known, every row counts as a word.
pub(super) fn pad_vocabulary(
    training: &mut Training<'_>,
    args: &Args,
    multiple: u64,
    tp: u32,
) -> Result<u64> {
    let missing = || Error::tensor(EMBEDDING, "it is missing");
    let stored = training.weights.get(EMBEDDING).ok_or_else(missing)?.rows();
    let model = training.config.as_ref().and_then(AnyConfig::architecture);
    let words = args.words().max(model.map(|model| model.vocab));
    let words = words.map(u64::from).filter(|&words| words <= stored);
    let padded = |step| words.unwrap_or(stored).checked_next_multiple_of(step);
    let Some(rows) = multiple.checked_mul(tp.into()).and_then(padded) else {
        let problem = format!("the vocabulary cannot be padded to a multiple of {multiple}");
        return Err(Error::options(problem));
    };
    for whole in training.all_views() {
        for name in [EMBEDDING, HEAD] {
            if let Some(view) = whole.get_mut(name) {
                let padded = view.with_rows(rows);
                *view = padded.map_err(|problem| Error::tensor(name, problem))?;
            }
        }
    }
    Ok(rows)
}

/// How layers are dealt to the `pp × vpp` chunks.
#[derive(Debug)]
pub(super) struct Dealt {
    /// The numbers of each chunk's layers there, and in the model.
    pub chunks: Vec<Vec<(u32, u32)>>,
    /// The stage of each chunk.
    pub stages: Vec<u32>,
}

impl Dealt {
    pub fn of(job: &TrainerJob) -> Self {
        let (mut slot, mut layer) = (0, 0);
        let mut chunks = Vec::new();
        for &slots in &job.chunk_slots {
            let filled =
                (0..slots).filter(|local| job.empty_slots.binary_search(&(slot + local)).is_err());
            let own = Vec::from_iter(filled.zip(layer..));
            slot += slots;
            layer += own.len() as u32;
            chunks.push(own);
        }
        let stage_of = |chunk: u32| match chunk % job.pp {
            place if job.is_folded && chunk / job.pp % 2 == 1 => job.pp - 1 - place,
            place => place,
        };
        let stages = (0..chunks.len() as u32).map(stage_of).collect();
        Self { chunks, stages }
    }

    pub fn chunks_of(&self, stage: u32) -> impl Iterator<Item = usize> {
        (0..self.chunks.len()).filter(move |&chunk| self.stages[chunk] == stage)
    }
}

/// Deals the layers of a job that was not planned.
pub(super) fn deal_layers(
    job: &mut TrainerJob,
    layers: u32,
    sharding: &crate::Sharding,
    options: &ExportOptions,
) -> Result<()> {
    let empty = &options.noop_layers;
    if layers > MAX_LAYERS {
        return Err(Error::options(format!(
            "it has {layers} layers, and the limit is {MAX_LAYERS}"
        )));
    }
    let slots = layers + empty.len() as u32;
    let are_slots = (0..slots).filter(|slot| empty.contains(slot)).count() == empty.len();
    if !empty.is_empty() && (options.trainer != Trainer::MindSpeed || !are_slots) {
        return Err(Error::options(format!(
            "empty layers are MindSpeed-LLM's, and must be distinct numbers below {slots}"
        )));
    }
    // `torch_dist` loads in any order, and only MindSpeed-LLM runs this one.
    if sharding.folded && (options.trainer == Trainer::MegatronLegacy || sharding.vpp != 2) {
        return Err(Error::options(
            "DualPipeV has two chunks a stage, and Megatron's legacy form cannot hold its order",
        ));
    }
    let sizes = Vec::from_iter(sharding.stages(slots)?.sizes());
    job.deal(&sizes);
    // Filling up the short chunks moves the slots that follow them.
    let (mut given, mut moved) = (0, 0);
    for (size, slots) in sizes.into_iter().zip(job.chunk_slots.clone()) {
        let own = empty
            .iter()
            .filter(|slot| (given..given + size).contains(*slot));
        job.empty_slots.extend(own.map(|slot| slot - given + moved));
        given += size;
        moved += slots;
    }
    job.empty_slots.sort_unstable();
    Ok(())
}
