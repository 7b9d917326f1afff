//! The TOML form of split rules.

use serde_json::Value;
use shardwright_config_io::Error;
use shardwright_config_io::input::{self, Fields};
use shardwright_reshard_math::MAX_PARTS;

use super::{Heads, Kind, Pattern, Rule, Stage};

const VERSION: u32 = 1;
const KEYS: [&str; 8] = [
    "match",
    "split",
    "dim",
    "heads",
    "parts",
    "stage",
    "stacked_experts",
    "model_types",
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

fn heads(word: &str) -> Result<Heads, String> {
    match (word.to_lowercase().as_str(), input::parse_count(word)) {
        ("query", _) => Ok(Heads::Query),
        ("kv", _) => Ok(Heads::Kv),
        (_, Ok(count @ 1..)) => Ok(Heads::Count(count)),
        _ => Err(input::unknown_name(
            "heads",
            word,
            &["query", "kv", "a number above 0"],
        )),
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
        .map(|word| heads(word))
        .collect();
    let rule = Rule {
        patterns: patterns.map_err(|problem| fields.error(problem))?,
        model_types: words(fields, "model_types"),
        kind: fields.required("split", |fields, key| fields.choice(key, &KINDS))?,
        dim: fields.count("dim")?.map(|dim| dim as usize),
        heads: heads.map_err(|problem| fields.error(problem))?,
        parts: fields.count("parts")?.unwrap_or(1),
        stage: fields.choice("stage", &STAGES)?,
        stacked_experts: fields.flag("stacked_experts")?.unwrap_or(false),
        is_builtin: false,
    };
    let (has_heads, has_parts) = (!rule.heads.is_empty(), fields.get("parts").is_some());
    let problem: String = match rule.kind {
        _ if rule.patterns.is_empty() => "match is missing".into(),
        _ if has_heads && has_parts => {
            "give heads or parts, not both: heads has one entry for each part".into()
        }
        _ if rule.parts == 0 || rule.heads.len().max(rule.parts as usize) > MAX_PARTS => {
            format!("a tensor has from 1 to {MAX_PARTS} parts")
        }
        Kind::Copy if has_heads || has_parts || rule.dim.is_some() => {
            "a copy takes no dim, heads or parts".into()
        }
        Kind::Vocabulary if has_heads || has_parts => "a vocabulary takes no heads or parts".into(),
        Kind::HeadNorm if rule.heads.len() != 1 => "a head-norm needs one entry in heads".into(),
        _ => return Ok(rule),
    };
    Err(fields.error(problem))
}
