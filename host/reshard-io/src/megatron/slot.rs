//! One tensor of one rank, and which parts of the whole model it holds.

use std::collections::BTreeSet;

use super::names::{self, EXPERTS, Layer, numbered};
use super::{Dialect, Grid, Holder};
use crate::pickle::Array;
use crate::rows::concat;
use crate::view::{self, View, Views};

/// How tensor parallelism cuts a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cut {
    Copy,
    Rows,
    Columns,
    /// The gate's rows and the up projection's, each on its own.
    Halves,
}

impl Cut {
    /// `None` for a tensor that is not known.
    pub fn of(name: &str, dialect: &Dialect) -> Option<Self> {
        let mut words = name.rsplit('.');
        let (leaf, module) = (words.next()?, words.next()?);
        let is_norm = module.ends_with("norm");
        Some(match (module, leaf) {
            _ if is_norm || leaf.starts_with("layer_norm_") => Self::Copy,
            ("router" | "position_embeddings", _)
            | ("shared_experts", "gate_weight")
            | ("linear_proj" | "linear_fc2", "bias") => Self::Copy,
            ("linear_qkv", _) if dialect.is_latent => Self::Copy,
            ("linear_q_down_proj" | "linear_kv_down_proj", _) if dialect.transformer_engine => {
                Self::Copy
            }
            ("linear_proj" | "linear_fc2", "weight") => Self::Columns,
            ("linear_fc1", "weight" | "bias") if dialect.is_gated => Self::Halves,
            (
                "word_embeddings"
                | "output_layer"
                | "eh_proj"
                | "linear_qkv"
                | "linear_fc1"
                | "linear_q_proj"
                | "linear_q_down_proj"
                | "linear_kv_down_proj"
                | "linear_q_up_proj"
                | "linear_kv_up_proj"
                | "linear_qk_nope"
                | "linear_qk_rope"
                | "linear_kv_nope"
                | "linear_v",
                "weight" | "bias",
            ) => Self::Rows,
            _ => return None,
        })
    }

    /// For each box that rank `index` of `count` holds: the dimension, and which of how many equal
    /// parts along it.
    pub fn parts(self, index: u64, count: u64) -> Vec<(usize, u64, u64)> {
        match self {
            _ if count == 1 => Vec::new(),
            Self::Copy => Vec::new(),
            Self::Rows => vec![(0, index, count)],
            Self::Columns => vec![(1, index, count)],
            Self::Halves => vec![(0, index, 2 * count), (0, count + index, 2 * count)],
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Slot {
    /// Its key in the rank's state dict.
    pub name: String,
    /// The whole tensor that it is a part of, or if it is packed, those of all the rank's experts.
    pub wholes: Vec<String>,
    pub is_expert: bool,
    /// Whether it is `weight1` or `weight2`, which hold each expert's transpose, one after another.
    packed: Option<u8>,
    parts: Vec<(usize, u64, u64)>,
}

impl Slot {
    /// The rank's tensor, from the whole model's.
    pub fn take(&self, whole: &Views) -> Result<Array, String> {
        let mut parts = Vec::new();
        for name in &self.wholes {
            let missing = || format!("tensor {name:?} is missing");
            let own = self.cut(whole.get(name).ok_or_else(missing)?);
            parts.push(own.map_err(|problem| format!("tensor {name:?}: {problem}"))?);
        }
        let (dtype, mut shape) = (parts[0].dtype, parts[0].shape);
        if let Some(which) = self.packed {
            let is_alike = |part: &View| part.dtype == dtype && part.shape == shape;
            let (&[outputs, inputs], true) = (&shape[..], parts.iter().all(is_alike)) else {
                let name = &self.name;
                return Err(format!("the experts of {name:?} are not alike matrices"));
            };
            let experts = parts.len() as u64;
            shape = view::shape(&match which {
                1 => [inputs, experts * outputs],
                _ => [experts * inputs, outputs],
            })?;
            parts = parts.iter().map(View::transposed).collect();
        }
        Ok(Array {
            dtype,
            shape,
            parts,
            is_complex: false,
            sharing: Default::default(),
        })
    }

    fn cut(&self, whole: &View) -> Result<View, String> {
        if self.parts.is_empty() {
            return Ok(whole.clone());
        }
        let part = |&(dim, index, count)| whole.part(dim, index, count);
        concat(self.parts.iter().map(part))
    }

    /// What the rank's tensor, which has this shape or is flattened, holds of each whole one.
    pub fn give(&self, stored: &View, shape: &[u64]) -> Result<Vec<(String, View)>, String> {
        let experts = self.wholes.len() as u64;
        let locals = match (self.packed, shape) {
            (None, _) => vec![stored.reshaped(shape)?],
            (Some(which), &[rows, columns]) => {
                let each = stored.reshaped(&match which {
                    1 => [experts, rows, columns / experts],
                    _ => [experts, rows / experts, columns],
                })?;
                each.unstack()?.iter().map(View::transposed).collect()
            }
            _ => return Err(format!("{shape:?} is not a matrix")),
        };
        let placed = locals.into_iter().map(|local| self.in_whole(local));
        let placed: Vec<_> = placed.collect::<Result<_, _>>()?;
        Ok(self.wholes.iter().cloned().zip(placed).collect())
    }

    /// The opposite of [`Slot::cut`], with holes for the other ranks' parts.
    fn in_whole(&self, local: View) -> Result<View, String> {
        let mut whole: Option<View> = None;
        for (own, &(dim, index, count)) in (0..).zip(&self.parts) {
            let part = local.part(dim, own, self.parts.len() as u64)?;
            let part = part.as_part(dim, index, count)?;
            match &mut whole {
                Some(whole) => whole.merge(part)?,
                None => whole = Some(part),
            }
        }
        Ok(whole.unwrap_or(local))
    }
}

/// Where a rank stands.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Position {
    pub grid: Grid,
    pub holder: Holder,
    pub dialect: Dialect,
    /// In each layer of the whole model.
    pub experts: u32,
}

impl Position {
    fn own_experts(&self) -> Result<std::ops::Range<u32>, String> {
        /// Far above any model.
        const MAX_EXPERTS: u32 = 1 << 16;
        let (experts, owners) = (self.experts, self.grid.owners());
        if !(1..=MAX_EXPERTS).contains(&experts) || !experts.is_multiple_of(owners) {
            return Err(format!(
                "{experts} experts cannot be dealt evenly to {owners} ranks"
            ));
        }
        let each = experts / owners;
        Ok(self.holder.owner * each..(self.holder.owner + 1) * each)
    }

    /// The slot with a key of the rank's state dict. `layer` is the number in the whole model of the
    /// decoder's layer that the key is in. A tensor that is not known is taken for a copy.
    pub fn slot(&self, name: &str, layer: u32) -> Result<Slot, String> {
        let (mut packed, mut wholes) = (None, vec![names::outside_layers(name)]);
        let (own_layer, part) = Layer::of(name).unzip();
        let layer = match own_layer {
            Some(prediction @ Layer::Prediction(_)) => prediction,
            _ => Layer::Decoder(layer),
        };
        let in_experts = part.and_then(|part| part.strip_prefix(EXPERTS));
        if let Some(rest) = in_experts {
            let own = self.own_experts()?;
            let count = own.len();
            let whole = |expert: u32, rest: &str| layer.name(&format!("{EXPERTS}{expert}.{rest}"));
            let stem = rest.trim_end_matches(|letter: char| letter.is_ascii_digit());
            let suffixed = rest[stem.len()..].parse().ok().map(|local| (local, stem));
            wholes = match numbered(rest, "local_experts.").or(suffixed) {
                Some((which @ (1 | 2), "weight")) => {
                    packed = Some(which as u8);
                    let matrix = format!("linear_fc{which}.weight");
                    own.map(|expert| whole(expert, &matrix)).collect()
                }
                Some((local, rest)) if (local as usize) < count => {
                    vec![whole(own.start + local, rest)]
                }
                _ => {
                    return Err(format!(
                        "tensor {name:?} is not one of a rank's {count} experts"
                    ));
                }
            };
        } else if let Some(part) = part {
            wholes = vec![layer.name(&names::unfused(part))];
        }
        let is_expert = in_experts.is_some();
        let (index, count) = if is_expert {
            (self.holder.etp, self.grid.etp)
        } else {
            (self.holder.tp, self.grid.tp)
        };
        let cut = Cut::of(&wholes[0], &self.dialect).unwrap_or(Cut::Copy);
        let parts = cut.parts(index.into(), count.into());
        Ok(Slot {
            name: name.into(),
            wholes,
            is_expert,
            packed,
            parts,
        })
    }

    /// The slots of one layer, in the order in which the trainer registers them. `modules` is that
    /// order, and `local` what the layer is on its stage.
    fn layer(
        &self,
        whole: &Views,
        layer: Layer,
        local: Layer,
        modules: &[&str],
    ) -> Result<Vec<Slot>, String> {
        let all = names::parts_of(whole, &layer.name("")).map(|(part, _)| part);
        let (routed, dense): (Vec<_>, Vec<_>) = all.partition(|part| part.starts_with(EXPERTS));
        let spelled = |part| self.dialect.spelled(part, !routed.is_empty(), false);
        let mut parts = Vec::from_iter(dense.into_iter().map(spelled));
        parts.sort_by_key(|part| names::order_in_module(part));
        if !routed.is_empty() {
            parts.extend(self.expert_parts(&routed)?);
        }
        parts.sort_by_key(|part| {
            let own = names::module_of(part);
            modules.iter().take_while(|&&other| other != own).count()
        });
        let (Layer::Decoder(number) | Layer::Prediction(number)) = layer;
        let slot = |part: &String| self.slot(&self.dialect.in_rank_file(local.name(part)), number);
        parts.iter().map(slot).collect()
    }

    fn expert_parts(&self, routed: &[&str]) -> Result<Vec<String>, String> {
        let kinds = routed.iter().filter_map(|part| numbered(part, EXPERTS));
        let mut kinds = Vec::from_iter(BTreeSet::from_iter(kinds.map(|(_, kind)| kind)));
        kinds.sort_by_key(|kind| (names::module_of(kind), names::order_in_module(kind)));
        let own = 0..self.own_experts()?.len();
        let mut parts = Vec::new();
        if !self.dialect.grouped_gemm {
            for local in own {
                let module = format!("{EXPERTS}local_experts.{local}");
                parts.extend(kinds.iter().map(|kind| format!("{module}.{kind}")));
            }
        } else if kinds != ["linear_fc1.weight", "linear_fc2.weight"] {
            return Err("experts with a bias cannot be stored for a grouped product".into());
        } else if self.dialect.transformer_engine && !self.dialect.is_mindspeed {
            for kind in kinds {
                parts.extend(own.clone().map(|local| format!("{EXPERTS}{kind}{local}")));
            }
        } else {
            parts = vec![format!("{EXPERTS}weight1"), format!("{EXPERTS}weight2")];
        }
        Ok(parts)
    }

    /// The slots of chunk `chunk` of `chunks`, in the trainer's order. `layers` are its layers' numbers
    /// there, and in the model.
    pub fn chunk(
        &self,
        whole: &Views,
        chunk: usize,
        chunks: usize,
        layers: impl Iterator<Item = (u32, u32)>,
        modules: &[&str],
    ) -> Result<Vec<Slot>, String> {
        let predictions = names::count_predictions(whole);
        let is_last = chunk == chunks - 1;
        let outside = |start: &str| {
            let mut found = Vec::from_iter(
                names::parts_of(whole, start).map(|(rest, _)| format!("{start}{rest}")),
            );
            found.sort_by_key(|name| {
                (
                    name != names::EMBEDDING,
                    names::module_of(name).to_owned(),
                    names::order_in_module(name),
                )
            });
            found
                .into_iter()
                .map(|name| self.slot(&self.dialect.in_rank_file(name), 0))
        };
        let mut slots = Vec::new();
        // Prediction layers embed tokens too, so their stage has a copy.
        if chunk == 0 || (is_last && predictions > 0) {
            slots.extend(outside("embedding."));
        }
        for (local, layer) in layers {
            let own = self.layer(whole, Layer::Decoder(layer), Layer::Decoder(local), modules)?;
            slots.extend(own.into_iter().map(Ok));
        }
        if is_last {
            slots.extend(outside("decoder.final_"));
            for number in 0..predictions {
                let beside = |module: &str| outside(&names::beside_prediction(number, module));
                let layer = Layer::Prediction(number);
                slots.extend(
                    ["enorm.", "hnorm.", "eh_proj."]
                        .into_iter()
                        .flat_map(beside),
                );
                slots.extend(
                    self.layer(whole, layer, layer, modules)?
                        .into_iter()
                        .map(Ok),
                );
                slots.extend(beside("final_layernorm."));
            }
            slots.extend(outside("output_layer."));
        }
        slots.into_iter().collect()
    }
}
