//! The words in which a family describes its tensors: a tree of modules, as PyTorch has them.
//!
//! A module's name is the one in saved files. `*` in it stands for a number. A tensor with a size of 0 is
//! absent, so most parts that a config can leave out need no condition.

use crate::cut::{Cut, CutKind, Heads};
use crate::sizes::{ALWAYS, EXPERT, EXPERTS, HIDDEN, NEVER, Size, Test};

#[derive(Clone, Copy)]
pub(crate) struct Module {
    pub name: &'static str,
    pub live: Option<&'static str>,
    pub megatron: Option<&'static str>,
    pub alias: Option<&'static str>,
    pub repeats: Repeats,
    pub width: Option<Size>,
    pub when: Test,
    pub used_when: Test,
    /// A module has children, or else a shape.
    pub children: &'static [Module],
    pub shape: &'static [Size],
    /// Whether the name is the tensor's own, with no `.weight` after it.
    pub is_bare: bool,
    pub bias: Test,
    pub cut: Cut,
    pub heads: &'static [Heads],
    pub is_buffer: bool,
    pub keeps_type: bool,
}

/// What the `*` in a module's name counts.
#[derive(Clone, Copy)]
pub(crate) enum Repeats {
    Once,
    Layers,
    Times(Size),
}

const fn module(kind: CutKind, name: &'static str, shape: &'static [Size]) -> Module {
    Module {
        name,
        live: None,
        megatron: None,
        alias: None,
        repeats: Repeats::Once,
        width: None,
        when: ALWAYS,
        used_when: ALWAYS,
        children: &[],
        shape,
        is_bare: false,
        bias: NEVER,
        cut: Cut::new(kind),
        heads: &[],
        is_buffer: false,
        keeps_type: false,
    }
}

/// A module whose outputs tensor parallelism cuts.
pub(crate) const fn column(name: &'static str, shape: &'static [Size]) -> Module {
    module(CutKind::Column, name, shape)
}

/// A module whose inputs it cuts.
pub(crate) const fn row(name: &'static str, shape: &'static [Size]) -> Module {
    module(CutKind::Row, name, shape)
}

/// A module that every rank has whole.
pub(crate) const fn copied(name: &'static str, shape: &'static [Size]) -> Module {
    module(CutKind::Copy, name, shape)
}

/// A module with a row for each token.
pub(crate) const fn vocabulary(name: &'static str, shape: &'static [Size]) -> Module {
    module(CutKind::Vocabulary, name, shape)
}

/// A norm over one head, or over all of them.
pub(crate) const fn head_norm(name: &'static str, shape: &'static [Size]) -> Module {
    module(CutKind::HeadNorm, name, shape).bias(|at| at.model.biases.norm)
}

/// A norm over the residual stream.
pub(crate) const fn norm(name: &'static str) -> Module {
    copied(name, &[HIDDEN]).bias(|at| at.model.biases.norm)
}

/// A tensor that some files have and transformers passes over, such as a causal mask.
pub(crate) const fn unused(name: &'static str) -> Module {
    copied(name, &[]).bare().used_when(NEVER)
}

/// Modules under a common name, which may be empty.
pub(crate) const fn group(name: &'static str, children: &'static [Module]) -> Module {
    Module {
        children,
        ..copied(name, &[])
    }
}

/// The list of layers. What comes before it is on the first stage, and what follows on the last.
pub(crate) const fn layers(name: &'static str, children: &'static [Module]) -> Module {
    Module {
        repeats: Repeats::Layers,
        ..group(name, children).megatron("decoder.layers.*")
    }
}

/// Routed experts that are saved one by one, and stacked in a live model.
pub(crate) const fn experts(children: &'static [Module]) -> Module {
    group("experts.*", children)
        .live("experts")
        .megatron("experts.*")
        .times(EXPERTS)
        .width(EXPERT)
}

impl Module {
    pub const fn named(self, name: &'static str) -> Self {
        Self { name, ..self }
    }

    /// Its name in a live model. Neighbours with the same one are joined there, row below row.
    pub const fn live(self, name: &'static str) -> Self {
        Self {
            live: Some(name),
            ..self
        }
    }

    /// The same for Megatron's local layers.
    pub const fn megatron(self, name: &'static str) -> Self {
        Self {
            megatron: Some(name),
            ..self
        }
    }

    /// Another name that published files give it.
    pub const fn alias(self, name: &'static str) -> Self {
        Self {
            alias: Some(name),
            ..self
        }
    }

    pub const fn times(self, count: Size) -> Self {
        Self {
            repeats: Repeats::Times(count),
            ..self
        }
    }

    /// Sets `WIDTH` for the shapes inside it.
    pub const fn width(self, width: Size) -> Self {
        Self {
            width: Some(width),
            ..self
        }
    }

    /// A model has it only if this holds.
    pub const fn when(self, when: Test) -> Self {
        Self { when, ..self }
    }

    /// The same, but files may hold it all the same.
    pub const fn used_when(self, used_when: Test) -> Self {
        Self { used_when, ..self }
    }

    pub const fn shaped(self, shape: &'static [Size]) -> Self {
        Self { shape, ..self }
    }

    pub const fn bare(self) -> Self {
        Self {
            is_bare: true,
            ..self
        }
    }

    /// A bare tensor that is not trained, and so is not counted as a parameter.
    pub const fn buffer(self) -> Self {
        Self {
            is_buffer: true,
            ..self.bare()
        }
    }

    pub const fn bias(self, bias: Test) -> Self {
        Self { bias, ..self }
    }

    /// transformers holds it in f32, whatever the model's type.
    pub const fn keeps_type(self) -> Self {
        Self {
            keeps_type: true,
            ..self
        }
    }

    /// The heads of each of its fused parts.
    pub const fn heads(self, heads: &'static [Heads]) -> Self {
        Self { heads, ..self }
    }

    // The rest set the fields of its `Cut`.

    pub const fn dim(mut self, dim: usize) -> Self {
        self.cut.dim = Some(dim);
        self
    }

    pub const fn parts(mut self, parts: u32) -> Self {
        self.cut.parts = parts;
        self
    }

    pub const fn grouped(mut self) -> Self {
        self.cut.grouped = true;
        self
    }

    pub const fn may_be_transposed(mut self) -> Self {
        self.cut.may_be_transposed = true;
        self
    }

    /// A bare tensor whose first dimension counts experts.
    pub const fn stacked(mut self) -> Self {
        self.cut.stacked_experts = true;
        self.bare()
    }

    pub const fn never_tied(mut self) -> Self {
        self.cut.tied = false;
        self
    }
}

/// A module that has a shape, with what it inherits from those above it.
#[derive(Clone)]
pub(crate) struct Leaf {
    /// From the top of the tree down to itself.
    pub path: Vec<&'static Module>,
}

impl Leaf {
    /// All of them in some trees, in order.
    pub fn all(modules: &'static [Module]) -> Vec<Self> {
        let mut leaves = Vec::new();
        for module in modules {
            if module.children.is_empty() {
                leaves.push(Self { path: vec![module] });
            }
            for mut leaf in Self::all(module.children) {
                leaf.path.insert(0, module);
                leaves.push(leaf);
            }
        }
        leaves
    }

    pub fn module(&self) -> &'static Module {
        self.path[self.path.len() - 1]
    }

    pub fn is_in_layer(&self) -> bool {
        matches!(self.path[0].repeats, Repeats::Layers)
    }

    pub fn saved(&self) -> String {
        dotted(self.path.iter().map(|module| module.name))
    }

    pub fn live(&self) -> String {
        dotted(
            self.path
                .iter()
                .map(|module| module.live.unwrap_or(module.name)),
        )
    }

    pub fn alias(&self) -> String {
        dotted(
            self.path
                .iter()
                .map(|module| module.alias.unwrap_or(module.name)),
        )
    }

    pub fn megatron(&self) -> Option<String> {
        let names = self.path.iter().filter_map(|module| module.megatron);
        self.module().megatron.map(|_| dotted(names))
    }

    /// Whether it is an expert that a live model stacks with the others.
    pub fn is_stacked_live(&self) -> bool {
        self.path.iter().any(|module| {
            module.name.ends_with('*') && module.live.is_some_and(|live| !live.ends_with('*'))
        })
    }
}

/// Joins the names that are not empty.
pub(crate) fn dotted<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    Vec::from_iter(names.into_iter().filter(|name| !name.is_empty())).join(".")
}
