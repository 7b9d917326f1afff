//! `serving calibrate`: each constant, and the errors before and after.

use std::io::{self, Write};

use shardwright_commands::{ServingCalibrateReport, ServingCalibrateRequest};
use shardwright_cost_model::serving::ServingConstant;

use crate::output::{Answer, Output, printable};
use crate::planning::words::percent;

pub fn show(
    request: &ServingCalibrateRequest,
    report: &ServingCalibrateReport,
    out: &mut Output,
) -> io::Result<Answer> {
    out.report(report, |out| {
        let row = |&constant: &ServingConstant| {
            let [before, after] =
                [report.start, report.fitted.profile].map(|profile| format!("{:.2}", profile.get(constant)));
            vec![constant.to_string(), before, after, constant.meaning().to_owned()]
        };
        out.table(&["constant", "before", "after", "meaning"], ServingConstant::ALL.iter().map(row))?;
        writeln!(out)?;
        let (before, after) = (report.before, report.after);
        let errors = [
            ("time per token", before.tpot, after.tpot),
            ("time to the first token", before.ttft, after.ttft),
            ("throughput", before.throughput, after.throughput),
            ("cache size", before.cache_tokens, after.cache_tokens),
        ];
        let both = |errors: [f64; 2]| errors.map(percent).join(" / ");
        let rows = errors
            .into_iter()
            .filter_map(|(name, before, after)| Some(vec![name.to_owned(), both(before?), both(after?)]));
        let title = format!("median / 90th percentile error on these {} runs", report.runs);
        out.table(&[&title, "before", "after"], rows)?;
        let path = printable(&request.output.clone().unwrap_or_default().to_string_lossy());
        writeln!(out, "\nOther runs will fit less well than these. Wrote {path}; pass it to `serving` as --profile.")
    })?;
    Ok(Answer::Yes)
}
