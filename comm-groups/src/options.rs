//! What a request may ask of its communicators.

use core::{fmt, str::FromStr};

use crate::{PlanError, Text};

/// A generation of Ascend hardware. Communicators for different ones are not shared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub enum Platform {
    /// Atlas A2.
    A2,
    /// Atlas A3.
    #[default]
    A3,
    /// Ascend 950, written `950`.
    #[cfg_attr(feature = "serde", serde(rename = "950"))]
    Ascend950,
}

impl Platform {
    fn name(self) -> &'static str {
        match self {
            Self::A2 => "A2",
            Self::A3 => "A3",
            Self::Ascend950 => "950",
        }
    }
}

impl FromStr for Platform {
    type Err = PlanError;

    fn from_str(name: &str) -> Result<Self, PlanError> {
        [Self::A2, Self::A3, Self::Ascend950]
            .into_iter()
            .find(|platform| platform.name().eq_ignore_ascii_case(name))
            .ok_or(PlanError::UnknownPlatform {
                name: Text::new(name),
            })
    }
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Where HCCL plans a communicator's operations; also called the group type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum ExpansionMode {
    /// The library's choice.
    #[default]
    Default = 0,
    /// The host's CPU.
    HostCpu = 1,
    /// The device's AI CPU.
    AiCpu = 2,
    /// The vector cores, where possible.
    Aiv = 3,
    /// The vector cores alone.
    AivOnly = 4,
    /// The collective unit, with its own memory.
    CcuMs = 5,
    /// The collective unit, as a scheduler.
    CcuScheduled = 6,
    /// The AI CPU, over the unified bus.
    AiCpuUb = 7,
}

impl ExpansionMode {
    /// The mode with HCCL's number `code`.
    ///
    /// # Errors
    /// If `code` is above 7.
    pub fn from_code(code: u32) -> Result<Self, PlanError> {
        use ExpansionMode::*;
        [
            Default,
            HostCpu,
            AiCpu,
            Aiv,
            AivOnly,
            CcuMs,
            CcuScheduled,
            AiCpuUb,
        ]
        .into_iter()
        .find(|mode| mode.code() == code)
        .ok_or(PlanError::UnknownMode { code })
    }

    /// HCCL's number for it.
    pub fn code(self) -> u32 {
        self as u32
    }
}

/// The options of one request. What is not set comes from the [`Plan`](crate::Plan).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct Options {
    buffer_mib: Option<u32>,
    platform: Option<Platform>,
    mode: ExpansionMode,
    exclusive: bool,
    on_host: bool,
    keep_name: bool,
}

impl Options {
    /// Sets the size of the communicator's buffer. It takes twice that on each device.
    pub fn with_buffer_mib(mut self, mib: u32) -> Self {
        self.buffer_mib = Some(mib);
        self
    }

    /// Sets the platform.
    pub fn with_platform(mut self, platform: Platform) -> Self {
        self.platform = Some(platform);
        self
    }

    /// Sets the expansion mode.
    pub fn with_mode(self, mode: ExpansionMode) -> Self {
        Self { mode, ..self }
    }

    /// Gives each group, even of one rank, a communicator that nothing shares, as fused dispatch and
    /// combine kernels need.
    pub fn exclusive(mut self) -> Self {
        self.exclusive = true;
        self
    }

    /// Makes the groups for coordination between CPUs. They are never shared and take no device memory.
    pub fn on_host(mut self) -> Self {
        self.on_host = true;
        self
    }

    /// Lets [`Communicators::backend_name`](crate::Communicators::backend_name) answer for these groups.
    pub fn keep_name(mut self) -> Self {
        self.keep_name = true;
        self
    }

    pub(crate) fn resolve(
        self,
        buffer_mib: u32,
        platform: Platform,
    ) -> Result<Settings, PlanError> {
        let buffer_mib = self.buffer_mib.unwrap_or(buffer_mib);
        if buffer_mib == 0 {
            return Err(PlanError::Zero {
                what: "a buffer's size in MiB",
            });
        }
        Ok(Settings {
            buffer_mib,
            platform: self.platform.unwrap_or(platform),
            mode: self.mode,
            exclusive: self.exclusive,
            on_host: self.on_host,
            keep_name: self.keep_name,
        })
    }
}

/// [`Options`] with the plan's defaults filled in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
#[non_exhaustive]
pub struct Settings {
    /// The size of the buffer, in MiB.
    pub buffer_mib: u32,
    /// The platform.
    pub platform: Platform,
    /// The expansion mode.
    pub mode: ExpansionMode,
    /// Whether the communicator serves one name only.
    pub exclusive: bool,
    /// Whether it joins CPUs, and not devices.
    pub on_host: bool,
    /// Whether the back end's name for it was asked for.
    pub keep_name: bool,
}

impl Settings {
    /// What two groups of the same ranks must agree on to share a communicator. `None` never shares.
    pub(crate) fn key(&self) -> Option<(u32, Platform, ExpansionMode)> {
        (!self.exclusive && !self.on_host).then_some((self.buffer_mib, self.platform, self.mode))
    }
}
