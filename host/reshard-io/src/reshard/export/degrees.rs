//! Fitting a model to a job's degrees.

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
    let (tp, mut faults) = (grid.tp, Vec::new());
    let heads = args.count("num_attention_heads");
    faults.extend(
        heads
            .filter(|heads| !heads.is_multiple_of(tp))
            .map(|heads| format!("tp {tp} does not divide the {heads} attention heads")),
    );
    // Newer versions of Megatron spread one group over several ranks.
    let fits = |groups: &u32| {
        groups.is_multiple_of(tp) || (tp.is_multiple_of(*groups) && !dialect.is_mindspeed)
    };
    let groups = args
        .kv_heads()
        .filter(|groups| !dialect.is_latent && !fits(groups));
    faults.extend(
        groups.map(|groups| format!("tp {tp} does not divide the {groups} key-value heads")),
    );
    if experts == 0 && (grid.ep > 1 || grid.etp != tp) {
        faults.push("the model has no experts for ep or etp to deal out".into());
    } else if !experts.is_multiple_of(grid.ep) {
        faults.push(format!(
            "ep {} does not divide the {experts} experts",
            grid.ep
        ));
    }
    if dialect.is_mindspeed
        && tp > 1
        && weights
            .keys()
            .any(|name| name.ends_with("linear_q_proj.weight"))
    {
        faults.push("how MindSpeed-LLM cuts latent attention without q_lora_rank is not known, so tp must be 1".into());
    }
    let unknown = weights
        .keys()
        .filter(|name| tp > 1 && megatron::Cut::of(name, dialect).is_none());
    faults.extend(
        unknown
            .take(8)
            .map(|name| format!("how tp cuts tensor {name:?} is not known")),
    );
    if faults.is_empty() {
        Ok(())
    } else {
        Err(Error::options(faults.join("; ")))
    }
}

/// Padding rows are trained like any other, so those that the source has are kept where they fit.
pub(super) fn pad_vocabulary(
    training: &mut Training<'_>,
    args: &Args,
    multiple: u64,
    tp: u32,
    notes: &mut Vec<String>,
) -> Result<u64> {
    let stored = training
        .weights
        .get(EMBEDDING)
        .ok_or_else(|| Error::tensor(EMBEDDING, "it is missing"))?
        .rows();
    let of_config = training
        .config
        .as_ref()
        .and_then(|config| config.known.as_ref())
        .map(|known| known.model().architecture().vocab);
    let words = args
        .count("vocab_size")
        .max(of_config)
        .map(u64::from)
        .filter(|&words| words <= stored);
    if words.is_none() {
        notes.push(format!("the vocabulary's size is not known, so all {stored} rows count as words; give the model's config if the job pads to fewer"));
    }
    let rows = multiple
        .checked_mul(tp.into())
        .and_then(|multiple| words.unwrap_or(stored).checked_next_multiple_of(multiple));
    let rows = rows.ok_or_else(|| {
        Error::options(format!(
            "the vocabulary cannot be padded to a multiple of {multiple}"
        ))
    })?;
    if let Some(before) = args
        .count("make_vocab_size_divisible_by")
        .filter(|&before| u64::from(before) != multiple && rows != stored)
    {
        notes.push(format!("the vocabulary has {rows} rows, for --make-vocab-size-divisible-by {multiple}; the run had {before}"));
    }
    training.for_each(|whole| {
        for name in [EMBEDDING, HEAD] {
            if let Some(view) = whole.get_mut(name) {
                *view = view
                    .with_rows(rows)
                    .map_err(|problem| Error::tensor(name, problem))?;
            }
        }
        Ok(())
    })?;
    Ok(rows)
}

/// How layers are dealt to the `pp × vpp` chunks.
pub(super) struct Dealt {
    /// The slots of each chunk, empty ones included.
    pub sizes: Vec<u32>,
    /// The numbers of each chunk's layers there, and in the model.
    pub chunks: Vec<Vec<(u32, u32)>>,
    /// The stage of each chunk.
    pub stages: Vec<u32>,
}

pub(super) fn deal_layers(
    layers: u32,
    sharding: &crate::Sharding,
    options: &ExportOptions,
) -> Result<Dealt> {
    let empty = &options.noop_layers;
    if layers > MAX_LAYERS {
        return Err(Error::options(format!(
            "it has {layers} layers, and the limit is {MAX_LAYERS}"
        )));
    }
    let slots = layers + empty.len() as u32;
    if !empty.is_empty()
        && (options.trainer != Trainer::MindSpeed
            || (0..slots).filter(|slot| empty.contains(slot)).count() != empty.len())
    {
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
    let (pp, vpp) = (sharding.meshes.degrees().pp, sharding.vpp);
    let stages = sharding.stages(slots)?;
    let mut numbers = 0..;
    let chunks = stages.chunks().map(|own| {
        let filled = own.clone().filter(|slot| !empty.contains(slot));
        filled
            .map(|slot| slot - own.start)
            .zip(&mut numbers)
            .collect()
    });
    Ok(Dealt {
        sizes: stages.sizes().collect(),
        chunks: chunks.collect(),
        stages: (0..pp * vpp)
            .map(|chunk| stages.stage_of_chunk(chunk))
            .collect(),
    })
}
