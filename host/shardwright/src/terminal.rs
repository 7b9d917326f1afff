//! Remarks and progress on standard error.

use std::io::Write;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use shardwright_commands::{Caller, Remark, Severity};

use crate::output::printable;

pub struct Terminal;

impl Caller for Terminal {
    fn remark(&self, remark: Remark) {
        let kind = match remark.severity {
            Severity::Note => "note",
            Severity::Warning => "warning",
        };
        // A closed standard error must not stop the work.
        let _ = writeln!(std::io::stderr(), "{kind}: {}", printable(&remark.text));
    }

    /// The bar is drawn only if standard error is a terminal.
    fn progress(&self, total_bytes: u64) -> Box<dyn Fn(u64) + Sync + '_> {
        let template = "{wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";
        let style = ProgressStyle::with_template(template).expect("a valid template");
        let bar = ProgressBar::new(total_bytes)
            .with_style(style)
            .with_finish(ProgressFinish::AndClear);
        Box::new(move |bytes| bar.inc(bytes))
    }
}
