//! Sizes, counts, numbers and switches as people spell them.

use std::fmt;

/// Why a size could not be read.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SizeError {
    /// It is not a number with a known suffix.
    Malformed,
    /// It has a fraction left over.
    Fractional,
    /// It is above the limit carried.
    TooLarge(u64),
}

impl fmt::Display for SizeError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Malformed => {
                f.write_str("expected a number from 0 up, such as 4096, 4k, 1e6 or 64MiB")
            }
            Self::Fractional => f.write_str("expected a whole number"),
            Self::TooLarge(limit) => write!(f, "too large: the limit is {limit}"),
        }
    }
}

impl std::error::Error for SizeError {}

/// Reads a size such as `4096`, `1e6`, `4k`, `1.5GiB` or `10MB`, in either case.
///
/// `k`, `M`, `G` and `T`, alone or with `iB`, are powers of 1024; with `B` they are powers of 1000.
///
/// # Errors
/// If it is malformed, negative, fractional or too large.
pub fn parse_size(text: &str) -> Result<u64, SizeError> {
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let scale: u64 = match &text.as_bytes()[number.len()..] {
        b"" | b"b" => 1,
        [prefix, rest @ ..] => {
            let power = b"kmgt".iter().position(|known| known == prefix);
            let base: u64 = match rest {
                b"" | b"i" | b"ib" => 1024,
                b"b" => 1000,
                _ => return Err(SizeError::Malformed),
            };
            base.pow(power.ok_or(SizeError::Malformed)? as u32 + 1)
        }
    };
    let number = number.trim_end();
    let too_large = SizeError::TooLarge(u64::MAX);
    if let Ok(whole) = number.parse::<u64>() {
        return whole.checked_mul(scale).ok_or(too_large);
    }
    let number = number.parse::<f64>().ok().filter(|value| *value >= 0.0);
    let size = number.ok_or(SizeError::Malformed)? * scale as f64;
    if size >= u64::MAX as f64 {
        Err(too_large)
    } else if (size - size.round()).abs() > size * 2.0 * f64::EPSILON {
        Err(SizeError::Fractional)
    } else {
        Ok(size.round() as u64)
    }
}

/// [`parse_size`] for a count that fits in `u32`.
///
/// # Errors
/// As [`parse_size`].
pub fn parse_count(text: &str) -> Result<u32, SizeError> {
    match parse_size(text).map(u32::try_from) {
        Ok(Ok(count)) => Ok(count),
        Ok(Err(_)) | Err(SizeError::TooLarge(_)) => Err(SizeError::TooLarge(u32::MAX.into())),
        Err(error) => Err(error),
    }
}

/// Reads a finite number.
pub fn parse_number(text: &str) -> Option<f64> {
    text.parse().ok().filter(|number: &f64| number.is_finite())
}

/// Reads `true` or `false` in either case, `yes` or `no`, or 1 or 0.
pub fn parse_flag(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "1" | "1.0" => Some(true),
        "false" | "no" | "0" | "0.0" => Some(false),
        _ => None,
    }
}
