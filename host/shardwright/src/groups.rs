//! `groups`: the groups as a table.

use std::io::{self, Write};

use shardwright_comm_groups::{CommunicatorId, Members, Plan};
use shardwright_commands::{GroupsReport, GroupsRequest};
use shardwright_config_io::CrossedLink;

use crate::output::{Answer, Output};

/// Groups shown for each name and link, unless all are asked for.
const FIRST_FEW: usize = 4;

/// One row of the table: some groups of one name that cross the same link.
struct Row {
    link: Option<CrossedLink>,
    count: usize,
    listed: Vec<Members<'static>>,
}

pub fn show(
    request: &GroupsRequest,
    report: &GroupsReport,
    out: &mut Output,
) -> io::Result<Answer> {
    let links = report.links();
    let cells = |name: &str, row: Row| {
        let mut ranks = Vec::from_iter(row.listed.iter().map(|group| format!("[{group}]")));
        ranks.extend((row.listed.len() < row.count).then(|| "…".to_owned()));
        let first = row.listed[0];
        let mut cells = vec![
            name.to_owned(),
            row.count.to_string(),
            first.size().to_string(),
        ];
        cells.push(owner(&report.plan, name, first));
        cells.extend(links.map(|_| {
            row.link
                .map_or_else(|| "none".to_owned(), |link| link.to_string())
        }));
        cells.push(ranks.join(" "));
        cells
    };
    let rows = report.groups().flat_map(|(name, groups)| {
        let each = groups.map(|group| Row {
            link: links.and_then(|links| links.crossed_by(group)),
            count: 1,
            listed: vec![group],
        });
        let rows: Box<dyn Iterator<Item = Row>> = if request.all {
            Box::new(each)
        } else {
            Box::new(join_by_link(each).into_iter())
        };
        rows.map(|row| cells(name, row))
    });
    out.report(report, |out| {
        let mut header = vec!["name", "groups", "size", "communicator", "link", "ranks"];
        header.retain(|&title| title != "link" || links.is_some());
        out.table(&header, rows)?;
        let (rank, memory) = report.buffers();
        writeln!(
            out,
            "\nCommunicators on rank {rank}: {}, with the world's. \
             Their buffers take {}, and would take {} without reuse.",
            memory.communicators, memory.with_reuse, memory.without_reuse
        )
    })?;
    Ok(Answer::Yes)
}

fn join_by_link(groups: impl Iterator<Item = Row>) -> Vec<Row> {
    let mut rows: Vec<Row> = Vec::new();
    for next in groups {
        match rows.iter_mut().find(|row| row.link == next.link) {
            Some(row) => {
                row.count += 1;
                row.listed.extend(next.listed);
                row.listed.truncate(FIRST_FEW);
            }
            None => rows.push(next),
        }
    }
    rows
}

/// Whose communicator serves a group: the first name that has the same one.
fn owner(plan: &Plan<'_>, name: &str, group: Members<'_>) -> String {
    let places = || plan.memberships(group.first());
    let own = places()
        .find(|place| place.family == name)
        .and_then(|place| place.communicator);
    match own {
        None => "none".into(),
        Some(CommunicatorId::WORLD) => "the world's".into(),
        _ => match places().find(|place| place.communicator == own) {
            Some(first) if first.family != name => format!("shares {}'s", first.family),
            _ => "its own".into(),
        },
    }
}
