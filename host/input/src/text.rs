//! From a file to a tree of values.

use std::borrow::Cow;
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
    Ok(decode(&bytes).into_owned())
}

/// Stands for bytes that could not be decoded. Unlike U+FFFD, no valid text has it.
const UNDECODED: &str = "\u{ffff}";

/// UTF-8, or UTF-16 with a byte-order mark, without that mark. Other bytes do no harm in a comment,
/// so they are only marked, for [`check_decoded`] to find.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => text,
        (text, _, true) => text.replace(char::REPLACEMENT_CHARACTER, UNDECODED).into(),
    }
}

/// Refuses a piece of a file that [`decode`] could not read. `key` says which.
///
/// # Errors
/// The problem, in words.
pub fn check_decoded(key: &str, text: &str) -> Result<(), String> {
    if !text.contains(UNDECODED) {
        return Ok(());
    }
    let shown: String = text.replace(UNDECODED, "?").chars().take(80).collect();
    Err(format!(
        "{key} {shown:?} is in an encoding other than UTF-8; save the file as UTF-8"
    ))
}

/// [`read_text`], then [`parse_json`].
///
/// # Errors
/// As those two.
pub fn read_json(path: &Path, limit: Bytes) -> Result<Value, Error> {
    parse_json(&read_text(path, limit)?, &path.display().to_string())
}

/// Parses JSON. Python's `NaN`, `Infinity` and `-Infinity` become strings of that spelling.
///
/// # Errors
/// If it is malformed or nested more than 128 deep. The message names `place`.
pub fn parse_json(text: &str, place: &str) -> Result<Value, Error> {
    serde_json::from_str(&quote_non_finite(&decode(text.as_bytes()))).map_err(|error| {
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
