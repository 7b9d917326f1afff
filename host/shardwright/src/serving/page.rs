//! A serving plan as one page, with throughput against latency.

use std::collections::BTreeSet;

use maud::{Markup, html};
use shardwright_commands::{Error, ServingPlanReport};
use shardwright_cost_model::serving::{Bound, ServingEstimate};

use super::words;
use crate::planning::page::parts::{
    Axis, BLUE, GREY, ORANGE, RED, SKY, document, legend, px, section, svg, table,
};
use crate::planning::words::{duration, rounded};

/// One deployment at one concurrency.
#[derive(Clone, Copy)]
struct Point {
    latency_ms: f64,
    throughput: f64,
    keeps_limits: bool,
}

/// One chart's measure of latency.
struct Latency {
    name: &'static str,
    of: fn(&ServingEstimate) -> Option<f64>,
    limit_ms: Option<f64>,
}

pub fn render(plan: &ServingPlanReport, best: &(ServingEstimate, Bound)) -> Result<String, Error> {
    let (estimate, space) = (&best.0, &plan.space);
    let mut figures = vec![("best deployment", estimate.deployment.to_string())];
    if let Some(pace) = estimate.pace {
        figures.push(("output tokens a second", rounded(pace.tokens_per_second)));
        figures.push(("TPOT", duration(pace.tpot)));
        figures.push(("TTFT", duration(pace.ttft)));
    }
    let mut all = Vec::new();
    plan.setup
        .planner
        .for_each_load(space, |estimate| all.push(*estimate))?;
    let latencies = [
        Latency {
            name: "time per token",
            of: |estimate| Some(estimate.pace?.tpot.0 * 1e3),
            limit_ms: space.max_tpot.map(|limit| limit.0 * 1e3),
        },
        Latency {
            name: "time to the first token",
            of: |estimate| Some(estimate.pace?.ttft.0 * 1e3),
            limit_ms: space.max_ttft.map(|limit| limit.0 * 1e3),
        },
    ];
    let (header, rows) = words::ranking(&plan.found.deployments);
    let searched = format!(
        "Those that serve the most, of {} searched.",
        plan.found.searched
    );
    let body = html! {
        (section("Deployments", &searched, html! {
            (table(&header, rows))
            ul { @for note in words::notes(plan, best) { li { (note) } } }
        }))
        div.pairs { @for latency in &latencies { (chart(plan, &all, latency)) } }
        (section("Launching", "MODEL is your checkpoint, and FIRST_HOST a worker's first host.", html! {
            @for (heading, lines) in words::launches(&plan.setup, &estimate.deployment, &plan.launches) {
                p { (heading) }
                pre { (lines.join("\n")) }
            }
        }))
    };
    Ok(document(
        &words::title(&plan.setup, space.devices),
        &words::plan_subtitle(plan),
        &figures,
        body,
    ))
}

fn chart(plan: &ServingPlanReport, all: &[ServingEstimate], latency: &Latency) -> Markup {
    let point = |estimate: &ServingEstimate| {
        let pace = estimate.pace?;
        Some(Point {
            latency_ms: (latency.of)(estimate).filter(|&ms| ms > 0.0)?,
            throughput: pace.tokens_per_second / f64::from(plan.space.devices),
            keeps_limits: plan.space.broken_limit(&pace).is_none(),
        })
    };
    let listed = plan.found.deployments.iter().map(|(estimate, _)| estimate);
    let mut points = Vec::from_iter(all.iter().chain(listed.clone()).filter_map(point));
    points.sort_by(|a, b| a.latency_ms.total_cmp(&b.latency_ms));
    let mut most = 0.0;
    let frontier = Vec::from_iter(points.iter().filter(|point| {
        let is_higher = point.throughput > most;
        most = point.throughput.max(most);
        is_higher
    }));
    let Some(last) = frontier.last() else {
        return html! {};
    };
    let widest = 2.0
        * last
            .latency_ms
            .max(latency.limit_ms.unwrap_or(0.0).min(100.0 * last.latency_ms));
    let x = Axis::covering(
        points
            .iter()
            .map(|point| point.latency_ms)
            .chain(latency.limit_ms),
        widest,
        [56.0, 534.0],
    );
    let y = Axis::covering(
        points
            .iter()
            .map(|point| point.throughput.max(most / 300.0)),
        most,
        [276.0, 6.0],
    );
    let at = |point: &Point| {
        [
            x.at(point.latency_ms),
            y.at(point.throughput.max(most / 300.0)),
        ]
    };
    // Deployments that land on the same spot share a dot, which keeps the page small.
    let dots = |keeps: bool| {
        let chosen = points.iter().filter(|point| point.keeps_limits == keeps);
        let spots =
            BTreeSet::from_iter(chosen.map(|point| at(point).map(|pixel| pixel as u32 / 3 * 3)));
        String::from_iter(spots.iter().map(|[x, y]| format!("M{x} {y}h0")))
    };
    let line = Vec::from_iter(frontier.iter().map(|point| at(point).map(px).join(" ")));
    let marked = Vec::from_iter(
        listed
            .take(50)
            .filter_map(|estimate| Some((estimate, point(estimate)?))),
    );
    let shapes = html! {
        @for tick in x.ticks() {
            path.grid d={ "M" (px(x.at(tick))) " 6V276" } {}
            text.middle x=(px(x.at(tick))) y="291" { (tick as f32) " ms" }
        }
        @for tick in y.ticks() {
            path.grid d={ "M56 " (px(y.at(tick))) "H534" } {}
            text.end x="51" y=(px(y.at(tick))) dy="4" { (tick as f32) }
        }
        @for (keeps, colour) in [(false, GREY), (true, SKY)] {
            path d=(dots(keeps)) stroke=(colour) stroke-width="3" stroke-linecap="round" opacity=".6" {}
        }
        path d={ "M" (line.join("L")) } fill="none" stroke=(BLUE) stroke-width="1.5" {}
        @if let Some(limit) = latency.limit_ms { path.limit d={ "M" (px(x.at(limit))) " 6V276" } {} }
        @for (index, (estimate, point)) in marked.iter().enumerate().rev() {
            @let [x, y] = at(point);
            @let (radius, colour) = if index == 0 { (5, RED) } else { (3, ORANGE) };
            circle cx=(px(x)) cy=(px(y)) r=(radius) fill=(colour) { title { (index + 1) ": " (estimate.deployment) } }
        }
    };
    let keys = [
        ("first", RED),
        ("others listed", ORANGE),
        ("keeps the limits", SKY),
        ("breaks one", GREY),
        ("frontier", BLUE),
    ];
    let title = format!("Throughput against {}", latency.name);
    let remark = "Output tokens a second for each device, from one client up. Points off the scale lie on its edge.";
    section(
        &title,
        remark,
        html! { (svg(&title, 540, 296, shapes)) (legend(keys)) },
    )
}
