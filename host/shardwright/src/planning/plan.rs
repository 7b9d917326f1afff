//! `plan`: the best layouts as a table, and as a page.

use std::io::{self, Write};
use std::path::PathBuf;

use shardwright_commands::{Caller, Error, PlanReport, PlanRequest, Severity, path_keyword};
use shardwright_cost_model::{Estimate, Offload};

use super::page;
use super::words::{self, gib};
use crate::output::{Answer, Output, printable};

/// A request for a plan, and for a page of it.
#[derive(clap::Args, serde::Deserialize)]
pub struct PlanWithPage {
    /// Also write the plan as one self-contained page
    #[arg(long, value_name = "FILE")]
    #[serde(default, deserialize_with = "path_keyword")]
    html: Option<PathBuf>,
    #[command(flatten)]
    #[serde(rename = "..plan")]
    plan: PlanRequest,
}

impl PlanWithPage {
    /// Plans, and writes the page if one is asked for.
    pub fn run(&self, caller: &dyn Caller) -> Result<PlanReport, Error> {
        check_page_is_not_output(self.html.as_ref(), self.plan.output.as_ref())?;
        let mut report = shardwright_commands::plan(&self.plan, caller)?;
        // The page must not replace the layout, under whatever name.
        report.setup.inputs.extend(self.plan.output.clone());
        match (&self.html, report.found.layouts.first()) {
            (Some(path), Some(best)) => {
                report
                    .setup
                    .write(path, &page::render(&report, best)?, caller)?
            }
            (Some(_), None) => {
                caller.say(Severity::Warning, "no page is written, since nothing fits")
            }
            (None, _) => {}
        }
        Ok(report)
    }
}

pub fn check_page_is_not_output(
    html: Option<&PathBuf>,
    output: Option<&PathBuf>,
) -> Result<(), Error> {
    match html.filter(|_| html == output) {
        Some(path) => Err(Error::Invalid(format!(
            "--output and --html are both {}",
            path.display()
        ))),
        None => Ok(()),
    }
}

pub fn show(request: &PlanWithPage, report: &PlanReport, out: &mut Output) -> io::Result<Answer> {
    out.report(report, |out| {
        writeln!(out, "{}", words::headline(&report.setup))?;
        if let Some(nearest) = &report.found.nearest_miss {
            return nothing_fits(report, nearest, out);
        }
        writeln!(
            out,
            "The fastest that fit, of {} layouts searched:\n",
            report.found.searched
        )?;
        let (header, rows) = words::ranking(&report.found.layouts);
        out.table(&header, rows)?;
        writeln!(
            out,
            "\n{}",
            words::notes(report, &report.found.layouts[0]).join("\n")
        )?;
        for (heading, lines) in words::launches(report) {
            writeln!(out, "\n{heading}")?;
            lines
                .iter()
                .try_for_each(|line| writeln!(out, "  {line}"))?;
        }
        if let Some(path) = &request.plan.output {
            let path = printable(&path.to_string_lossy());
            writeln!(
                out,
                "\nSaved the first layout as {path}; pass it as --layout."
            )?;
        }
        Ok(())
    })?;
    Ok(report.found.nearest_miss.is_none().into())
}

fn nothing_fits(report: &PlanReport, nearest: &Estimate, out: &mut Output) -> io::Result<()> {
    let searched = report.found.searched;
    let short = gib(report.misses_by_gib().unwrap_or_default());
    writeln!(
        out,
        "Nothing fits, of {searched} layouts searched. The nearest misses by {short}:"
    )?;
    let needed = gib(nearest.memory.total().gib());
    let allowed = gib((nearest.usable_memory.gib() - report.headroom().gib()).max(0.0));
    writeln!(
        out,
        "  {} needs {needed}, and {allowed} is usable.",
        nearest.layout
    )?;
    if report.space.margin && nearest.is_within_error() {
        let margin = gib(report.headroom().gib());
        let remedy = if nearest.fits() {
            "; --headroom 0 offers it"
        } else {
            ""
        };
        writeln!(
            out,
            "That is within the estimate's error, for which {margin} is kept free, so it may run{remedy}."
        )?;
    }
    let could_offload = report.space.offload == Some(Offload::None);
    let offload = if could_offload {
        ", or --allow-offload"
    } else {
        ""
    };
    writeln!(
        out,
        "Try more devices, shorter sequences, fewer pinned choices or --optimizer-state-bytes 8{offload}."
    )
}
