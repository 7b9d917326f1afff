//! What can be wrong with a hardware figure.

error_enum! {
    /// Why a hardware description was refused.
    pub enum HardwareError {
        /// A figure is not finite, or is outside its range.
        #[non_exhaustive]
        OutOfRange { figure: &'static str, value: f64, allowed: &'static str }
            => "{figure} is {value:?}, and must be {allowed}";
        /// A required figure was not given.
        #[non_exhaustive]
        Missing { figure: &'static str } => "{figure} is required";
        /// The machine does not have one link for each level.
        #[non_exhaustive]
        LinkCount { links: usize, levels: usize }
            => "{levels} levels need one link each, but {links} were given";
        /// No preset has this name.
        UnknownPreset => "no preset has that name";
    }
}

/// The range that a figure must lie in.
#[derive(Clone, Copy)]
pub(crate) enum Allowed {
    /// Far wider than any hardware, yet narrow enough that no product or quotient overflows.
    Positive,
    NotNegative,
    Fraction,
}

impl Allowed {
    pub(crate) fn check(self, figure: &'static str, value: f64) -> Result<f64, HardwareError> {
        let (range, allowed) = match self {
            Self::Positive => (1e-30..=1e30, "positive (1e-30 to 1e30)"),
            Self::NotNegative => (0.0..=1e30, "from 0 to 1e30"),
            Self::Fraction => (1e-30..=1.0, "above 0 and at most 1"),
        };
        if range.contains(&value) {
            Ok(value)
        } else {
            Err(HardwareError::OutOfRange {
                figure,
                value,
                allowed,
            })
        }
    }
}
