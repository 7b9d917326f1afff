//! The options of `reshard` that choose a trainer's form.

use serde::Deserialize;
#[cfg(feature = "clap")]
use shardwright_config_io::input::parse_count;
use shardwright_config_io::{SavedLayout, options};
use shardwright_reshard_io::{Dtype, ExportOptions, OptimizerForm, Selection, Trainer};

use crate::Error;
use crate::request::needs;

/// What a converted checkpoint is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum Target {
    /// A folder that transformers loads: the model alone, checked against its config
    Hf,
    /// Megatron's torch_dist
    Megatron,
    /// Megatron's --ckpt-format torch
    MegatronLegacy,
    /// MindSpeed-LLM's rank files
    #[serde(rename = "mindspeed")]
    #[cfg_attr(feature = "clap", value(name = "mindspeed"))]
    MindSpeed,
    /// A PyTorch distributed checkpoint, for FSDP2
    Dcp,
}

/// A type that weights can be rounded to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs, reason = "each is the type of its name")]
pub enum Float {
    #[serde(alias = "fp32", alias = "float32")]
    #[cfg_attr(feature = "clap", value(alias = "fp32", alias = "float32"))]
    F32,
    #[serde(alias = "bfloat16")]
    #[cfg_attr(feature = "clap", value(alias = "bfloat16"))]
    Bf16,
    #[serde(alias = "fp16", alias = "float16")]
    #[cfg_attr(feature = "clap", value(alias = "fp16", alias = "float16"))]
    F16,
}

/// A value of Megatron's `--transformer-impl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(
    feature = "clap",
    derive(clap::ValueEnum),
    value(rename_all = "snake_case")
)]
#[serde(rename_all = "snake_case")]
#[allow(missing_docs, reason = "each is Megatron's value of its name")]
pub enum TransformerImpl {
    Local,
    #[cfg_attr(feature = "clap", value(alias = "transformer-engine"))]
    TransformerEngine,
}

/// What becomes of an optimizer's state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "clap", derive(clap::ValueEnum))]
#[serde(rename_all = "kebab-case")]
pub enum OptimizerKind {
    /// For a Megatron job with --use-distributed-optimizer
    Distributed,
    /// For one that also has --use-precision-aware-optimizer, in bf16
    PrecisionAware,
    /// For one with neither
    Plain,
    /// Leave it out
    None,
}

options! {
    /// Which tensors `reshard` writes, and for whom.
    #[heading = "Conversion"]
    pub struct TargetOptions {
        /// Write what this trainer or library loads [default: safetensors, under the source's names]
        #[arg(long, value_name = "FORM")]
        pub to: Option<Target>,
        /// Round floating-point weights once, to this type
        #[arg(long, value_name = "TYPE", ignore_case = true)]
        pub dtype: Option<Float>,
        /// Take only the tensors that match; * stands for any text; may be repeated
        #[arg(long, value_name = "GLOB")]
        pub only: Vec<String>,
        /// Leave out the tensors, entries or settings (args.NAME, config.KEY) that match; may be repeated
        #[arg(long, value_name = "GLOB")]
        pub skip: Vec<String>,
        /// What becomes of the optimizer's state [default: kept, for the planned job's kind or the one that saved it]
        #[arg(long, value_name = "KIND")]
        pub optimizer: Option<OptimizerKind>,
        /// Whose names the norms get [default: the source job's, or else transformer_engine; local for MindSpeed]
        #[arg(long, value_name = "LAYERS")]
        pub transformer_impl: Option<TransformerImpl>,
        /// Store a rank's experts for one grouped product [default: the source job's, or else true
        /// where the layers can]
        #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
        pub moe_grouped_gemm: Option<bool>,
        /// With --to megatron: number the layers, as a job does whose --moe-layer-freq is a list
        #[arg(long)]
        pub numbered_layers: bool,
        /// With --to mindspeed: the empty slots among the layers
        #[arg(long, value_name = "A,B,...", value_delimiter = ',', value_parser = parse_count)]
        pub noop_layers: Vec<u32>,
        /// With --to mindspeed: part each up projection of latent attention in two [default: as the source's job]
        #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
        pub mla_mm_split: Option<bool>,
        /// With --to dcp: put the model under this dotted key, such as app.model
        #[arg(long, value_name = "KEY")]
        pub model_key: Option<String>,
        /// With --to dcp: the key for an optimizer that has none yet [default: optimizer]
        #[arg(long, value_name = "KEY")]
        pub optimizer_key: Option<String>,
    }
}

impl TargetOptions {
    pub(super) fn selects(&self) -> bool {
        self.drops_optimizer()
            || self.dtype.is_some()
            || !self.only.is_empty()
            || !self.skip.is_empty()
    }

    /// A trainer's form has its own option for this.
    fn drops_optimizer(&self) -> bool {
        self.to.is_none() && self.optimizer == Some(OptimizerKind::None)
    }

    pub(super) fn selection(&self) -> Selection {
        let mut selection = Selection::default();
        selection.only.clone_from(&self.only);
        selection.skip.clone_from(&self.skip);
        selection.without_optimizer = self.drops_optimizer();
        selection.dtype = self.dtype.map(|dtype| match dtype {
            Float::F32 => Dtype::F32,
            Float::Bf16 => Dtype::Bf16,
            Float::F16 => Dtype::F16,
        });
        selection
    }

    /// Refuses an option that means nothing to the form.
    fn check(&self) -> Result<(), Error> {
        use Target::{Dcp, Megatron, MegatronLegacy, MindSpeed};
        let is_megatrons = matches!(self.to, Some(Megatron | MegatronLegacy | MindSpeed));
        let megatrons = ("--to megatron, megatron-legacy or mindspeed", is_megatrons);
        let megatron = ("--to megatron", self.to == Some(Megatron));
        let mindspeed = ("--to mindspeed", self.to == Some(MindSpeed));
        let dcp = ("--to dcp", self.to == Some(Dcp));
        let names_a_form = !matches!(self.optimizer, None | Some(OptimizerKind::None));
        needs(("--optimizer", names_a_form), megatrons)?;
        needs(
            ("--transformer-impl", self.transformer_impl.is_some()),
            megatrons,
        )?;
        needs(
            ("--moe-grouped-gemm", self.moe_grouped_gemm.is_some()),
            megatrons,
        )?;
        needs(("--numbered-layers", self.numbered_layers), megatron)?;
        needs(("--noop-layers", !self.noop_layers.is_empty()), mindspeed)?;
        needs(("--mla-mm-split", self.mla_mm_split.is_some()), mindspeed)?;
        needs(("--model-key", self.model_key.is_some()), dcp)?;
        needs(("--optimizer-key", self.optimizer_key.is_some()), dcp)
    }

    /// `None` if the output is safetensors.
    pub(super) fn export(
        &self,
        vocab_multiple: Option<u64>,
        saved: Option<&SavedLayout>,
    ) -> Result<Option<ExportOptions>, Error> {
        self.check()?;
        let mut options = ExportOptions::new(match self.to {
            None | Some(Target::Hf) => return Ok(None),
            Some(Target::Megatron) => Trainer::Megatron,
            Some(Target::MegatronLegacy) => Trainer::MegatronLegacy,
            Some(Target::MindSpeed) => Trainer::MindSpeed,
            Some(Target::Dcp) => Trainer::Dcp,
        });
        options.planned = saved.map(|saved| (*saved.planner(), *saved.layout()));
        options.selection = self.selection();
        options.optimizer = match self.optimizer {
            None => OptimizerForm::Same,
            Some(OptimizerKind::Distributed) => OptimizerForm::Distributed,
            Some(OptimizerKind::PrecisionAware) => OptimizerForm::PrecisionAware,
            Some(OptimizerKind::Plain) => OptimizerForm::Plain,
            Some(OptimizerKind::None) => OptimizerForm::None,
        };
        options.transformer_engine = self
            .transformer_impl
            .map(|layers| layers == TransformerImpl::TransformerEngine);
        options.grouped_gemm = self.moe_grouped_gemm;
        options.vocab_multiple = vocab_multiple;
        options.numbered_layers = self.numbered_layers;
        options.noop_layers.clone_from(&self.noop_layers);
        options.mla_mm_split = self.mla_mm_split;
        options.model_key.clone_from(&self.model_key);
        options.optimizer_key.clone_from(&self.optimizer_key);
        Ok(Some(options))
    }
}
