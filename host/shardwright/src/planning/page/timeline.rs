//! The passes of the best layout's pipeline.

use std::fmt::Write;

use shardwright_topology::Seconds;

use super::{COLOURS, Plan, duration, legend, section};

/// About as many passes each way as are worth drawing.
const MOST_PASSES: u32 = 512;

pub fn chart(plan: &Plan) -> anyhow::Result<String> {
    let best = &plan.layouts[0];
    let (pp, vpp) = (best.layout.pp, best.layout.vpp);
    let passes = plan.setup.planner.timeline(
        &best.layout,
        (MOST_PASSES / (pp * vpp)).clamp(1, (4 * pp).max(16)),
    )?;
    let stages = plan.setup.planner.stages(&best.layout)?;
    let end = passes.iter().map(|pass| pass.end.0).fold(0.0, f64::max);
    let (scale, lane) = (1080.0 / end, if pp > 16 { 12 } else { 20 });

    let mut svg = format!(
        r#"<svg viewBox="0 0 1140 {}" role="img" aria-label="Pipeline timeline">"#,
        pp * lane + 18
    );
    for stage in 0..pp {
        write!(
            svg,
            r#"<text x="52" y="{}" class="end">stage {stage}</text>"#,
            stage * lane + lane / 2 + 3
        )?;
    }
    for pass in &passes {
        let (x, width) = (
            58.0 + pass.start.0 * scale,
            (pass.end.0 - pass.start.0) * scale,
        );
        let (y, micro_batch, chunk) = (
            stages.stage_of_chunk(pass.chunk) * lane,
            pass.micro_batch,
            pass.chunk,
        );
        let (colour, direction) = if pass.backward {
            (COLOURS[5], "backward")
        } else {
            (COLOURS[0], "forward")
        };
        let (drawn, opacity) = (
            (width - 0.6).max(width / 2.0),
            1.0 - 0.5 * f64::from(chunk / pp) / f64::from(vpp),
        );
        write!(
            svg,
            r#"<rect x="{x:.1}" y="{y}" width="{drawn:.1}" height="{}" fill="{colour}" opacity="{opacity:.2}">"#,
            lane - 2
        )?;
        write!(
            svg,
            "<title>micro-batch {micro_batch}, chunk {chunk}, {direction}</title></rect>"
        )?;
        if width > 11.0 {
            write!(
                svg,
                r#"<text x="{:.1}" y="{}" class="inside">{micro_batch}</text>"#,
                x + width / 2.0,
                y + lane / 2 + 2
            )?;
        }
    }
    write!(
        svg,
        r#"<text x="58" y="{0}">0</text><text x="1138" y="{0}" class="end">{1}</text></svg>"#,
        pp * lane + 13,
        duration(Seconds(end))
    )?;

    let shown = passes.len() as u32 / (2 * pp * vpp);
    let count = if shown < best.micro_batches {
        format!("{shown} of its {}", best.micro_batches)
    } else {
        format!("its {shown}")
    };
    let shades = if best.layout.is_folded() {
        " The chunks that run back are paler. DualPipeV runs passes in pairs, which are drawn one after the other."
    } else if vpp > 1 {
        " Later chunks are paler."
    } else {
        ""
    };
    let body = svg + &legend([("forward", COLOURS[0]), ("backward", COLOURS[5])].into_iter());
    Ok(section(
        "Pipeline",
        &format!("The first layout, running {count} micro-batches. Gaps are the bubble.{shades}"),
        &body,
    ))
}
