//! TOML, as the same kind of tree as JSON.

use std::path::Path;

use serde_json::Value;
use shardwright_topology::Bytes;

use crate::{Error, decode, read_text};

/// [`read_text`], then [`parse_toml`].
///
/// # Errors
/// As those two.
pub fn read_toml(path: &Path, limit: Bytes) -> Result<Value, Error> {
    parse_toml(&read_text(path, limit)?, &path.display().to_string())
}

/// Parses TOML into the same kind of tree as JSON.
///
/// # Errors
/// If it is malformed or nested more than 80 deep. The message names `place`.
pub fn parse_toml(text: &str, place: &str) -> Result<Value, Error> {
    let text = decode(text.as_bytes());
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
