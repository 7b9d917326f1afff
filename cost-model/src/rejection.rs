//! Why a layout cannot be estimated, or would not start.

use shardwright_topology::error_enum;

use crate::Framework;

error_enum! {
    /// What is wrong with a layout.
    #[derive(Eq)]
    pub enum Rejection {
        /// A degree or the micro-batch is 0.
        #[non_exhaustive]
        Zero { what: &'static str } => "{what} is 0, and must be at least 1";
        /// `factor` does not divide `count` things.
        #[non_exhaustive]
        Indivisible { factor: &'static str, value: u128, count: u64, things: &'static str }
            => "{factor} is {value}, which does not divide the {count} {things}";
        /// `tp` neither divides the KV heads nor is a multiple of them.
        #[non_exhaustive]
        KvHeads { tp: u32, kv_heads: u32 }
            => "tp is {tp}, which neither divides the {kv_heads} KV heads nor is a multiple of them";
        /// A cut falls inside a block of fp8 weights that share a scale.
        #[non_exhaustive]
        Fp8Block { matrix: &'static str, width: u64, parts: u32, block: u32 }
            => "cutting the {width} rows of {matrix} {parts} ways would split its fp8 blocks of {block}";
        /// There are more pipeline chunks than the limit, which for a real job comes from its layers.
        #[non_exhaustive]
        TooManyChunks { chunks: u64, max: u32 }
            => "pp × vpp is {chunks}, but the layers can be dealt to at most {max} chunks";
        /// Experts are spread, but the model has none.
        NoExperts => "ep is above 1, but the model has no experts";
        /// Something is offloaded, but the cluster has no host link.
        NoHostLink => "offloading needs a host link, and the cluster has none";
        /// The framework does not offer this combination.
        #[non_exhaustive]
        Unsupported { framework: Framework, what: &'static str }
            => "{} {} not start {what}",
               if framework == Framework::Generic { "frameworks" } else { framework.name() },
               if framework == Framework::Generic { "do" } else { "does" };
        /// A list of stage layers does not have one size for each of the `pp × vpp` chunks.
        #[non_exhaustive]
        StageCount { given: usize, pp: u32, vpp: u32 }
            => "the stage layers list {given} chunks, but pp {pp} × vpp {vpp} is {}", u64::from(pp) * u64::from(vpp);
        /// A list of stage layers does not add up to the model's.
        #[non_exhaustive]
        StageLayers { total: u64, layers: u32 }
            => "the stage layers add up to {total}, but the model has {layers} layers";
        /// A list of counts of layers has more than `most` of them, or one above 255.
        #[non_exhaustive]
        LongList { most: usize } => "a list of layers may have up to {most} counts, each at most 255";
        /// A module's list of recomputed layers does not have one count for each stage.
        #[non_exhaustive]
        ModuleCount { given: usize, pp: u32 }
            => "a module's recomputed layers are listed for {given} stages, but pp is {pp}";
        /// Two choices say opposite things.
        Contradiction { problem: &'static str } => "{problem}";
        /// There is no such stage of ZeRO.
        #[non_exhaustive]
        ZeroStage { stage: u8 } => "zero is {stage}, and must be from 0 to 3";
        /// DualPipeV is asked for with other than two chunks a stage.
        #[non_exhaustive]
        DualPipeChunks { vpp: u32 } => "DualPipeV has two chunks on each stage, but vpp is {vpp}";
    }
}

/// Divides `count` things by the product of some positive factors.
pub(crate) fn divide(
    count: u32,
    things: &'static str,
    factor: &'static str,
    factors: &[u32],
) -> Result<u32, Rejection> {
    let value: u128 = factors.iter().map(|&factor| u128::from(factor)).product();
    match u32::try_from(value) {
        Ok(divisor) if count.is_multiple_of(divisor) => Ok(count / divisor),
        _ => Err(Rejection::Indivisible {
            factor,
            value,
            count: count.into(),
            things,
        }),
    }
}
