//! A serde deserializer that takes values as people and spreadsheets spell them.

use std::cell::RefCell;
use std::fmt::Display;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{DeserializeOwned, Deserializer, IntoDeserializer, Visitor};
use serde_json::Value;

use crate::Error;
use crate::input::{
    brief, check_decoded, parse_count, parse_flag, parse_number, parse_size, unknown_name,
};

/// A field whose serde name starts with this is a struct whose keys stand beside its siblings. Serde's
/// own `flatten` would buffer the values, and so read them strictly and lose their paths.
const FLATTENED: &str = "..";

/// What is wrong with a value.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "fields are named for what they carry")]
pub enum KeyProblem {
    /// It is not of the kind that its key takes.
    #[error("is {found}, and must be {expected}")]
    Value {
        found: String,
        expected: &'static str,
    },
    /// It is an object with a key that is not among those `known`.
    #[error("{}", unknown_name("key", key, known))]
    UnknownKey {
        key: String,
        known: Vec<&'static str>,
    },
    /// Its type refused it.
    #[error("{0}")]
    Refused(String),
}

impl serde::de::Error for KeyProblem {
    fn custom<T: Display>(problem: T) -> Self {
        Self::Refused(problem.to_string())
    }

    fn missing_field(key: &'static str) -> Self {
        Self::Refused(format!("{key} is missing"))
    }
}

/// Why a tree of values is not the record asked for.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub struct KeyError {
    /// The keys that lead to the value, such as `level[1].size`. It is empty for the whole tree.
    pub path: String,
    /// What is wrong with it.
    pub problem: KeyProblem,
}

impl Display for KeyError {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.path.as_str(), &self.problem) {
            ("", problem @ KeyProblem::Value { .. }) => write!(f, "it {problem}"),
            ("", problem) => problem.fmt(f),
            (path, problem @ KeyProblem::Value { .. }) => write!(f, "{path} {problem}"),
            (path, problem) => write!(f, "in {path}, {problem}"),
        }
    }
}

/// Reads a record of ours, in which a null is a key left out.
///
/// A count may be `4096.0` or `"4k"`, a switch `"yes"` or 0, a name in either case and with `_` for
/// `-`, and a list may be text with commas or spaces between its items.
///
/// # Errors
/// If a key is unknown or missing, or a value is of another kind.
pub fn read<T: DeserializeOwned>(value: &Value) -> Result<T, KeyError> {
    deserialize(value, true)
}

/// As [`read`], but unknown keys are ignored.
///
/// # Errors
/// If a key is missing, or a value is of another kind.
pub fn read_known<T: DeserializeOwned>(value: &Value) -> Result<T, KeyError> {
    deserialize(value, false)
}

/// The keys of a record whose fields may all be left out.
pub(crate) fn names<T: DeserializeOwned>() -> Vec<&'static str> {
    match read::<T>(&serde_json::json!({"": 0})).map_err(|error| error.problem) {
        Err(KeyProblem::UnknownKey { known, .. }) => known,
        _ => Vec::new(),
    }
}

/// As [`read`], for the file called `place`.
pub(crate) fn read_file<T: DeserializeOwned>(value: &Value, place: &str) -> Result<T, Error> {
    read(value).map_err(|error| Error::invalid(place, error))
}

fn deserialize<T: DeserializeOwned>(value: &Value, refuses_unknown: bool) -> Result<T, KeyError> {
    let tree = Lenient {
        value,
        refuses_unknown,
        sibling_keys: None,
    };
    serde_path_to_error::deserialize(tree).map_err(|error| {
        let steps = error.path().iter().map(ToString::to_string);
        let steps = Vec::from_iter(steps.filter(|step| !step.starts_with(FLATTENED)));
        KeyError {
            path: steps.join(".").replace(".[", "["),
            problem: error.into_inner(),
        }
    })
}

/// The items of a list that is typed as text, with or without brackets and quotes.
pub(crate) fn split_items(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c.is_whitespace() || ",;[]\"'".contains(c))
        .filter(|item| !item.is_empty())
}

#[derive(Clone, Copy)]
struct Lenient<'a> {
    value: &'a Value,
    refuses_unknown: bool,
    /// For a flattened struct: the keys that the object is known to have so far.
    sibling_keys: Option<&'a RefCell<Vec<&'static str>>>,
}

impl<'a> Lenient<'a> {
    fn inner(self, value: &'a Value) -> Self {
        Self {
            value,
            sibling_keys: None,
            ..self
        }
    }

    fn is_not(self, expected: &'static str) -> KeyProblem {
        let found = brief(self.value);
        KeyProblem::Value { found, expected }
    }

    /// Parses the text of a single value, whether or not it is quoted.
    fn parse<T>(
        self,
        expected: &'static str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<T, KeyProblem> {
        let parsed = match self.value {
            Value::String(text) => parse(text.trim()),
            Value::Number(_) | Value::Bool(_) => parse(&self.value.to_string()),
            _ => None,
        };
        parsed.ok_or_else(|| self.is_not(expected))
    }
}

impl<'de> IntoDeserializer<'de, KeyProblem> for Lenient<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for Lenient<'_> {
    type Error = KeyProblem;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyProblem> {
        match self.value {
            Value::Array(items) => SeqDeserializer::new(items.iter().map(|item| self.inner(item)))
                .deserialize_any(visitor),
            Value::Object(entries) => {
                let given = entries.iter().filter(|(_, value)| !value.is_null());
                visitor.visit_map(MapDeserializer::new(
                    given.map(|(key, value)| (key.as_str(), self.inner(value))),
                ))
            }
            Value::String(text) => {
                check_decoded("the text", text).map_err(KeyProblem::Refused)?;
                visitor.visit_str(text)
            }
            single => single
                .clone()
                .deserialize_any(visitor)
                .map_err(serde::de::Error::custom),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyProblem> {
        visitor.visit_bool(self.parse("true or false", parse_flag)?)
    }

    fn deserialize_u8<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyProblem> {
        self.deserialize_u32(visitor)
    }

    fn deserialize_u32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyProblem> {
        visitor.visit_u32(self.parse("a whole number from 0 to 4294967295", |text| {
            parse_count(text).ok()
        })?)
    }

    fn deserialize_u64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyProblem> {
        visitor.visit_u64(self.parse("a size such as 4096 or \"64MiB\"", |text| {
            parse_size(text).ok()
        })?)
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyProblem> {
        visitor.visit_i64(self.parse("a whole number", |text| {
            let (sign, digits) = text.strip_prefix('-').map_or((1, text), |rest| (-1, rest));
            Some(sign * i64::try_from(parse_size(digits).ok()?).ok()?)
        })?)
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyProblem> {
        visitor.visit_f64(self.parse("a finite number", parse_number)?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyProblem> {
        match self.value {
            Value::Null => visitor.visit_none(),
            _ => visitor.visit_some(self),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, KeyProblem> {
        if self.value.is_array() {
            return self.deserialize_any(visitor);
        }
        let items: Value = self.parse("a list", |text| Some(split_items(text).collect()))?;
        self.inner(&items).deserialize_any(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        names: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, KeyProblem> {
        let given = self.parse("a name", |text| Some(text.to_owned()))?;
        let plain = |name: &str| name.to_lowercase().replace('_', "-");
        match names.iter().find(|name| plain(name) == plain(&given)) {
            Some(&name) => visitor.visit_enum(name.into_deserializer()),
            None => Err(KeyProblem::Refused(unknown_name("name", &given, names))),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, KeyProblem> {
        let object = self
            .value
            .as_object()
            .ok_or_else(|| self.is_not("an object with keys"))?;
        let is_flattened = |field: &&str| field.starts_with(FLATTENED);
        let own_keys = RefCell::default();
        let known = self.sibling_keys.unwrap_or(&own_keys);
        known
            .borrow_mut()
            .extend(fields.iter().filter(|field| !is_flattened(field)));
        let check_keys = || {
            let known = own_keys.borrow().clone();
            match object.keys().find(|key| !known.contains(&key.as_str())) {
                Some(key) if self.refuses_unknown && self.sibling_keys.is_none() => {
                    Err(KeyProblem::UnknownKey {
                        key: key.clone(),
                        known,
                    })
                }
                _ => Ok(()),
            }
        };
        // A misspelt key explains a missing one, so it comes first if all keys are known by now.
        if !fields.iter().any(is_flattened) {
            check_keys()?;
        }
        let entries = fields.iter().filter_map(|field| {
            if is_flattened(field) {
                return Some((
                    *field,
                    Lenient {
                        sibling_keys: Some(known),
                        ..self
                    },
                ));
            }
            let value = object.get(*field).filter(|value| !value.is_null())?;
            Some((*field, self.inner(value)))
        });
        let record = visitor.visit_map(MapDeserializer::new(entries))?;
        check_keys().map(|()| record)
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i32 i128 u16 u128 f32 char str string bytes byte_buf unit unit_struct newtype_struct tuple
        tuple_struct map identifier ignored_any
    }
}
