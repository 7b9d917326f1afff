//! Finding the rules that cover a tensor.

use shardwright_families::{Cut, CutKind, Heads, SplitRule, Stage};

use super::name::{Name, Pattern, Role};

/// How the tensors that a rule covers are cut.
#[derive(Clone, Debug)]
pub(crate) struct Rule {
    pub cut: Cut,
    /// The heads of each fused part. If there are none, the parts are equal.
    pub heads: Vec<Heads>,
    /// A built-in rule goes by names alone, so it also checks the width of heads.
    pub is_builtin: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Entry {
    patterns: Vec<Pattern>,
    /// `None` if it gives only a stage.
    rule: Option<Rule>,
    stage: Option<Stage>,
}

impl Entry {
    pub fn new(rule: SplitRule, is_builtin: bool) -> Result<Self, String> {
        let patterns = rule.patterns.iter().map(|text| Pattern::new(text));
        Ok(Self {
            patterns: patterns.collect::<Result<_, _>>()?,
            rule: rule.cut.map(|cut| Rule {
                cut,
                heads: rule.heads,
                is_builtin,
            }),
            stage: rule.stage,
        })
    }
}

/// The rules for one model. Of two that match, the later wins.
#[derive(Default)]
pub(crate) struct ModelRules(pub(super) Vec<Entry>);

/// What the rules say about one tensor.
pub(crate) struct Ruling<'a> {
    pub name: Name<'a>,
    /// The rule that gives its split.
    pub rule: Option<&'a Rule>,
    /// Whether that rule names the tensor itself rather than its module.
    pub is_exact: bool,
    pub stage: Option<Stage>,
    /// Whether a rule that gives only a stage covers it, as for a tower or a prediction layer.
    pub is_set_aside: bool,
}

impl Ruling<'_> {
    /// Whether it belongs to the embedding (on the first stage) or the head (on the last).
    pub fn is_vocabulary_on(&self, stage: Stage) -> bool {
        let may_tie = |rule: &Rule| rule.cut.kind == CutKind::Vocabulary && rule.cut.tied;
        self.stage == Some(stage) && self.rule.is_some_and(may_tie)
    }
}

impl ModelRules {
    pub fn find<'a>(&'a self, tensor: &'a str) -> Ruling<'a> {
        let literal = self.of_name(Name::new(tensor));
        // A user's rule may name an adapter's matrix or a quantiser's vector outright.
        let is_named = literal.name.role == Role::Parameter
            && literal.rule.is_some_and(|rule| !rule.is_builtin);
        match literal.name.attached(tensor).filter(|_| !is_named) {
            Some(name) => self.of_name(name),
            None => literal,
        }
    }

    fn of_name<'a>(&'a self, name: Name<'a>) -> Ruling<'a> {
        let mut found = Ruling {
            name,
            rule: None,
            is_exact: false,
            stage: None,
            is_set_aside: false,
        };
        for entry in self.0.iter().rev() {
            if entry.rule.is_some() && found.rule.is_some() {
                continue;
            }
            let matches = |parts| entry.patterns.iter().any(|pattern| pattern.matches(parts));
            let names_module = matches(found.name.module());
            if !names_module && !matches(found.name.parameter()) {
                continue;
            }
            found.stage = found.stage.or(entry.stage);
            if entry.rule.is_some() {
                found.rule = entry.rule.as_ref();
                found.is_exact = !names_module;
            } else {
                found.is_set_aside = true;
            }
        }
        found
    }
}
