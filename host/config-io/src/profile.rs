//! Profile files.

use std::path::Path;

use serde_json::{Value, json};
use shardwright_cost_model::{Constant, Framework, Profile};

use crate::input::{CONFIG_LIMIT, Fields, decode, parse_json, parse_toml, read_text, unknown_name};
use crate::{Error, output};

const VERSION: u32 = 1;

/// The framework that a name stands for, in either case and with `_` or `-`. `megatron` is
/// Megatron-Core.
///
/// # Errors
/// For any other name, with a suggestion.
pub fn framework_named(name: &str) -> Result<Framework, String> {
    match name.trim().to_lowercase().replace(['_', ' '], "-").as_str() {
        "megatron" | "megatron-bridge" => Ok(Framework::MegatronCore),
        "mindspeed-llm" => Ok(Framework::MindSpeed),
        "nemo-automodel" => Ok(Framework::Automodel),
        plain => Framework::from_name(plain).ok_or_else(|| {
            let known = Vec::from_iter(Framework::ALL.iter().map(|framework| framework.name()));
            unknown_name("framework", name, &known)
        }),
    }
}

/// Reads a profile file.
///
/// # Errors
/// If it cannot be read, or as [`parse_profile`].
pub fn read_profile(path: impl AsRef<Path>) -> Result<Profile, Error> {
    let path = path.as_ref();
    parse_profile(&read_text(path, CONFIG_LIMIT)?, &path.display().to_string())
}

/// Reads a profile in TOML or JSON. Constants that it leaves out keep the framework's built-in
/// values.
///
/// # Errors
/// If a key or the version is unknown, or a constant is out of range. The message names `place`.
pub fn parse_profile(text: &str, place: &str) -> Result<Profile, Error> {
    let text = &decode(text.as_bytes());
    let is_json = text.trim_start().starts_with('{');
    let parse = if is_json { parse_json } else { parse_toml };
    from_keys(&parse(text, place)?, place)
}

fn from_keys(value: &Value, place: &str) -> Result<Profile, Error> {
    let file = Fields::new(value, place)?;
    if let Some(version) = file.count("version")?.filter(|&version| version != VERSION) {
        return Err(file.error(format!(
            "this is a profile of version {version}; only version {VERSION} can be read"
        )));
    }
    file.only(&["version", "framework", "constants"])?;
    let framework = file.text("framework")?.map(framework_named).transpose();
    let framework = framework.map_err(|problem| file.error(problem))?;
    let mut profile = Profile::of(framework.unwrap_or(Framework::Generic));
    let constants = file.required("constants", Fields::object)?;
    let names = Constant::ALL.iter().map(|constant| constant.name());
    constants.only(&Vec::from_iter(names))?;
    for &constant in Constant::ALL {
        if let Some(value) = constants.number(constant.name())? {
            let changed = profile.with(constant, value);
            profile = changed.map_err(|error| constants.error(error))?;
        }
    }
    Ok(profile)
}

/// A profile as a saved layout holds it.
pub(crate) fn from_name_or_keys(value: &Value, place: &str) -> Result<Profile, Error> {
    match value.as_str().map(framework_named) {
        Some(framework) => framework
            .map(Profile::of)
            .map_err(|problem| Error::invalid(place, problem)),
        None => from_keys(value, &format!("{place}, in profile")),
    }
}

/// The name of a built-in profile, or else the keys of its file.
pub(crate) fn to_name_or_keys(profile: &Profile) -> Value {
    if *profile == Profile::of(profile.framework()) {
        json!(profile.framework())
    } else {
        to_keys(profile)
    }
}

/// A profile as TOML, with each constant's meaning beside it.
pub fn format_profile(profile: &Profile) -> String {
    let line = |&constant: &Constant| {
        let meaning = constant.meaning();
        let value = profile.get(constant);
        format!("# {meaning}\n{constant} = {value:?}\n")
    };
    let constants: String = Constant::ALL.iter().map(line).collect();
    let framework = profile.framework();
    format!("version = {VERSION}\nframework = \"{framework}\"\n\n[constants]\n{constants}")
}

fn to_keys(profile: &Profile) -> Value {
    json!({"version": VERSION, "framework": profile.framework(), "constants": json!(profile)["constants"]})
}

/// Writes a profile as TOML, or as JSON if the name ends in `.json`. The file appears whole or not
/// at all.
///
/// # Errors
/// If the operating system refuses.
pub fn write_profile(path: impl AsRef<Path>, profile: &Profile) -> Result<(), Error> {
    let path = path.as_ref();
    let text = match path.extension() {
        Some(extension) if extension == "json" => format!("{:#}\n", to_keys(profile)),
        _ => format_profile(profile),
    };
    output::write_text(path, &text)
}
