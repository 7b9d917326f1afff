//! Stacked bars of the best layouts' time and memory.

use std::fmt::{Error, Write};

use shardwright_topology::Seconds;

use super::{COLOURS, Plan, duration, gib, legend, section};

const MOST_BARS: usize = 12;

type Parts = Vec<(&'static str, f64)>;

fn bars(
    title: &str,
    rows: &[Parts],
    colours: &[&str],
    limit: Option<f64>,
    label: fn(f64) -> String,
) -> Result<String, Error> {
    let total = |parts: &Parts| parts.iter().map(|part| part.1).sum::<f64>();
    let scale = 450.0 / rows.iter().map(total).chain(limit).fold(0.0, f64::max);
    let height = 20 * rows.len();
    let mut svg = format!(r#"<svg viewBox="0 0 540 {height}" role="img" aria-label="{title}">"#);
    for (row, parts) in rows.iter().enumerate() {
        let (mut x, y) = (24.0, 20 * row + 2);
        write!(
            svg,
            r#"<text x="18" y="{}" class="end">{}</text>"#,
            y + 12,
            row + 1
        )?;
        for (&(name, value), colour) in parts.iter().zip(colours).filter(|(part, _)| part.1 > 0.0) {
            let (width, shown) = (value * scale, label(value));
            write!(
                svg,
                r#"<rect x="{x:.1}" y="{y}" width="{width:.1}" height="16" fill="{colour}"><title>{name}: {shown}</title></rect>"#
            )?;
            x += width;
        }
        write!(
            svg,
            r#"<text x="538" y="{}" class="end">{}</text>"#,
            y + 12,
            label(total(parts))
        )?;
    }
    if limit.is_some() {
        write!(svg, r#"<path class="limit" d="M474 0V{height}"/>"#)?;
    }
    let names = rows[0]
        .iter()
        .map(|part| part.0)
        .zip(colours.iter().copied())
        .enumerate();
    let used = names.filter(|(part, _)| rows.iter().any(|parts| parts[*part].1 > 0.0));
    Ok(svg + "</svg>" + &legend(used.map(|(_, entry)| entry)))
}

pub fn time(plan: &Plan) -> Result<String, Error> {
    let rows = plan
        .layouts
        .iter()
        .take(MOST_BARS)
        .map(|e| e.time.parts().map(|(name, part)| (name, part.0)).collect());
    let chart = bars(
        "Time",
        &rows.collect::<Vec<_>>(),
        &COLOURS,
        None,
        |seconds| duration(Seconds(seconds)),
    )?;
    Ok(section(
        "Time",
        "One step on the slowest stage, less hidden communication.",
        &chart,
    ))
}

pub fn memory(plan: &Plan) -> Result<String, Error> {
    let rows = plan.layouts.iter().take(MOST_BARS).map(|e| {
        e.memory
            .parts()
            .map(|(name, part)| (name, part.gib()))
            .collect()
    });
    let usable = plan.layouts[0].usable_memory.gib();
    let colours = [0, 1, 2, 5, 6, 3, 9].map(|index| COLOURS[index]);
    let chart = bars(
        "Memory",
        &rows.collect::<Vec<_>>(),
        &colours,
        Some(usable),
        gib,
    )?;
    Ok(section(
        "Memory",
        &format!(
            "The peak on the fullest stage. The dashed line is the {} usable.",
            gib(usable)
        ),
        &chart,
    ))
}
