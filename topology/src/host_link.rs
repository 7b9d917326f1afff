//! The price of offloading to host memory.

use crate::error::Allowed;
use crate::units::GIB;
use crate::{Bytes, FlopRate, HardwareError, Seconds};

/// The figures of a [`HostLink`], any of which may be left out.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(default, deny_unknown_fields))]
#[non_exhaustive]
pub struct HostLinkSettings {
    /// Sustained copy rate to pinned host memory, one stream for both directions, in 2^30 bytes a
    /// second. Required.
    pub gib_per_s: Option<f64>,
    /// Dense throughput at training precision, in 10^12 FLOP/s. Required.
    pub sustained_tflops: Option<f64>,
    /// The fraction of the forward pass that copies may fill. Defaults to 0.8.
    pub overlap: Option<f64>,
    /// Step time lost for each GiB copied in either direction. Defaults to 0.
    pub copy_cost_ms_per_gib: Option<f64>,
    /// Calibration: milliseconds for each unit of a forward estimate.
    pub ms_per_unit: Option<f64>,
    /// Calibration: milliseconds for each unit of an overall score.
    pub score_ms_per_unit: Option<f64>,
}

/// The link between a device and its host's memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HostLink {
    gib_per_s: f64,
    sustained_tflops: f64,
    overlap: f64,
    copy_cost_ms_per_gib: f64,
    ms_per_unit: Option<f64>,
    score_ms_per_unit: Option<f64>,
}

impl HostLink {
    pub(crate) const fn preset(
        gib_per_s: f64,
        sustained_tflops: f64,
        copy_cost_ms_per_gib: f64,
    ) -> Self {
        Self {
            gib_per_s,
            sustained_tflops,
            overlap: 0.8,
            copy_cost_ms_per_gib,
            ms_per_unit: None,
            score_ms_per_unit: None,
        }
    }

    /// A link from its figures.
    ///
    /// # Errors
    /// If a required figure is missing, or any is out of range.
    pub fn new(settings: HostLinkSettings) -> Result<Self, HardwareError> {
        let required = |figure, value: Option<f64>| value.ok_or(HardwareError::Missing { figure });
        let rate = required("gib_per_s", settings.gib_per_s)?;
        let sustained = required("sustained_tflops", settings.sustained_tflops)?;
        Self::preset(rate, sustained, 0.0).with(settings)
    }

    /// This link with the figures that `overrides` names replaced.
    ///
    /// # Errors
    /// If a figure is out of range.
    pub fn with(mut self, overrides: HostLinkSettings) -> Result<Self, HardwareError> {
        macro_rules! amend {
            ($figure:ident, $allowed:ident) => {
                if let Some(value) = overrides.$figure {
                    self.$figure = Allowed::$allowed.check(stringify!($figure), value)?.into();
                }
            };
        }
        amend!(gib_per_s, Positive);
        amend!(sustained_tflops, Positive);
        amend!(overlap, Fraction);
        amend!(copy_cost_ms_per_gib, NotNegative);
        amend!(ms_per_unit, Positive);
        amend!(score_ms_per_unit, Positive);
        Ok(self)
    }

    /// Its figures, with the defaults filled in.
    pub fn settings(&self) -> HostLinkSettings {
        HostLinkSettings {
            gib_per_s: Some(self.gib_per_s),
            sustained_tflops: Some(self.sustained_tflops),
            overlap: Some(self.overlap),
            copy_cost_ms_per_gib: Some(self.copy_cost_ms_per_gib),
            ms_per_unit: self.ms_per_unit,
            score_ms_per_unit: self.score_ms_per_unit,
        }
    }

    /// The fraction of the forward pass that copies may fill.
    pub fn overlap(&self) -> f64 {
        self.overlap
    }

    /// How long the link is busy copying `size`.
    pub fn copy_time(&self, size: Bytes) -> Seconds {
        Seconds(size.0 as f64 / (self.gib_per_s * GIB))
    }

    /// The step time that copying `size` costs even when the copy is hidden.
    pub fn lost_time(&self, size: Bytes) -> Seconds {
        Seconds(size.0 as f64 * self.copy_cost_ms_per_gib / 1000.0 / GIB)
    }

    /// The device's sustained throughput.
    pub fn sustained(&self) -> FlopRate {
        FlopRate(self.sustained_tflops * 1e12)
    }

    /// Units of a forward estimate done in a second. Uncalibrated, a unit is one FLOP on one byte
    /// of a parameter.
    pub fn estimate_units_per_s(&self, parameter_width: Bytes) -> f64 {
        let uncalibrated = self.sustained().0 * parameter_width.0 as f64;
        self.ms_per_unit.map_or(uncalibrated, |ms| 1000.0 / ms)
    }

    /// Units of an overall score done in a second. Uncalibrated, they are the estimate's units.
    pub fn score_units_per_s(&self, parameter_width: Bytes) -> f64 {
        let uncalibrated = self.estimate_units_per_s(parameter_width);
        self.score_ms_per_unit
            .map_or(uncalibrated, |ms| 1000.0 / ms)
    }
}
