//! Which trainer to write for, and how.

use shardwright_cost_model::{Layout, Planner};

use crate::Selection;

/// A form that a trainer loads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Trainer {
    /// Megatron's `torch_dist`.
    Megatron,
    /// Megatron's `--ckpt-format torch`.
    MegatronLegacy,
    /// MindSpeed-LLM's rank files, as its converter writes them.
    MindSpeed,
    /// A native PyTorch distributed checkpoint, as FSDP2 jobs load it.
    Dcp,
}

/// What becomes of the optimizer's state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OptimizerForm {
    /// It is kept, for the planned job's kind of optimizer, or else for the kind that saved it. Another trainer's goes
    /// to Megatron's distributed optimizer.
    #[default]
    Same,
    /// For a Megatron job with `--use-distributed-optimizer`.
    Distributed,
    /// For one that also has `--use-precision-aware-optimizer`, in bf16.
    PrecisionAware,
    /// For one with neither.
    Plain,
    /// It is left out.
    None,
}

/// How to write a checkpoint for a trainer. The degrees are in [`ReshardOptions`](crate::ReshardOptions).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExportOptions {
    /// The form to write.
    pub trainer: Trainer,
    /// The plan whose flags the job will have, for Megatron's forms. Its choices replace the defaults below. The
    /// [sharding](crate::ReshardOptions::sharding) should be that of the same layout.
    pub planned: Option<(Planner, Layout)>,
    /// Which tensors to take, and their type. Megatron's forms can only skip some.
    pub selection: Selection,
    /// What becomes of the optimizer's state.
    pub optimizer: OptimizerForm,
    /// Whether norms have Transformer Engine's names. By default they are as in the source's job, if
    /// that was this trainer's; otherwise they do for Megatron, and do not for MindSpeed-LLM.
    pub transformer_engine: Option<bool>,
    /// Whether a rank's experts are stored for one grouped product. By default they are as the
    /// source's job had them, if it had the same layers, and otherwise grouped. Megatron's local layers
    /// cannot group them.
    pub grouped_gemm: Option<bool>,
    /// The vocabulary is padded to a multiple of this times `tp`: by default that of the source's job, if it was this
    /// trainer's; otherwise 128 for Megatron, and 1 for MindSpeed-LLM.
    pub vocab_multiple: Option<u64>,
    /// Has `torch_dist` number its layers even if they are alike, as a job does whose
    /// `--moe-layer-freq` is a list.
    pub numbered_layers: bool,
    /// MindSpeed-LLM's empty slots among the layers.
    pub noop_layers: Vec<u32>,
    /// Whether MindSpeed-LLM's job has `--mla-mm-split`; by default, whether the source's had.
    pub mla_mm_split: Option<bool>,
    /// For [`Trainer::Dcp`], the dotted key to put the model under, such as `app.model`.
    pub model_key: Option<String>,
    /// The same for an optimizer that has no key yet; `optimizer` by default.
    pub optimizer_key: Option<String>,
}

impl ExportOptions {
    /// The defaults for a trainer.
    pub fn new(trainer: Trainer) -> Self {
        Self {
            trainer,
            planned: None,
            selection: Selection::default(),
            optimizer: OptimizerForm::default(),
            transformer_engine: None,
            grouped_gemm: None,
            vocab_multiple: None,
            numbered_layers: false,
            noop_layers: Vec::new(),
            mla_mm_split: None,
            model_key: None,
            optimizer_key: None,
        }
    }
}
