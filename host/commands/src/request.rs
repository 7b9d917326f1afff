//! What all requests share: keywords, files to read, and rules between options.

use std::ffi::OsString;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use shardwright_config_io::input::{CONFIG_LIMIT, read_text};
use shardwright_config_io::keys::{self, KeyError, KeyProblem};
use shardwright_config_io::{ModelConfig, SavedDeployment, SavedLayout};

use crate::Error;

/// Fills a request from an object whose keys are its options, with values as [`keys::read`] takes them.
///
/// ```
/// use shardwright_commands::{Collector, from_keywords, groups};
///
/// let request = from_keywords(&serde_json::json!({"devices": "1k", "tp": 8, "also": "tp-pp"}))?;
/// assert_eq!(groups(&request, &Collector::default())?.meshes.dp(), 128);
/// # Ok::<(), shardwright_commands::Error>(())
/// ```
///
/// # Errors
/// If a keyword is unknown, or its value is of another kind.
pub fn from_keywords<T: DeserializeOwned>(keywords: &Value) -> Result<T, Error> {
    keys::read(keywords).map_err(|KeyError { path, problem, .. }| match problem {
        KeyProblem::UnknownKey { key, known } => Error::UnknownOption {
            option: key,
            known: known.into_iter().map(String::from).collect(),
        },
        KeyProblem::Value { found, expected } => Error::Invalid(format!(
            "invalid value '{}' for {path}: expected {expected}",
            found.trim_matches('"')
        )),
        other => Error::Invalid(format!("invalid value for {path}: {other}")),
    })
}

/// Deserialises a path, or an `Option` of one. A path that is not Unicode is spelt as serde spells an
/// `OsString`.
///
/// # Errors
/// If the value is neither.
pub fn path_keyword<'de, D: Deserializer<'de>, T: From<PathBuf>>(
    deserializer: D,
) -> Result<T, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a path")]
    enum Spelt {
        Unicode(PathBuf),
        Other(OsString),
    }
    Ok(T::from(match Spelt::deserialize(deserializer)? {
        Spelt::Unicode(path) => path,
        Spelt::Other(path) => path.into(),
    }))
}

/// Deserialises a list of paths.
pub(crate) fn path_keywords<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Vec<PathBuf>, D::Error> {
    #[derive(Deserialize)]
    #[serde(transparent)]
    struct Item(#[serde(deserialize_with = "path_keyword")] PathBuf);
    let items = Vec::<Item>::deserialize(deserializer)?;
    Ok(items.into_iter().map(|item| item.0).collect())
}

/// A model's config or a saved layout: a file, or what the file would hold.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged, expecting = "expected a path, or the text of a file")]
pub enum Input {
    /// A file, or for a model its folder.
    File(#[serde(deserialize_with = "path_keyword")] PathBuf),
    /// A file's contents.
    Text {
        /// The JSON.
        text: String,
    },
}

impl From<OsString> for Input {
    fn from(path: OsString) -> Self {
        Self::File(path.into())
    }
}

impl Input {
    pub(crate) fn path(&self) -> Option<&Path> {
        match self {
            Self::File(path) => Some(path),
            Self::Text { .. } => None,
        }
    }

    /// Reads it as a model's config.
    ///
    /// # Errors
    /// As [`ModelConfig::read`].
    pub fn model(&self) -> Result<ModelConfig, Error> {
        Ok(match self {
            Self::File(path) => ModelConfig::read(path),
            Self::Text { text } => ModelConfig::parse(text, "the model"),
        }?)
    }

    /// Its text, and what errors call it.
    pub(crate) fn text(&self) -> Result<(String, String), Error> {
        Ok(match self {
            Self::File(path) => (read_text(path, CONFIG_LIMIT)?, path.display().to_string()),
            Self::Text { text } => (text.clone(), "the layout".to_owned()),
        })
    }

    pub(crate) fn layout(&self) -> Result<SavedLayout, Error> {
        let (text, place) = self.text()?;
        Ok(SavedLayout::parse(&text, &place)?)
    }

    pub(crate) fn deployment(&self) -> Result<SavedDeployment, Error> {
        let (text, place) = self.text()?;
        Ok(SavedDeployment::parse(&text, &place)?)
    }
}

/// An option's name in messages, and whether it was given.
pub(crate) type Given = (&'static str, bool);

/// Refuses an option beside any of the `others`. Such rules stand here and not in clap's attributes, so
/// that they hold for every caller.
pub(crate) fn excludes((option, is_given): Given, others: &[Given]) -> Result<(), Error> {
    match others.iter().find(|(_, is_too)| is_given && *is_too) {
        Some((other, _)) => Err(Error::Conflict(option, other)),
        None => Ok(()),
    }
}

/// Refuses an option without the one that it refines.
pub(crate) fn needs((option, is_given): Given, (needed, is_too): Given) -> Result<(), Error> {
    if is_given && !is_too {
        Err(Error::Needs(option, needed))
    } else {
        Ok(())
    }
}

/// Refuses an output that is one of the files that it is made from.
pub(crate) fn check_not_input(
    output: &Path,
    inputs: impl IntoIterator<Item: AsRef<Path>>,
) -> Result<(), Error> {
    // A pipe or a terminal may well be both.
    let identity = |path: &Path| {
        path.metadata()
            .ok()
            .filter(Metadata::is_file)
            .map(|file| (file.dev(), file.ino()))
    };
    let own = identity(output);
    if own.is_some()
        && inputs
            .into_iter()
            .any(|input| identity(input.as_ref()) == own)
    {
        Err(Error::OutputIsInput(output.to_owned()))
    } else {
        Ok(())
    }
}
