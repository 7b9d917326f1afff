//! Typed access to the keys of an object.

use serde_json::{Map, Value};

use crate::{Error, check_decoded, parse_count, parse_flag, parse_number, unknown_name};

/// An object whose errors name the file and the key. Every getter gives `None` for an absent or
/// null key.
#[derive(Clone, Debug)]
pub struct Fields<'a> {
    map: &'a Map<String, Value>,
    place: &'a str,
    /// The keys above this object, each followed by a dot.
    prefix: String,
}

impl<'a> Fields<'a> {
    /// The top level of the file called `place`.
    ///
    /// # Errors
    /// If `value` is not an object.
    pub fn new(value: &'a Value, place: &'a str) -> Result<Self, Error> {
        let not_an_object = || {
            Error::invalid(
                place,
                format!("expected an object with keys, found {}", brief(value)),
            )
        };
        Ok(Self {
            map: value.as_object().ok_or_else(not_an_object)?,
            place,
            prefix: String::new(),
        })
    }

    /// An error at this object.
    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        match self.prefix.strip_suffix('.') {
            Some(path) => Error::invalid(self.place, format!("in {path}, {problem}")),
            None => Error::invalid(self.place, problem),
        }
    }

    /// The value as it stands.
    pub fn get(&self, key: &str) -> Option<&'a Value> {
        self.map.get(key).filter(|value| !value.is_null())
    }

    /// All its keys and values, nulls included.
    pub fn entries(&self) -> &'a Map<String, Value> {
        self.map
    }

    /// Whether the key is there, and null.
    pub fn is_null(&self, key: &str) -> bool {
        self.map.get(key).is_some_and(Value::is_null)
    }

    /// Refuses keys other than `known`.
    ///
    /// # Errors
    /// For the first such key, with a suggestion.
    pub fn only(&self, known: &[&str]) -> Result<(), Error> {
        let unknown = self.map.keys().find(|key| !known.contains(&key.as_str()));
        unknown.map_or(Ok(()), |key| {
            Err(self.error(unknown_name("key", key, known)))
        })
    }

    /// Calls a getter, such as [`Fields::count`], on a key that must be there.
    ///
    /// # Errors
    /// If it is missing, or the getter fails.
    pub fn required<T>(
        &self,
        key: &str,
        getter: impl FnOnce(&Self, &str) -> Result<Option<T>, Error>,
    ) -> Result<T, Error> {
        getter(self, key)?.ok_or_else(|| self.error(format!("{key} is missing")))
    }

    fn convert<T>(
        &self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        if let Some(Value::String(text)) = self.get(key) {
            check_decoded(key, text).map_err(|problem| self.error(problem))?;
        }
        let wrong =
            |value| self.error(format!("{key} is {}, and must be {expected}", brief(value)));
        self.get(key)
            .map(|value| convert(value).ok_or_else(|| wrong(value)))
            .transpose()
    }

    /// A whole number that fits in `u32`, spelt `4096`, `4096.0`, `4.096e3`, `"4096"` or `"4k"`.
    ///
    /// # Errors
    /// If it is anything else.
    pub fn count(&self, key: &str) -> Result<Option<u32>, Error> {
        self.convert(key, "a whole number from 0 to 4294967295", count)
    }

    /// A list of such counts.
    ///
    /// # Errors
    /// If it is anything else.
    pub fn counts(&self, key: &str) -> Result<Option<Vec<u32>>, Error> {
        self.convert(key, "a list of whole numbers", |value| {
            value.as_array()?.iter().map(count).collect()
        })
    }

    /// A finite number, quoted or not.
    ///
    /// # Errors
    /// If it is anything else.
    pub fn number(&self, key: &str) -> Result<Option<f64>, Error> {
        self.convert(key, "a finite number", |one| parse_number(&spelling(one)?))
    }

    /// `true` or `false`, also spelt as text in either case, as `yes` and `no`, or as 1 and 0.
    ///
    /// # Errors
    /// If it is anything else.
    pub fn flag(&self, key: &str) -> Result<Option<bool>, Error> {
        self.convert(key, "true or false", |value| parse_flag(&spelling(value)?))
    }

    /// A string.
    ///
    /// # Errors
    /// If it is anything else.
    pub fn text(&self, key: &str) -> Result<Option<&'a str>, Error> {
        self.convert(key, "text", Value::as_str)
    }

    /// A list of strings.
    ///
    /// # Errors
    /// If it is anything else.
    pub fn texts(&self, key: &str) -> Result<Option<Vec<&'a str>>, Error> {
        self.convert(key, "a list of names", |value| {
            value.as_array()?.iter().map(Value::as_str).collect()
        })
    }

    /// The value that goes with one of some names, in either case.
    ///
    /// # Errors
    /// For any other name, with a suggestion.
    pub fn choice<T: Copy>(&self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>, Error> {
        let Some(given) = self.convert(key, "text", spelling)? else {
            return Ok(None);
        };
        let chosen = choices
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(&given));
        let names = || choices.iter().map(|choice| choice.0).collect::<Vec<_>>();
        chosen
            .map(|choice| Some(choice.1))
            .ok_or_else(|| self.error(unknown_name(key, &given, &names())))
    }

    /// A nested object.
    ///
    /// # Errors
    /// If it is anything else.
    pub fn object(&self, key: &str) -> Result<Option<Self>, Error> {
        self.convert(key, "an object with keys", |value| self.nested(value, key))
    }

    /// A list of nested objects.
    ///
    /// # Errors
    /// If it is anything else.
    pub fn objects(&self, key: &str) -> Result<Option<Vec<Self>>, Error> {
        self.convert(key, "a list of objects", |value| {
            let items = value.as_array()?.iter().enumerate();
            items
                .map(|(index, item)| self.nested(item, &format!("{key}[{index}]")))
                .collect()
        })
    }

    fn nested(&self, value: &'a Value, key: &str) -> Option<Self> {
        Some(Self {
            map: value.as_object()?,
            place: self.place,
            prefix: format!("{}{key}.", self.prefix),
        })
    }
}

fn count(value: &Value) -> Option<u32> {
    parse_count(&spelling(value)?).ok()
}

fn spelling(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.trim().to_owned()),
        Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
        _ => None,
    }
}

/// The start of a value, for a message.
pub fn brief(value: &Value) -> String {
    let text = value.to_string();
    match text.char_indices().nth(40) {
        Some((end, _)) => format!("{}...", &text[..end]),
        None => text,
    }
}
