//! What a framework insists on before it starts.

mod frameworks;
mod mindspeed;

use crate::estimate::split::Split;
use crate::rejection::divide;
use crate::{ContextExchange, Framework, Layout, Model, Rejection, Stages};

fn whole_blocks(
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
    divide(shape.heads, "attention heads", "tp", &[tp])?;
    if !shape.kv_heads.is_multiple_of(tp) && !tp.is_multiple_of(shape.kv_heads) {
        return Err(Rejection::KvHeads {
            tp,
            kv_heads: shape.kv_heads,
        });
    }
    if let Some(linear) = shape.linear_attention {
        divide(
            linear.key_heads,
            "key heads of linear attention",
            "tp",
            &[tp],
        )?;
        divide(
            linear.value_heads,
            "value heads of linear attention",
            "tp",
            &[tp],
        )?;
    }
    if let Some(kv_heads) = shape.global_heads.map(|heads| heads.kv_heads)
        && !kv_heads.is_multiple_of(tp)
        && !tp.is_multiple_of(kv_heads)
    {
        return Err(Rejection::KvHeads { tp, kv_heads });
    }
    if model.mlp_layers() > 0 {
        divide(shape.mlp_width, "rows of the MLP", "tp", &[tp])?;
        whole_blocks(model, "the MLP", shape.mlp_width.into(), tp)?;
    }
    let shared = shape.experts.map_or(0, |experts| experts.shared_width);
    divide(shared, "rows of the shared experts", "tp", &[tp])?;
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
        let framework = self.planner.rules;
        self.unsupported(framework).map_or(Ok(()), |what| {
            Err(Rejection::Unsupported { framework, what })
        })
    }

    pub fn check_shapes(&self) -> Result<(), Rejection> {
        let (model, seq_len) = (self.model(), self.planner.job().seq_len);
        let Layout {
            tp, cp, pp, vpp, ..
        } = self.layout;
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
            divide(
                heads.div_ceil(tp),
                things,
                "the Ulysses degree",
                &[self.ulysses],
            )?;
        }
        if self.layout.sequence_parallel {
            divide(seq_len, "tokens of a sequence", "tp × cp", &[tp, cp])?;
        }
        if self.layout.stage_layers.is_none() {
            Stages::even(model.layers, pp, vpp)?;
        }
        if vpp > 1 && !self.layout.is_folded() {
            divide(
                self.micro_batches,
                "micro-batches of an interleaved pipeline",
                "pp",
                &[pp],
            )?;
        }
        self.too_few_micro_batches().map_or(Ok(()), |what| {
            let framework = self.planner.rules;
            Err(Rejection::Unsupported { framework, what })
        })
    }
}
