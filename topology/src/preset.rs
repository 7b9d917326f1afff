//! Built-in clusters, and where each of their figures comes from.
//!
//! NVIDIA and AMD figures are from Stas Bekman's *Machine Learning Engineering* (CC BY-SA 4.0) and
//! Cheng Li's llm-analysis (Apache-2.0). Link efficiencies and latencies are worked out from the
//! nccl-tests timings in NVIDIA's AIConfigurator (Apache-2.0): a 256 MiB all-gather over the
//! nominal rate, and a 512-byte all-reduce over its 14 hops.

use crate::Wiring::{FullMesh, Switched};
use crate::{Bandwidth, Bytes, Cluster, Device, FlopRate, HardwareError, HostLink, Link, Machine};

/// How well a figure is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[cfg_attr(feature = "serde", serde(rename_all = "kebab-case"))]
#[non_exhaustive]
pub enum Provenance {
    /// From a published measurement.
    Measured,
    /// From the maker's published specification.
    Published,
    /// Published, but known only through press summaries or community tables.
    SecondHand,
    /// Our guess.
    Assumed,
}

/// A figure of a [`Preset`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Figure {
    /// The device's memory. Makers say GB and mean GiB.
    Memory,
    /// The bandwidth of that memory.
    MemoryBandwidth,
    /// The 16-bit and fp8 rates.
    Peak,
    /// The best matrix product's share of the peak.
    MatmulEfficiency,
    /// The bandwidth inside a server.
    ServerBandwidth,
    /// The efficiency and latency inside a server.
    ServerEfficiency,
    /// The bandwidth between servers.
    NetworkBandwidth,
    /// The efficiency and latency between servers.
    NetworkEfficiency,
    /// The link to host memory.
    HostLink,
}

/// A built-in cluster.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Preset {
    name: &'static str,
    description: &'static str,
    cluster: Cluster,
    /// In the order of [`Figure`].
    provenance: [Provenance; 9],
}

impl Preset {
    /// Every preset.
    pub fn all() -> &'static [Self] {
        &PRESETS
    }

    /// The preset of this exact name, such as `h100-sxm` or `ascend-a3`.
    ///
    /// # Errors
    /// If there is none.
    pub fn named(name: &str) -> Result<&'static Self, HardwareError> {
        PRESETS
            .iter()
            .find(|preset| preset.name == name)
            .ok_or(HardwareError::UnknownPreset)
    }

    /// Its name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// One line on the hardware.
    pub fn description(&self) -> &'static str {
        self.description
    }

    /// The cluster, with its number of devices open.
    pub fn cluster(&self) -> Cluster {
        self.cluster
    }

    /// How well one figure is known.
    pub fn provenance(&self, figure: Figure) -> Provenance {
        self.provenance[figure as usize]
    }
}

const fn device(
    gib: u32,
    gb_per_s: f64,
    tflops: f64,
    fp8_tflops: Option<f64>,
    best_tflops: f64,
) -> Device {
    Device {
        memory: Bytes::from_gib(gib),
        memory_bandwidth: Bandwidth(gb_per_s * 1e9),
        peak: FlopRate(tflops * 1e12),
        peak_fp8: match fp8_tflops {
            Some(tflops) => Some(FlopRate(tflops * 1e12)),
            None => None,
        },
        matmul_efficiency: best_tflops / tflops,
    }
}

const fn network(gbit_per_device: f64) -> Link {
    Link::preset(gbit_per_device / 8.0, 5.0, 0.9, Switched)
}

const fn servers_of_eight(
    device: Device,
    inside: Link,
    gbit_per_device: f64,
    host_gib_per_s: f64,
) -> Cluster {
    let host_link = HostLink::preset(host_gib_per_s, device.peak.0 / 2e12, 0.0);
    let links = [inside, network(gbit_per_device)];
    Cluster::new(Machine::preset(&[Some(8), None], &links, host_link), device)
}

const A100_NVLINK: Link = Link::preset(300.0, 23.0 / 14.0, 193.0 / 300.0, Switched);
const HOPPER_NVLINK: Link = Link::preset(450.0, 16.0 / 14.0, 322.0 / 450.0, Switched);
const BLACKWELL_NVLINK: Link = Link::preset(900.0, 25.0 / 14.0, 597.0 / 900.0, Switched);
const A2_MESH: Link = Link::preset(196.0, 2.0, 0.8, FullMesh);

use Provenance::{Assumed as A, Measured as M, Published as P, SecondHand as S};

const NVIDIA: [Provenance; 9] = [P, P, P, M, P, M, P, A, A];

static PRESETS: [Preset; 15] = [
    Preset {
        name: "v100",
        description: "NVIDIA V100 SXM 32 GB, 8 a server, 100 Gbit/s a device",
        cluster: servers_of_eight(
            device(32, 900.0, 125.0, None, 100.0),
            Link::preset(150.0, 2.0, 134.0 / 150.0, Switched),
            100.0,
            12.0,
        ),
        provenance: [P, P, P, A, P, M, A, A, A],
    },
    Preset {
        name: "a100-40g",
        description: "NVIDIA A100 SXM 40 GB, 8 a server, 100 Gbit/s a device",
        cluster: servers_of_eight(
            device(40, 1555.0, 312.0, None, 271.0),
            A100_NVLINK,
            100.0,
            20.0,
        ),
        provenance: NVIDIA,
    },
    Preset {
        name: "a100-80g",
        description: "NVIDIA A100 SXM 80 GB, 8 a server, 200 Gbit/s a device",
        cluster: servers_of_eight(
            device(80, 2000.0, 312.0, None, 271.0),
            A100_NVLINK,
            200.0,
            20.0,
        ),
        provenance: NVIDIA,
    },
    Preset {
        name: "h100-sxm",
        description: "NVIDIA H100 SXM 80 GB, 8 a server, 400 Gbit/s a device",
        cluster: servers_of_eight(
            device(80, 3350.0, 989.0, Some(1979.0), 795.0),
            HOPPER_NVLINK,
            400.0,
            40.0,
        ),
        provenance: NVIDIA,
    },
    Preset {
        name: "h100-96g-500w",
        description: "NVIDIA H100 96 GB limited to 500 W, 8 a server, 400 Gbit/s a device",
        cluster: servers_of_eight(
            device(96, 2400.0, 989.0, Some(1979.0), 640.0),
            HOPPER_NVLINK,
            400.0,
            40.0,
        ),
        provenance: [P, P, A, A, A, A, A, A, A],
    },
    Preset {
        name: "h200",
        description: "NVIDIA H200 141 GB, 8 a server, 400 Gbit/s a device",
        cluster: servers_of_eight(
            device(141, 4800.0, 989.0, Some(1979.0), 795.0),
            HOPPER_NVLINK,
            400.0,
            40.0,
        ),
        provenance: NVIDIA,
    },
    Preset {
        name: "b200",
        description: "NVIDIA B200 180 GB, 8 a server, 400 Gbit/s a device",
        cluster: servers_of_eight(
            device(180, 8000.0, 2250.0, Some(4500.0), 1745.0),
            BLACKWELL_NVLINK,
            400.0,
            40.0,
        ),
        provenance: NVIDIA,
    },
    Preset {
        name: "mi300x",
        description: "AMD MI300X 192 GB, 8 a server in a full mesh, 400 Gbit/s a device",
        cluster: servers_of_eight(
            device(192, 5300.0, 1300.0, Some(2610.0), 668.0),
            Link::preset(448.0, 2.0, 0.7, FullMesh),
            400.0,
            40.0,
        ),
        provenance: [P, P, P, M, P, A, A, A, A],
    },
    Preset {
        name: "ascend-a2",
        description: "Huawei Atlas A2 (Ascend 910B3) 64 GB, 8 a server in a full mesh, 200 Gbit/s a device",
        cluster: servers_of_eight(device(64, 1600.0, 313.0, None, 272.0), A2_MESH, 200.0, 16.0),
        provenance: [S, A, S, A, S, A, A, A, A],
    },
    // A device is one of a package's two dies, as Huawei's scheduler counts, so memory and peak are
    // halved. Its best product is taken to be a 910B2's, whose matrix units it has. The link figures
    // are read as per die. The host link is HyperParallel's measurement.
    Preset {
        name: "ascend-a3",
        description: "Huawei Atlas A3 (one die of an Ascend 910C) 64 GB, 16 a server, 24 servers a supernode",
        cluster: Cluster::new(
            Machine::preset(
                &[Some(16), Some(24), None],
                &[
                    Link::preset(196.0, 2.0, 0.8, Switched),
                    Link::preset(196.0, 3.0, 0.7, Switched),
                    network(200.0),
                ],
                HostLink::preset(6.92, 160.0, 2.8),
            ),
            device(64, 1600.0, 376.0, None, 326.0),
        ),
        provenance: [S, A, S, A, S, A, S, A, M],
    },
    // NVIDIA's dgxc-benchmarking and AIConfigurator. A rack's 72 devices, four to a tray, share one
    // NVLink switch, so the rack is what other machines call a server. Efficiencies are the B200's.
    Preset {
        name: "gb200",
        description: "NVIDIA GB200 NVL72 185 GiB, 72 a rack on NVLink, 800 Gbit/s a device between racks",
        cluster: Cluster::new(
            Machine::preset(
                &[Some(72), None],
                &[BLACKWELL_NVLINK, network(800.0)],
                HostLink::preset(150.0, 1225.0, 0.0),
            ),
            device(185, 8000.0, 2450.0, Some(4900.0), 1900.0),
        ),
        provenance: [P, P, P, A, P, A, P, A, A],
    },
    // An H100 with slower NVLink, by resellers' comparisons. The DeepSeek-V3 report gives the 160 GB/s
    // that it reaches, and the network.
    Preset {
        name: "h800",
        description: "NVIDIA H800 80 GB, 8 a server, 400 Gbit/s a device",
        cluster: servers_of_eight(
            device(80, 3350.0, 989.0, Some(1979.0), 795.0),
            Link::preset(200.0, 16.0 / 14.0, 160.0 / 200.0, Switched),
            400.0,
            40.0,
        ),
        provenance: [S, S, S, A, S, P, P, A, A],
    },
    // Press reports. Its matrix units are slow beside its memory, so they should run near their peak.
    Preset {
        name: "h20",
        description: "NVIDIA H20 96 GB, 8 a server, 400 Gbit/s a device",
        cluster: servers_of_eight(
            device(96, 4000.0, 148.0, Some(296.0), 136.0),
            HOPPER_NVLINK,
            400.0,
            40.0,
        ),
        provenance: [S, S, S, A, S, A, A, A, A],
    },
    // The rates are those of the matrix units alone, from Huawei's torchtitan-npu. Which chip is in
    // which machine is our inference, from recipes that run 12% to 20% faster on the second.
    Preset {
        name: "atlas-800t-a2",
        description: "Huawei Atlas 800T A2 (taken to be Ascend 910B3) 64 GB, 8 a server in a full mesh, 200 Gbit/s a device",
        cluster: servers_of_eight(device(64, 1600.0, 295.0, None, 272.0), A2_MESH, 200.0, 16.0),
        provenance: [S, S, P, A, S, A, A, A, A],
    },
    Preset {
        name: "atlas-900-a2",
        description: "Huawei Atlas 900 A2 PODc (taken to be Ascend 910B2) 64 GB, 8 a server in a full mesh, 200 Gbit/s a device",
        cluster: servers_of_eight(device(64, 1600.0, 354.0, None, 326.0), A2_MESH, 200.0, 16.0),
        provenance: [S, S, P, A, S, A, A, A, A],
    },
];
