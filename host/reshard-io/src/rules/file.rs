//! The TOML form of split rules.

use serde_json::Value;
use shardwright_config_io::Error;
use shardwright_config_io::input::{self, Fields};
use shardwright_reshard_math::MAX_PARTS;

use super::{Heads, Kind, Pattern, Rule, Stage};

const VERSION: u32 = 1;
const KEYS: [&str; 11] = [
    "match",
    "split",
    "dim",
    "heads",
    "parts",
    "stage",
    "stacked_experts",
    "model_types",
    "grouped",
    "may_be_transposed",
    "tied",
];
const KINDS: [(&str, Kind); 5] = [
    ("column", Kind::Column),
    ("row", Kind::Row),
    ("copy", Kind::Copy),
    ("vocabulary", Kind::Vocabulary),
    ("head-norm", Kind::HeadNorm),
];
const STAGES: [(&str, Stage); 3] = [
    ("first", Stage::First),
    ("last", Stage::Last),
    ("all", Stage::All),
];

pub(super) fn parse(text: &str, place: &str) -> Result<Vec<Rule>, Error> {
    let tree = input::parse_toml(text, place)?;
    let top = Fields::new(&tree, place)?;
    if let Some(version) = top.count("version")?.filter(|&version| version != VERSION) {
        return Err(top.error(format!(
            "it is in format version {version}, and this Shardwright reads version {VERSION}"
        )));
    }
    top.only(&["version", "rule"])?;
    let rules = top
        .objects("rule")?
        .ok_or_else(|| top.error("it has no [[rule]]"))?;
    rules.iter().map(rule).collect()
}

/// One value stands for a list of one.
fn words(fields: &Fields<'_>, key: &str) -> Vec<String> {
    let word = |value: &Value| {
        value
            .as_str()
            .map_or_else(|| value.to_string(), |text| text.trim().to_owned())
    };
    match fields.get(key) {
        Some(Value::Array(values)) => values.iter().map(word).collect(),
        one => one.map(word).into_iter().collect(),
    }
}

fn rule(fields: &Fields<'_>) -> Result<Rule, Error> {
    fields.only(&KEYS)?;
    let patterns: Result<_, _> = words(fields, "match")
        .iter()
        .map(|word| Pattern::new(word))
        .collect();
    let heads: Result<_, _> = words(fields, "heads")
        .iter()
        .map(|word| Heads::parse(word))
        .collect();
    let rule = Rule {
        patterns: patterns.map_err(|problem| fields.error(problem))?,
        model_types: words(fields, "model_types"),
        kind: fields.choice("split", &KINDS)?,
        dim: fields.count("dim")?.map(|dim| dim as usize),
        heads: heads.map_err(|problem| fields.error(problem))?,
        parts: fields.count("parts")?.unwrap_or(1),
        stage: fields.choice("stage", &STAGES)?,
        stacked_experts: fields.flag("stacked_experts")?.unwrap_or(false),
        grouped: fields.flag("grouped")?.unwrap_or(false),
        may_be_transposed: fields.flag("may_be_transposed")?.unwrap_or(false),
        tied: fields.flag("tied")?.unwrap_or(true),
        is_builtin: false,
    };
    let (has_heads, has_parts) = (!rule.heads.is_empty(), fields.get("parts").is_some());
    let problem: String = match rule.kind {
        _ if rule.patterns.is_empty() => "match is missing".into(),
        None if rule.stage.is_none()
            || has_heads
            || has_parts
            || rule.dim.is_some()
            || rule.stacked_experts =>
        {
            "split is missing; only a rule that gives a stage and nothing else may leave it out"
                .into()
        }
        _ if rule.grouped && !has_heads => "grouped needs heads".into(),
        _ if rule.may_be_transposed && rule.dim.is_some() => {
            "give dim or may_be_transposed, not both".into()
        }
        _ if has_heads && has_parts => {
            "give heads or parts, not both: heads has one entry for each part".into()
        }
        _ if rule.parts == 0 || rule.heads.len().max(rule.parts as usize) > MAX_PARTS => {
            format!("a tensor has from 1 to {MAX_PARTS} parts")
        }
        Some(Kind::Copy) if has_heads || has_parts || rule.dim.is_some() => {
            "a copy takes no dim, heads or parts".into()
        }
        Some(Kind::Vocabulary) if has_heads || has_parts => {
            "a vocabulary takes no heads or parts".into()
        }
        Some(Kind::HeadNorm) if rule.heads.len() != 1 => {
            "a head-norm needs one entry in heads".into()
        }
        _ => return Ok(rule),
    };
    Err(fields.error(problem))
}
