//! From a rule and a shape to the split of one tensor-parallel axis.

use shardwright_reshard_math::{Part, Split};

use super::{Heads, Kind, Name, Role, Rule};
use crate::TensorInfo;
use crate::model::Model;

/// A sentence about one tensor; the caller adds its name.
type Problem = String;

pub(crate) struct Cutter<'a> {
    /// Sorted by name.
    pub tensors: &'a [&'a TensorInfo],
    pub model: &'a Model,
    /// What the user calls `tp`.
    pub degree: &'static str,
    pub tp: u32,
    pub axis: usize,
    pub vocab_multiple: u64,
}

/// A part of `len` elements that makes `pieces` different shards.
struct Section {
    len: u64,
    pieces: u32,
}

enum Cut {
    Whole,
    Padded(usize),
    Sections(usize, Vec<Section>),
}

impl Cutter<'_> {
    /// `None` means that every rank gets a copy.
    pub fn split(
        &self,
        tensor: &TensorInfo,
        name: &Name<'_>,
        rule: Option<(&Rule, bool)>,
    ) -> Result<Option<Split>, Problem> {
        let (shape, is_one_number) = (tensor.shape(), tensor.shape.elements() == 1);
        let pads = rule.is_some_and(|(rule, _)| rule.kind == Kind::Vocabulary);
        let cut = match (name.role, rule) {
            _ if shape.is_empty() || (self.tp == 1 && !pads) => Cut::Whole,
            (Role::Number, _) if is_one_number => Cut::Whole,
            (_, Some((rule, _))) if rule.kind == Kind::Copy => Cut::Whole,
            (Role::Packed, _) => return Err("packed integer formats cannot be split".into()),
            (Role::Number, _) => {
                return Err(format!("it should be one number, but has shape {shape:?}"));
            }
            (_, None) => return Err(self.no_rule(name)),
            (Role::Parameter, Some((rule, exact))) => self.cut(shape, name, rule, exact)?,
            (Role::Scales(weight), Some((rule, exact))) => {
                let found = self
                    .tensors
                    .binary_search_by(|other| other.name().cmp(weight));
                let found =
                    found.map_err(|_| format!("it scales {weight:?}, which is not there"))?;
                let weight = self.tensors[found];
                self.scales(
                    tensor,
                    weight.shape(),
                    self.cut(weight.shape(), name, rule, exact)?,
                )?
            }
        };
        match cut {
            Cut::Whole => Ok(None),
            Cut::Padded(dim) => Ok(Some(Split::padded(dim, self.axis, self.vocab_multiple))),
            Cut::Sections(dim, sections) => {
                let parts: Vec<_> = sections
                    .iter()
                    .map(|section| Part::heads(section.len, section.pieces))
                    .collect();
                Split::fused(dim, self.axis, &parts)
                    .map(Some)
                    .map_err(|error| error.to_string())
            }
        }
    }

    fn no_rule(&self, name: &Name<'_>) -> Problem {
        let module = name.module();
        let ending = module[module.len().saturating_sub(2)..].iter();
        let ending: Vec<_> = ending
            .map(|&part| {
                if part.parse::<u32>().is_ok() {
                    "*"
                } else {
                    part
                }
            })
            .collect();
        let family = match (self.model.has_config, self.model.model_type.as_str()) {
            (false, _) => " (there is no config.json to name the model)".into(),
            (_, family) => format!(" for model type {family:?}"),
        };
        format!(
            "no split rule covers it{family}; give a rule file with [[rule]], match = {:?} and split = \"column\", \"row\" or \"copy\"",
            ending.join(".")
        )
    }

    fn cut(
        &self,
        shape: &[u64],
        name: &Name<'_>,
        rule: &Rule,
        exact: bool,
    ) -> Result<Cut, Problem> {
        // A rule that names the bias itself says how to cut the bias, not its weight.
        let follows_weight = name.ends_with("bias") && !exact;
        let first = usize::from(rule.stacked_experts);
        let is_vector = follows_weight
            || rule.kind == Kind::HeadNorm
            || (!name.ends_with("weight") && shape.len() == 1);
        let dims = first + if is_vector { 1 } else { 2 };
        let dim = match (rule.kind, rule.dim) {
            (Kind::Row, _) if follows_weight => return Ok(Cut::Whole),
            (Kind::HeadNorm, _)
                if self
                    .model
                    .head_dim
                    .is_some_and(|width| shape == [u64::from(width)]) =>
            {
                return Ok(Cut::Whole);
            }
            (_, Some(dim)) if !follows_weight => dim,
            _ if shape.len() != dims => {
                return Err(format!(
                    "its rule is for {dims} dimensions, but its shape is {shape:?}; flat buffers cannot be split"
                ));
            }
            (Kind::Row, _) => dims - 1,
            _ => first,
        };
        let is_flat = rule.is_builtin && shape.len() != dims;
        let len = *shape.get(dim).filter(|_| !is_flat).ok_or_else(|| {
            format!("its rule cuts dimension {dim} of a matrix, but its shape is {shape:?}")
        })?;
        if rule.kind == Kind::Vocabulary {
            return Ok(Cut::Padded(dim));
        }
        let sections = if rule.heads.is_empty() {
            self.equal_sections(len, dim, rule.parts)
        } else {
            self.head_sections(len, dim, rule)
        };
        sections.map(|sections| Cut::Sections(dim, sections))
    }

    fn equal_sections(&self, len: u64, dim: usize, parts: u32) -> Result<Vec<Section>, Problem> {
        if !len.is_multiple_of(u64::from(parts) * u64::from(self.tp)) {
            let parts = if parts > 1 {
                format!(" in {parts} parts")
            } else {
                String::new()
            };
            return Err(format!(
                "{} {} cannot evenly split the {len} elements of dimension {dim}{parts}",
                self.degree, self.tp
            ));
        }
        Ok((0..parts)
            .map(|_| Section {
                len: len / u64::from(parts),
                pieces: self.tp,
            })
            .collect())
    }

    fn head_sections(&self, len: u64, dim: usize, rule: &Rule) -> Result<Vec<Section>, Problem> {
        let counts = rule
            .heads
            .iter()
            .map(|&heads| self.head_count(heads))
            .collect::<Result<Vec<_>, _>>()?;
        let total: u64 = counts.iter().copied().map(u64::from).sum();
        let expected = self
            .model
            .head_dim
            .filter(|_| rule.is_builtin)
            .map(u64::from);
        if !len.is_multiple_of(total) || expected.is_some_and(|width| len / total != width) {
            let width = expected.map_or("equal width".into(), |width| width.to_string());
            return Err(format!(
                "dimension {dim} has {len} elements, which is not {total} heads of {width}"
            ));
        }
        Ok(counts
            .iter()
            .map(|&heads| Section {
                len: len / total * u64::from(heads),
                pieces: heads.min(self.tp),
            })
            .collect())
    }

    fn head_count(&self, heads: Heads) -> Result<u32, Problem> {
        let (count, kind) = match heads {
            Heads::Query => (self.model.heads, "query heads"),
            Heads::Kv => (self.model.kv_heads, "KV heads"),
            Heads::Count(count) => (Some(count), "heads"),
        };
        let count = count
            .ok_or_else(|| format!("it is cut by {kind}, and no config.json gives their number"))?;
        match self.tp {
            tp if count.is_multiple_of(tp) => Ok(count),
            tp if heads == Heads::Query => {
                Err(format!("tp {tp} does not divide the {count} {kind}"))
            }
            tp if tp.is_multiple_of(count) => Ok(count),
            tp => Err(format!(
                "tp {tp} neither divides the {count} {kind} nor is a multiple of them"
            )),
        }
    }

    /// Scales are per block, per channel or per tensor, and follow their weight's cut.
    fn scales(&self, scales: &TensorInfo, weight: &[u64], cut: Cut) -> Result<Cut, Problem> {
        let (Cut::Padded(dim) | Cut::Sections(dim, _)) = cut else {
            return Ok(Cut::Whole);
        };
        let shape = scales.shape();
        let matrix = weight.len().saturating_sub(2);
        let side = |[rows, columns]: [u32; 2], dim: usize| match dim.checked_sub(matrix) {
            Some(0) => u64::from(rows.max(1)),
            Some(_) => u64::from(columns.max(1)),
            None => 1,
        };
        let grid = |block| {
            weight
                .iter()
                .enumerate()
                .map(move |(dim, len)| len.div_ceil(side(block, dim)))
        };
        let Some(block) = self
            .model
            .fp8_block
            .filter(|&block| grid(block).eq(shape.iter().copied()))
        else {
            let is_per_channel = shape.len() <= weight.len()
                && shape
                    .iter()
                    .zip(weight)
                    .all(|(&len, &full)| len == 1 || len == full);
            return match shape.get(dim) {
                _ if !is_per_channel => Err(format!(
                    "scales {shape:?} fit the weight {weight:?} neither by channel nor by the config's weight_block_size"
                )),
                None | Some(1) => Ok(Cut::Whole),
                Some(_) => Ok(cut),
            };
        };
        let side = side(block, dim);
        let Cut::Sections(_, sections) = cut else {
            return Err("a vocabulary with fp8 block scales cannot be padded and split".into());
        };
        if matches!(sections[..], [Section { pieces: 1, .. }]) {
            return Ok(Cut::Whole);
        }
        let in_blocks = sections.iter().map(|&Section { len, pieces }| match len / u64::from(pieces) {
            share if share.is_multiple_of(side) => Ok(Section { len: len / side, pieces }),
            share => Err(format!(
                "{} {} gives each rank {share} of {len} elements in dimension {dim}, which is not a whole number of fp8 blocks of {side}",
                self.degree, self.tp
            )),
        });
        Ok(Cut::Sections(dim, in_blocks.collect::<Result<_, _>>()?))
    }
}
