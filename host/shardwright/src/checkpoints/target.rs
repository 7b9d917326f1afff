//! The flags of `reshard` that choose a trainer's form.

use clap::ValueEnum;
use shardwright_config_io::input::parse_count;
use shardwright_reshard_io::{Dtype, ExportOptions, OptimizerForm, Selection, Trainer};

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(super) enum Form {
    /// A folder that transformers loads: the model alone, checked against its config
    Hf,
    /// Megatron's torch_dist
    Megatron,
    /// Megatron's --ckpt-format torch
    MegatronLegacy,
    /// MindSpeed-LLM's rank files
    Mindspeed,
    /// A PyTorch distributed checkpoint, for FSDP2
    Dcp,
}

#[derive(Clone, Copy, ValueEnum)]
enum Float {
    #[value(alias = "fp32", alias = "float32")]
    F32,
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(alias = "fp16", alias = "float16")]
    F16,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Layers {
    Local,
    #[value(name = "transformer_engine", alias = "transformer-engine")]
    TransformerEngine,
}

#[derive(Clone, Copy, ValueEnum)]
enum Optimizer {
    /// For a Megatron job with --use-distributed-optimizer
    Distributed,
    /// For one without
    Plain,
    /// Leave it out
    None,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Conversion")]
pub(super) struct TargetArgs {
    /// Write what this trainer or library loads [default: safetensors, under the source's names]
    #[arg(long, value_name = "FORM")]
    pub to: Option<Form>,
    /// Round floating-point weights once, to this type
    #[arg(long, value_name = "TYPE", ignore_case = true)]
    dtype: Option<Float>,
    /// Take only the tensors that match; * stands for any text; may be repeated
    #[arg(long, value_name = "GLOB")]
    only: Vec<String>,
    /// Leave out the tensors that match; may be repeated
    #[arg(long, value_name = "GLOB")]
    skip: Vec<String>,
    /// What becomes of the optimizer's state [default: kept, for the kind that saved it]
    #[arg(long, value_name = "KIND", requires = "to")]
    optimizer: Option<Optimizer>,
    /// Whose names the norms get [default: the source job's, or else transformer_engine; local for MindSpeed]
    #[arg(long, value_name = "LAYERS", requires = "to")]
    transformer_impl: Option<Layers>,
    /// Store a rank's experts for one grouped product [default: the source job's, or else true where the layers can]
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true", requires = "to")]
    moe_grouped_gemm: Option<bool>,
    /// With --to megatron: number the layers, as a job does whose --moe-layer-freq is a list
    #[arg(long, requires = "to")]
    numbered_layers: bool,
    /// With --to mindspeed: the empty slots among the layers
    #[arg(long, value_name = "A,B,...", value_delimiter = ',', value_parser = parse_count, requires = "to")]
    noop_layers: Vec<u32>,
    /// With --to dcp: put the model under this dotted key, such as app.model
    #[arg(long, value_name = "KEY", requires = "to")]
    model_key: Option<String>,
    /// With --to dcp: the key for an optimizer that has none yet [default: optimizer]
    #[arg(long, value_name = "KEY", requires = "to")]
    optimizer_key: Option<String>,
}

impl TargetArgs {
    pub fn selects(&self) -> bool {
        self.dtype.is_some() || !self.only.is_empty() || !self.skip.is_empty()
    }

    pub fn selection(&self) -> Selection {
        let mut selection = Selection::default();
        selection.only.clone_from(&self.only);
        selection.skip.clone_from(&self.skip);
        selection.dtype = self.dtype.map(|dtype| match dtype {
            Float::F32 => Dtype::F32,
            Float::Bf16 => Dtype::Bf16,
            Float::F16 => Dtype::F16,
        });
        selection
    }

    /// `None` if the output is safetensors.
    pub fn export(&self, vocab_multiple: Option<u64>) -> anyhow::Result<Option<ExportOptions>> {
        use Form::{Dcp, Megatron, MegatronLegacy, Mindspeed};
        let megatrons = &[Megatron, MegatronLegacy, Mindspeed][..];
        let flags = [
            (
                "--transformer-impl",
                self.transformer_impl.is_some(),
                megatrons,
            ),
            (
                "--moe-grouped-gemm",
                self.moe_grouped_gemm.is_some(),
                megatrons,
            ),
            (
                "--optimizer",
                matches!(
                    self.optimizer,
                    Some(Optimizer::Distributed | Optimizer::Plain)
                ),
                megatrons,
            ),
            ("--numbered-layers", self.numbered_layers, &[Megatron]),
            ("--noop-layers", !self.noop_layers.is_empty(), &[Mindspeed]),
            ("--model-key", self.model_key.is_some(), &[Dcp]),
            ("--optimizer-key", self.optimizer_key.is_some(), &[Dcp]),
        ];
        if let Some((flag, _, forms)) = flags
            .iter()
            .find(|(_, is_given, forms)| *is_given && self.to.is_none_or(|to| !forms.contains(&to)))
        {
            let names = Vec::from_iter(
                forms
                    .iter()
                    .filter_map(|form| Some(form.to_possible_value()?.get_name().to_owned())),
            );
            anyhow::bail!("{flag} goes with --to {}", names.join(" or "));
        }
        let mut options = ExportOptions::new(match self.to {
            None | Some(Form::Hf) => return Ok(None),
            Some(Megatron) => Trainer::Megatron,
            Some(MegatronLegacy) => Trainer::MegatronLegacy,
            Some(Mindspeed) => Trainer::MindSpeed,
            Some(Dcp) => Trainer::Dcp,
        });
        options.selection = self.selection();
        options.optimizer = match self.optimizer {
            None => OptimizerForm::Same,
            Some(Optimizer::Distributed) => OptimizerForm::Distributed,
            Some(Optimizer::Plain) => OptimizerForm::Plain,
            Some(Optimizer::None) => OptimizerForm::None,
        };
        options.transformer_engine = self
            .transformer_impl
            .map(|layers| layers == Layers::TransformerEngine);
        options.grouped_gemm = self.moe_grouped_gemm;
        options.vocab_multiple = vocab_multiple;
        options.numbered_layers = self.numbered_layers;
        options.noop_layers.clone_from(&self.noop_layers);
        options.model_key.clone_from(&self.model_key);
        options.optimizer_key.clone_from(&self.optimizer_key);
        Ok(Some(options))
    }
}
