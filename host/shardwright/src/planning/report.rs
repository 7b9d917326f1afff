//! Estimates as JSON and as text.

use std::fmt::Display;

use serde_json::{Value, json};
use shardwright_config_io::keys::{LayoutKeys, TrainingKeys};
use shardwright_cost_model::{
    Determinism, Estimate, ExpertOverlap, GraphCapture, Layout, Planner, Zero,
};
use shardwright_topology::{Bytes, Seconds};

use super::job_args::Setup;
use crate::output::printable;

pub fn warn(message: impl Display) {
    crate::caller::remark("warning", message);
}

/// `time` is in seconds and adds up to `step_seconds`; `memory` is in GiB and adds up to
/// `peak_memory_gib`.
pub fn estimate_json(planner: &Planner, estimate: &Estimate) -> Value {
    let layout = &estimate.layout;
    let object = |value: Value| value.as_object().cloned().unwrap_or_default();
    let settled = planner.settled(layout).unwrap_or(*layout);
    let mut keys = object(json!(LayoutKeys::of(planner, &settled).ok()));
    keys["sequence_parallel"] = (layout.sequence_parallel && layout.tp > 1).into();
    keys.extend(object(json!(TrainingKeys::of(planner.job()))));
    let savings = planner.savings(layout, Bytes(0));
    let figures = json!({
        "parameters": planner.model().parameters(),
        "step_seconds": estimate.time.total(),
        "tokens_per_second": planner.tokens_per_second(estimate),
        "peak_memory_gib": estimate.memory.total().gib(),
        "headroom_gib": estimate.headroom_gib(),
        "fits": estimate.fits(),
        "fits_thanks_to": savings.map(|(saving, size)| (saving.name(), size.gib())).collect::<Value>(),
        "rejected": planner.check(layout).err().map(|rejection| rejection.to_string()),
        "mfu": estimate.mfu,
        "time": estimate.time,
        "memory": estimate.memory.parts().map(|(name, size)| (name, size.gib())).collect::<Value>(),
    });
    keys.extend(
        figures
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, value)| (key.clone(), value.clone())),
    );
    keys.into()
}

/// Which features make a layout fit, to follow "It fits" or "The first layout fits".
pub fn thanks_to(planner: &Planner, layout: &Layout, headroom: Bytes) -> Option<String> {
    let savings = planner.savings(layout, headroom);
    let parts: Vec<_> = savings
        .map(|(saving, size)| format!("{} (saving {})", saving.description(), gib(size.gib())))
        .collect();
    Some(match parts.split_last()? {
        (only, []) => format!("thanks to {only}"),
        (last, others) => format!("thanks to {} and {last}", others.join(", ")),
    })
}

/// The features of a layout that have no column of their own.
fn features(layout: &Layout) -> String {
    let features = [
        (layout.is_folded(), "dualpipev"),
        (layout.stage_layers.is_some(), "stages"),
        (layout.tp_overlap, "tp-overlap"),
        (
            layout.expert_overlap == ExpertOverlap::WithinLayer,
            "ep-overlap",
        ),
        (
            layout.expert_overlap == ExpertOverlap::AcrossMicroBatches,
            "ep-across",
        ),
        (layout.graph_capture != GraphCapture::None, "graphs"),
        (layout.reuse_fp32_param, "reuse"),
        (layout.loss_chunks > Some(1), "chunked-loss"),
    ];
    let used: Vec<_> = features
        .into_iter()
        .filter_map(|(is_on, name)| is_on.then_some(name))
        .collect();
    if used.is_empty() {
        "-".to_owned()
    } else {
        used.join(" ")
    }
}

pub fn duration(Seconds(seconds): Seconds) -> String {
    if seconds < 1.0 {
        format!("{:.1} ms", seconds * 1e3)
    } else {
        format!("{seconds:.2} s")
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", 100.0 * share)
}

pub fn gib(size: f64) -> String {
    format!("{size:.1} GiB")
}

pub fn rounded(count: f64) -> String {
    let units = [(1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")];
    let (scale, suffix) = units
        .into_iter()
        .find(|(scale, _)| count >= *scale)
        .unwrap_or((1.0, ""));
    format!("{:.1}{suffix}", count / scale)
}

pub fn title(setup: &Setup) -> String {
    printable(&format!(
        "{} on {} × {}",
        setup.model_name,
        setup.planner.job().devices,
        setup.cluster.name()
    ))
}

pub fn subtitle(planner: &Planner) -> String {
    let (model, job) = (planner.model(), planner.job());
    let active = model
        .architecture()
        .experts
        .map(|_| format!(" ({} active)", rounded(model.active_parameters().0 as f64)));
    format!(
        "{} parameters{}, {} sequences of {} tokens a step, {}, {} profile",
        rounded(model.parameters().0 as f64),
        active.unwrap_or_default(),
        job.global_batch,
        job.seq_len,
        job.precision,
        planner.profile().framework(),
    )
}

/// Numbered layouts as a header and rows. Columns that say nothing for any of them are left out.
pub fn ranking(layouts: &[Estimate]) -> (Vec<&'static str>, impl Iterator<Item = Vec<String>>) {
    type Cell = fn(&Estimate) -> String;
    let any = |matters: fn(&Estimate) -> bool| layouts.iter().any(matters);
    let columns: [(&str, bool, Cell); 16] = [
        ("tp", true, |e| e.layout.tp.to_string()),
        ("cp", true, |e| match e.layout.cp {
            1 => "1".to_owned(),
            cp => format!("{cp} {}", e.layout.cp_exchange),
        }),
        ("pp", true, |e| e.layout.pp.to_string()),
        ("vpp", true, |e| e.layout.vpp.to_string()),
        ("dp", true, |e| e.dp.to_string()),
        ("ep", any(|e| e.layout.ep > 1), |e| e.layout.ep.to_string()),
        (
            "etp",
            any(|e| e.layout.ep > 1 || e.layout.etp() != e.layout.tp),
            |e| e.layout.etp().to_string(),
        ),
        ("zero", true, |e| {
            match e.layout.shard_group.filter(|_| e.layout.zero != Zero::Off) {
                Some(ranks) => format!("{} over {ranks}", e.layout.zero),
                None => e.layout.zero.to_string(),
            }
        }),
        ("micro-batch", true, |e| e.layout.micro_batch.to_string()),
        ("recompute", true, |e| e.layout.recompute.to_string()),
        (
            "offload",
            any(|e| e.layout.offload != shardwright_cost_model::Offload::None),
            |e| e.layout.offload.to_string(),
        ),
        ("step", true, |e| duration(e.time.total())),
        ("MFU", true, |e| percent(e.mfu)),
        ("memory", true, |e| gib(e.memory.total().gib())),
        ("headroom", true, |e| gib(e.headroom_gib())),
        ("with", any(|e| features(&e.layout) != "-"), |e| {
            features(&e.layout)
        }),
    ];
    let shown: Vec<_> = columns.into_iter().filter(|column| column.1).collect();
    let header = std::iter::once("#").chain(shown.iter().map(|column| column.0));
    let header = header.collect();
    let row = move |(place, estimate): (usize, &Estimate)| {
        std::iter::once(place.to_string())
            .chain(shown.iter().map(|column| column.2(estimate)))
            .collect()
    };
    (header, (1..).zip(layouts).map(row))
}

/// What the same layout would take with Shardwright's collectives, if the job uses the vendor's.
pub fn cost_of_identical_bits(planner: &Planner, estimate: &Estimate) -> Option<String> {
    if planner.job().determinism.is_some() || estimate.dp * estimate.layout.cp == 1 {
        return None;
    }
    let deterministic = planner.with_determinism(Some(Determinism::default()));
    let time = deterministic.estimate(&estimate.layout).ok()?.time;
    let change = 100.0 * (time.total().0 / estimate.time.total().0 - 1.0);
    // Most of the exchange hides behind the backward pass, so the step alone can look unchanged.
    Some(format!(
        "With deterministic gradient sums (--deterministic): {} a step ({change:+.2}%), of which dp takes {} and not {}.",
        duration(time.total()),
        duration(time.dp),
        duration(estimate.time.dp)
    ))
}
