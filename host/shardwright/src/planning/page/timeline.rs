//! The passes of the best layout's pipeline.

use maud::{Markup, html};
use shardwright_commands::Error;
use shardwright_cost_model::{Estimate, Layout, Planner};
use shardwright_topology::Seconds;

use super::parts::{BLUE, ORANGE, legend, px, section, svg};
use crate::planning::words::duration;

/// About as many passes each way as are worth drawing.
const MOST_PASSES: u32 = 512;
const FORWARD: (&str, &str) = ("forward", BLUE);
const BACKWARD: (&str, &str) = ("backward", ORANGE);

pub fn chart(planner: &Planner, best: &Estimate) -> Result<Markup, Error> {
    let Layout { pp, vpp, .. } = best.layout;
    let most_micro_batches = (MOST_PASSES / (pp * vpp)).clamp(1, (4 * pp).max(16));
    let passes = planner.timeline(&best.layout, most_micro_batches)?;
    let stages = planner.stages(&best.layout)?;
    let end = passes.iter().map(|pass| pass.end.0).fold(0.0, f64::max);
    let scale = 1080.0 / end;
    let lane = if pp > 16 { 12 } else { 20 };
    let shapes = html! {
        @for stage in 0..pp { text.end x="52" y=(stage * lane + lane / 2 + 3) { "stage " (stage) } }
        @for pass in &passes {
            @let (x, y) = (58.0 + pass.start.0 * scale, stages.stage_of_chunk(pass.chunk) * lane);
            @let width = (pass.end.0 - pass.start.0) * scale;
            @let without_gap = px((width - 0.6).max(width / 2.0));
            @let (direction, colour) = if pass.backward { BACKWARD } else { FORWARD };
            @let opacity = format!("{:.2}", 1.0 - 0.5 * f64::from(pass.chunk / pp) / f64::from(vpp));
            rect x=(px(x)) y=(y) width=(without_gap) height=(lane - 2) fill=(colour) opacity=(opacity) {
                title { "micro-batch " (pass.micro_batch) ", chunk " (pass.chunk) ", " (direction) }
            }
            @if width > 11.0 { text.inside x=(px(x + width / 2.0)) y=(y + lane / 2 + 2) { (pass.micro_batch) } }
        }
        text x="58" y=(pp * lane + 13) { "0" }
        text.end x="1138" y=(pp * lane + 13) { (duration(Seconds(end))) }
    };

    let count = match passes.len() as u32 / (2 * pp * vpp) {
        shown if shown < best.micro_batches => format!("{shown} of its {}", best.micro_batches),
        all => format!("its {all}"),
    };
    let shades = if best.layout.is_folded() {
        " The chunks that run back are paler. DualPipeV runs passes in pairs, which are drawn one after the other."
    } else if vpp > 1 {
        " Later chunks are paler."
    } else {
        ""
    };
    let remark =
        format!("The first layout, running {count} micro-batches. Gaps are the bubble.{shades}");
    let body = html! { (svg("Pipeline timeline", 1140, pp * lane + 18, shapes)) (legend([FORWARD, BACKWARD])) };
    Ok(section("Pipeline", &remark, body))
}
