//! `calibrate`: each constant, and the error before and after.

use std::io::{self, Write};

use shardwright_commands::{CalibrateReport, CalibrateRequest};
use shardwright_cost_model::Constant;

use super::words::percent;
use crate::output::{Answer, Output, printable};

pub fn show(
    request: &CalibrateRequest,
    report: &CalibrateReport,
    out: &mut Output,
) -> io::Result<Answer> {
    out.report(report, |out| {
        let row = |&constant: &Constant| {
            let [before, after] = [report.start, report.fitted]
                .map(|profile| format!("{:.2}", profile.get(constant)));
            vec![
                constant.to_string(),
                before,
                after,
                constant.meaning().to_owned(),
            ]
        };
        out.table(
            &["constant", "before", "after", "meaning"],
            Constant::ALL.iter().map(row),
        )?;
        writeln!(out)?;
        let (before, after) = (report.before, report.after);
        let errors = [
            (
                "step time, median error",
                before.time_median,
                after.time_median,
            ),
            (
                "step time, 90th percentile",
                before.time_p90,
                after.time_p90,
            ),
            (
                "peak memory, median error",
                before.memory_median,
                after.memory_median,
            ),
            (
                "fit judged rightly",
                before.judged_rightly,
                after.judged_rightly,
            ),
        ];
        let rows = errors.into_iter().filter_map(|(name, before, after)| {
            Some(vec![name.to_owned(), percent(before?), percent(after?)])
        });
        out.table(
            &[&format!("on these {} runs", report.runs), "before", "after"],
            rows,
        )?;
        let path = printable(&request.output.clone().unwrap_or_default().to_string_lossy());
        writeln!(
            out,
            "\nOther runs will fit less well than these. Wrote {path}; pass it as --profile."
        )
    })?;
    Ok(Answer::Yes)
}
