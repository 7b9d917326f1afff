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

/// Modules that stand beside their neighbours, under no name of their own.
pub(crate) const fn inline(children: &'static [Module]) -> Module {
    group("", children)
}

/// Modules under a common name.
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
    setters! {
        named(name: &'static str): name = name;
        /// Its name in a live model. Neighbours with the same one are joined there, row below row.
        live(name: &'static str): live = Some(name);
        /// The same for Megatron's local layers.
        megatron(name: &'static str): megatron = Some(name);
        /// Another name that published files give it.
        alias(name: &'static str): alias = Some(name);
        times(count: Size): repeats = Repeats::Times(count);
        /// Sets `WIDTH` for the shapes inside it.
        width(width: Size): width = Some(width);
        /// A model has it only if this holds.
        when(test: Test): when = test;
        /// The same, but files may hold it all the same.
        used_when(test: Test): used_when = test;
        shaped(shape: &'static [Size]): shape = shape;
        bare(): is_bare = true;
        bias(test: Test): bias = test;
        /// transformers holds it in f32, whatever the model's type.
        keeps_type(): keeps_type = true;
        /// The heads of each of its fused parts.
        heads(heads: &'static [Heads]): heads = heads;
        dim(dim: usize): cut.dim = Some(dim);
        parts(parts: u32): cut.parts = parts;
        grouped(): cut.grouped = true;
        may_be_transposed(): cut.may_be_transposed = true;
        never_tied(): cut.tied = false;
    }

    /// A bare tensor that is not trained, and so is not counted as a parameter.
    pub const fn buffer(mut self) -> Self {
        self.is_buffer = true;
        self.bare()
    }

    /// A bare tensor whose first dimension counts experts.
    pub const fn stacked(mut self) -> Self {
        self.cut.stacked_experts = true;
        self.bare()
    }
}

/// A module that has a shape, with what it inherits from those above it.
#[derive(Clone)]
pub(crate) struct Leaf {
    /// From the top of the tree down to itself.
    pub path: Vec<&'static Module>,
}

impl Leaf {
    pub fn alone(module: &'static Module) -> Self {
        Self { path: vec![module] }
    }

    /// All of them in some trees, in order.
    pub fn all(modules: &'static [Module]) -> Vec<Self> {
        let mut leaves = Vec::new();
        for module in modules {
            if module.children.is_empty() {
                leaves.push(Self::alone(module));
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

    fn name(&self, other: impl Fn(&Module) -> Option<&'static str>) -> String {
        let names = self.path.iter();
        dotted(names.map(|module| other(module).unwrap_or(module.name)))
    }

    pub fn saved(&self) -> String {
        self.name(|_| None)
    }

    pub fn live(&self) -> String {
        self.name(|module| module.live)
    }

    pub fn alias(&self) -> String {
        self.name(|module| module.alias)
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
