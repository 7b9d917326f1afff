//! From a file to a tree of values.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde_json::Value;
use shardwright_topology::Bytes;

use crate::Error;

/// The largest config, cluster file or profile: 16 MiB.
pub const CONFIG_LIMIT: Bytes = Bytes(16 << 20);

/// Reads UTF-8, or UTF-16 with a byte-order mark, from a file or a pipe of at most `limit`.
///
/// # Errors
/// If it cannot be read or is too large.
pub fn read_text(path: &Path, limit: Bytes) -> Result<String, Error> {
    let place = path.display().to_string();
    if path
        .metadata()
        .is_ok_and(|file| file.is_file() && file.len() > limit.0)
    {
        return Err(Error::TooLarge { place, limit });
    }
    let mut bytes = Vec::new();
    if let Err(cause) = File::open(path)
        .and_then(|file| file.take(limit.0.saturating_add(1)).read_to_end(&mut bytes))
    {
        return Err(Error::Read { place, cause });
    }
    if bytes.len() as u64 > limit.0 {
        return Err(Error::TooLarge { place, limit });
    }
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// [`read_text`], then [`parse_json`].
///
/// # Errors
/// As those two.
pub fn read_json(path: &Path, limit: Bytes) -> Result<Value, Error> {
    parse_json(&read_text(path, limit)?, &path.display().to_string())
}

/// [`read_text`], then [`parse_toml`].
///
/// # Errors
/// As those two.
pub fn read_toml(path: &Path, limit: Bytes) -> Result<Value, Error> {
    parse_toml(&read_text(path, limit)?, &path.display().to_string())
}

/// Parses JSON. Python's `NaN`, `Infinity` and `-Infinity` become strings of that spelling.
///
/// # Errors
/// If it is malformed or nested more than 128 deep. The message names `place`.
pub fn parse_json(text: &str, place: &str) -> Result<Value, Error> {
    serde_json::from_str(&quote_non_finite(text.trim_start_matches('\u{feff}'))).map_err(|error| {
        Error::Syntax {
            place: place.to_owned(),
            format: "JSON",
            problem: error.to_string(),
        }
    })
}

fn quote_non_finite(mut text: &str) -> String {
    let mut quoted = String::with_capacity(text.len());
    let (mut in_string, mut escaped) = (false, false);
    while let Some(c) = text.chars().next() {
        let word = ["NaN", "Infinity", "-Infinity"]
            .into_iter()
            .find(|word| !in_string && text.starts_with(word));
        match word {
            Some(word) => quoted.extend(["\"", word, "\""]),
            None => quoted.push(c),
        }
        in_string ^= c == '"' && !escaped;
        escaped = in_string && c == '\\' && !escaped;
        text = &text[word.map_or(c.len_utf8(), str::len)..];
    }
    quoted
}

/// Parses TOML into the same kind of tree as JSON.
///
/// # Errors
/// If it is malformed or nested more than 80 deep. The message names `place`.
pub fn parse_toml(text: &str, place: &str) -> Result<Value, Error> {
    let text = text.trim_start_matches('\u{feff}');
    let table = text.parse::<toml::Table>().map_err(|error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        let line = 1 + before.filter(|&byte| byte == b'\n').count();
        let problem = format!("{} at line {line}", error.message().trim_end());
        Error::Syntax {
            place: place.to_owned(),
            format: "TOML",
            problem,
        }
    })?;
    Ok(from_toml(table.into()))
}

fn from_toml(value: toml::Value) -> Value {
    match value {
        toml::Value::String(text) => text.into(),
        toml::Value::Integer(number) => number.into(),
        toml::Value::Float(number) if number.is_finite() => number.into(),
        toml::Value::Float(number) => number.to_string().into(),
        toml::Value::Boolean(flag) => flag.into(),
        toml::Value::Datetime(time) => time.to_string().into(),
        toml::Value::Array(items) => items.into_iter().map(from_toml).collect(),
        toml::Value::Table(table) => table
            .into_iter()
            .map(|(key, value)| (key, from_toml(value)))
            .collect(),
    }
}
