//! A machine's levels, with the link at each.

use crate::error::Allowed;
use crate::{Bandwidth, HardwareError, HostLink, Levels, Seconds};

/// How the members of a level are joined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum Wiring {
    /// Any pair can use a device's whole bandwidth.
    #[default]
    Switched,
    /// Each pair has its own wire, so a small group gets only part of the bandwidth.
    FullMesh,
}

/// One device's connection at one level.
#[derive(Clone, Copy, Debug, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct Link {
    pub(crate) bandwidth: Bandwidth,
    pub(crate) latency: Seconds,
    pub(crate) efficiency: f64,
    pub(crate) wiring: Wiring,
}

impl Link {
    pub(crate) const fn preset(
        gb_per_s: f64,
        latency_us: f64,
        efficiency: f64,
        wiring: Wiring,
    ) -> Self {
        Self {
            bandwidth: Bandwidth(gb_per_s * 1e9),
            latency: Seconds(latency_us / 1e6),
            efficiency,
            wiring,
        }
    }

    /// A switched link of efficiency 1. `bandwidth` is one device's share in one direction, so a
    /// server's network is divided by its devices. `latency` is that of one hop.
    ///
    /// # Errors
    /// If the latency is negative or not finite.
    pub fn new(bandwidth: Bandwidth, latency: Seconds) -> Result<Self, HardwareError> {
        Allowed::NotNegative.check("a latency in seconds", latency.0)?;
        Ok(Self {
            bandwidth,
            latency,
            efficiency: 1.0,
            wiring: Wiring::Switched,
        })
    }

    /// Sets the fraction of the bandwidth that a large collective reaches.
    ///
    /// # Errors
    /// If it is outside (0, 1].
    pub fn with_efficiency(self, efficiency: f64) -> Result<Self, HardwareError> {
        Ok(Self {
            efficiency: Allowed::Fraction.check("a link's efficiency", efficiency)?,
            ..self
        })
    }

    /// Sets the wiring.
    #[must_use]
    pub fn with_wiring(self, wiring: Wiring) -> Self {
        Self { wiring, ..self }
    }

    /// One device's nominal share, in one direction.
    pub fn bandwidth(&self) -> Bandwidth {
        self.bandwidth
    }

    /// The latency of one hop.
    pub fn latency(&self) -> Seconds {
        self.latency
    }

    /// The fraction of the bandwidth that a large collective reaches.
    pub fn efficiency(&self) -> f64 {
        self.efficiency
    }

    /// How the members are joined.
    pub fn wiring(&self) -> Wiring {
        self.wiring
    }
}

/// A type of machine: its levels, a link for each, and perhaps a host link.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Machine {
    levels: Levels,
    /// Unused entries repeat the first, so that equal machines compare equal.
    links: [Link; Levels::MAX],
    host_link: Option<HostLink>,
}

impl Machine {
    /// A machine with no host link.
    ///
    /// # Errors
    /// If there is not exactly one link for each level.
    pub const fn new(levels: Levels, links: &[Link]) -> Result<Self, HardwareError> {
        if links.len() != levels.count() {
            return Err(HardwareError::LinkCount {
                links: links.len(),
                levels: levels.count(),
            });
        }
        let mut all = [links[0]; Levels::MAX];
        all.split_at_mut(links.len()).0.copy_from_slice(links);
        Ok(Self {
            levels,
            links: all,
            host_link: None,
        })
    }

    /// For constants only, where a mistake stops the build.
    pub(crate) const fn preset(
        bounds: &[Option<u32>],
        links: &[Link],
        host_link: HostLink,
    ) -> Self {
        let Ok(levels) = Levels::new(bounds) else {
            panic!("a preset has bad bounds")
        };
        let Ok(machine) = Self::new(levels, links) else {
            panic!("a preset has bad links")
        };
        machine.with_host_link(host_link)
    }

    /// One of HyperParallel's machine types: `A2` (or `2`), `A3` (or `3`) and `V100`.
    ///
    /// They keep that planner's figures, which have no latencies and are assumed, except for A3's
    /// host link. To estimate time, use a [`Preset`](crate::Preset).
    ///
    /// # Errors
    /// For any other name.
    pub fn reference(name: &str) -> Result<Self, HardwareError> {
        const fn link(gb_per_s: f64) -> Link {
            Link::preset(gb_per_s, 0.0, 1.0, Wiring::Switched)
        }
        const fn servers_of_eight(host_link: HostLink) -> Machine {
            Machine::preset(&[Some(8), None], &[link(50.0), link(10.0)], host_link)
        }
        const A3: Machine = Machine::preset(
            &[Some(16), Some(24), None],
            &[link(200.0), link(25.0), link(10.0)],
            HostLink::preset(6.92, 160.0, 2.8),
        );
        match name {
            "A2" | "2" => Ok(const { servers_of_eight(HostLink::preset(16.0, 140.0, 0.0)) }),
            "A3" | "3" => Ok(A3),
            "V100" => Ok(const { servers_of_eight(HostLink::preset(12.0, 60.0, 0.0)) }),
            _ => Err(HardwareError::UnknownPreset),
        }
    }

    /// Sets the host link.
    #[must_use]
    pub const fn with_host_link(self, host_link: HostLink) -> Self {
        Self {
            host_link: Some(host_link),
            ..self
        }
    }

    /// How the devices nest.
    pub fn levels(&self) -> &Levels {
        &self.levels
    }

    /// The link at each level, innermost first.
    pub fn links(&self) -> &[Link] {
        &self.links[..self.levels.count()]
    }

    /// The link to host memory, if it is known.
    pub fn host_link(&self) -> Option<&HostLink> {
        self.host_link.as_ref()
    }
}
