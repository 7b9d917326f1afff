//! Finding a config's family by its name.

use shardwright_input::{Error, Fields};

use crate::families::{families, wrappers};
use crate::family::{Family, Wrapper};

/// The multimodal model that the top of a config names.
pub fn wrapper(top: &Fields) -> Result<Option<&'static Wrapper>, Error> {
    Ok(top.text("model_type")?.and_then(wrapper_named))
}

fn wrapper_named(name: &str) -> Option<&'static Wrapper> {
    wrappers().find(|wrapper| wrapper.name.eq_ignore_ascii_case(name.trim()))
}

pub fn family_named(name: &str) -> Option<&'static Family> {
    let name = wrapper_named(name).map_or(name.trim(), |wrapper| wrapper.language_model);
    families().find(|family| family.name.eq_ignore_ascii_case(name))
}

fn known_names() -> impl Iterator<Item = &'static str> {
    let wrappers = wrappers().map(|wrapper| wrapper.name);
    families().map(|family| family.name).chain(wrappers)
}

/// The family of the language model in `fields`, which are `top` or its `text_config`.
pub fn family(fields: &Fields, top: &Fields) -> Result<&'static Family, Error> {
    let Some(given) = fields.text("model_type")?.or(top.text("model_type")?) else {
        return family_of_class(top).ok_or_else(|| {
            fields.error("model_type is missing; is this a Hugging Face config.json?")
        });
    };
    family_named(given).ok_or_else(|| {
        let meant = known_names().find(|name| is_slip(given, name));
        let hint = meant.map(|name| format!(" (did you mean {name:?}?)")).unwrap_or_default();
        let known: Vec<_> = families().map(|family| family.name).collect();
        fields.error(format!(
            "unknown architecture: model_type is {given:?}{hint}. If it is built like one of these, \
             set model_type to that one in a copy: {}",
            known.join(", ")
        ))
    })
}

fn family_of_class(top: &Fields) -> Option<&'static Family> {
    let class = top.get("architectures")?[0].as_str()?.to_lowercase();
    let endings = ["forcausallm", "lmheadmodel", "forconditionalgeneration"];
    let stem = endings
        .iter()
        .find_map(|ending| class.strip_suffix(ending))?;
    let name = known_names().find(|name| name.replace('_', "") == stem.replace('_', ""));
    family_named(name?)
}

/// Whether `given` is `known` but for a slip of the hand: punctuation, a doubled letter, or two
/// letters swapped.
///
/// Different architectures are often one character apart (`gpt_neo`, `mllama`, `mistral4`), so a
/// character that is added, dropped or changed never counts as a slip.
fn is_slip(given: &str, known: &str) -> bool {
    let letters = |name: &str| {
        let plain = name.bytes().filter(u8::is_ascii_alphanumeric);
        let mut letters: Vec<u8> = plain.take(64).map(|c| c.to_ascii_lowercase()).collect();
        letters.dedup_by(|a, b| a == b && a.is_ascii_alphabetic());
        letters
    };
    let (given, known) = (letters(given), letters(known));
    let swapped = |second: usize| {
        let mut other = given.clone();
        other.swap(second - 1, second);
        given[second - 1..=second]
            .iter()
            .all(u8::is_ascii_alphabetic)
            && other == known
    };
    given == known || (1..given.len()).any(swapped)
}
