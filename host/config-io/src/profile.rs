//! Profile files.

use std::path::Path;

use serde_json::{Value, json};
use shardwright_cost_model::{Constant, Framework, Profile};

use crate::input::{CONFIG_LIMIT, Fields, parse_json, parse_toml, read_text};
use crate::{Error, output};

const VERSION: u32 = 1;

/// The framework that a name stands for, in either case and with `_` or `-`. `megatron` is
/// Megatron-Core.
pub fn framework_named(name: &str) -> Option<Framework> {
    match name.trim().to_lowercase().replace(['_', ' '], "-").as_str() {
        "megatron" | "megatron-bridge" => Some(Framework::MegatronCore),
        "mindspeed-llm" => Some(Framework::MindSpeed),
        "nemo-automodel" => Some(Framework::Automodel),
        name => Framework::from_name(name),
    }
}

/// Reads a profile file.
///
/// # Errors
/// If it cannot be read, or as [`parse_profile`].
pub fn read_profile(path: impl AsRef<Path>) -> Result<Profile, Error> {
    parse_profile(
        &read_text(path.as_ref(), CONFIG_LIMIT)?,
        &path.as_ref().display().to_string(),
    )
}

/// Reads a profile in TOML or JSON. Constants that it leaves out keep the framework's built-in
/// values.
///
/// # Errors
/// If a key or the version is unknown, or a constant is out of range. The message names `place`.
pub fn parse_profile(text: &str, place: &str) -> Result<Profile, Error> {
    let is_json = text
        .trim_start_matches('\u{feff}')
        .trim_start()
        .starts_with('{');
    let value = if is_json {
        parse_json(text, place)?
    } else {
        parse_toml(text, place)?
    };
    from_fields(&Fields::new(&value, place)?)
}

pub(crate) fn from_fields(file: &Fields) -> Result<Profile, Error> {
    if let Some(version) = file.count("version")?.filter(|&version| version != VERSION) {
        return Err(file.error(format!(
            "this is a profile of version {version}; only version {VERSION} can be read"
        )));
    }
    file.only(&["version", "framework", "constants"])?;
    let frameworks: Vec<_> = Framework::ALL
        .iter()
        .map(|&framework| (framework.name(), framework))
        .collect();
    let base = Profile::of(
        file.choice("framework", &frameworks)?
            .unwrap_or(Framework::Generic),
    );
    let constants = file.required("constants", Fields::object)?;
    constants.only(
        &Constant::ALL
            .iter()
            .map(|constant| constant.name())
            .collect::<Vec<_>>(),
    )?;
    Constant::ALL.iter().try_fold(base, |profile, &constant| {
        match constants.number(constant.name())? {
            Some(value) => profile
                .with(constant, value)
                .map_err(|error| constants.error(error)),
            None => Ok(profile),
        }
    })
}

/// A profile as TOML, with each constant's meaning beside it.
pub fn format_profile(profile: &Profile) -> String {
    let line = |&constant: &Constant| {
        format!(
            "# {}\n{constant} = {:?}\n",
            constant.meaning(),
            profile.get(constant)
        )
    };
    let constants: String = Constant::ALL.iter().map(line).collect();
    format!(
        "version = {VERSION}\nframework = \"{}\"\n\n[constants]\n{constants}",
        profile.framework()
    )
}

pub(crate) fn to_value(profile: &Profile) -> Value {
    let constants: Value = Constant::ALL
        .iter()
        .map(|&constant| (constant.name(), profile.get(constant)))
        .collect();
    json!({"version": VERSION, "framework": profile.framework(), "constants": constants})
}

/// Writes a profile as TOML, or as JSON if the name ends in `.json`. The file appears whole or not
/// at all.
///
/// # Errors
/// If the operating system refuses.
pub fn write_profile(path: impl AsRef<Path>, profile: &Profile) -> Result<(), Error> {
    let path = path.as_ref();
    let text = match path.extension() {
        Some(extension) if extension == "json" => format!("{:#}\n", to_value(profile)),
        _ => format_profile(profile),
    };
    output::write_text(path, &text)
}
