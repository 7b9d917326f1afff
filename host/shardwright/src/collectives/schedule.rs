//! `schedule`: the steps as a table.

use std::io::{self, Write};

use shardwright_commands::{
    Listed, PlacedGroup, ScheduleReport, ScheduleRequest, Steps, describe_action, describe_shape,
};
use shardwright_det_pipeline::lowered::{self, Action, Transfer};
use shardwright_det_pipeline::schedule::{Operand, Publish, Step};
use shardwright_det_pipeline::{RankListing, fused};
use shardwright_topology::Bytes;

use crate::output::{Answer, Output, printable};

/// A longer table is of no use to a reader.
const MOST_ROWS: usize = 50_000;
/// A table of more steps shows one rank.
const MOST_STEPS_OF_ALL_RANKS: usize = 400;
const LONGEST_TREE: usize = 1000;

pub fn show(
    request: &ScheduleRequest,
    report: &ScheduleReport,
    out: &mut Output,
) -> io::Result<Answer> {
    out.report(report, |out| {
        match &report.steps {
            Steps::Lowered(listed) => describe(request, report.group.as_ref(), listed, out)?,
            Steps::Fused(listed) => describe(request, report.group.as_ref(), listed, out)?,
            Steps::Shared(listed) => describe(request, report.group.as_ref(), listed, out)?,
        }
        match &report.verdict {
            Some(Err(flaw)) => writeln!(out, "\nunsound: {flaw}"),
            Some(Ok(())) => writeln!(
                out,
                "\nverified: no deadlock, race or bad read, and every element is as promised"
            ),
            None => Ok(()),
        }
    })?;
    Ok(report.verdict.as_ref().is_none_or(Result::is_ok).into())
}

fn describe<S: Describe>(
    request: &ScheduleRequest,
    group: Option<&PlacedGroup>,
    listed: &Listed<S>,
    out: &mut Output,
) -> io::Result<()> {
    let mut shown = Vec::new();
    let mut steps = 0;
    for rank in listed.ranks() {
        steps += rank.stages.iter().map(Vec::len).sum::<usize>();
        shown.push(rank);
        if steps > MOST_STEPS_OF_ALL_RANKS {
            shown.truncate(1);
            break;
        }
    }
    let job = listed.head.job();
    let dtype = job.reduction().dtype();
    let shape = describe_shape(&job.shape());
    writeln!(
        out,
        "{} of {} {dtype} on {shape}",
        job.collective(),
        job.elements()
    )?;
    if let Some(PlacedGroup { name, members, .. }) = group {
        writeln!(
            out,
            "group: {}, of the job's ranks [{members}]",
            printable(name)
        )?;
    }
    if let Some(tree) = job.bracketing() {
        match write!(io::Cursor::new([0; LONGEST_TREE]), "{tree}") {
            Ok(()) => writeln!(out, "tree: {tree}")?,
            Err(_) => writeln!(out, "tree: too long for a table; --json has it")?,
        }
    }
    writeln!(
        out,
        "scratch: {} a rank\n",
        Bytes(listed.head.scratch_bytes)
    )?;
    table(out, &shown)?;
    let ranks = job.shape().ranks();
    if request.rank.is_none() && shown.len() < ranks as usize {
        writeln!(out, "\nThat is one rank of {ranks}; --rank shows another.")?;
    }
    Ok(())
}

trait Describe {
    /// The columns that `cells` fills.
    const HEADER: &[&str];

    /// One row, or one for each transfer.
    fn cells(&self) -> Vec<Vec<String>>;
}

fn table<S: Describe>(out: &mut Output, ranks: &[RankListing<S>]) -> io::Result<()> {
    let mut rows = Vec::new();
    for listed in ranks {
        for (stage, steps) in listed.stages.iter().enumerate() {
            if rows.len() > MOST_ROWS {
                rows.push(vec!["...".to_owned()]);
                break;
            }
            for (step, cells) in steps.iter().map(S::cells).enumerate() {
                let place = [listed.rank as usize, stage, step].map(|number| number.to_string());
                rows.extend(
                    cells
                        .into_iter()
                        .map(|cells| [place.to_vec(), cells].concat()),
                );
            }
        }
    }
    out.table(&[&["rank", "stage", "step"], S::HEADER].concat(), &rows)
}

impl Describe for lowered::Step<Vec<Transfer>> {
    const HEADER: &[&str] = &["stream", "after", "action", "regions"];

    fn cells(&self) -> Vec<Vec<String>> {
        let after: Vec<String> = self.after.iter().map(|stream| stream.to_string()).collect();
        let after = if after.is_empty() {
            "-".to_owned()
        } else {
            after.join(",")
        };
        let (verb, lines) = describe_action(&self.action);
        let row = |line| {
            vec![
                self.stream.to_string(),
                after.clone(),
                verb.to_owned(),
                line,
            ]
        };
        lines.into_iter().map(row).collect()
    }
}

impl Describe for fused::Step<Vec<Transfer>, Vec<Operand>> {
    const HEADER: &[&str] = &["action", "regions"];

    fn cells(&self) -> Vec<Vec<String>> {
        let (verb, lines) = match *self {
            Self::Exchange(ref transfers) => describe_action(&Action::Exchange(transfers.clone())),
            Self::Copy { source, target } => describe_action(&Action::Copy { source, target }),
            Self::Reduce {
                target,
                ref operands,
                finish,
            } => {
                let tree = tree(operands, |one| one.region.to_string());
                let verb = if finish { "finish" } else { "reduce" };
                (verb, vec![format!("{target} = {tree}")])
            }
        };
        let row = |line| vec![verb.to_owned(), line];
        lines.into_iter().map(row).collect()
    }
}

/// The operands with their brackets.
fn tree(operands: &[Operand], name: impl Fn(&Operand) -> String) -> String {
    let mut stack: Vec<String> = Vec::new();
    for operand in operands {
        let merge = |right, _| format!("({} + {right})", stack.pop().unwrap_or_default());
        let merged = (0..operand.merges).fold(name(operand), merge);
        stack.push(merged);
    }
    stack.join(" ")
}

impl Describe for Step<Vec<Operand>> {
    const HEADER: &[&str] = &["action", "regions, with @ before the rank that has one"];

    fn cells(&self) -> Vec<Vec<String>> {
        let (verb, line) = match self {
            Self::Reduce {
                target,
                operands,
                finish,
                publish,
            } => {
                let tree = tree(operands, |one| format!("{}@{}", one.region, one.rank));
                let also = match publish {
                    Some(Publish::Own(region)) => format!(" = {region}"),
                    Some(Publish::Neighbours(region)) => format!(" = {region}@neighbours"),
                    None => String::new(),
                };
                let verb = if *finish { "finish" } else { "reduce" };
                (verb, format!("{target}{also} = {tree}"))
            }
            Self::Copy {
                from,
                source,
                target,
            } => ("copy", format!("{target} = {source}@{from}")),
            Self::Send { to, source } => ("send", format!("{source} to rank {to}")),
            Self::Receive {
                from,
                source,
                target,
            } => ("receive", format!("{target} = {source}@{from}")),
        };
        vec![vec![verb.to_owned(), line]]
    }
}
