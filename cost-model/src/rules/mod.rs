//! What a framework insists on before it starts.

pub(crate) mod rejection;

use crate::estimate::split::Split;
use crate::rules::rejection::divide;
use crate::{
    ContextExchange, Framework, Layout, Model, Offload, PipelineSchedule, Recompute, Rejection,
    Stages, Zero,
};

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
        let framework = self.planner.profile().framework();
        self.unsupported(framework).map_or(Ok(()), |what| {
            Err(Rejection::Unsupported { framework, what })
        })
    }

    pub fn check_shapes(&self) -> Result<(), Rejection> {
        let (model, seq_len) = (self.model(), self.planner.job().seq_len);
        let Layout {
            tp,
            cp,
            pp,
            vpp,
            etp,
            ..
        } = self.layout;
        if let Some(experts) = model.experts {
            divide(experts.width, "rows of an expert", "etp", &[etp])?;
            whole_blocks(self.planner.model(), "an expert", experts.width.into(), etp)?;
        }
        if cp > 1 {
            // Each rank takes an early and a late piece, to even out the causal mask.
            divide(seq_len, "tokens of a sequence", "2 × cp", &[2, cp])?;
            divide(
                model.kv_heads.div_ceil(tp),
                "KV heads of a tp rank",
                "the Ulysses degree",
                &[self.ulysses],
            )?;
        }
        if self.layout.sequence_parallel {
            divide(seq_len, "tokens of a sequence", "tp × cp", &[tp, cp])?;
        }
        Stages::even(model.layers, pp, vpp)?;
        if vpp > 1 {
            divide(
                self.micro_batches,
                "micro-batches of an interleaved pipeline",
                "pp",
                &[pp],
            )?;
        }
        Ok(())
    }

    /// The first feature of the layout that the framework lacks.
    fn unsupported(&self, framework: Framework) -> Option<&'static str> {
        let Layout {
            tp,
            cp,
            pp,
            vpp,
            ep,
            etp,
            zero,
            recompute,
            offload,
            ..
        } = self.layout;
        let model = self.model();
        let first =
            |rules: &[(bool, &'static str)]| rules.iter().find(|rule| rule.0).map(|rule| rule.1);
        let (sparse, gpipe) = (
            model.experts.is_some(),
            pp > 1 && self.layout.schedule == PipelineSchedule::GPipe,
        );
        let (hsdp, offloads) = (
            self.dense.shards < self.dense.count,
            offload != Offload::None,
        );
        let exchange = self.layout.cp_exchange;
        let anywhere = [
            (vpp > 1 && pp == 1, "interleaving without a pipeline"),
            (vpp > 1 && gpipe, "an interleaved GPipe schedule"),
            (zero == Zero::Gradients && pp > 1, "ZeRO-2 under a pipeline"),
            (
                zero == Zero::Off && hsdp,
                "a shard group with nothing sharded",
            ),
            (
                sparse && tp > 1 && !self.layout.sequence_parallel,
                "experts under tp without sequence parallelism",
            ),
            (
                cp > 1 && !self.planner.job().flash_attention,
                "context parallelism without flash attention",
            ),
            (
                cp > 1
                    && exchange == ContextExchange::Hybrid
                    && (self.ulysses == 1 || self.ulysses == cp),
                "hybrid context parallelism with only one of its two parts",
            ),
        ];
        let megatron = || {
            first(&[
                (zero > Zero::Optimizer && pp > 1, "FSDP under a pipeline"),
                (gpipe, "the GPipe schedule"),
                (hsdp && sparse, "a shard group for a model with experts"),
                (
                    offload == Offload::Optimizer && zero != Zero::Optimizer,
                    "an offloaded optimizer without ZeRO-1",
                ),
                (
                    offload == Offload::Activations && (pp > 1 || recompute != Recompute::None),
                    "offloaded activations with a pipeline or recomputation",
                ),
            ])
        };
        let torchtitan = || {
            first(&[
                (
                    zero != Zero::Weights && self.dense.count > 1,
                    "any ZeRO stage but 3",
                ),
                (tp > model.kv_heads, "tp above the number of KV heads"),
                (
                    tp > 1 && !self.layout.sequence_parallel,
                    "tp without sequence parallelism",
                ),
                (
                    cp > 1 && exchange != ContextExchange::Ring,
                    "Ulysses attention",
                ),
                (
                    !self.planner.job().seq_len.is_multiple_of(2 * tp * cp),
                    "a sequence that 2 × tp × cp does not divide",
                ),
                (
                    sparse && etp != tp && (etp != 1 || ep == 1),
                    "an etp other than tp, or 1 under ep",
                ),
                (
                    ep > 1 && !(ep * etp).is_multiple_of(tp * cp),
                    "an ep × etp that tp × cp does not divide",
                ),
                (
                    ep > 1 && !(self.dense.shards * tp).is_multiple_of(ep * etp),
                    "an ep beyond the shard group",
                ),
                (
                    !self.dense.shards.is_multiple_of(cp),
                    "a shard group that cp does not divide",
                ),
                (
                    vpp > 2 && self.dealing().shortfall() > 1 + model.layers.div_ceil(pp * vpp),
                    "so uneven an interleaved pipeline",
                ),
                (offloads, "offloading of this kind"),
            ])
        };
        let basic = || {
            first(&[
                (cp > 1, "context parallelism"),
                (zero > Zero::Optimizer || hsdp, "FSDP"),
                (tp > model.kv_heads, "tp above the number of KV heads"),
                (offloads, "offloading"),
            ])
        };
        let uneven = (!model.layers.is_multiple_of(pp * vpp)).then_some("uneven pipeline stages");
        first(&anywhere).or_else(|| match framework {
            Framework::Generic if gpipe || offloads => None,
            Framework::Generic => torchtitan().and(megatron()),
            Framework::MegatronCore | Framework::MindSpeed => megatron(),
            Framework::Torchtitan => torchtitan(),
            Framework::MegatronLm | Framework::MegatronDeepSpeed => {
                basic().or(uneven).or_else(megatron)
            }
            Framework::Nanotron => basic().or_else(|| {
                let starved = self.dealing().starves();
                first(&[
                    (vpp > 1, "an interleaved pipeline"),
                    (starved, "a pipeline with empty stages"),
                ])
            }),
            Framework::ComposerFsdp => first(&[
                (tp > 1 || pp > 1 || cp > 1, "tp, pp or cp"),
                (zero == Zero::Optimizer, "ZeRO-1"),
                (offloads, "offloading"),
            ]),
        })
    }
}
