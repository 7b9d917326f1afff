//! Split rules: which tensors a parallel layout cuts, and how.

mod cut;
#[cfg(feature = "toml")]
mod file;
mod heads;
mod name;
mod packed;
mod ruling;
mod scales;

pub(crate) use cut::{Cutter, Refusal};
pub(crate) use name::{Name, Role};
pub(crate) use ruling::{ModelRules, Rule, Ruling};

use crate::AnyConfig;
use ruling::Entry;

/// The rules that say how each tensor is cut. The default is the built-in set, which covers every
/// family whose config can be read.
#[derive(Clone, Debug, Default)]
pub struct Rules {
    /// A user's rules, each with the model types that it is for, or none if it is for all.
    added: Vec<(Entry, Vec<String>)>,
}

impl Rules {
    /// Adds the rules of a TOML file. They override those that are there.
    ///
    /// # Errors
    /// If the file cannot be read, or as [`Rules::add_toml`].
    #[cfg(feature = "toml")]
    pub fn add_file(&mut self, path: impl AsRef<std::path::Path>) -> Result<(), crate::Error> {
        let text = shardwright_input::read_text(path.as_ref(), shardwright_input::CONFIG_LIMIT)?;
        self.add_toml(&text, &crate::error::shown(path.as_ref()))
    }

    /// Adds rules from TOML text. Errors name `place`.
    ///
    /// ```
    /// let mut rules = shardwright_placement::Rules::default();
    /// rules.add_toml("[[rule]]\nmatch = 'attn.wqkv'\nsplit = 'column'\nheads = [32, 8, 8]", "my rules")?;
    /// # Ok::<(), shardwright_placement::Error>(())
    /// ```
    ///
    /// # Errors
    /// If a key is unknown, or a rule is incomplete or contradicts itself. Nothing is added then.
    #[cfg(feature = "toml")]
    pub fn add_toml(&mut self, text: &str, place: &str) -> Result<(), crate::Error> {
        self.added.extend(file::parse(text, place)?);
        Ok(())
    }

    pub(crate) fn for_model(&self, model: &AnyConfig) -> ModelRules {
        let is_own = |name: &String| {
            let mut known = model.known.iter().flat_map(|known| known.all_model_types());
            *name == model.model_type || known.any(|own| own == name)
        };
        let builtin = shardwright_families::split_rules(&model.model_type).into_iter();
        let builtin =
            builtin.map(|rule| Entry::new(rule, true).expect("every family's test reads them"));
        let mut entries = Vec::from_iter(builtin);
        for (entry, types) in &self.added {
            if types.is_empty() || types.iter().any(is_own) {
                entries.push(entry.clone());
            }
        }
        ModelRules(entries)
    }
}
