//! Steps in words.

use shardwright_det_pipeline::Listing;
use shardwright_det_pipeline::lowered::{self, Action, Direction, Transfer};
use shardwright_det_pipeline::schedule::{Operand, Publish, Step};

use crate::output::Output;

/// A longer table is of no use to a reader.
const MOST_ROWS: usize = 50_000;

pub trait Describe {
    /// The columns that `cells` fills.
    const HEADER: &[&str];

    /// One row, or one for each transfer.
    fn cells(&self) -> Vec<Vec<String>>;
}

pub fn table<S: Describe>(out: &mut Output, listing: &Listing<S>) -> std::io::Result<()> {
    let mut rows = Vec::new();
    for listed in &listing.ranks {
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

/// The verb of an action, and a line for each thing that it does.
pub fn in_words(action: &Action<Vec<Transfer>>) -> (&'static str, Vec<String>) {
    match action {
        Action::Exchange(transfers) => {
            let line = |&Transfer {
                            direction,
                            peer,
                            region,
                        }: &Transfer| match direction {
                Direction::Send => format!("{region} to rank {peer}"),
                Direction::Receive => format!("{region} from rank {peer}"),
            };
            ("exchange", transfers.iter().map(line).collect())
        }
        Action::Copy { source, target } => ("copy", vec![format!("{target} = {source}")]),
        Action::Combine { source, target } => ("combine", vec![format!("{target} += {source}")]),
        Action::Convert { source, target } => ("convert", vec![format!("{target} = {source}")]),
        Action::Finish {
            source,
            target,
            divisor,
        } => {
            let division = divisor
                .map(|divisor| format!(" / {divisor}"))
                .unwrap_or_default();
            ("finish", vec![format!("{target} = {source}{division}")])
        }
    }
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
        let (verb, lines) = in_words(&self.action);
        lines
            .into_iter()
            .map(|line| {
                vec![
                    self.stream.to_string(),
                    after.clone(),
                    verb.to_owned(),
                    line,
                ]
            })
            .collect()
    }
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
                let mut stack: Vec<String> = Vec::new();
                for Operand {
                    rank,
                    region,
                    merges,
                } in operands
                {
                    let merged = (0..*merges).fold(format!("{region}@{rank}"), |right, _| {
                        format!("({} + {right})", stack.pop().unwrap_or_default())
                    });
                    stack.push(merged);
                }
                let also = match publish {
                    Some(Publish::Own(region)) => format!(" = {region}"),
                    Some(Publish::Neighbours(region)) => format!(" = {region}@neighbours"),
                    None => String::new(),
                };
                (
                    if *finish { "finish" } else { "reduce" },
                    format!("{target}{also} = {}", stack.join(" ")),
                )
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
