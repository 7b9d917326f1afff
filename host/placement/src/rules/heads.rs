//! Cutting a dimension that holds attention heads, none of which is ever cut.

use shardwright_families::{CutKind, Heads};

use super::cut::{Cutter, Problem, Section};
use super::ruling::Rule;
use crate::{Dtype, TensorInfo};

/// The heads of one layer's softmax attention.
#[derive(Clone, Copy)]
struct LayerHeads {
    kv_heads: Option<u32>,
    width: Option<u32>,
}

impl Cutter<'_> {
    /// Their number and width, if they are heads of the model's linear attention.
    fn linear_heads(&self, heads: Heads) -> Option<(u32, u32)> {
        let linear = self.model.architecture()?.linear_attention?;
        match heads {
            Heads::LinearKey => Some((linear.key_heads, linear.key_dim)),
            Heads::LinearValue => Some((linear.value_heads, linear.value_dim)),
            Heads::LinearStep => Some((linear.value_heads, 1)),
            Heads::Query | Heads::Kv | Heads::Count(_) | Heads::Groups(_) => None,
        }
    }

    /// The kinds of layer that the model has, the usual one first.
    fn layer_kinds(&self) -> impl Iterator<Item = LayerHeads> {
        let usual = LayerHeads {
            kv_heads: self.model.kv_heads,
            width: self.model.head_dim,
        };
        let global = self
            .model
            .architecture()
            .and_then(|model| model.global_heads);
        std::iter::once(usual).chain(global.map(|global| LayerHeads {
            kv_heads: Some(global.kv_heads),
            width: Some(global.head_dim),
        }))
    }

    /// Whether a norm of this shape is shared by all heads.
    pub(super) fn is_one_head(&self, shape: &[u64], rule: &Rule) -> bool {
        let is_width = |width: u32| shape == [u64::from(width)];
        let mut widths = self.layer_kinds().filter_map(|kind| kind.width);
        match self.linear_heads(rule.heads[0]) {
            Some((_, width)) => is_width(width),
            None => widths.any(is_width),
        }
    }

    pub(super) fn head_sections(
        &self,
        tensor: &TensorInfo,
        dim: usize,
        rule: &Rule,
    ) -> Result<Vec<Section>, Problem> {
        use Heads::{LinearKey, LinearStep, LinearValue};
        let (len, tp) = (tensor.shape()[dim], self.tp);
        if let [Heads::Groups(key)] = rule.heads[..] {
            return match self.model.known.as_ref().and_then(|known| known.size(key)) {
                Some(groups) if groups.is_multiple_of(tp) => self.equal_sections(len, dim, 1),
                Some(groups) => Err(format!("tp {tp} does not divide {key}, which is {groups}")),
                None => Err(format!("it is cut by {key}, and no config.json gives that")),
            };
        }
        let is_linear = |heads| matches!(heads, LinearKey | LinearValue | LinearStep);
        if rule.heads.iter().copied().any(is_linear) {
            return self.linear_sections(len, dim, &rule.heads);
        }
        // Where layers differ in their heads, the norm beside a projection is one head wide.
        let norm = tensor
            .name()
            .rsplit_once("self_attn.")
            .and_then(|(layer, _)| self.tensor(&format!("{layer}self_attn.q_norm.weight")));
        let mut kinds = Vec::from_iter(self.layer_kinds());
        let suits_norm = |kind: &LayerHeads| {
            norm.is_some_and(|norm| kind.width.map(u64::from) == norm.shape().first().copied())
        };
        if kinds.iter().any(suits_norm) {
            kinds.retain(suits_norm);
        }
        let mut results = kinds
            .iter()
            .map(|&kind| self.softmax_sections(tensor, dim, rule, kind));
        let first = results.next().expect("there is a usual kind");
        match (first, results.next()) {
            (Ok(usual), Some(Ok(global))) if usual != global => Err(
                "its shape fits both kinds of the model's attention layers, which are cut differently".into(),
            ),
            (Err(_), Some(Ok(global))) => Ok(global),
            (first, _) => first,
        }
    }

    fn softmax_sections(
        &self,
        tensor: &TensorInfo,
        dim: usize,
        rule: &Rule,
        kind: LayerHeads,
    ) -> Result<Vec<Section>, Problem> {
        let counts = rule.heads.iter().map(|&heads| self.head_count(heads, kind));
        let counts = counts.collect::<Result<Vec<_>, _>>()?;
        let total: u64 = counts.iter().copied().map(u64::from).sum();
        let len = tensor.shape()[dim];
        let expected = kind.width.filter(|_| rule.is_builtin).map(u64::from);
        let fits = |width| self.is_head_width(len / total, width, tensor, rule);
        if !len.is_multiple_of(total) || !expected.is_none_or(fits) {
            let width = expected.map_or("equal width".into(), |width| width.to_string());
            return Err(format!(
                "dimension {dim} has {len} elements, which is not {total} heads of {width}"
            ));
        }
        let pieces = self.tp;
        match counts.iter().copied().min().filter(|_| rule.cut.grouped) {
            // One group is laid out as plain parts are.
            None | Some(1) => Ok(Vec::from_iter(counts.iter().map(|&heads| Section {
                len: len / total * u64::from(heads),
                pieces: heads.min(pieces),
            }))),
            Some(groups) if groups.is_multiple_of(pieces) => Ok(vec![Section { len, pieces }]),
            Some(groups) => Err(format!(
                "it is stored in {groups} groups of queries, keys and values, which tp {pieces} does not divide"
            )),
        }
    }

    /// Whether `found` elements of this tensor stand for one head of `width`.
    fn is_head_width(&self, found: u64, width: u64, tensor: &TensorInfo, rule: &Rule) -> bool {
        let model = self.model.architecture();
        let is_gated = model.is_some_and(|model| model.gated_attention);
        match rule.cut.kind {
            CutKind::HeadNorm if tensor.shape().len() == 2 => {
                (found, tensor.shape()[1]) == (1, width)
            }
            CutKind::Column if is_gated && rule.heads == [Heads::Query] => found == 2 * width,
            // Quantisers pack several inputs into one of these.
            CutKind::Row if matches!(tensor.dtype(), Dtype::U8 | Dtype::I32) => {
                found > 0 && width.is_multiple_of(found)
            }
            _ => found == width,
        }
    }

    fn head_count(&self, heads: Heads, kind: LayerHeads) -> Result<u32, Problem> {
        let (count, name) = match heads {
            Heads::Query => (self.model.heads, "query heads"),
            Heads::Count(count) => (Some(count), "heads"),
            _ => (kind.kv_heads, "KV heads"),
        };
        let count = count
            .ok_or_else(|| format!("it is cut by {name}, and no config.json gives their number"))?;
        match self.tp {
            tp if count.is_multiple_of(tp) => Ok(count),
            tp if heads == Heads::Query => {
                Err(format!("tp {tp} does not divide the {count} {name}"))
            }
            tp if tp.is_multiple_of(count) => Ok(count),
            tp => Err(format!(
                "tp {tp} neither divides the {count} {name} nor is a multiple of them"
            )),
        }
    }

    /// A lone part may have heads of any width. Fused ones have the config's.
    fn linear_sections(
        &self,
        len: u64,
        dim: usize,
        parts: &[Heads],
    ) -> Result<Vec<Section>, Problem> {
        let (mut sections, mut total) = (Vec::new(), 0u64);
        let pieces = self.tp;
        for &part in parts {
            let (count, width) = self.linear_heads(part).ok_or(
                "it is cut by the heads of linear attention, which the config must give for every part",
            )?;
            if !count.is_multiple_of(pieces) {
                return Err(format!(
                    "tp {pieces} does not divide the {count} heads of linear attention"
                ));
            }
            let len = match parts {
                [_] => len - len % u64::from(count),
                _ => u64::from(count) * u64::from(width),
            };
            total = total.saturating_add(len);
            sections.push(Section { len, pieces });
        }
        if total != len {
            return Err(format!(
                "dimension {dim} has {len} elements, which does not fit the config's heads of linear attention"
            ));
        }
        Ok(sections)
    }
}
