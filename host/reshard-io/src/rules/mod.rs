//! Split rules: which tensors a parallel layout cuts, and how.

mod cut;
mod file;
mod heads;
mod name;
mod scales;

use std::path::Path;
use std::sync::LazyLock;

use shardwright_config_io::input::{self, CONFIG_LIMIT};

pub(crate) use cut::{Cutter, Refusal};
pub(crate) use name::{Name, Role};

use crate::error::{Result, shown};
use heads::Heads;
use name::Pattern;

/// In the format of a user's rule file. Of two rules that match, the later wins.
const BUILTIN_FILES: [&str; 5] = [
    include_str!("builtin/llama.toml"),
    include_str!("builtin/experts.toml"),
    include_str!("builtin/hybrids.toml"),
    include_str!("builtin/classic.toml"),
    include_str!("builtin/side-stacks.toml"),
];

static BUILTIN: LazyLock<Rules> = LazyLock::new(|| {
    let parse = |text| file::parse(text, "the built-in rules").expect("every test reads them");
    let rules = BUILTIN_FILES.into_iter().flat_map(parse);
    let marked = rules.map(|rule| Rule {
        is_builtin: true,
        ..rule
    });
    Rules(marked.collect())
});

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
pub(crate) enum Stage {
    First,
    Last,
    All,
}

#[derive(Clone, Debug)]
pub(crate) struct Rule {
    patterns: Vec<Pattern>,
    model_types: Vec<String>,
    /// `None` if the rule gives only a stage.
    kind: Option<Kind>,
    dim: Option<usize>,
    /// The heads of each fused part. If there are none, `parts` equal parts.
    heads: Vec<Heads>,
    parts: u32,
    /// The parts are interleaved: each head of the part with the fewest starts a group.
    grouped: bool,
    may_be_transposed: bool,
    stage: Option<Stage>,
    /// For a vocabulary: whether it is the one that tied embeddings share.
    tied: bool,
    pub stacked_experts: bool,
    /// A built-in rule goes by names alone, so it also checks the width of heads.
    is_builtin: bool,
}

/// The rules that say how each tensor is cut. The default is the built-in set, which covers every
/// family whose config can be read.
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
        BUILTIN.clone()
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

    pub(crate) fn builtin() -> &'static Self {
        &BUILTIN
    }

    pub(crate) fn for_model(&self, model_type: &str) -> ModelRules<'_> {
        let applies = |rule: &&Rule| {
            rule.model_types.is_empty() || rule.model_types.iter().any(|known| known == model_type)
        };
        ModelRules(self.0.iter().rev().filter(applies).collect())
    }
}

/// The rules for one model type, the strongest first.
#[derive(Default)]
pub(crate) struct ModelRules<'a>(Vec<&'a Rule>);

/// What the rules say about one tensor.
pub(crate) struct Ruling<'a> {
    pub name: Name<'a>,
    /// The rule that gives its split.
    pub rule: Option<&'a Rule>,
    /// Whether that rule names the tensor itself rather than its module.
    is_exact: bool,
    pub stage: Option<Stage>,
    /// Whether a rule that gives only a stage covers it, as for a tower or a prediction layer.
    pub is_set_aside: bool,
}

impl Ruling<'_> {
    /// Whether it belongs to the embedding (on the first stage) or the head (on the last).
    pub fn is_vocabulary_on(&self, stage: Stage) -> bool {
        let may_tie = |rule: &Rule| rule.kind == Some(Kind::Vocabulary) && rule.tied;
        self.stage == Some(stage) && self.rule.is_some_and(may_tie)
    }
}

impl<'a> ModelRules<'a> {
    pub fn find(&self, tensor: &'a str) -> Ruling<'a> {
        let literal = self.of_name(Name::new(tensor));
        // A user's rule may name an adapter's matrix or a quantiser's vector outright.
        let is_named = literal.name.role == Role::Parameter
            && literal.rule.is_some_and(|rule| !rule.is_builtin);
        match literal.name.attached(tensor).filter(|_| !is_named) {
            Some(name) => self.of_name(name),
            None => literal,
        }
    }

    fn of_name(&self, name: Name<'a>) -> Ruling<'a> {
        let mut found = Ruling {
            name,
            rule: None,
            is_exact: false,
            stage: None,
            is_set_aside: false,
        };
        for &rule in &self.0 {
            if rule.kind.is_some() && found.rule.is_some() {
                continue;
            }
            let matches = |parts| rule.patterns.iter().any(|pattern| pattern.matches(parts));
            let names_module = matches(found.name.module());
            if !names_module && !matches(found.name.parameter()) {
                continue;
            }
            found.stage = found.stage.or(rule.stage);
            if rule.kind.is_some() {
                found.rule = Some(rule);
                found.is_exact = !names_module;
            } else {
                found.is_set_aside = true;
            }
        }
        found
    }
}
