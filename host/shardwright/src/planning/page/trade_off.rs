//! Every layout's time against its memory.

use std::collections::BTreeSet;

use maud::{Markup, html};
use shardwright_commands::PlanReport;
use shardwright_cost_model::Estimate;

use super::parts::{Axis, BLUE, GREY, ORANGE, RED, SKY, legend, px, section, svg};

/// A layout's memory in GiB, and its step in seconds.
fn point(estimate: &Estimate) -> (f64, f64) {
    (estimate.memory.total().gib(), estimate.time.total().0)
}

pub fn chart(plan: &PlanReport, best: &Estimate) -> Markup {
    let mut points = Vec::new();
    plan.setup
        .planner
        .for_each_layout(&plan.space, |estimate| points.push(point(estimate)));
    points.sort_by(|a, b| a.0.total_cmp(&b.0).then(a.1.total_cmp(&b.1)));
    let usable = best.usable_memory.gib();
    let memories = points.iter().map(|&(memory, _)| memory).chain([usable]);
    let x = Axis::covering(memories, 8.0 * usable, [56.0, 534.0]);
    let times = points.iter().map(|&(_, time)| time);
    let y = Axis::covering(times, 10.0 * best.time.total().0, [276.0, 6.0]);

    // Layouts that land on the same spot share a dot, which keeps the page small.
    let dots = |fits: bool| {
        let chosen = points
            .iter()
            .filter(|&&(memory, _)| (memory <= usable) == fits);
        let spots = chosen
            .map(|&(memory, time)| [x.at(memory), y.at(time)].map(|pixel| pixel as u32 / 2 * 2));
        String::from_iter(
            BTreeSet::from_iter(spots)
                .iter()
                .map(|[x, y]| format!("M{x} {y}h0")),
        )
    };
    let mut frontier = String::new();
    let mut fastest = f64::MAX;
    for &(memory, time) in &points {
        if time < fastest {
            let (x, y) = (x.at(memory), y.at(time));
            frontier += &if frontier.is_empty() {
                format!("M{x:.1} {y:.1}")
            } else {
                format!("H{x:.1}V{y:.1}")
            };
            fastest = time;
        }
    }
    let shapes = html! {
        @for tick in x.ticks() {
            path.grid d={ "M" (px(x.at(tick))) " 6V276" } {}
            text.middle x=(px(x.at(tick))) y="291" { (tick as f32) " GiB" }
        }
        @for tick in y.ticks() {
            path.grid d={ "M56 " (px(y.at(tick))) "H534" } {}
            text.end x="51" y=(px(y.at(tick))) dy="4" { (tick as f32) " s" }
        }
        @for (fits, colour) in [(false, GREY), (true, SKY)] {
            path d=(dots(fits)) stroke=(colour) stroke-width="3" stroke-linecap="round" opacity=".8" {}
        }
        path d=(frontier) fill="none" stroke=(BLUE) stroke-width="1.5" {}
        path.limit d={ "M" (px(x.at(usable))) " 6V276" } {}
        @for (index, estimate) in plan.found.layouts.iter().enumerate().take(50).rev() {
            @let (memory, time) = point(estimate);
            @let (radius, colour) = if index == 0 { (5, RED) } else { (3, ORANGE) };
            circle cx=(px(x.at(memory))) cy=(px(y.at(time))) r=(radius) fill=(colour) {
                title { (index + 1) ": " (estimate.layout) }
            }
        }
    };
    let keys = [
        ("first", RED),
        ("others listed", ORANGE),
        ("fits", SKY),
        ("does not fit", GREY),
        ("fastest for its memory", BLUE),
    ];
    let remark = format!(
        "All {} layouts. Those off the scale lie on its edge.",
        points.len()
    );
    let body = html! { (svg("Step time against memory", 540, 296, shapes)) (legend(keys)) };
    section("Time against memory", &remark, body)
}
