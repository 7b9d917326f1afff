//! Files of serving profiles.

use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};
use shardwright_cost_model::serving::{ServingConstant, ServingProfile, Stack};

use crate::input::{CONFIG_LIMIT, Fields, parse_json, parse_toml, read_text};
use crate::keys::read_known;
use crate::{Error, output};

const FORMAT: &str = "shardwright-serving-profile";
const VERSION: u32 = 1;

/// A serving profile, with the software that it describes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SavedServingProfile {
    /// The built-in profile that supplies the constants which its file leaves out.
    pub stack: Stack,
    /// The constants.
    pub profile: ServingProfile,
}

impl SavedServingProfile {
    /// Reads a file, in TOML or JSON.
    ///
    /// # Errors
    /// If it cannot be read, a key or the version is unknown, or a constant is out of range.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let (text, place) = (read_text(path, CONFIG_LIMIT)?, path.display().to_string());
        let parse = if text.trim_start().starts_with('{') {
            parse_json
        } else {
            parse_toml
        };
        Self::from_keys(&parse(&text, &place)?, &place)
    }

    pub(super) fn from_keys(value: &Value, place: &str) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct Named {
            stack: Stack,
        }
        let file = Fields::new(value, place)?;
        if value["format"] != FORMAT {
            return Err(file.error(format!(
                "this is not a serving profile, whose format is {FORMAT:?}; `shardwright serving calibrate` writes one"
            )));
        }
        let version = file.required("version", Fields::count)?;
        if version != VERSION {
            let problem = format!(
                "this is a serving profile of version {version}; only version {VERSION} can be read"
            );
            return Err(file.error(problem));
        }
        file.only(&["format", "version", "stack", "constants"])?;
        let Named { stack } = read_known(value).map_err(|error| file.error(error))?;
        let constants = file.required("constants", Fields::object)?;
        constants.only(&Vec::from_iter(
            ServingConstant::ALL.iter().map(|constant| constant.name()),
        ))?;
        let mut profile = ServingProfile::of(stack);
        for &constant in ServingConstant::ALL {
            let value = constants
                .number(constant.name())?
                .unwrap_or(profile.get(constant));
            profile = profile
                .with(constant, value)
                .map_err(|error| constants.error(error))?;
        }
        Ok(Self { stack, profile })
    }

    /// The keys of its file.
    pub fn to_keys(&self) -> Value {
        let constants = ServingConstant::ALL
            .iter()
            .map(|&constant| (constant.name(), self.profile.get(constant)));
        json!({"format": FORMAT, "version": VERSION, "stack": self.stack, "constants": Value::from_iter(constants)})
    }

    /// Writes it as TOML, or as JSON if the name ends in `.json`. The file appears whole or not at all.
    ///
    /// # Errors
    /// If the operating system refuses.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        let path = path.as_ref();
        if path
            .extension()
            .is_some_and(|extension| extension == "json")
        {
            return output::write_text(path, &format!("{:#}\n", self.to_keys()));
        }
        let stack = self.stack;
        let mut text = format!(
            "format = \"{FORMAT}\"\nversion = {VERSION}\nstack = \"{stack}\"\n\n[constants]\n"
        );
        for &constant in ServingConstant::ALL {
            text += &format!(
                "# {}\n{constant} = {:?}\n",
                constant.meaning(),
                self.profile.get(constant)
            );
        }
        output::write_text(path, &text)
    }
}
