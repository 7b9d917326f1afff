//! Estimates in words and in rows, for the terminal and the page alike.

use serde_json::Value;
use shardwright_commands::{Caller, Error, PlanReport, Setup, Severity};
use shardwright_cost_model::{
    Determinism, Estimate, ExpertOverlap, GraphCapture, Launch, Layout, Offload, Planner, Zero,
};
use shardwright_topology::{Bytes, Seconds};

use crate::output::printable;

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
    let overlap = layout.expert_overlap;
    let features = [
        (layout.is_folded(), "dualpipev"),
        (layout.stage_layers.is_some(), "stages"),
        (layout.tp_overlap, "tp-overlap"),
        (overlap == ExpertOverlap::WithinLayer, "ep-overlap"),
        (overlap == ExpertOverlap::AcrossMicroBatches, "ep-across"),
        (layout.graph_capture != GraphCapture::None, "graphs"),
        (layout.reuse_fp32_param, "reuse"),
        (layout.loss_chunks > Some(1), "chunked-loss"),
    ];
    let used = Vec::from_iter(
        features
            .into_iter()
            .filter_map(|(is_on, name)| is_on.then_some(name)),
    );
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
    let (model, devices) = (&setup.model_name, setup.planner.job().devices);
    printable(&format!("{model} on {devices} × {}", setup.cluster.name()))
}

pub fn headline(setup: &Setup) -> String {
    format!("{}: {}", title(setup), subtitle(&setup.planner))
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
    let has_ep = any(|e| e.layout.ep > 1);
    let has_etp = has_ep || any(|e| e.layout.etp() != e.layout.tp);
    let has_offload = any(|e| e.layout.offload != Offload::None);
    let has_features = any(|e| features(&e.layout) != "-");
    // Each column has a title, whether it is shown, and its cell.
    let columns: [(&str, bool, Cell); 16] = [
        ("tp", true, |e| e.layout.tp.to_string()),
        ("cp", true, |e| match e.layout.cp {
            1 => "1".to_owned(),
            cp => format!("{cp} {}", e.layout.cp_exchange),
        }),
        ("pp", true, |e| e.layout.pp.to_string()),
        ("vpp", true, |e| e.layout.vpp.to_string()),
        ("dp", true, |e| e.dp.to_string()),
        ("ep", has_ep, |e| e.layout.ep.to_string()),
        ("etp", has_etp, |e| e.layout.etp().to_string()),
        ("zero", true, |e| {
            match e.layout.shard_group.filter(|_| e.layout.zero != Zero::Off) {
                Some(ranks) => format!("{} over {ranks}", e.layout.zero),
                None => e.layout.zero.to_string(),
            }
        }),
        ("micro-batch", true, |e| e.layout.micro_batch.to_string()),
        ("recompute", true, |e| e.layout.recompute.to_string()),
        ("offload", has_offload, |e| e.layout.offload.to_string()),
        ("step", true, |e| duration(e.time.total())),
        ("MFU", true, |e| percent(e.mfu)),
        ("memory", true, |e| gib(e.memory.total().gib())),
        ("headroom", true, |e| gib(e.headroom_gib())),
        ("with", has_features, |e| features(&e.layout)),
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
        "With deterministic gradient sums (--deterministic): {} a step ({change:+.2}%), \
         of which dp takes {} and not {}.",
        duration(time.total()),
        duration(time.dp),
        duration(estimate.time.dp)
    ))
}

/// Where no published run backs these estimates.
pub fn unmeasured(setup: &Setup, layouts: &[Estimate]) -> Option<String> {
    let features = printable(&setup.unmeasured(layouts).join(", "));
    (!features.is_empty())
        .then(|| format!("Little or no measurement backs these estimates for: {features}."))
}

/// What a reader should know before acting on a plan, a sentence each.
pub fn notes(plan: &PlanReport, best: &Estimate) -> Vec<String> {
    let planner = &plan.setup.planner;
    let thanks = thanks_to(planner, &best.layout, plan.headroom());
    let usable = gib(best.usable_memory.gib());
    let whole = planner.cluster().device().memory().gib();
    let notes = [
        thanks.map(|words| format!("The first layout fits {words}.")),
        (best.layout.stage_layers).map(|sizes| format!("The first layout's chunks have {sizes} layers.")),
        Some(format!("Headroom is what is left of the {usable} that tensors can use, of {whole:.0} GiB.")),
        plan.space.margin.then(|| {
            let margin = gib(plan.headroom().gib());
            format!("Every layout leaves {margin} for the estimate's error; --headroom sets another margin.")
        }),
        best.is_within_error().then(|| {
            "The first layout's headroom is within the estimate's error, so it may not fit.".to_owned()
        }),
        cost_of_identical_bits(planner, best),
        unmeasured(&plan.setup, &plan.found.layouts),
        plan.found.backed.map(|Estimate { layout, time, .. }| {
            format!(
                "No published recipe is like the first layout. The fastest that they back is {layout} ({}); \
                 --backed-only keeps to those.",
                duration(time.total())
            )
        }),
    ];
    notes.into_iter().flatten().collect()
}

/// For each trainer that runs on the cluster's kind of device: a heading, and the lines for a shell.
pub fn launches(plan: &PlanReport) -> impl Iterator<Item = (String, Vec<String>)> {
    let is_ascend =
        plan.setup.cluster.is_ascend() || plan.setup.planner.profile().framework().is_for_ascend();
    let launches = plan.found.launches.iter();
    launches
        .filter(move |launch| launch.trainer.framework().is_for_ascend() == is_ascend)
        .map(|launch| {
            (
                heading(launch),
                [
                    launch.shell_exports(),
                    launch.shell_lines(),
                    launch.recipe.clone(),
                ]
                .concat(),
            )
        })
}

fn heading(launch: &Launch) -> String {
    let release = launch.trainer.release();
    let (what, are) = match launch.recipe.is_empty() {
        true => ("Flags", "these are"),
        false => ("A recipe", "it is"),
    };
    match (&launch.obstacle, &launch.estimate) {
        (None, _) => format!("{what} for {release}:"),
        (Some(obstacle), None) => {
            format!("No flags for {release}: {obstacle}, and no other layout suits it.")
        }
        (Some(obstacle), Some(Estimate { layout, time, .. })) => {
            let step = duration(time.total());
            format!("{what} for {release}. As {obstacle},\n{are} for {layout} ({step}):")
        }
    }
}

/// The name and the estimate of a table's run. One that has no estimate gets a warning instead.
pub fn named_answer<'a, T>(
    id: &Value,
    answer: &'a Result<T, Error>,
    caller: &dyn Caller,
) -> Option<(String, &'a T)> {
    let name = id.as_str().map_or_else(|| id.to_string(), str::to_owned);
    if let Err(error) = answer {
        caller.say(
            Severity::Warning,
            format_args!("no estimate for {name}: {error}"),
        );
    }
    Some((name, answer.as_ref().ok()?))
}
