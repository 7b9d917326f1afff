//! What the backward pass computes again.

use core::fmt;

use crate::{Module, ModuleLayers, Modules, Rejection};

/// Which activations the backward pass computes again.
///
/// ```
/// use shardwright_cost_model::{Module, Modules, Recompute};
///
/// let recipe = Recompute::None.with_layers(3).with_modules(Modules::NONE.with(Module::Norm));
/// assert_eq!(recipe.to_string(), "norm + 3 layers");
/// assert_eq!(recipe.with_layers(0).with_modules(Modules::NONE), Recompute::None);
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(
    feature = "serde",
    serde(try_from = "RecomputeKeys", into = "RecomputeKeys")
)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "there is no heap")]
pub enum Recompute {
    /// None.
    #[default]
    None,
    /// What the [`Framework`](crate::Framework) means by it. As a rule that is Megatron's: the
    /// attention scores, MLA's up-projections and the experts' activation function. torchtitan
    /// keeps only the output of attention and of every other matrix product.
    Selective,
    /// All but each layer's input.
    Full,
    /// Some layers in full, chosen modules, or both.
    Partial(PartialRecompute),
}

/// The contents of [`Recompute::Partial`], which [`Recompute`]'s methods read and set. It has at least
/// one layer or one module.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PartialRecompute {
    layers: u32,
    /// Whether the other layers recompute selectively. It is never set beside `modules`.
    selective: bool,
    modules: Modules,
    module_layers: ModuleLayers,
}

named_enum! {
    /// The word for a [`Recompute`] in flags and files.
    #[non_exhaustive]
    RecomputeMode {
        /// Nothing is recomputed.
        None = "none",
        /// Parts of layers are: the framework's choice, unless modules are named.
        Selective = "selective",
        /// Whole layers are: all of them, unless their number is given.
        Full = "full",
    }
}

/// A [`Recompute`] as flags and files spell it. Converting refuses keys that contradict each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
pub struct RecomputeKeys {
    /// The kind. Left out, it follows from the other keys.
    pub mode: Option<RecomputeMode>,
    /// How many layers of each stage are recomputed in full.
    pub layers: Option<u32>,
    /// What the other layers recompute.
    pub modules: Modules,
    /// Modules that only so many of those layers recompute.
    pub module_layers: ModuleLayers,
}

impl Recompute {
    /// The same, with `layers` of each stage recomputed in full, and no others.
    #[must_use]
    pub fn with_layers(self, layers: u32) -> Self {
        PartialRecompute {
            layers,
            ..self.parts()
        }
        .into()
    }

    /// The same, with exactly these modules recomputed in every layer that is not recomputed in full.
    /// [`Recompute::Full`] has no such layer, and stays as it is.
    #[must_use]
    pub fn with_modules(self, modules: Modules) -> Self {
        if matches!(self, Self::Full) {
            return self;
        }
        let layers = self.layers().unwrap_or(0);
        PartialRecompute {
            layers,
            modules,
            ..PartialRecompute::default()
        }
        .into()
    }

    /// How many layers of each stage are recomputed in full, if that is neither none nor all.
    pub fn layers(&self) -> Option<u32> {
        self.partial()
            .map(|parts| parts.layers)
            .filter(|&layers| layers > 0)
    }

    /// Whether the layers that are not recomputed in full leave the choice to the framework.
    pub fn is_selective(&self) -> bool {
        matches!(self, Self::Selective) || self.partial().is_some_and(|parts| parts.selective)
    }

    /// The modules that those layers recompute by name.
    pub fn modules(&self) -> Modules {
        self.partial().map_or(Modules::NONE, |parts| parts.modules)
    }

    /// In how many layers of a stage one of those modules is recomputed, or `None` for all.
    pub fn module_layers(&self, module: Module, stage: u32) -> Option<u32> {
        self.partial()?.module_layers.on(module, stage)
    }

    /// The number of stages in each module's list, where its stages are not all alike.
    pub(crate) fn uneven_lists(&self) -> impl Iterator<Item = usize> {
        self.partial()
            .into_iter()
            .flat_map(|parts| parts.module_layers.uneven())
    }

    pub(crate) fn differs_by_stage(&self) -> bool {
        self.uneven_lists().next().is_some()
    }

    /// Its word in flags and files.
    pub fn mode(&self) -> RecomputeMode {
        match self {
            Self::None => RecomputeMode::None,
            Self::Full => RecomputeMode::Full,
            Self::Partial(parts) if parts.layers > 0 && !parts.selective => RecomputeMode::Full,
            Self::Partial(_) | Self::Selective => RecomputeMode::Selective,
        }
    }

    fn partial(&self) -> Option<&PartialRecompute> {
        match self {
            Self::Partial(parts) => Some(parts),
            _ => None,
        }
    }

    fn parts(&self) -> PartialRecompute {
        self.partial().copied().unwrap_or(PartialRecompute {
            selective: self.is_selective(),
            ..PartialRecompute::default()
        })
    }
}

impl From<PartialRecompute> for Recompute {
    fn from(parts: PartialRecompute) -> Self {
        if parts.layers > 0 || !parts.modules.is_empty() {
            Self::Partial(parts)
        } else if parts.selective {
            Self::Selective
        } else {
            Self::None
        }
    }
}

impl TryFrom<RecomputeKeys> for Recompute {
    type Error = Rejection;

    fn try_from(keys: RecomputeKeys) -> Result<Self, Rejection> {
        let counted = Module::ALL
            .iter()
            .copied()
            .filter(|&module| keys.module_layers.on(module, 0).is_some());
        let modules = counted.fold(keys.modules, Modules::with);
        let problem = match (keys.mode, keys.layers) {
            (Some(RecomputeMode::Full), None) if modules.is_empty() => return Ok(Self::Full),
            (Some(RecomputeMode::Full), None) => {
                "recompute is full, which leaves no layer to recompute only modules; give recompute_layers too"
            }
            (Some(RecomputeMode::Full), Some(0)) => "recompute is full, but recompute_layers is 0",
            (Some(RecomputeMode::None), Some(1..)) => {
                "recompute is none, but recompute_layers is above 0"
            }
            (Some(RecomputeMode::None), _) if !modules.is_empty() => {
                "recompute is none, but modules are named for recomputing"
            }
            (mode, layers) => {
                return Ok(Self::from(PartialRecompute {
                    layers: layers.unwrap_or(0),
                    selective: mode == Some(RecomputeMode::Selective) && modules.is_empty(),
                    modules,
                    module_layers: keys.module_layers,
                }));
            }
        };
        Err(Rejection::Contradiction { problem })
    }
}

impl From<Recompute> for RecomputeKeys {
    fn from(recompute: Recompute) -> Self {
        Self {
            mode: Some(recompute.mode()),
            layers: recompute.layers(),
            modules: recompute.modules(),
            module_layers: recompute.parts().module_layers,
        }
    }
}

/// A few words, such as `full` or `norm,activation + 3 layers`.
impl fmt::Display for Recompute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let modules = self.modules();
        let Some(layers) = self.layers() else {
            return if modules.is_empty() {
                self.mode().fmt(f)
            } else {
                modules.fmt(f)
            };
        };
        if self.is_selective() || !modules.is_empty() {
            write!(f, "{} + ", self.with_layers(0))?;
        }
        write!(f, "{layers} layer{}", if layers > 1 { "s" } else { "" })
    }
}
