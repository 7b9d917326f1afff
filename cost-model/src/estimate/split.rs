//! A layout whose arithmetic works out, and what follows from it.

use shardwright_topology::ParallelAxis::{self, Cp, Dp, Ep, Pp, Tp};
use shardwright_topology::factor::gcd;
use shardwright_topology::order;

use crate::layout::stages::{check_chunks, check_sizes};
use crate::rejection::divide;
use crate::{Architecture, Constant, ContextExchange, Job, Layout, Offload, Planner, Rejection};

/// Bytes of a weight or an activation.
pub(crate) const BYTES_PER_BF16: f64 = 2.0;

/// Keeps a lenient estimate quick, far above any real pipeline.
const MAX_CHUNKS: u32 = 1 << 14;

/// The ranks that hold the same parameters, `stride` apart, of which `shards` neighbours share one
/// copy.
#[derive(Clone, Copy)]
pub(crate) struct Replicas {
    pub count: u32,
    pub shards: u32,
    pub stride: u32,
}

#[derive(Clone, Copy)]
pub(crate) struct Split<'a> {
    pub planner: &'a Planner,
    pub layout: Layout,
    pub dp: u32,
    pub micro_batches: u32,
    pub dense: Replicas,
    pub experts: Replicas,
    /// The part of `cp` that uses all-to-alls. The rest is a ring.
    pub ulysses: u32,
    /// A micro-batch's tokens on one rank, and those of them that it norms and routes.
    pub tokens: f64,
    pub own_tokens: f64,
    /// Heads on the busiest rank.
    pub heads: f64,
    pub kv_heads: f64,
    /// The width of a query or key head, and of a value head.
    pub qk_dim: f64,
    pub value_dim: f64,
    /// Rows that the busiest rank's routed experts see in a micro-batch.
    pub expert_rows: f64,
}

/// How many ranks lie between neighbours along an axis of the dense mesh.
fn dense_stride(layout: &Layout, axis: ParallelAxis, dp: u32) -> u32 {
    order::stride(axis, |axis| match axis {
        Tp => layout.tp,
        Cp => layout.cp,
        Ep => 1,
        Dp => dp,
        Pp => layout.pp,
    })
}

/// The same in the experts' mesh.
fn expert_stride(layout: &Layout, axis: ParallelAxis, edp: u32) -> u32 {
    order::stride(axis, |axis| match axis {
        Tp => layout.etp(),
        Cp => 1,
        Ep => layout.ep,
        Dp => edp,
        Pp => layout.pp,
    })
}

impl<'a> Split<'a> {
    pub fn new(planner: &'a Planner, layout: &Layout) -> Result<Self, Rejection> {
        let (model, job) = (planner.model().architecture(), planner.job());
        let Layout { tp, cp, pp, .. } = *layout;
        let vpp = layout.vpp;
        let ep = layout.ep;
        let etp = layout.etp();
        let zero = first_of! {
            tp == 0 => "tp",
            cp == 0 => "cp",
            pp == 0 => "pp",
            vpp == 0 => "vpp",
            ep == 0 => "ep",
            etp == 0 => "etp",
            layout.shard_group == Some(0) => "the shard group",
            layout.ulysses_degree == Some(0) => "the Ulysses degree",
            layout.offload_layers == Some(0) => "the number of offloaded layers",
            layout.loss_chunks == Some(0) => "the number of loss chunks",
        };
        if let Some(what) = zero {
            return Err(Rejection::Zero { what });
        }
        let dp = divide(job.devices, "devices", "tp × cp × pp", &[tp, cp, pp])?;
        check_chunks(pp, vpp, MAX_CHUNKS)?;
        if layout.is_folded() && vpp != 2 {
            return Err(Rejection::DualPipeChunks { vpp });
        }
        if let Some(sizes) = &layout.stage_layers {
            check_sizes(model.layers, pp, vpp, sizes.iter())?;
        }
        if let Some(given) = layout
            .recompute
            .uneven_lists()
            .find(|&given| given != pp as usize)
        {
            return Err(Rejection::ModuleCount { given, pp });
        }
        if layout.offload != Offload::None && planner.cluster().machine().host_link().is_none() {
            return Err(Rejection::NoHostLink);
        }

        let shards = layout.shard_group.unwrap_or(dp * cp);
        divide(dp * cp, "replicas (dp × cp)", "the shard group", &[shards])?;
        let dense = Replicas {
            count: dp * cp,
            shards,
            stride: dense_stride(layout, Cp, dp),
        };
        let experts = match model.experts {
            None if ep > 1 => return Err(Rejection::NoExperts),
            None => dense,
            Some(experts) => {
                divide(experts.routed, "experts", "ep", &[ep])?;
                let stage = job.devices / pp;
                let count = divide(stage, "devices of a pipeline stage", "ep × etp", &[ep, etp])?;
                Replicas {
                    count,
                    shards: order::expert_shard_group(shards * tp, ep * etp, count),
                    stride: expert_stride(layout, Dp, count),
                }
            }
        };

        let (heads, kv_heads) = (model.heads.div_ceil(tp), model.kv_heads.div_ceil(tp));
        let per_server = planner.per_server().unwrap_or(job.devices);
        let ulysses = match layout.cp_exchange {
            ContextExchange::Ring => 1,
            ContextExchange::Ulysses => cp,
            ContextExchange::Hybrid => match layout.ulysses_degree {
                Some(degree) => {
                    divide(cp, "ranks of cp", "the Ulysses degree", &[degree]).map(|_| degree)?
                }
                None => gcd(gcd(cp, kv_heads), (per_server / tp).max(1)),
            },
        };
        let mut split = Self {
            planner,
            layout: *layout,
            dp,
            micro_batches: 0,
            dense,
            experts,
            ulysses,
            tokens: 0.0,
            own_tokens: 0.0,
            heads: heads.into(),
            kv_heads: kv_heads.into(),
            qk_dim: f64::from(model.head_dim + model.latent.map_or(0, |latent| latent.rope_dim)),
            value_dim: model
                .latent
                .map_or(model.head_dim, |latent| latent.value_dim)
                .into(),
            expert_rows: 0.0,
        };
        split.resize(layout.micro_batch)?;
        Ok(split)
    }

    /// Changes the micro-batch, and all that follows from it.
    pub fn resize(&mut self, micro_batch: u32) -> Result<(), Rejection> {
        let job = self.job();
        let layout = &mut self.layout;
        if micro_batch == 0 {
            let what = "the micro-batch";
            return Err(Rejection::Zero { what });
        }
        let things = "sequences of the global batch";
        self.micro_batches = divide(
            job.global_batch,
            things,
            "dp × micro-batch",
            &[self.dp, micro_batch],
        )?;
        layout.micro_batch = micro_batch;
        self.tokens = f64::from(job.seq_len) * f64::from(micro_batch) / f64::from(layout.cp);
        let parts = if layout.sequence_parallel {
            layout.tp
        } else {
            1
        };
        self.own_tokens = self.tokens / f64::from(parts);
        let top_k = self.model().experts.map_or(0, |experts| experts.top_k);
        let capacity = job.expert_capacity.unwrap_or(f64::MAX);
        let skew = job.expert_skew.min(capacity.min(self.layout.ep.into()));
        self.expert_rows = self.own_tokens * self.token_sharers() * f64::from(top_k) * skew;
        Ok(())
    }

    /// The ranks of an expert's `etp` group that each bring tokens of their own.
    pub fn token_sharers(&self) -> f64 {
        if self.layout.sequence_parallel {
            self.layout.etp().into()
        } else {
            1.0
        }
    }

    pub fn job(&self) -> &'a Job {
        self.planner.job()
    }

    pub fn has_experts(&self) -> bool {
        self.model().experts.is_some()
    }

    pub fn model(&self) -> &Architecture {
        self.planner.model().architecture()
    }

    pub fn constant(&self, constant: Constant) -> f64 {
        self.planner.profile().get(constant)
    }

    pub fn dense_stride(&self, axis: ParallelAxis) -> u32 {
        dense_stride(&self.layout, axis, self.dp)
    }

    pub fn expert_stride(&self, axis: ParallelAxis) -> u32 {
        expert_stride(&self.layout, axis, self.experts.count)
    }

    pub fn hidden(&self) -> f64 {
        self.model().hidden.into()
    }

    /// The width of a routed expert's input and output.
    pub fn expert_input(&self) -> f64 {
        self.model().expert_input().into()
    }

    /// One rank's share of a width that `tp` cuts.
    pub fn cut(&self, width: u32) -> f64 {
        f64::from(width) / f64::from(self.layout.tp)
    }

    /// One rank's share of a routed expert's inner width.
    pub fn expert_width(&self) -> f64 {
        self.model().experts.map_or(0.0, |experts| {
            f64::from(experts.width) / f64::from(self.layout.etp())
        })
    }

    pub fn local_experts(&self) -> f64 {
        self.model()
            .experts
            .map_or(0.0, |experts| f64::from(experts.routed / self.layout.ep))
    }

    /// Matrices that feed an MLP's activation function.
    pub fn mlp_inputs(&self) -> f64 {
        if self.model().gated { 2.0 } else { 1.0 }
    }

    /// The width on one rank of the keys and values together.
    pub fn kv_width(&self) -> f64 {
        self.kv_heads * (self.qk_dim + self.value_dim)
    }

    /// The width on one rank of the queries and attention's output together.
    pub fn query_width(&self) -> f64 {
        self.heads * (self.qk_dim + self.value_dim)
    }

    /// Keys and values after Ulysses has dealt out the heads, each rank getting at least one.
    pub fn exchanged_kv_width(&self) -> f64 {
        self.kv_heads.max(self.ulysses.into()) * (self.qk_dim + self.value_dim)
    }
}
