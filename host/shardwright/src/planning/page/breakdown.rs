//! Stacked bars of the best layouts' time and memory.

use maud::{Markup, html};
use shardwright_cost_model::Estimate;
use shardwright_topology::Seconds;

use super::parts::*;
use crate::planning::words::{duration, gib};

const MOST_BARS: usize = 12;
/// In the order of a step's parts: computation is cool, communication warm, waiting grey.
const TIME_COLOURS: [&str; 13] = [
    BLUE, SKY, TEAL, VIOLET, SLATE, ORANGE, YELLOW, PINK, BROWN, GREY, RED, GREEN, OLIVE,
];
const MEMORY_COLOURS: [&str; 7] = [BLUE, SKY, TEAL, ORANGE, YELLOW, VIOLET, GREY];

/// One layout's parts, each with its name.
type Bar = Vec<(&'static str, f64)>;

fn chart(
    title: &str,
    bars: &[Bar],
    colours: &[&str],
    limit: Option<f64>,
    label: fn(f64) -> String,
) -> Markup {
    let total = |parts: &[(&str, f64)]| parts.iter().fold(0.0, |sum, (_, value)| sum + value);
    let scale = 450.0
        / bars
            .iter()
            .map(|bar| total(bar))
            .chain(limit)
            .fold(0.0, f64::max);
    let height = 20 * bars.len() as u32;
    let shapes = html! {
        @for (row, bar) in bars.iter().enumerate() {
            @let y = 20 * row + 2;
            text.end x="18" y=(y + 12) { (row + 1) }
            @for (place, &(name, value)) in bar.iter().enumerate().filter(|(_, (_, value))| *value > 0.0) {
                @let x = 24.0 + total(&bar[..place]) * scale;
                rect x=(px(x)) y=(y) width=(px(value * scale)) height="16" fill=(colours[place]) {
                    title { (name) ": " (label(value)) }
                }
            }
            text.end x="538" y=(y + 12) { (label(total(bar))) }
        }
        @if limit.is_some() { path.limit d={ "M474 0V" (height) } {} }
    };
    let used = (0..colours.len()).filter(|&place| bars.iter().any(|bar| bar[place].1 > 0.0));
    html! { (svg(title, 540, height, shapes)) (legend(used.map(|place| (bars[0][place].0, colours[place])))) }
}

pub fn time(layouts: &[Estimate]) -> Markup {
    let bar = |estimate: &Estimate| {
        estimate
            .time
            .parts()
            .map(|(name, part)| (name, part.0))
            .collect()
    };
    let bars = Vec::from_iter(layouts.iter().take(MOST_BARS).map(bar));
    let remark = "One step on the slowest stage, less hidden communication.";
    let label = |seconds| duration(Seconds(seconds));
    section(
        "Time",
        remark,
        chart("Time", &bars, &TIME_COLOURS, None, label),
    )
}

pub fn memory(layouts: &[Estimate], usable_gib: f64) -> Markup {
    let bar = |estimate: &Estimate| {
        estimate
            .memory
            .parts()
            .map(|(name, part)| (name, part.gib()))
            .collect()
    };
    let bars = Vec::from_iter(layouts.iter().take(MOST_BARS).map(bar));
    let remark = format!(
        "The peak on the fullest stage. The dashed line is the {} usable.",
        gib(usable_gib)
    );
    section(
        "Memory",
        &remark,
        chart("Memory", &bars, &MEMORY_COLOURS, Some(usable_gib), gib),
    )
}
