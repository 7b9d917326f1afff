//! A plan as one page, with no script and nothing to fetch.

mod breakdown;
mod placement;
mod timeline;
mod trade_off;

use std::fmt::Write;

use super::plan::Plan;
use super::report::{self, duration, gib, percent};

/// Thirteen colours, for the most parts that a breakdown has: computation is cool, communication
/// warm, waiting grey.
const COLOURS: [&str; 13] = [
    "#2f6fb5", "#62a8dc", "#4fb3a0", "#8d7cc9", "#6d7682", "#e0862f", "#e6bd3f", "#cf5a8c",
    "#a8704a", "#b9c0c9", "#d2493f", "#5c9e45", "#99a833",
];

fn escape(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('"', "&quot;")
}

fn legend<'a>(entries: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let entry = |(name, colour)| {
        format!(
            r#"<span><i style="background:{colour}"></i>{}</span>"#,
            escape(name)
        )
    };
    format!(
        r#"<p class="legend">{}</p>"#,
        entries.map(entry).collect::<String>()
    )
}

fn section(title: &str, remark: &str, body: &str) -> String {
    format!(
        "<section><h2>{title}</h2><p class=\"remark\">{}</p>{body}</section>\n",
        escape(remark)
    )
}

fn table(plan: &Plan) -> String {
    let cells = |tag: &str, cells: &mut dyn Iterator<Item = &str>| {
        format!(
            "<tr>{}</tr>",
            cells
                .map(|cell| format!("<{tag}>{}</{tag}>", escape(cell)))
                .collect::<String>()
        )
    };
    let (header, rows) = report::ranking(&plan.layouts);
    let body: String = rows
        .map(|row| cells("td", &mut row.iter().map(String::as_str)))
        .collect();
    let notes: String = plan
        .notes()
        .iter()
        .map(|note| format!("<li>{}</li>", escape(note)))
        .collect();
    format!(
        r#"<div class="scroll"><table>{}{body}</table></div><ul>{notes}</ul>"#,
        cells("th", &mut header.into_iter())
    )
}

pub fn render(plan: &Plan) -> anyhow::Result<String> {
    let (planner, best) = (&plan.setup.planner, &plan.layouts[0]);
    let (title, subtitle) = (
        escape(&report::title(&plan.setup)),
        escape(&report::subtitle(planner)),
    );
    let mut page = format!(
        "<!doctype html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\
         <title>{title}</title><style>\n{}</style></head>\n<body><h1>{title}</h1><p class=\"remark\">{subtitle}</p>\n",
        include_str!("style.css"),
    );
    let figures = [
        ("fastest layout", best.layout.to_string()),
        ("step", duration(best.time.total())),
        ("MFU", percent(best.mfu)),
        (
            "tokens a second",
            report::rounded(planner.tokens_per_second(best)),
        ),
        ("memory headroom", gib(best.headroom_gib())),
    ];
    let figures = figures
        .map(|(name, value)| format!("<div><dt>{name}</dt><dd>{}</dd></div>", escape(&value)));
    writeln!(page, "<dl>{}</dl>", figures.concat())?;
    page += &section(
        "Layouts",
        &format!("The fastest that fit, of {} searched.", plan.searched),
        &table(plan),
    );
    let charts = [
        breakdown::time(plan)?,
        breakdown::memory(plan)?,
        trade_off::chart(plan)?,
        placement::chart(plan)?,
    ];
    writeln!(page, "<div class=\"pairs\">{}</div>", charts.concat())?;
    page += &timeline::chart(plan)?;
    let flags = plan.shown_launches().map(|launch| {
        format!(
            "<p>{}</p><pre>{}</pre>",
            escape(&super::launch::heading(launch)),
            escape(&super::launch::lines(launch).join("\n"))
        )
    });
    page += &section(
        "Launching",
        "Add the flags for your model, data and optimizer.",
        &flags.collect::<String>(),
    );
    Ok(page + "</body></html>\n")
}
