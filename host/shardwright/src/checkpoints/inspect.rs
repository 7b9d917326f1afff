//! `inspect`: a row for each tensor.

use std::io::{self, Write};

use shardwright_commands::{InspectReport, InspectRequest};

use super::words::{counted, size};
use crate::output::{Answer, Output, printable};

pub fn show(
    request: &InspectRequest,
    report: &InspectReport,
    out: &mut Output,
) -> io::Result<Answer> {
    out.report(report, |out| {
        let rows = report.tensors.iter().map(|(name, tensor)| {
            let shape = format!("{:?}", tensor.shape);
            let cells = [
                name.clone(),
                tensor.dtype.to_string(),
                shape,
                size(tensor.bytes),
            ];
            Vec::from_iter(cells.into_iter().chain(tensor.sha256.clone()))
        });
        let mut header = vec!["tensor", "dtype", "shape", "size"];
        header.extend(request.sha256.then_some("sha256"));
        out.table(&header, rows)?;
        let tensors = counted(report.tensors.len(), "tensor");
        let bytes = size(report.bytes);
        writeln!(out, "\n{tensors}, {bytes}, stored as {}", report.format)?;
        if let Some(name) = report.entries.first() {
            let others = counted(report.entries.len(), "other value");
            writeln!(out, "{others}, such as {}", printable(name))?;
        }
        Ok(())
    })?;
    Ok(Answer::Yes)
}
