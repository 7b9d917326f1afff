//! Split rules: which tensors a parallel layout cuts, and how.

mod cut;
mod file;
mod name;

use std::path::Path;

use shardwright_config_io::input::{self, CONFIG_LIMIT};

pub(crate) use cut::Cutter;
pub(crate) use name::{Name, Role};

use crate::error::{Result, shown};
use name::Pattern;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Column,
    Row,
    Copy,
    Vocabulary,
    /// Copied if it is one head wide, and cut with the heads otherwise.
    HeadNorm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Heads {
    Query,
    Kv,
    Count(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    First,
    Last,
    All,
}

#[derive(Clone, Debug)]
pub(crate) struct Rule {
    patterns: Vec<Pattern>,
    model_types: Vec<String>,
    pub kind: Kind,
    dim: Option<usize>,
    /// The heads of each fused part. If there are none, `parts` equal parts.
    heads: Vec<Heads>,
    parts: u32,
    pub stage: Option<Stage>,
    pub stacked_experts: bool,
    /// A built-in rule goes by names alone, so it also checks the width of heads.
    is_builtin: bool,
}

/// The rules that say how each tensor is cut. The default is the built-in set, for Llama, Mistral,
/// Qwen, Mixtral, DeepSeek, Phi-3 and GPT-2.
///
/// ```
/// let mut rules = shardwright_reshard_io::Rules::default();
/// rules.add_toml("[[rule]]\nmatch = 'attn.wqkv'\nsplit = 'column'\nheads = [32, 8, 8]", "my rules")?;
/// # Ok::<(), shardwright_reshard_io::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Rules(Vec<Rule>);

impl Default for Rules {
    fn default() -> Self {
        let rules = file::parse(include_str!("builtin.toml"), "the built-in rules")
            .expect("every test reads them");
        Self(
            rules
                .into_iter()
                .map(|rule| Rule {
                    is_builtin: true,
                    ..rule
                })
                .collect(),
        )
    }
}

impl Rules {
    /// Adds the rules of a TOML file. They override those that are there.
    ///
    /// # Errors
    /// If the file cannot be read, or as [`Rules::add_toml`].
    pub fn add_file(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.add_toml(
            &input::read_text(path.as_ref(), CONFIG_LIMIT)?,
            &shown(path.as_ref()),
        )
    }

    /// Adds rules from TOML text. Errors name `place`.
    ///
    /// # Errors
    /// If a key is unknown, or a rule is incomplete or contradicts itself. Nothing is added then.
    pub fn add_toml(&mut self, text: &str, place: &str) -> Result<()> {
        self.0.extend(file::parse(text, place)?);
        Ok(())
    }

    /// The last rule for a name, and whether it names the tensor itself rather than its module.
    pub(crate) fn find(&self, name: &Name<'_>, model_type: &str) -> Option<(&Rule, bool)> {
        let applies = |rule: &&Rule| {
            rule.model_types.is_empty() || rule.model_types.iter().any(|known| known == model_type)
        };
        self.0.iter().rev().filter(applies).find_map(|rule| {
            let matches = |parts| rule.patterns.iter().any(|pattern| pattern.matches(parts));
            if matches(name.module()) {
                Some((rule, false))
            } else {
                matches(name.parameter()).then_some((rule, true))
            }
        })
    }
}
