//! The constants that describe a framework.

pub(crate) mod constants;
mod fitted;

use core::fmt;

use crate::Framework;
use crate::fit::Prior;
use constants::{CONSTANTS, Constant};

/// A constant is outside [`Constant::range`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct ProfileError {
    /// Which one.
    pub constant: Constant,
    /// What it was given as.
    pub value: f64,
}

impl fmt::Display for ProfileError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Prior { min, max, .. } = self.constant.prior();
        let Self { constant, value } = self;
        write!(f, "{constant} is {value}, and must be from {min} to {max}")
    }
}

impl core::error::Error for ProfileError {}

/// A framework, and 24 constants for how near it comes to the hardware's limits.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(
    feature = "serde",
    serde(try_from = "stored::Stored", into = "stored::Stored")
)]
pub struct Profile {
    pub(crate) framework: Framework,
    pub(crate) values: [f64; CONSTANTS],
}

impl Default for Profile {
    /// The profile for a framework that has none of its own.
    fn default() -> Self {
        Self::of(Framework::Generic)
    }
}

impl Profile {
    /// The built-in profile of a framework, fitted to published runs.
    pub fn of(framework: Framework) -> Self {
        Self {
            framework,
            values: core::array::from_fn(|i| {
                fitted::by_framework(Constant::ALL[i])[framework as usize]
            }),
        }
    }

    /// Round figures that were fitted to nothing. The built-in profiles start from them.
    pub fn textbook() -> Self {
        Self {
            framework: Framework::Generic,
            values: core::array::from_fn(|i| Constant::ALL[i].prior().textbook),
        }
    }

    /// Whose habits it follows.
    pub fn framework(&self) -> Framework {
        self.framework
    }

    /// The same constants with another framework's habits.
    #[must_use]
    pub fn with_framework(self, framework: Framework) -> Self {
        Self { framework, ..self }
    }

    /// One constant.
    pub fn get(&self, constant: Constant) -> f64 {
        self.values[constant as usize]
    }

    /// Sets one constant.
    ///
    /// # Errors
    /// If the value is outside [`Constant::range`].
    pub fn with(mut self, constant: Constant, value: f64) -> Result<Self, ProfileError> {
        if !constant.range().contains(&value) {
            return Err(ProfileError { constant, value });
        }
        self.values[constant as usize] = value;
        Ok(self)
    }
}

/// A profile is stored as its framework and a map of constants. Those left out keep the built-in
/// value.
#[cfg(feature = "serde")]
mod stored {
    use serde::de::{MapAccess, Visitor};
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::{CONSTANTS, Constant, Framework, Profile, ProfileError, fmt};

    #[derive(Serialize, Deserialize)]
    #[serde(deny_unknown_fields)]
    pub struct Stored {
        framework: Framework,
        constants: Constants,
    }

    struct Constants([Option<f64>; CONSTANTS]);

    impl Serialize for Constants {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.collect_map(Constant::ALL.iter().zip(self.0.into_iter().flatten()))
        }
    }

    impl<'de> Visitor<'de> for Constants {
        type Value = Self;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a map of constants")
        }

        fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
            while let Some((constant, value)) = map.next_entry::<Constant, f64>()? {
                self.0[constant as usize] = Some(value);
            }
            Ok(self)
        }
    }

    impl<'de> Deserialize<'de> for Constants {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            deserializer.deserialize_map(Self([None; CONSTANTS]))
        }
    }

    impl From<Profile> for Stored {
        fn from(profile: Profile) -> Self {
            Self {
                framework: profile.framework,
                constants: Constants(profile.values.map(Some)),
            }
        }
    }

    impl TryFrom<Stored> for Profile {
        type Error = ProfileError;

        fn try_from(stored: Stored) -> Result<Self, ProfileError> {
            let mut given = Constant::ALL.iter().zip(stored.constants.0);
            given.try_fold(Self::of(stored.framework), |profile, (&constant, value)| {
                profile.with(constant, value.unwrap_or(profile.get(constant)))
            })
        }
    }
}
