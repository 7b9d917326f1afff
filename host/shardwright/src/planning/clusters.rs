//! `clusters`: the presets, with the provenance of each figure.

use std::io::Write;

use serde_json::json;
use shardwright_topology::{Figure, Link, Preset, Provenance};

use crate::output::{Answer, Output};

fn figures(preset: &Preset) -> [(&'static str, Figure, f64); 9] {
    let cluster = preset.cluster();
    let (device, links) = (cluster.device(), cluster.machine().links());
    let (inside, outside) = (&links[0], &links[links.len() - 1]);
    let rate = |link: &Link| link.bandwidth().gb_per_s();
    let host = cluster
        .machine()
        .host_link()
        .and_then(|link| link.settings().gib_per_s);
    [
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
        ("server_gb_per_s", Figure::ServerBandwidth, rate(inside)),
        (
            "server_efficiency",
            Figure::ServerEfficiency,
            inside.efficiency(),
        ),
        ("network_gb_per_s", Figure::NetworkBandwidth, rate(outside)),
        (
            "network_efficiency",
            Figure::NetworkEfficiency,
            outside.efficiency(),
        ),
        ("host_gib_per_s", Figure::HostLink, host.unwrap_or_default()),
    ]
}

pub fn run(out: &mut Output) -> anyhow::Result<Answer> {
    if out.wants_json() {
        let described = Preset::all().iter().map(|preset| {
            let mut entry = json!({"name": preset.name(), "description": preset.description()});
            for (name, figure, value) in figures(preset) {
                entry[name] = json!({"value": value, "provenance": preset.provenance(figure)});
            }
            entry
        });
        out.json(&json!({"clusters": described.collect::<Vec<_>>()}))?;
        return Ok(Answer::Yes);
    }
    let row = |preset: &Preset| {
        let cells = figures(preset).map(|(_, figure, value)| {
            let mark = match preset.provenance(figure) {
                Provenance::Measured => 'm',
                Provenance::Published => 'p',
                Provenance::SecondHand => 's',
                _ => 'a',
            };
            format!("{} {mark}", (value * 100.0).round() / 100.0)
        });
        std::iter::once(preset.name().to_owned())
            .chain(cells)
            .collect::<Vec<_>>()
    };
    let header = [
        "cluster",
        "GiB",
        "memory GB/s",
        "TFLOP/s",
        "reached",
        "server GB/s",
        "reached",
        "network GB/s",
        "reached",
        "host GiB/s",
    ];
    out.table(&header, Preset::all().iter().map(row))?;
    writeln!(
        out,
        "\nFor one device, in one direction. m: measured, p: published, s: second-hand, a: assumed.\n"
    )?;
    for preset in Preset::all() {
        writeln!(out, "{}: {}", preset.name(), preset.description())?;
    }
    Ok(Answer::Yes)
}
