//! The tensors that a config stands for.

use std::collections::BTreeMap;

use shardwright_cost_model::Extras;
use shardwright_input::Error;

use crate::config::Task;
use crate::module::Repeats;
use crate::name_map::numbered;
use crate::naming::Placed;
use crate::{CutKind, ModelConfig};

/// The most tensors in a model or a checkpoint.
pub const MAX_TENSORS: usize = 4_000_000;

/// Tensors' shapes, by name.
pub type Shapes = BTreeMap<String, Vec<u64>>;

/// Names and shapes, in order.
type Parameters = Vec<(String, Vec<u64>)>;

/// A tensor, or one for each expert or other numbered copy.
struct Entry<'a> {
    placed: &'a Placed,
    /// The saved name, with its layer's number.
    name: String,
    layer: u32,
    copies: u64,
    shape: Vec<u64>,
    is_used: bool,
}

impl ModelConfig {
    /// Every tensor of the model with an output layer, used or not.
    fn entries<'a>(&self, leaves: &'a [Placed]) -> Vec<Entry<'a>> {
        let model = self.model.architecture();
        let mut entries = Vec::new();
        for placed in leaves {
            let (leaf, pattern) = (&placed.leaf, placed.saved());
            let module = leaf.module();
            for layer in 0..if leaf.is_in_layer() { model.layers } else { 1 } {
                let (mut at, mut copies) = (self.sizes(layer), 1);
                for module in &leaf.path {
                    at.width = module.width.map_or(at.width, |width| width(&at));
                    if let Repeats::Times(count) = module.repeats {
                        copies = count(&at);
                    }
                }
                let shape = Vec::from_iter(module.shape.iter().map(|size| size(&at)));
                if shape.contains(&0) || !leaf.path.iter().all(|module| (module.when)(&at)) {
                    continue;
                }
                let is_used = leaf.path.iter().all(|module| (module.used_when)(&at));
                let name = if leaf.is_in_layer() {
                    numbered(&pattern, &[&layer.to_string()])
                } else {
                    pattern.clone()
                };
                let mut add = |ending: &str, shape| {
                    entries.push(Entry {
                        placed,
                        name: format!("{name}{ending}"),
                        layer,
                        copies,
                        shape,
                        is_used,
                    });
                };
                if !(placed.is_head && model.tied_embeddings) {
                    add(if module.is_bare { "" } else { ".weight" }, shape.clone());
                }
                if (module.bias)(&at) {
                    // A bias is as long as the outputs, which a matrix stored `[in, out]` has last.
                    let outputs = match (module.cut.kind, module.cut.dim) {
                        (CutKind::Row, Some(dim)) => 1 - dim,
                        (_, dim) => dim.unwrap_or(0),
                    };
                    add(".bias", vec![shape[outputs]]);
                }
            }
        }
        entries
    }

    /// The parameters that the fields of its `Architecture` leave out.
    pub(crate) fn extras(&self) -> Extras {
        let (leaves, embedding) = (self.leaves(), self.embedding_name());
        let mut extras = Extras::default();
        let (mut total, mut is_past_embedding) = (0u64, false);
        for entry in self.entries(&leaves) {
            is_past_embedding |= entry.placed.leaf.is_in_layer();
            if entry.is_used && !entry.placed.leaf.module().is_buffer {
                let lengths = entry.shape.iter().copied();
                let count = lengths.fold(entry.copies, u64::saturating_mul);
                let sum = if is_past_embedding || entry.name == embedding {
                    &mut total
                } else {
                    &mut extras.embedding
                };
                *sum = sum.saturating_add(count);
            }
        }
        extras.layers = i64::try_from(total).unwrap_or(i64::MAX) - self.model.parameters().0 as i64;
        extras
    }

    fn list(&self, wanted: impl Fn(&Entry<'_>) -> bool) -> Result<Shapes, Error> {
        let leaves = self.leaves();
        let mut entries = self.entries(&leaves);
        entries.retain(|entry| {
            wanted(entry) && (!entry.placed.is_head || self.task == Task::NextToken)
        });
        if entries.iter().map(|entry| entry.copies).sum::<u64>() > MAX_TENSORS as u64 {
            let problem = format!("the model has more than the limit of {MAX_TENSORS} tensors");
            return Err(Error::invalid(self.model_type(), problem));
        }
        let mut shapes = Shapes::new();
        for entry in entries {
            for copy in 0..entry.copies {
                let name = numbered(&entry.name, &[&copy.to_string()]);
                shapes.insert(name, entry.shape.clone());
            }
        }
        Ok(shapes)
    }

    /// The language model's tensors under the names that [`live_names`](Self::live_names) maps from. Those are
    /// the saved ones, unless it [saves live names](Self::saves_live_names).
    ///
    /// # Errors
    /// As [`ModelConfig::saved_tensors`].
    pub fn parted_tensors(&self) -> Result<Shapes, Error> {
        self.list(|entry| entry.is_used)
    }

    /// Those that files may have besides, and that transformers passes over.
    ///
    /// # Errors
    /// As [`ModelConfig::saved_tensors`].
    pub fn unused_tensors(&self) -> Result<Shapes, Error> {
        self.list(|entry| !entry.is_used)
    }

    /// Those that files may also hold with their last two dimensions swapped.
    ///
    /// # Errors
    /// As [`ModelConfig::saved_tensors`].
    pub fn transposable_tensors(&self) -> Result<Shapes, Error> {
        self.list(|entry| entry.placed.leaf.module().cut.may_be_transposed)
    }

    /// The language model's tensors as `save_pretrained` writes them. A tied head is left out, and so are a
    /// tower, a prediction layer and the scales of quantised weights.
    ///
    /// # Errors
    /// If there are more than [`MAX_TENSORS`].
    pub fn saved_tensors(&self) -> Result<Shapes, Error> {
        if self.saves_live_names() {
            self.live_tensors()
        } else {
            self.parted_tensors()
        }
    }

    /// The same as a live model holds them.
    ///
    /// # Errors
    /// As [`ModelConfig::saved_tensors`].
    pub fn live_tensors(&self) -> Result<Shapes, Error> {
        let (names, mut live) = (self.live_names(), Shapes::new());
        for (name, mut shape) in self.parted_tensors()? {
            let whole = names.whole_of(&name).ok().flatten();
            let whole = whole.expect("a family links all its own tensors");
            shape[0] *= whole.parts as u64;
            if whole.expert.is_some() {
                shape.insert(0, self.sizes(0).mixture().routed.into());
            }
            live.insert(whole.name, shape);
        }
        Ok(live)
    }

    /// The language model's parameters with their shapes, in the order in which a live model lists them. An
    /// optimizer's state has only that order to tell them apart. It is `None` if the family's record lacks it.
    ///
    /// # Errors
    /// As [`ModelConfig::saved_tensors`].
    pub fn live_parameters(&self) -> Result<Option<Parameters>, Error> {
        if !self.family.is_in_live_order {
            return Ok(None);
        }
        let (leaves, names) = (self.leaves(), self.live_names());
        let mut entries = self.entries(&leaves);
        entries.retain(|entry| !entry.placed.leaf.module().is_buffer);
        // The entries have one module for all layers before the next, and a model one layer before the next.
        for run in
            entries.chunk_by_mut(|a, b| a.placed.leaf.is_in_layer() && b.placed.leaf.is_in_layer())
        {
            run.sort_by_key(|entry| entry.layer);
        }
        let mut shapes = self.live_tensors()?;
        let wholes = entries
            .iter()
            .filter_map(|entry| names.whole_of(&numbered(&entry.name, &["0"])).ok()?);
        Ok(Some(
            wholes
                .filter_map(|whole| shapes.remove_entry(&whole.name))
                .collect(),
        ))
    }
}
