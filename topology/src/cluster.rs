//! Devices, and clusters of them.

use crate::error::Allowed;
use crate::{Bandwidth, Bytes, FlopRate, HardwareError, LevelError, Machine};

/// Who makes a device. It decides which software runs on it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum Maker {
    /// NVIDIA.
    #[default]
    Nvidia,
    /// AMD.
    Amd,
    /// Huawei.
    Huawei,
}

/// One accelerator.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Device {
    pub(crate) memory: Bytes,
    pub(crate) memory_bandwidth: Bandwidth,
    pub(crate) peak: FlopRate,
    pub(crate) peak_fp8: Option<FlopRate>,
    pub(crate) peak_fp4: Option<FlopRate>,
    pub(crate) peak_int8: Option<FlopRate>,
    pub(crate) matmul_efficiency: f64,
    pub(crate) maker: Maker,
}

impl Device {
    /// An NVIDIA device without narrower types, whose best matrix product reaches 80% of `peak`, the dense 16-bit
    /// rate.
    ///
    /// # Errors
    /// If it has no memory.
    pub fn new(
        memory: Bytes,
        memory_bandwidth: Bandwidth,
        peak: FlopRate,
    ) -> Result<Self, HardwareError> {
        Allowed::Positive.check("a device's memory in bytes", memory.0 as f64)?;
        Ok(Self {
            memory,
            memory_bandwidth,
            peak,
            peak_fp8: None,
            peak_fp4: None,
            peak_int8: None,
            matmul_efficiency: 0.8,
            maker: Maker::default(),
        })
    }

    /// Sets the dense fp8 rate.
    #[must_use]
    pub fn with_fp8(self, peak: FlopRate) -> Self {
        Self {
            peak_fp8: Some(peak),
            ..self
        }
    }

    /// Sets the dense rate of 4-bit floats.
    #[must_use]
    pub fn with_fp4(self, peak: FlopRate) -> Self {
        Self {
            peak_fp4: Some(peak),
            ..self
        }
    }

    /// Sets the dense int8 rate.
    #[must_use]
    pub fn with_int8(self, peak: FlopRate) -> Self {
        Self {
            peak_int8: Some(peak),
            ..self
        }
    }

    /// Sets its maker.
    #[must_use]
    pub fn with_maker(self, maker: Maker) -> Self {
        Self { maker, ..self }
    }

    /// Sets the fraction of the peak that the best matrix product reaches.
    ///
    /// # Errors
    /// If it is outside (0, 1].
    pub fn with_matmul_efficiency(self, efficiency: f64) -> Result<Self, HardwareError> {
        Ok(Self {
            matmul_efficiency: Allowed::Fraction.check("the matmul efficiency", efficiency)?,
            ..self
        })
    }

    /// Its memory.
    pub fn memory(&self) -> Bytes {
        self.memory
    }

    /// The bandwidth of that memory.
    pub fn memory_bandwidth(&self) -> Bandwidth {
        self.memory_bandwidth
    }

    /// The dense 16-bit rate.
    pub fn peak(&self) -> FlopRate {
        self.peak
    }

    /// The dense fp8 rate, if it has fp8.
    pub fn peak_fp8(&self) -> Option<FlopRate> {
        self.peak_fp8
    }

    /// The dense rate of 4-bit floats, if it has them.
    pub fn peak_fp4(&self) -> Option<FlopRate> {
        self.peak_fp4
    }

    /// The dense int8 rate, if it is known.
    pub fn peak_int8(&self) -> Option<FlopRate> {
        self.peak_int8
    }

    /// Its maker.
    pub fn maker(&self) -> Maker {
        self.maker
    }

    /// The fraction of the peak that the best matrix product reaches.
    pub fn matmul_efficiency(&self) -> f64 {
        self.matmul_efficiency
    }
}

/// A machine type, its device, and a number of devices that may be left open.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Cluster {
    machine: Machine,
    device: Device,
    devices: Option<u32>,
}

impl Cluster {
    /// A cluster whose number of devices is open.
    pub const fn new(machine: Machine, device: Device) -> Self {
        Self {
            machine,
            device,
            devices: None,
        }
    }

    /// Fills in the number of devices if it is still open; the first value stays. It need not fill
    /// a server.
    ///
    /// # Errors
    /// If `devices` is 0 or more than the machine holds.
    pub fn or_devices(self, devices: u32) -> Result<Self, LevelError> {
        self.machine.levels().top_level(devices)?;
        Ok(Self {
            devices: self.devices.or(Some(devices)),
            ..self
        })
    }

    /// Its levels and links.
    pub fn machine(&self) -> &Machine {
        &self.machine
    }

    /// Its accelerator.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// How many devices it has, if that is settled.
    pub fn devices(&self) -> Option<u32> {
        self.devices
    }
}
