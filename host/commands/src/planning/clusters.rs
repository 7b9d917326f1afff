//! `clusters`: the presets, with the provenance of each figure.

use serde::Serialize;
use shardwright_topology::{Figure, Preset, Provenance};

use crate::report::as_object;

/// What [`clusters`] answers.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ClustersReport {
    /// Every preset.
    pub clusters: Vec<PresetReport>,
}

/// One built-in cluster.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct PresetReport {
    /// Its name.
    pub name: &'static str,
    /// One line on the hardware.
    pub description: &'static str,
    /// Its figures, for one device in one direction. Each name says its unit.
    #[serde(flatten, serialize_with = "as_object")]
    pub figures: Vec<(&'static str, PresetFigure)>,
}

/// One figure of a built-in cluster.
#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct PresetFigure {
    /// The number.
    pub value: f64,
    /// How well it is known.
    pub provenance: Provenance,
}

/// Lists the built-in clusters.
pub fn clusters() -> ClustersReport {
    ClustersReport {
        clusters: Preset::all().iter().map(describe).collect(),
    }
}

fn describe(preset: &Preset) -> PresetReport {
    let cluster = preset.cluster();
    let (device, links) = (cluster.device(), cluster.machine().links());
    let inside = &links[0];
    let outside = &links[links.len() - 1];
    let host = cluster
        .machine()
        .host_link()
        .and_then(|link| link.settings().gib_per_s);
    let figures = [
        ("memory_gib", Figure::Memory, device.memory().gib()),
        (
            "memory_gb_per_s",
            Figure::MemoryBandwidth,
            device.memory_bandwidth().gb_per_s(),
        ),
        ("tflops", Figure::Peak, device.peak().tflops()),
        (
            "matmul_efficiency",
            Figure::MatmulEfficiency,
            device.matmul_efficiency(),
        ),
        (
            "server_gb_per_s",
            Figure::ServerBandwidth,
            inside.bandwidth().gb_per_s(),
        ),
        (
            "server_efficiency",
            Figure::ServerEfficiency,
            inside.efficiency(),
        ),
        (
            "network_gb_per_s",
            Figure::NetworkBandwidth,
            outside.bandwidth().gb_per_s(),
        ),
        (
            "network_efficiency",
            Figure::NetworkEfficiency,
            outside.efficiency(),
        ),
        ("host_gib_per_s", Figure::HostLink, host.unwrap_or_default()),
    ];
    let with_provenance = |(name, figure, value)| {
        (
            name,
            PresetFigure {
                value,
                provenance: preset.provenance(figure),
            },
        )
    };
    PresetReport {
        name: preset.name(),
        description: preset.description(),
        figures: figures.map(with_provenance).into(),
    }
}
