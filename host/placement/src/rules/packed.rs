//! The tensors of a layer that AWQ or GPTQ has quantised, which follow the cut of its weight.
//!
//! | Tensor | AWQ | GPTQ |
//! |---|---|---|
//! | `qweight` | `[inputs, packed outputs]` | `[packed inputs, outputs]` |
//! | `qzeros` | `[groups, packed outputs]` | the same |
//! | `scales` | `[groups, outputs]` | the same |
//! | `g_idx` | | `[inputs]`: the group of each |

use shardwright_families::CutKind;

use super::cut::{Cutter, Problem, Section, Slicing};
use super::ruling::Rule;
use crate::{AnyConfig, Dtype, TensorInfo};

const WORD_BITS: u64 = 32;

/// What a config says about its packed layers.
struct Scheme {
    packs_inputs: bool,
    /// `None` if all inputs are one group.
    group: Option<u64>,
    /// Whether the inputs of a group are scattered, as under GPTQ's `desc_act`.
    is_reordered: bool,
}

impl Scheme {
    fn of(model: &AnyConfig) -> Result<Self, Problem> {
        let config = &model.json["quantization_config"];
        let text = |key: &str| config[key].as_str().map(str::to_lowercase);
        let method = text("quant_method");
        let method =
            method.ok_or("it is packed, and no quantization_config in a config.json says how")?;
        let forms = ["version", "format", "checkpoint_format", "packing_format"].map(text);
        let (packs_inputs, known): (_, &[&str]) = match (&*method, forms[3].as_deref()) {
            ("awq", _) | ("auto-round", Some("auto_round:auto_awq")) => {
                (false, &["gemm", "auto_round:auto_awq"])
            }
            ("gptq" | "auto-round", _) => (
                true,
                &["gptq", "gptq_v2", "auto_round", "auto_round:auto_gptq"],
            ),
            _ => {
                return Err(format!(
                    "it is packed by {method:?}, and only AWQ and GPTQ can be split"
                ));
            }
        };
        // Only to AWQ is the version a layout, and not a release.
        let mut forms = forms.iter().skip(packs_inputs.into()).flatten();
        let for_marlin = (config["is_marlin_format"] == true).then_some("marlin");
        let other = forms.find(|form| !known.contains(&form.as_str()));
        if let Some(form) = other.map(String::as_str).or(for_marlin) {
            return Err(format!(
                "it is packed in the layout {form:?}, which cannot be split"
            ));
        }
        let mut overrides = config["dynamic"].as_object().into_iter().flatten();
        if overrides
            .any(|(_, own)| !own["desc_act"].is_null() && own["desc_act"] != config["desc_act"])
        {
            return Err(
                "it is packed, and the config's dynamic gives some layers another desc_act".into(),
            );
        }
        let group = match config["group_size"].as_i64() {
            Some(-1) => None,
            Some(group @ 1..) => Some(group as u64),
            _ => {
                return Err("it is packed, and its quantization_config gives no group_size".into());
            }
        };
        Ok(Self {
            packs_inputs,
            group,
            is_reordered: config["desc_act"] == true,
        })
    }
}

/// The sizes of one layer.
struct Layer {
    inputs: u64,
    outputs: u64,
    groups: u64,
    bits: u64,
}

impl Cutter<'_> {
    /// The sizes that all of a module's tensors agree on. Layers may differ in their bits, so those come from shapes.
    fn packed_layer(&self, module: &str, scheme: &Scheme) -> Result<Layer, Problem> {
        let find = |part: &str| self.tensor(&format!("{module}.{part}"));
        let (Some(weight), Some(zeros), Some(scales)) =
            (find("qweight"), find("qzeros"), find("scales"))
        else {
            return Err(
                "a packed layer can be split only with all of its qweight, qzeros and scales"
                    .into(),
            );
        };
        let layer = || {
            let (&[rows, columns], &[zero_rows, words], &[groups, outputs]) =
                (weight.shape(), zeros.shape(), scales.shape())
            else {
                return None;
            };
            let packed_bits = words.checked_mul(WORD_BITS)?;
            let bits = packed_bits
                .checked_div(outputs)
                .filter(|bits| (1..=8).contains(bits))?;
            let (inputs, expected_columns) = match scheme.packs_inputs {
                true => (rows.checked_mul(WORD_BITS)? / bits, outputs),
                false => (rows, words),
            };
            let fits = [weight.dtype(), zeros.dtype()] == [Dtype::I32; 2]
                && (columns, zero_rows, bits * outputs) == (expected_columns, groups, packed_bits)
                && groups == scheme.group.map_or(1, |group| inputs.div_ceil(group))
                && find("g_idx").is_none_or(|indices| indices.shape() == [inputs]);
            fits.then_some(Layer {
                inputs,
                outputs,
                groups,
                bits,
            })
        };
        layer().ok_or_else(|| {
            let [weight, zeros, scales] = [weight, zeros, scales].map(TensorInfo::shape);
            format!(
                "qweight {weight:?}, qzeros {zeros:?} and scales {scales:?} are not packed as the \
                 quantization_config says"
            )
        })
    }

    pub(super) fn packed(&self, tensor: &TensorInfo, rule: &Rule) -> Result<Slicing, Problem> {
        let (module, part) = tensor.name().rsplit_once('.').unwrap_or_default();
        if part == "weight_g_idx" || rule.cut.stacked_experts {
            return Err(
                "packed integer formats cannot be split with reordered inputs or stacked experts"
                    .into(),
            );
        }
        let scheme = Scheme::of(self.model)?;
        let layer = self.packed_layer(module, &scheme)?;
        let is_row = rule.cut.kind == CutKind::Row;
        let weight = TensorInfo::new(
            &format!("{module}.weight"),
            Dtype::F16,
            &[layer.outputs, layer.inputs],
        );
        let weight = weight.map_err(|error| error.to_string())?;
        let sections = match self.along(&weight, is_row.into(), rule)? {
            Slicing::Sections(_, sections) => sections,
            _ if layer
                .outputs
                .is_multiple_of(self.vocab_multiple.saturating_mul(self.tp.into())) =>
            {
                self.equal_sections(layer.outputs, 0, 1)?
            }
            _ => return Err("a packed vocabulary cannot be padded".into()),
        };
        // So many of the layer's inputs or outputs make up so many elements of the tensor.
        let in_units = |dim: usize, [length, elements]: [u64; 2], units: &str| {
            let scaled = |&Section { len, pieces }: &Section| {
                let share = len / u64::from(pieces);
                if !share.is_multiple_of(length) {
                    let side = if is_row { "inputs" } else { "outputs" };
                    return Err(format!(
                        "{} {} gives each rank {share} of {len} {side}, which is not a whole number of {units} of \
                         {length}",
                        self.degree, self.tp
                    ));
                }
                let len = len / length * elements;
                Ok(Section { len, pieces })
            };
            let sections = sections.iter().map(scaled).collect::<Result<_, _>>()?;
            Ok(Slicing::Sections(dim, sections))
        };
        // Three bits fill whole words only in runs of 32.
        let shift = layer.bits.trailing_zeros();
        let packed = |dim| {
            in_units(
                dim,
                [WORD_BITS >> shift, layer.bits >> shift],
                "packed runs",
            )
        };
        let plain = |dim| in_units(dim, [1, 1], "");
        match (part, is_row, scheme.packs_inputs) {
            ("g_idx", false, _) => Ok(Slicing::Whole),
            ("qzeros", false, _) | ("qweight", false, false) => packed(1),
            (_, false, _) => plain(1),
            ("qweight", true, true) => packed(0),
            ("qweight" | "g_idx", true, _) => plain(0),
            (_, true, _) => match scheme.group {
                // With reordered inputs, each rank may need any group.
                Some(group) if layer.groups > 1 && !scheme.is_reordered => {
                    in_units(0, [group, 1], "groups")
                }
                _ => Ok(Slicing::Whole),
            },
        }
    }
}
