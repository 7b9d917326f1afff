//! From a rule and a shape to the split of one tensor-parallel axis.

use shardwright_families::{CutKind, Stage};
use shardwright_reshard_math::{Part, Split};

use super::name::{Role, Side};
use super::ruling::{Rule, Ruling};
use crate::{AnyConfig, TensorInfo};

/// A sentence about one tensor; the caller adds its name.
pub(super) type Problem = String;

/// Why a tensor cannot be placed. A rule file cures all but the last.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Refusal {
    NoSplit,
    NoExpert,
    NoStage,
    Other(Problem),
}

impl From<Problem> for Refusal {
    fn from(problem: Problem) -> Self {
        Self::Other(problem)
    }
}

pub(crate) struct Cutter<'a> {
    /// Sorted by name.
    pub tensors: &'a [&'a TensorInfo],
    pub model: &'a AnyConfig,
    /// What the user calls `tp`.
    pub degree: &'static str,
    pub tp: u32,
    pub axis: usize,
    pub vocab_multiple: u64,
}

/// A part of `len` elements that makes `pieces` different shards.
#[derive(Clone, PartialEq)]
pub(super) struct Section {
    pub len: u64,
    pub pieces: u32,
}

/// What a cut comes to for one tensor. Each number is the dimension that is cut.
#[derive(Clone)]
pub(super) enum Slicing {
    Whole,
    Padded(usize),
    Sections(usize, Vec<Section>),
}

impl Cutter<'_> {
    /// `None` means that every rank gets a copy.
    pub fn split(
        &self,
        tensor: &TensorInfo,
        ruling: &Ruling<'_>,
    ) -> Result<Option<Split>, Refusal> {
        let shape = tensor.shape();
        let kind = ruling.rule.map(|rule| rule.cut.kind);
        let cut = match (ruling.name.role, ruling.rule) {
            _ if shape.is_empty() || kind == Some(CutKind::Copy) => Slicing::Whole,
            _ if self.tp == 1 && kind != Some(CutKind::Vocabulary) => Slicing::Whole,
            (Role::Copied, _) => Slicing::Whole,
            (Role::Number, _) if tensor.dims().elements() == 1 => Slicing::Whole,
            (Role::Number, _) => {
                return Err(format!("it should be one number, but has shape {shape:?}").into());
            }
            (_, None) => return Err(Refusal::NoSplit),
            (Role::Packed, Some(rule)) => self.packed(tensor, rule)?,
            (Role::Parameter | Role::PerOutput, Some(rule)) => {
                let cut = self.parameter(tensor, ruling, rule)?;
                self.check_blocks(tensor, &cut)?;
                cut
            }
            (Role::Adapter(side), Some(rule)) => self.adapter(tensor, side, rule)?,
            (Role::Scales(name), Some(rule)) => {
                let packed = || self.tensor(&format!("{name}_packed"));
                let missing = || format!("it scales {name:?}, which is not there");
                let weight = self.tensor(name).or_else(packed).ok_or_else(missing)?;
                let cut = self.parameter(weight, ruling, rule)?;
                self.scales(tensor, weight.shape(), cut)?
            }
        };
        match cut {
            Slicing::Whole => Ok(None),
            Slicing::Padded(dim) => Ok(Some(Split::padded(dim, self.axis, self.vocab_multiple))),
            Slicing::Sections(dim, sections) => {
                let part = |section: &Section| Part::heads(section.len, section.pieces);
                let parts = Vec::from_iter(sections.iter().map(part));
                let split = Split::fused(dim, self.axis, &parts);
                Ok(Some(split.map_err(|error| error.to_string())?))
            }
        }
    }

    /// The dimension of a parameter that its rule cuts, if any.
    pub fn cut_dimension(
        &self,
        tensor: &TensorInfo,
        ruling: &Ruling<'_>,
        rule: &Rule,
    ) -> Result<Option<usize>, Problem> {
        if tensor.shape().is_empty() || rule.cut.kind == CutKind::Copy {
            return Ok(None);
        }
        Ok(match self.parameter(tensor, ruling, rule)? {
            Slicing::Whole => None,
            Slicing::Padded(dim) | Slicing::Sections(dim, _) => Some(dim),
        })
    }

    pub(super) fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        let found = self.tensors.binary_search_by_key(&name, |one| one.name());
        Some(self.tensors[found.ok()?])
    }

    fn parameter(
        &self,
        tensor: &TensorInfo,
        ruling: &Ruling<'_>,
        rule: &Rule,
    ) -> Result<Slicing, Problem> {
        let (shape, name) = (tensor.shape(), &ruling.name);
        // A rule that names the bias itself says how to cut the bias, not its weight.
        let follows_weight =
            name.role == Role::PerOutput || (name.ends_with("bias") && !ruling.is_exact);
        let first = usize::from(rule.cut.stacked_experts);
        let is_norm = rule.cut.kind == CutKind::HeadNorm;
        let is_vector =
            follows_weight || is_norm || (!name.ends_with("weight") && shape.len() == 1);
        let dims = first + if is_vector { 1 } else { 2 };
        let is_row = rule.cut.kind == CutKind::Row;
        let dim = match rule.cut.dim {
            _ if is_row && follows_weight => return Ok(Slicing::Whole),
            // These are as wide as the embedding, not as long as the vocabulary.
            _ if name.role == Role::PerOutput && ruling.is_vocabulary_on(Stage::First) => {
                return Ok(Slicing::Whole);
            }
            _ if is_norm && self.is_one_head(shape, rule) => return Ok(Slicing::Whole),
            Some(dim) if !follows_weight => dim,
            // It has a row for each head.
            _ if is_norm && shape.len() == 2 => 0,
            _ if shape.len() != dims => {
                return Err(format!(
                    "its rule is for {dims} dimensions, but its shape is {shape:?}; flat buffers cannot be split"
                ));
            }
            _ if is_vector => first,
            _ if is_row != self.is_transposed(&shape[first..], rule) => first + 1,
            _ => first,
        };
        if dim >= shape.len() || (rule.is_builtin && shape.len() == 1 && !is_vector) {
            return Err(format!(
                "its rule cuts dimension {dim} of a matrix, but its shape is {shape:?}"
            ));
        }
        self.along(tensor, dim, rule)
    }

    /// Whether a matrix is stored `[in, out]`, going by the side that has the hidden size.
    fn is_transposed(&self, matrix: &[u64], rule: &Rule) -> bool {
        let uncut = usize::from(rule.cut.kind != CutKind::Row);
        rule.cut.may_be_transposed
            && (self.model.hidden.map(u64::from))
                .is_some_and(|hidden| matrix[uncut] != hidden && matrix[1 - uncut] == hidden)
    }

    /// An adapter's matrix is cut if it faces the side of its layer that is cut. It is stored the
    /// same way round whichever way the layer is.
    fn adapter(&self, tensor: &TensorInfo, side: Side, rule: &Rule) -> Result<Slicing, Problem> {
        if tensor.shape().len() != 2 || rule.cut.stacked_experts {
            return Err(
                "only adapters on a single linear layer or an embedding can be split".into(),
            );
        }
        match (side, rule.cut.kind) {
            (Side::Inputs, CutKind::Row) | (Side::Tokens, CutKind::Vocabulary) => {
                self.along(tensor, 1, rule)
            }
            (Side::Outputs, CutKind::Column | CutKind::Vocabulary) => self.along(tensor, 0, rule),
            _ => Ok(Slicing::Whole),
        }
    }

    pub(super) fn along(
        &self,
        tensor: &TensorInfo,
        dim: usize,
        rule: &Rule,
    ) -> Result<Slicing, Problem> {
        if rule.cut.kind == CutKind::Vocabulary {
            return Ok(Slicing::Padded(dim));
        }
        let sections = if rule.heads.is_empty() {
            self.equal_sections(tensor.shape()[dim], dim, rule.cut.parts)
        } else {
            self.head_sections(tensor, dim, rule)
        };
        sections.map(|sections| Slicing::Sections(dim, sections))
    }

    pub(super) fn equal_sections(
        &self,
        len: u64,
        dim: usize,
        parts: u32,
    ) -> Result<Vec<Section>, Problem> {
        let (degree, pieces) = (self.degree, self.tp);
        if !len.is_multiple_of(u64::from(parts) * u64::from(pieces)) {
            let problem = format!(
                "{degree} {pieces} cannot evenly split the {len} elements of dimension {dim}"
            );
            return Err(match parts {
                1 => problem,
                _ => format!("{problem} in {parts} parts"),
            });
        }
        let len = len / u64::from(parts);
        Ok(vec![Section { len, pieces }; parts as usize])
    }
}
