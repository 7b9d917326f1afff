//! The constants that describe a framework.

pub(crate) mod calibrate;
mod fitted;

use core::fmt;
use core::ops::RangeInclusive;

use crate::Framework;

named_enum! {
    /// One constant of a [`Profile`]. [`Constant::meaning`] says what each is.
    #[non_exhaustive]
    #[allow(missing_docs, reason = "`meaning` documents them, for users too")]
    Constant {
        MatmulEfficiency = "matmul_efficiency",
        Fp8Efficiency = "fp8_efficiency",
        AttentionEfficiency = "attention_efficiency",
        ElementwiseTraffic = "elementwise_traffic",
        OptimizerTraffic = "optimizer_traffic",
        LayerLaunchUs = "layer_launch_us",
        ExpertLaunchUs = "expert_launch_us",
        ServerBandwidth = "server_bandwidth",
        NetworkBandwidth = "network_bandwidth",
        NetworkLatency = "network_latency",
        LayerOverlap = "layer_overlap",
        GradientOverlap = "gradient_overlap",
        ActivationFactor = "activation_factor",
        LogitBytes = "logit_bytes",
        GradientBytes = "gradient_bytes",
        UsableMemory = "usable_memory",
        TpOverlap = "tp_overlap",
        ExpertOverlap = "expert_overlap",
        GroupedEfficiency = "grouped_efficiency",
        SortingTraffic = "sorting_traffic",
        FusedBandwidth = "fused_bandwidth",
        Fp8CastTraffic = "fp8_cast_traffic",
        RoutingSpread = "routing_spread",
        StepOverheadMs = "step_overhead_ms",
    }
}

pub(crate) const CONSTANTS: usize = Constant::ALL.len();

/// What is known of a constant before any measurement.
pub(crate) struct Prior {
    pub min: f64,
    pub textbook: f64,
    pub max: f64,
    /// The standard deviation of its logarithm between frameworks.
    pub spread: f64,
    meaning: &'static str,
}

impl Constant {
    #[rustfmt::skip]
    pub(crate) const fn prior(self) -> Prior {
        let (min, textbook, max, spread, meaning) = match self {
            Self::MatmulEfficiency => (0.1, 0.9, 1.25, 0.1, "speed of a large matrix product, over the device's best"),
            Self::Fp8Efficiency => (0.3, 0.75, 1.0, 0.15, "share of fp8's peak gain that is left after scaling and casts"),
            Self::AttentionEfficiency => (0.05, 0.6, 1.0, 0.3, "speed of fused attention over the best matrix product, on a device as fast as an A100"),
            Self::ElementwiseTraffic => (0.1, 1.5, 20.0, 0.5, "memory traffic of norms, activations and the loss, over the least needed"),
            Self::OptimizerTraffic => (0.5, 2.0, 50.0, 0.6, "memory traffic of the optimizer's step, over one fused pass"),
            Self::LayerLaunchUs => (10.0, 1500.0, 50_000.0, 0.7, "host time to launch a layer's forward and backward kernels, in microseconds"),
            Self::ExpertLaunchUs => (10.0, 1500.0, 50_000.0, 0.7, "host time to route tokens and launch the kernels of eight experts, in microseconds"),
            Self::ServerBandwidth => (0.05, 1.0, 1.5, 0.3, "bandwidth reached inside a server, over a collective benchmark's"),
            Self::NetworkBandwidth => (0.02, 0.8, 1.1, 0.5, "bandwidth reached between servers, over a collective benchmark's"),
            Self::NetworkLatency => (0.2, 2.0, 500.0, 1.2, "latency of a hop between servers, over the link's own"),
            Self::LayerOverlap => (0.01, 0.3, 0.95, 0.7, "share of tp and pipeline traffic that computation hides unasked"),
            Self::GradientOverlap => (0.01, 0.7, 0.95, 0.5, "share of data-parallel traffic that computation hides"),
            Self::ActivationFactor => (0.3, 1.1, 5.0, 0.3, "stored activations, over the textbook count"),
            Self::LogitBytes => (0.5, 6.0, 32.0, 0.5, "bytes held for each logit"),
            Self::GradientBytes => (1.0, 4.0, 12.0, 0.25, "bytes held for each parameter's gradient"),
            Self::UsableMemory => (0.5, 0.92, 0.96, 0.04, "share of the device's memory that tensors can fill"),
            Self::TpOverlap => (0.01, 0.6, 0.98, 0.4, "share of the remaining tp traffic that pipelining it with its products hides"),
            Self::ExpertOverlap => (0.01, 0.7, 0.98, 0.3, "share of the experts' traffic that another micro-batch hides"),
            Self::GroupedEfficiency => (0.1, 0.85, 1.2, 0.2, "speed of the experts' grouped product, over a plain one"),
            Self::SortingTraffic => (0.1, 1.5, 20.0, 0.5, "memory traffic of sorting tokens by expert, over the least needed"),
            Self::FusedBandwidth => (0.1, 1.0, 1.4, 0.2, "bandwidth that a fused dispatcher reaches, over a collective benchmark's"),
            Self::Fp8CastTraffic => (0.02, 0.5, 10.0, 0.7, "memory traffic of casting a product's operands to fp8, over one pass for each"),
            Self::RoutingSpread => (0.01, 0.3, 2.0, 0.5, "standard deviation of an expert's load under real routing, over its mean"),
            Self::StepOverheadMs => (0.1, 10.0, 5000.0, 1.2, "time of a step outside the model, as for data and logging, in milliseconds"),
        };
        Prior { min, textbook, max, spread, meaning }
    }

    /// Its physical meaning, in a line.
    pub fn meaning(self) -> &'static str {
        self.prior().meaning
    }

    /// The values that it may take.
    pub fn range(self) -> RangeInclusive<f64> {
        self.prior().min..=self.prior().max
    }
}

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
        write!(
            f,
            "{} is {}, and must be from {min} to {max}",
            self.constant, self.value
        )
    }
}

impl core::error::Error for ProfileError {}

/// A framework, and 24 constants for how near it comes to the hardware's limits.
#[derive(Clone, Copy, Debug, PartialEq)]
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
            values: fitted::values(framework),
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
    use serde::de::{Error, MapAccess, Visitor};
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::{CONSTANTS, Constant, Framework, Profile, fmt};

    #[derive(Serialize, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Stored {
        framework: Framework,
        constants: Constants,
    }

    struct Constants([Option<f64>; CONSTANTS]);

    impl Constants {
        fn given(&self) -> impl Iterator<Item = (Constant, f64)> {
            Constant::ALL
                .iter()
                .zip(self.0)
                .filter_map(|(&constant, value)| Some((constant, value?)))
        }
    }

    impl Serialize for Constants {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.collect_map(
                Constant::ALL
                    .iter()
                    .zip(self.0.map(Option::unwrap_or_default)),
            )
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

    impl Serialize for Profile {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            Stored {
                framework: self.framework,
                constants: Constants(self.values.map(Some)),
            }
            .serialize(serializer)
        }
    }

    impl<'de> Deserialize<'de> for Profile {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            let Stored {
                framework,
                constants,
            } = Stored::deserialize(deserializer)?;
            let set = |profile: Self, (constant, value)| profile.with(constant, value);
            constants
                .given()
                .try_fold(Self::of(framework), set)
                .map_err(D::Error::custom)
        }
    }
}
