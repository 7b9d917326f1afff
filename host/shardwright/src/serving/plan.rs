//! `serving plan`: the best deployments as a table, and as a page.

use std::io::{self, Write};
use std::path::PathBuf;

use shardwright_commands::{
    Caller, Error, ServingPlanReport, ServingPlanRequest, Severity, path_keyword, serving_plan,
};

use super::{page, words};
use crate::output::{Answer, Output, printable};
use crate::planning::plan::check_page_is_not_output;
use crate::planning::words::duration;

/// A request for a serving plan, and for a page of it.
#[derive(clap::Args, serde::Deserialize)]
pub struct ServingPlanWithPage {
    /// Also write the plan as one self-contained page
    #[arg(long, value_name = "FILE")]
    #[serde(default, deserialize_with = "path_keyword")]
    html: Option<PathBuf>,
    #[command(flatten)]
    #[serde(rename = "..plan")]
    plan: ServingPlanRequest,
}

impl ServingPlanWithPage {
    /// Plans, and writes the page if one is asked for.
    pub fn run(&self, caller: &dyn Caller) -> Result<ServingPlanReport, Error> {
        check_page_is_not_output(self.html.as_ref(), self.plan.output.as_ref())?;
        let mut report = serving_plan(&self.plan, caller)?;
        // The page must not replace the deployment, under whatever name.
        report.setup.inputs.extend(self.plan.output.clone());
        match (&self.html, report.found.deployments.first()) {
            (Some(path), Some(best)) => {
                report
                    .setup
                    .write(path, &page::render(&report, best)?, caller)?
            }
            (Some(_), None) => caller.say(
                Severity::Warning,
                "no page is written, since no deployment was found",
            ),
            (None, _) => {}
        }
        Ok(report)
    }
}

pub fn show(
    request: &ServingPlanWithPage,
    report: &ServingPlanReport,
    out: &mut Output,
) -> io::Result<Answer> {
    out.report(report, |out| {
        writeln!(
            out,
            "{}: {}",
            words::title(&report.setup, report.space.devices),
            words::plan_subtitle(report)
        )?;
        let Some(best) = report.found.deployments.first() else {
            return nothing_found(report, out);
        };
        writeln!(
            out,
            "Those that serve the most, of {} deployments searched:\n",
            report.found.searched
        )?;
        let (header, rows) = words::ranking(&report.found.deployments);
        out.table(&header, rows)?;
        writeln!(out, "\n{}", words::notes(report, best).join("\n"))?;
        write_blocks(
            &words::launches(&report.setup, &best.0.deployment, &report.launches),
            out,
        )?;
        if let Some(path) = &request.plan.output {
            let path = printable(&path.to_string_lossy());
            writeln!(
                out,
                "\nSaved the first deployment as {path}; pass it as --layout."
            )?;
        }
        Ok(())
    })?;
    Ok((!report.found.deployments.is_empty()).into())
}

pub fn write_blocks(blocks: &[(String, Vec<String>)], out: &mut Output) -> io::Result<()> {
    for (heading, lines) in blocks {
        writeln!(out, "\n{heading}")?;
        lines
            .iter()
            .try_for_each(|line| writeln!(out, "  {line}"))?;
    }
    Ok(())
}

fn nothing_found(report: &ServingPlanReport, out: &mut Output) -> io::Result<()> {
    if let Some(rejection) = report.found.too_large {
        writeln!(
            out,
            "Nothing fits with a margin for the estimate's error. In the nearest worker, {rejection}."
        )?;
        return writeln!(
            out,
            "Try more devices, a narrower --weight-dtype or --kv-dtype, or fewer pinned choices."
        );
    }
    let Some((nearest, bound)) = &report.found.nearest_miss else {
        return Ok(());
    };
    let searched = report.found.searched;
    writeln!(
        out,
        "None of {searched} deployments keeps the limits. The nearest breaks {}:",
        bound.description()
    )?;
    let times = nearest.pace.map(|pace| {
        format!(
            "TPOT {} and TTFT {}",
            duration(pace.tpot),
            duration(pace.ttft)
        )
    });
    writeln!(
        out,
        "  {} has {}.",
        nearest.deployment,
        times.unwrap_or_default()
    )
}
