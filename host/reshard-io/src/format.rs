//! The ways in which a checkpoint can be stored.

use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use crate::error::Result;
use crate::optimizer::{Optimizer, PackedOptimizer};
use crate::safetensors::shards::Contents;

/// How a checkpoint is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Format {
    /// Whole tensors in one safetensors file, or in several with a Hugging Face index.
    Safetensors,
    /// One safetensors file for each rank, as this crate writes them.
    RankFiles,
    /// A PyTorch distributed checkpoint made of safetensors shards.
    TorchSafetensors,
    /// A PyTorch distributed checkpoint made of `.metadata` and `.distcp` files. Megatron's
    /// `torch_dist` is one.
    TorchNative,
    /// Whole tensors in one `torch.save` file, or in several with a Hugging Face index.
    TorchSave,
    /// Megatron's `--ckpt-format torch`: a `torch.save` file for each model-parallel rank.
    MegatronLegacy,
    /// MindSpeed-LLM's variant of that.
    #[serde(rename = "mindspeed")]
    MindSpeed,
    /// verl's `torch.save` file of sharded tensors for each FSDP rank.
    Verl,
    /// DeepSpeed's files: ZeRO's flat partitions, with AutoTP's shards or with experts.
    Deepspeed,
}

impl From<Contents> for Format {
    fn from(contents: Contents) -> Self {
        match contents {
            Contents::Whole => Self::Safetensors,
            Contents::RankFiles => Self::RankFiles,
            Contents::TorchShards => Self::TorchSafetensors,
        }
    }
}

impl Format {
    /// Whether it is one of those that trainers write with PyTorch's pickles.
    pub(crate) fn is_pickled(self) -> bool {
        !matches!(
            self,
            Self::Safetensors | Self::RankFiles | Self::TorchSafetensors
        )
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Safetensors => return Contents::Whole.fmt(f),
            Self::RankFiles => return Contents::RankFiles.fmt(f),
            Self::TorchSafetensors => return Contents::TorchShards.fmt(f),
            Self::TorchNative => "a native PyTorch distributed checkpoint",
            Self::TorchSave => "whole tensors saved by torch.save",
            Self::MegatronLegacy => "Megatron's legacy rank files",
            Self::MindSpeed => "MindSpeed-LLM's rank files",
            Self::Verl => "verl's FSDP rank files",
            Self::Deepspeed => "DeepSpeed ZeRO partitions",
        })
    }
}

/// What a reader learns besides the tensors and entries that it adds to the catalog.
pub(crate) struct Found {
    pub format: Format,
    pub optimizer: Option<PackedOptimizer>,
}

impl Format {
    /// With an optimizer whose state is not among the tensors.
    pub(crate) fn with_packed(
        self,
        unpack: impl Fn() -> Result<Optimizer> + Send + Sync + RefUnwindSafe + 'static,
    ) -> Found {
        Found {
            format: self,
            optimizer: Some(PackedOptimizer(Arc::new(unpack))),
        }
    }
}

impl From<Format> for Found {
    fn from(format: Format) -> Self {
        Self {
            format,
            optimizer: None,
        }
    }
}
