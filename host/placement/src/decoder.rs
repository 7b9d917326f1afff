//! What a list of tensors, taken together, says about its language model.

use std::collections::HashSet;

use shardwright_families::Stage;

use crate::TensorInfo;
use crate::rules::{ModelRules, Name, Role, Ruling};

#[derive(Default)]
pub(crate) struct Decoder<'a> {
    /// The modules that hold both an embedding and a list of layers.
    owners: HashSet<&'a str>,
    /// The end whose matrix the other end of the pipeline needs too.
    tied_from: Option<Stage>,
}

impl<'a> Decoder<'a> {
    /// `tied` is what the config says about tied embeddings, if anything.
    pub fn find(
        tensors: impl Iterator<Item = &'a TensorInfo>,
        rules: &'a ModelRules,
        tied: Option<bool>,
    ) -> Self {
        let mut with_embedding = HashSet::new();
        let mut with_layers = HashSet::new();
        let mut has_input_matrix = false;
        let mut has_output_matrix = false;
        for tensor in tensors {
            let ruling = rules.find(tensor.name());
            let is_matrix = tensor.shape().len() == 2 && ruling.name.role == Role::Parameter;
            match ruling.stage {
                None if ruling.name.layer().is_some() => {
                    with_layers.insert(ruling.name.owner());
                }
                Some(Stage::First) if is_matrix && !ruling.is_set_aside => {
                    has_input_matrix = true;
                    if ruling.is_vocabulary_on(Stage::First) {
                        with_embedding.insert(ruling.name.owner());
                    }
                }
                Some(Stage::Last) => has_output_matrix |= is_matrix && !ruling.is_set_aside,
                _ => {}
            }
        }
        // A checkpoint keeps one name of a tied pair, and it may be either.
        let tied_from = match tied {
            Some(true) if with_embedding.is_empty() => Some(Stage::Last),
            Some(true) => Some(Stage::First),
            None if !has_input_matrix => Some(Stage::Last),
            None if !has_output_matrix => Some(Stage::First),
            _ => None,
        };
        Self {
            owners: &with_embedding & &with_layers,
            tied_from,
        }
    }

    /// Whether both the first stage and the last need this tensor.
    pub fn is_tied(&self, ruling: &Ruling<'_>) -> bool {
        let is_own = matches!(ruling.name.role, Role::Adapter(_)) || ruling.name.ends_with("bias");
        let is_on = |end| ruling.is_vocabulary_on(end);
        !is_own && self.tied_from.is_some_and(is_on)
    }

    /// Whether a tensor's layer number counts something other than the language model's layers.
    /// Optimizers put prefixes of their own before a name, so theirs say nothing.
    pub fn is_other_stack(&self, name: &Name<'_>) -> bool {
        name.layer().is_some()
            && !name.is_optimizer_state
            && !self.owners.is_empty()
            && !self.owners.contains(name.owner())
    }
}
