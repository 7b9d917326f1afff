//! The serialised forms. Reading one goes through the validating constructors.

use heapless::Vec;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::error::Allowed;
use crate::group::{Digit, Lattice};
use crate::{
    AxisName, Bandwidth, Bytes, Cluster, Device, FlopRate, Group, HostLink, HostLinkSettings,
    Levels, Link, Machine, Maker, Mesh, MeshError, Seconds, Wiring,
};

macro_rules! read_through {
    ($type:ty, $stored:ty, $validate:expr) => {
        impl<'de> Deserialize<'de> for $type {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let validate: fn($stored) -> Result<Self, _> = $validate;
                validate(<$stored>::deserialize(deserializer)?).map_err(D::Error::custom)
            }
        }
    };
}

macro_rules! write_through {
    ($type:ty, $stored:ty, $convert:expr) => {
        impl Serialize for $type {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let convert: fn(&Self) -> $stored = $convert;
                convert(self).serialize(serializer)
            }
        }
    };
}

read_through!(Bandwidth, f64, |rate| Allowed::Positive
    .check("a bandwidth", rate)
    .map(Self));
read_through!(FlopRate, f64, |rate| Allowed::Positive
    .check("a FLOP rate", rate)
    .map(Self));
read_through!(HostLink, HostLinkSettings, Self::new);
write_through!(HostLink, HostLinkSettings, Self::settings);

type Bounds = Vec<Option<u32>, { Levels::MAX }>;
read_through!(Levels, Bounds, |bounds| Self::new(&bounds));
write_through!(Levels, Bounds, |levels| levels.bounds().collect());

read_through!(
    AxisName,
    heapless::String<{ AxisName::MAX_BYTES }>,
    |name| Self::new(&name)
);

impl Serialize for AxisName {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.as_str())
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredAxis {
    name: AxisName,
    size: u32,
    stride: u32,
}

/// Axes go fastest first. A flattened axis is several entries of one name.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Strided<Axis> {
    first: u32,
    axes: Vec<Axis, { Mesh::MAX_AXES }>,
}

read_through!(Mesh, Strided<StoredAxis>, |stored| {
    let mut mesh = Self::point(stored.first);
    for StoredAxis { name, size, stride } in stored.axes {
        mesh.try_push(name, Digit { size, stride })?;
    }
    Ok::<_, MeshError>(mesh)
});
write_through!(Mesh, Strided<StoredAxis>, |mesh| {
    let axes = mesh.lattice.digits().iter().zip(mesh.names);
    let axes = axes.map(|(&Digit { size, stride }, name)| StoredAxis { name, size, stride });
    Strided {
        first: mesh.lattice.first,
        axes: axes.collect(),
    }
});

read_through!(Group, Strided<Digit>, |stored| {
    let mut lattice = Lattice::point(stored.first);
    stored
        .axes
        .iter()
        .try_for_each(|&digit| lattice.try_push(digit))
        .map(|()| Self::of(&lattice))
});
write_through!(Group, Strided<Digit>, |group| Strided {
    first: group.0.first,
    axes: group.0.digits().iter().copied().collect(),
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredLink {
    bandwidth: Bandwidth,
    latency: Seconds,
    efficiency: f64,
    wiring: Wiring,
}

read_through!(Link, StoredLink, |link| {
    Self::new(link.bandwidth, link.latency)?
        .with_wiring(link.wiring)
        .with_efficiency(link.efficiency)
});

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredMachine {
    levels: Levels,
    links: Vec<Link, { Levels::MAX }>,
    host_link: Option<HostLink>,
}

read_through!(Machine, StoredMachine, |stored| {
    let machine = Self::new(stored.levels, &stored.links);
    machine.map(|machine| {
        stored
            .host_link
            .map_or(machine, |link| machine.with_host_link(link))
    })
});
write_through!(Machine, StoredMachine, |machine| StoredMachine {
    levels: *machine.levels(),
    links: machine.links().iter().copied().collect(),
    host_link: machine.host_link().copied(),
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredDevice {
    memory: Bytes,
    memory_bandwidth: Bandwidth,
    peak: FlopRate,
    peak_fp8: Option<FlopRate>,
    peak_fp4: Option<FlopRate>,
    peak_int8: Option<FlopRate>,
    matmul_efficiency: f64,
    #[serde(default)]
    maker: Maker,
}

read_through!(Device, StoredDevice, |stored| {
    let device = Self::new(stored.memory, stored.memory_bandwidth, stored.peak)?;
    Self {
        peak_fp8: stored.peak_fp8,
        peak_fp4: stored.peak_fp4,
        peak_int8: stored.peak_int8,
        maker: stored.maker,
        ..device
    }
    .with_matmul_efficiency(stored.matmul_efficiency)
});

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StoredCluster {
    machine: Machine,
    device: Device,
    devices: Option<u32>,
}

read_through!(Cluster, StoredCluster, |stored| {
    let open = Self::new(stored.machine, stored.device);
    stored
        .devices
        .map_or(Ok(open), |devices| open.or_devices(devices))
});
