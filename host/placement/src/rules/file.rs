//! The TOML form of split rules.

use shardwright_families::{Cut, CutKind, Heads, SplitRule, Stage};
use shardwright_input::{self as input, Error, Fields};
use shardwright_reshard_math::MAX_PARTS;

use super::ruling::Entry;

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
const KINDS: [(&str, CutKind); 5] = [
    ("column", CutKind::Column),
    ("row", CutKind::Row),
    ("copy", CutKind::Copy),
    ("vocabulary", CutKind::Vocabulary),
    ("head-norm", CutKind::HeadNorm),
];
const STAGES: [(&str, Stage); 3] = [
    ("first", Stage::First),
    ("last", Stage::Last),
    ("all", Stage::All),
];
const HEADS: [(&str, Heads); 5] = [
    ("query", Heads::Query),
    ("kv", Heads::Kv),
    ("linear-key", Heads::LinearKey),
    ("linear-value", Heads::LinearValue),
    ("linear-step", Heads::LinearStep),
];

/// Each rule, with the model types that it is for.
pub(super) fn parse(text: &str, place: &str) -> Result<Vec<(Entry, Vec<String>)>, Error> {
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
    let values = match fields.get(key) {
        Some(value) => value.as_array().cloned().unwrap_or(vec![value.clone()]),
        None => Vec::new(),
    };
    let words = values.iter().map(|value| match value.as_str() {
        Some(text) => text.trim().to_owned(),
        None => value.to_string(),
    });
    words.collect()
}

fn heads(word: &str) -> Result<Heads, String> {
    let named = HEADS.iter().find(|pair| pair.0.eq_ignore_ascii_case(word));
    match (named, input::parse_count(word)) {
        (Some(&(_, heads)), _) => Ok(heads),
        (None, Ok(count @ 1..)) => Ok(Heads::Count(count)),
        _ => {
            let names = HEADS.iter().map(|pair| pair.0).chain(["a number above 0"]);
            Err(input::unknown_name("heads", word, &Vec::from_iter(names)))
        }
    }
}

fn rule(fields: &Fields<'_>) -> Result<(Entry, Vec<String>), Error> {
    fields.only(&KEYS)?;
    let listed = words(fields, "heads");
    let heads: Result<Vec<_>, _> = listed.iter().map(|word| heads(word)).collect();
    let heads = heads.map_err(|problem| fields.error(problem))?;
    let patterns = words(fields, "match");
    let kind = fields.choice("split", &KINDS)?;
    let stage = fields.choice("stage", &STAGES)?;
    let cut = Cut {
        kind: kind.unwrap_or(CutKind::Copy),
        dim: fields.count("dim")?.map(|dim| dim as usize),
        parts: fields.count("parts")?.unwrap_or(1),
        stacked_experts: fields.flag("stacked_experts")?.unwrap_or(false),
        grouped: fields.flag("grouped")?.unwrap_or(false),
        may_be_transposed: fields.flag("may_be_transposed")?.unwrap_or(false),
        tied: fields.flag("tied")?.unwrap_or(true),
    };
    let (has_heads, has_parts) = (!heads.is_empty(), fields.get("parts").is_some());
    let is_fused = has_heads || has_parts;
    let says_how = is_fused || cut.dim.is_some();
    let problem = match kind {
        _ if patterns.is_empty() => "match is missing",
        None if stage.is_none() || says_how || cut.stacked_experts => {
            "split is missing; only a rule that gives a stage and nothing else may leave it out"
        }
        _ if cut.grouped && !has_heads => "grouped needs heads",
        _ if cut.may_be_transposed && cut.dim.is_some() => {
            "give dim or may_be_transposed, not both"
        }
        _ if has_heads && has_parts => {
            "give heads or parts, not both: heads has one entry for each part"
        }
        _ if cut.parts == 0 || heads.len().max(cut.parts as usize) > MAX_PARTS => {
            &format!("a tensor has from 1 to {MAX_PARTS} parts")
        }
        Some(CutKind::Copy) if says_how => "a copy takes no dim, heads or parts",
        Some(CutKind::Vocabulary) if is_fused => "a vocabulary takes no heads or parts",
        Some(CutKind::HeadNorm) if heads.len() != 1 => "a head-norm needs one entry in heads",
        _ => {
            let rule = SplitRule {
                patterns,
                cut: kind.map(|_| cut),
                heads,
                stage,
            };
            let entry = Entry::new(rule, false).map_err(|problem| fields.error(problem))?;
            return Ok((entry, words(fields, "model_types")));
        }
    };
    Err(fields.error(problem))
}
