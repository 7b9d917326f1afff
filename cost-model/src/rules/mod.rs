//! What a framework insists on before it starts.

mod frameworks;
mod mindspeed;

use crate::estimate::split::Split;
use crate::rejection::divide;
use crate::{ContextExchange, Framework, Layout, Model, Rejection, Stages};

pub(crate) fn whole_blocks(
    model: &Model,
    matrix: &'static str,
    width: u64,
    parts: u32,
) -> Result<(), Rejection> {
    // A width is cut by rows in one matrix and by columns in the next, so both sides of a block
    // matter.
    let mut sides = model.architecture().fp8_block.into_iter().flatten();
    match sides
        .find(|&block| parts > 1 && !width.is_multiple_of(u64::from(parts) * u64::from(block)))
    {
        Some(block) => Err(Rejection::Fp8Block {
            matrix,
            width,
            parts,
            block,
        }),
        None => Ok(()),
    }
}

/// Whether `tp` cuts every matrix of the model evenly.
pub(crate) fn check_tp(model: &Model, tp: u32) -> Result<(), Rejection> {
    let shape = model.architecture();
    let cut = |count, things| divide(count, things, "tp", &[tp]);
    let cut_or_copy =
        |kv_heads: u32| match kv_heads.is_multiple_of(tp) || tp.is_multiple_of(kv_heads) {
            true => Ok(()),
            false => Err(Rejection::KvHeads { tp, kv_heads }),
        };
    cut(shape.heads, "attention heads")?;
    cut_or_copy(shape.kv_heads)?;
    if let Some(linear) = shape.linear_attention {
        cut(linear.key_heads, "key heads of linear attention")?;
        cut(linear.value_heads, "value heads of linear attention")?;
    }
    if let Some(global) = shape.global_heads {
        cut_or_copy(global.kv_heads)?;
    }
    if model.mlp_layers() > 0 {
        cut(shape.mlp_width, "rows of the MLP")?;
        whole_blocks(model, "the MLP", shape.mlp_width.into(), tp)?;
    }
    let shared = shape.experts.map_or(0, |experts| experts.shared_width);
    cut(shared, "rows of the shared experts")?;
    whole_blocks(model, "the shared experts", shared.into(), tp)?;

    let (heads, head) = (u64::from(shape.heads), u64::from(shape.head_dim));
    let (rope, value) = shape.latent.map_or((0, head), |latent| {
        (latent.rope_dim.into(), latent.value_dim.into())
    });
    whole_blocks(model, "the query projection", heads * (head + rope), tp)?;
    whole_blocks(model, "attention's output", heads * value, tp)?;
    let keys = if shape.latent.is_some() {
        heads * (head + value)
    } else {
        u64::from(shape.kv_heads) * head
    };
    whole_blocks(model, "the key projection", keys, tp.min(shape.kv_heads))
}

impl Split<'_> {
    pub fn check(&self) -> Result<(), Rejection> {
        check_tp(self.planner.model(), self.layout.tp)?;
        self.check_shapes()?;
        self.check_framework()
    }

    pub fn check_framework(&self) -> Result<(), Rejection> {
        self.refuse(self.unsupported(self.planner.rules))
    }

    fn refuse(&self, lack: Option<&'static str>) -> Result<(), Rejection> {
        let framework = self.planner.rules;
        lack.map_or(Ok(()), |what| {
            Err(Rejection::Unsupported { framework, what })
        })
    }

    pub fn check_shapes(&self) -> Result<(), Rejection> {
        let (model, seq_len) = (self.model(), self.job().seq_len);
        let Layout { tp, cp, pp, .. } = self.layout;
        let vpp = self.layout.vpp;
        let etp = self.layout.etp();
        if let Some(experts) = model.experts {
            divide(experts.width, "rows of an expert", "etp", &[etp])?;
            whole_blocks(self.planner.model(), "an expert", experts.width.into(), etp)?;
        }
        if cp > 1 {
            // MindSpeed repeats the KV heads for Ulysses, which needs no reordered sequence there.
            let is_mindspeed = self.planner.rules == Framework::MindSpeed;
            if is_mindspeed && self.layout.cp_exchange == ContextExchange::Ulysses {
                divide(seq_len, "tokens of a sequence", "cp", &[cp])?;
            } else {
                // Each rank takes an early and a late piece, to even out the causal mask.
                divide(seq_len, "tokens of a sequence", "2 × cp", &[2, cp])?;
            }
            let (heads, things) = match is_mindspeed {
                true => (model.heads, "attention heads of a tp rank"),
                false => (model.kv_heads, "KV heads of a tp rank"),
            };
            let heads = heads.div_ceil(tp);
            divide(heads, things, "the Ulysses degree", &[self.ulysses])?;
        }
        if self.layout.sequence_parallel {
            divide(seq_len, "tokens of a sequence", "tp × cp", &[tp, cp])?;
        }
        if self.layout.stage_layers.is_none() {
            Stages::even(model.layers, pp, vpp)?;
        }
        if vpp > 1 && !self.layout.is_folded() {
            let things = "micro-batches of an interleaved pipeline";
            divide(self.micro_batches, things, "pp", &[pp])?;
        }
        self.refuse(self.too_few_micro_batches())
    }
}
