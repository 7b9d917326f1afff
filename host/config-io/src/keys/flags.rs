//! Parsers for the values of flags.

use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::input::parse_count;

/// One of `all` the variants of an enum, by its `name`.
pub fn one_of<T: Copy + Send + Sync>(
    all: &'static [T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.iter().copied().map(name)).try_map(move |given| {
        let named = all.iter().copied().find(|&variant| name(variant) == given);
        named.ok_or("unknown value")
    })
}

/// A count from 1 up, which may be spelt `4k`.
///
/// # Errors
/// If it is anything else.
pub fn positive(text: &str) -> Result<u32, String> {
    match parse_count(text).map_err(|error| error.to_string())? {
        0 => Err("must be at least 1".to_owned()),
        count => Ok(count),
    }
}

/// Makes a flag of an `Option<bool>`, as `#[arg(switch = true)]`.
pub trait Switch {
    /// The flag alone means `is_on`. One that turns something on also takes `true` or `false`.
    #[must_use]
    fn switch(self, is_on: bool) -> Self;
}

impl Switch for clap::Arg {
    fn switch(self, is_on: bool) -> Self {
        if is_on {
            let flag = self.default_missing_value("true").num_args(0..=1);
            flag.value_name("BOOL").hide_possible_values(true)
        } else {
            self.default_missing_value("false").num_args(0)
        }
    }
}
