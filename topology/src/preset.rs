//! Built-in clusters, and where each of their figures comes from.
//!
//! NVIDIA and AMD figures are from Stas Bekman's *Machine Learning Engineering* (CC BY-SA 4.0) and
//! Cheng Li's llm-analysis (Apache-2.0). Link efficiencies and latencies are worked out from the
//! nccl-tests timings in NVIDIA's AIConfigurator (Apache-2.0): a 256 MiB all-gather over the
//! nominal rate, and a 512-byte all-reduce over its 14 hops.

use crate::{
    Bandwidth, Bytes, Cluster, Device, FlopRate, HardwareError, HostLink, Link, Machine, Maker,
    Wiring,
};
use Provenance::{Assumed, Measured, Published, SecondHand};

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
    /// The 16-bit rate, and those of narrower types.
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

/// What a preset is made from, for one device. Each figure that users see comes with how well it is known.
struct Figures {
    memory_gib: (u32, Provenance),
    memory_gb_per_s: (f64, Provenance),
    tflops: (f64, Provenance),
    fp8_tflops: Option<f64>,
    fp4_tflops: Option<f64>,
    int8_tflops: Option<f64>,
    maker: Maker,
    /// The rate of the best matrix product.
    best_tflops: (f64, Provenance),
    per_server: u32,
    server_gb_per_s: (f64, Provenance),
    server_efficiency: (f64, Provenance),
    server_latency_us: f64,
    wiring: Wiring,
    /// The servers in a supernode, and the link between them.
    supernode: Option<(u32, Link)>,
    network_gbit: (f64, Provenance),
    host_gib_per_s: (f64, Provenance),
    /// The rate that the device sustains while it offloads, if not half its peak.
    sustained_tflops: Option<f64>,
    copy_cost_ms_per_gib: f64,
}

const fn rate(tflops: Option<f64>) -> Option<FlopRate> {
    match tflops {
        Some(tflops) => Some(FlopRate(tflops * 1e12)),
        None => None,
    }
}

const fn preset(name: &'static str, description: &'static str, of: Figures) -> Preset {
    let tflops = of.tflops.0;
    let device = Device {
        memory: Bytes::from_gib(of.memory_gib.0),
        memory_bandwidth: Bandwidth(of.memory_gb_per_s.0 * 1e9),
        peak: FlopRate(tflops * 1e12),
        peak_fp8: rate(of.fp8_tflops),
        peak_fp4: rate(of.fp4_tflops),
        peak_int8: rate(of.int8_tflops),
        maker: of.maker,
        matmul_efficiency: of.best_tflops.0 / tflops,
    };
    let sustained = match of.sustained_tflops {
        Some(measured) => measured,
        None => tflops / 2.0,
    };
    let host = HostLink::preset(of.host_gib_per_s.0, sustained, of.copy_cost_ms_per_gib);
    let (rate, efficiency) = (of.server_gb_per_s.0, of.server_efficiency.0);
    let inside = Link::preset(rate, of.server_latency_us, efficiency, of.wiring);
    let network = Link::preset(of.network_gbit.0 / 8.0, 5.0, 0.9, Wiring::Switched);
    let server = Some(of.per_server);
    let machine = match of.supernode {
        Some((servers, between)) => Machine::preset(
            &[server, Some(servers), None],
            &[inside, between, network],
            host,
        ),
        None => Machine::preset(&[server, None], &[inside, network], host),
    };
    let provenance = [
        of.memory_gib.1,
        of.memory_gb_per_s.1,
        of.tflops.1,
        of.best_tflops.1,
        of.server_gb_per_s.1,
        of.server_efficiency.1,
        of.network_gbit.1,
        Assumed,
        of.host_gib_per_s.1,
    ];
    Preset {
        name,
        description,
        cluster: Cluster::new(machine, device),
        provenance,
    }
}

#[rustfmt::skip]
const A100: Figures = Figures {
    memory_gib: (80, Published), memory_gb_per_s: (2000.0, Published),
    tflops: (312.0, Published), fp8_tflops: None, best_tflops: (271.0, Measured),
    fp4_tflops: None, int8_tflops: Some(624.0), maker: Maker::Nvidia,
    per_server: 8, server_gb_per_s: (300.0, Published), wiring: Wiring::Switched,
    server_efficiency: (193.0 / 300.0, Measured), server_latency_us: 23.0 / 14.0,
    supernode: None, network_gbit: (200.0, Published),
    host_gib_per_s: (20.0, Assumed), sustained_tflops: None, copy_cost_ms_per_gib: 0.0,
};

#[rustfmt::skip]
const H100: Figures = Figures {
    memory_gib: (80, Published), memory_gb_per_s: (3350.0, Published),
    tflops: (989.0, Published), fp8_tflops: Some(1979.0), best_tflops: (795.0, Measured),
    int8_tflops: Some(1979.0),
    server_gb_per_s: (450.0, Published), server_efficiency: (322.0 / 450.0, Measured), server_latency_us: 16.0 / 14.0,
    network_gbit: (400.0, Published), host_gib_per_s: (40.0, Assumed), ..A100
};

#[rustfmt::skip]
const B200: Figures = Figures {
    memory_gib: (180, Published), memory_gb_per_s: (8000.0, Published),
    tflops: (2250.0, Published), fp8_tflops: Some(4500.0), best_tflops: (1745.0, Measured),
    server_gb_per_s: (900.0, Published), server_efficiency: (597.0 / 900.0, Measured), server_latency_us: 25.0 / 14.0,
    fp4_tflops: Some(9000.0), int8_tflops: Some(4500.0), ..H100
};

// NVIDIA's dgxc-benchmarking and AIConfigurator. A rack's 72 devices, four to a tray, share one
// NVLink switch, so the rack is what other machines call a server. Efficiencies are the B200's.
#[rustfmt::skip]
const GB200: Figures = Figures {
    memory_gib: (185, Published), tflops: (2450.0, Published), fp8_tflops: Some(4900.0), fp4_tflops: Some(10_000.0),
    best_tflops: (1900.0, Assumed), per_server: 72, server_efficiency: (B200.server_efficiency.0, Assumed),
    network_gbit: (800.0, Published), host_gib_per_s: (150.0, Assumed), ..B200
};

#[rustfmt::skip]
const MI300X: Figures = Figures {
    memory_gib: (192, Published), memory_gb_per_s: (5300.0, Published), maker: Maker::Amd,
    tflops: (1300.0, Published), fp8_tflops: Some(2610.0), int8_tflops: Some(2610.0), best_tflops: (668.0, Measured),
    server_gb_per_s: (448.0, Published), server_efficiency: (0.7, Assumed), server_latency_us: 2.0,
    wiring: Wiring::FullMesh, network_gbit: (400.0, Assumed), ..H100
};

// Cards that meet only through the host's PCIe switches, where a collective reaches about half the link's rate.
#[rustfmt::skip]
const L40S: Figures = Figures {
    memory_gib: (45, SecondHand), memory_gb_per_s: (864.0, SecondHand),
    tflops: (362.0, SecondHand), fp8_tflops: Some(733.0), int8_tflops: Some(733.0), best_tflops: (250.0, Assumed),
    server_gb_per_s: (32.0, SecondHand), server_efficiency: (0.55, Assumed), server_latency_us: 3.0,
    network_gbit: (400.0, SecondHand), host_gib_per_s: (20.0, Assumed), ..H100
};

#[rustfmt::skip]
const A2: Figures = Figures {
    memory_gib: (64, SecondHand), memory_gb_per_s: (1600.0, Assumed),
    tflops: (313.0, SecondHand), best_tflops: (272.0, Assumed), int8_tflops: Some(626.0), maker: Maker::Huawei,
    server_gb_per_s: (196.0, SecondHand), server_efficiency: (0.8, Assumed), server_latency_us: 2.0,
    wiring: Wiring::FullMesh, network_gbit: (200.0, Assumed), host_gib_per_s: (16.0, Assumed), ..A100
};

#[rustfmt::skip]
static PRESETS: [Preset; 22] = [
    preset("v100", "NVIDIA V100 SXM 32 GB, 8 a server, 100 Gbit/s a device", Figures {
        memory_gib: (32, Published), memory_gb_per_s: (900.0, Published),
        tflops: (125.0, Published), best_tflops: (100.0, Assumed), int8_tflops: None,
        server_gb_per_s: (150.0, Published), server_efficiency: (134.0 / 150.0, Measured), server_latency_us: 2.0,
        network_gbit: (100.0, Assumed), host_gib_per_s: (12.0, Assumed), ..A100
    }),
    preset("a100-40g", "NVIDIA A100 SXM 40 GB, 8 a server, 100 Gbit/s a device", Figures {
        memory_gib: (40, Published), memory_gb_per_s: (1555.0, Published), network_gbit: (100.0, Published), ..A100
    }),
    preset("a100-80g", "NVIDIA A100 SXM 80 GB, 8 a server, 200 Gbit/s a device", A100),
    preset("h100-sxm", "NVIDIA H100 SXM 80 GB, 8 a server, 400 Gbit/s a device", H100),
    preset("h100-96g-500w", "NVIDIA H100 96 GB limited to 500 W, 8 a server, 400 Gbit/s a device", Figures {
        memory_gib: (96, Published), memory_gb_per_s: (2400.0, Published),
        tflops: (989.0, Assumed), best_tflops: (640.0, Assumed),
        server_gb_per_s: (450.0, Assumed), server_efficiency: (H100.server_efficiency.0, Assumed),
        network_gbit: (400.0, Assumed), ..H100
    }),
    preset("h200", "NVIDIA H200 141 GB, 8 a server, 400 Gbit/s a device", Figures {
        memory_gib: (141, Published), memory_gb_per_s: (4800.0, Published), ..H100
    }),
    preset("b200", "NVIDIA B200 180 GB, 8 a server, 400 Gbit/s a device", B200),
    preset("mi300x", "AMD MI300X 192 GB, 8 a server in a full mesh, 400 Gbit/s a device", MI300X),
    preset("ascend-a2", "Huawei Atlas A2 (Ascend 910B3) 64 GB, 8 a server in a full mesh, 200 Gbit/s a device", A2),
    // A device is one of a package's two dies, as Huawei's scheduler counts, so memory and peak are
    // halved. Its best product is taken to be a 910B2's, whose matrix units it has. The link figures
    // are read as per die. The host link is HyperParallel's measurement.
    preset(
        "ascend-a3",
        "Huawei Atlas A3 (one die of an Ascend 910C) 64 GB, 16 a server, 24 servers a supernode",
        Figures {
            tflops: (376.0, SecondHand), best_tflops: (326.0, Assumed), per_server: 16, wiring: Wiring::Switched,
            int8_tflops: Some(752.0),
            supernode: Some((24, Link::preset(196.0, 3.0, 0.7, Wiring::Switched))), network_gbit: (200.0, SecondHand),
            host_gib_per_s: (6.92, Measured), sustained_tflops: Some(160.0), copy_cost_ms_per_gib: 2.8, ..A2
        },
    ),
    preset("gb200", "NVIDIA GB200 NVL72 185 GiB, 72 a rack on NVLink, 800 Gbit/s a device between racks", GB200),
    // An H100 with slower NVLink, by resellers' comparisons. The DeepSeek-V3 report gives the 160 GB/s
    // that it reaches, and the network.
    preset("h800", "NVIDIA H800 80 GB, 8 a server, 400 Gbit/s a device", Figures {
        memory_gib: (80, SecondHand), memory_gb_per_s: (3350.0, SecondHand),
        tflops: (989.0, SecondHand), best_tflops: (795.0, Assumed),
        server_gb_per_s: (200.0, SecondHand), server_efficiency: (160.0 / 200.0, Published), ..H100
    }),
    // Press reports. Its matrix units are slow beside its memory, so they should run near their peak.
    preset("h20", "NVIDIA H20 96 GB, 8 a server, 400 Gbit/s a device", Figures {
        memory_gib: (96, SecondHand), memory_gb_per_s: (4000.0, SecondHand),
        tflops: (148.0, SecondHand), fp8_tflops: Some(296.0), best_tflops: (136.0, Assumed),
        int8_tflops: Some(296.0),
        server_gb_per_s: (450.0, SecondHand), server_efficiency: (H100.server_efficiency.0, Assumed),
        network_gbit: (400.0, Assumed), ..H100
    }),
    // The rates are those of the matrix units alone, from Huawei's torchtitan-npu. Which chip is in
    // which machine is our inference, from recipes that run 12% to 20% faster on the second.
    preset(
        "atlas-800t-a2",
        "Huawei Atlas 800T A2 (taken to be Ascend 910B3) 64 GB, 8 a server in a full mesh, 200 Gbit/s a device",
        Figures { memory_gb_per_s: (1600.0, SecondHand), tflops: (295.0, Published), int8_tflops: Some(590.0), ..A2 },
    ),
    preset(
        "atlas-900-a2",
        "Huawei Atlas 900 A2 PODc (taken to be Ascend 910B2) 64 GB, 8 a server in a full mesh, 200 Gbit/s a device",
        Figures {
            memory_gb_per_s: (1600.0, SecondHand), tflops: (354.0, Published), best_tflops: (326.0, Assumed),
            int8_tflops: Some(708.0), ..A2
        },
    ),
    // The rest are from SemiAnalysis InferenceX's table of specifications and AIConfigurator's system files.
    preset("b300", "NVIDIA B300 268 GiB, 8 a server, 800 Gbit/s a device", Figures {
        memory_gib: (268, SecondHand), memory_gb_per_s: (8000.0, SecondHand), tflops: (2250.0, SecondHand),
        fp4_tflops: Some(13_500.0), int8_tflops: Some(153.0), best_tflops: (1745.0, Assumed),
        server_gb_per_s: (900.0, SecondHand), server_efficiency: (B200.server_efficiency.0, Assumed),
        network_gbit: (800.0, SecondHand), ..B200
    }),
    preset("gb300", "NVIDIA GB300 NVL72 277 GiB, 72 a rack on NVLink, 800 Gbit/s a device between racks", Figures {
        memory_gib: (277, SecondHand), memory_gb_per_s: (8000.0, SecondHand), tflops: (2500.0, SecondHand),
        fp8_tflops: Some(5000.0), fp4_tflops: Some(15_000.0), int8_tflops: Some(165.0), best_tflops: (1940.0, Assumed),
        server_gb_per_s: (900.0, SecondHand), network_gbit: (800.0, SecondHand), ..GB200
    }),
    preset("mi325x", "AMD MI325X 256 GB, 8 a server in a full mesh, 400 Gbit/s a device", Figures {
        memory_gib: (256, SecondHand), memory_gb_per_s: (6000.0, SecondHand), tflops: (1307.0, SecondHand),
        fp8_tflops: Some(2615.0), int8_tflops: Some(2615.0), best_tflops: (720.0, Assumed),
        server_gb_per_s: (448.0, SecondHand), network_gbit: (400.0, SecondHand), ..MI300X
    }),
    preset("mi355x", "AMD MI355X 288 GB, 8 a server in a full mesh, 400 Gbit/s a device", Figures {
        memory_gib: (288, SecondHand), memory_gb_per_s: (8000.0, SecondHand), tflops: (2516.0, SecondHand),
        fp8_tflops: Some(5033.0), fp4_tflops: Some(10_066.0), int8_tflops: Some(5033.0), best_tflops: (1500.0, Assumed),
        server_gb_per_s: (538.0, SecondHand), network_gbit: (400.0, SecondHand), ..MI300X
    }),
    preset("rtx-pro-6000", "NVIDIA RTX PRO 6000 96 GB, 8 a server on PCIe 5, 400 Gbit/s a device", Figures {
        memory_gib: (96, SecondHand), memory_gb_per_s: (1792.0, SecondHand), tflops: (468.0, SecondHand),
        fp8_tflops: Some(936.0), fp4_tflops: Some(1871.0), int8_tflops: Some(936.0), best_tflops: (375.0, Assumed),
        server_gb_per_s: (64.0, SecondHand), network_gbit: (400.0, Assumed), host_gib_per_s: (40.0, Assumed), ..L40S
    }),
    preset("l40s", "NVIDIA L40S 48 GB, 8 a server on PCIe 4, 400 Gbit/s a device", L40S),
    preset("l4", "NVIDIA L4 24 GB, 8 a server on PCIe 4, 200 Gbit/s a device", Figures {
        memory_gib: (22, SecondHand), memory_gb_per_s: (300.0, SecondHand), tflops: (121.0, SecondHand),
        fp8_tflops: Some(242.0), int8_tflops: Some(242.0), best_tflops: (70.0, Assumed),
        network_gbit: (200.0, Assumed), ..L40S
    }),
];
