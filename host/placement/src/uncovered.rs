//! The tensors that need a rule, gathered so that one message can name them all.

use std::collections::{BTreeMap, BTreeSet};

use crate::AnyConfig;
use crate::TensorInfo;
use crate::error::{Error, Result};
use crate::rules::{Name, Refusal};

/// More patterns than this in one list mean another naming scheme altogether.
const SHOWN: usize = 200;

#[derive(Default)]
pub(crate) struct Uncovered {
    /// For each thing that is lacking, the first tensor that lacks it and the patterns of all.
    lacks: BTreeMap<Refusal, (String, BTreeSet<String>)>,
}

impl Uncovered {
    pub fn add(&mut self, tensor: &TensorInfo, name: &Name<'_>, lack: Refusal) {
        // The end of a name says how it is cut, but only the whole says where it belongs.
        let len = if lack == Refusal::NoStage {
            usize::MAX
        } else {
            2
        };
        let entry = self.lacks.entry(lack);
        let (_, patterns) = entry.or_insert_with(|| (tensor.name().into(), BTreeSet::new()));
        patterns.insert(name.pattern(len));
    }

    pub fn refuse(self, model: &AnyConfig) -> Result<()> {
        let family = if model.exists() {
            format!("for model type {:?}", model.model_type)
        } else {
            "(there is no config.json to name the model)".into()
        };
        let mut first = None;
        let mut sentences = Vec::new();
        for (lack, (tensor, patterns)) in &self.lacks {
            let (problem, remedy) = match lack {
                Refusal::NoSplit => (
                    format!("no split rule covers it {family}"),
                    "split = \"column\", \"row\" or \"copy\"",
                ),
                Refusal::NoExpert => (
                    "it has no expert's number in its name, and no rule with stacked_experts covers it".into(),
                    "a split and stacked_experts = true",
                ),
                _ => (
                    "it is in no numbered layer of the language model, and no rule gives it a stage".into(),
                    "stage = \"first\", \"last\" or \"all\"",
                ),
            };
            let mut listed =
                Vec::from_iter(patterns.iter().take(SHOWN).map(|text| format!("{text:?}")));
            if patterns.len() > SHOWN {
                listed.push(format!("and {} more", patterns.len() - SHOWN));
            }
            let subject = first.map_or(String::new(), |_| format!("Tensor {tensor:?}: "));
            first.get_or_insert(tensor);
            sentences.push(format!(
                "{subject}{problem}; give a rule file with [[rule]], {remedy}, and a match for {}{}",
                if listed.len() > 1 { "each of " } else { "" },
                listed.join(", "),
            ));
        }
        first.map_or(Ok(()), |tensor| {
            Err(Error::tensor(tensor, sentences.join(". ")))
        })
    }
}
