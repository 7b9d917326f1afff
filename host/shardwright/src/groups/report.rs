//! The groups as JSON or as a table.

use std::io::{self, Write};

use serde::{Serialize, Serializer};
use serde_json::json;
use shardwright_comm_groups::{CommunicatorId, Family, Members, Meshes, Plan, Rank};
use shardwright_config_io::{CrossedLink, Links};

use crate::output::{Output, Streamed};

/// Groups shown for each name and link, unless all are asked for.
const FIRST_FEW: usize = 4;

pub struct Report<'a> {
    pub meshes: Meshes,
    pub plan: &'a Plan<'static>,
    pub links: Option<Links<'a>>,
    pub rank: Option<Rank>,
}

/// One value for each group shown, under each name. It is written as it is computed, since a job may have millions.
struct PerGroup<'r, F>(&'r Report<'r>, F);

impl<T: Serialize, F: Fn(Members<'static>) -> T> Serialize for PerGroup<'_, F> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(report, value) = self;
        serializer.collect_map(
            report
                .families()
                .map(|(name, family)| (name, Streamed(report.shown(family).map(value)))),
        )
    }
}

#[derive(Serialize)]
struct LinkJson {
    level: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    gb_per_s: Option<f64>,
}

impl From<CrossedLink> for LinkJson {
    fn from(link: CrossedLink) -> Self {
        Self {
            level: link.level(),
            gb_per_s: link.bandwidth().map(|rate| rate.gb_per_s()),
        }
    }
}

/// One row of the table: the groups of one name that cross the same link.
struct Row {
    link: Option<CrossedLink>,
    count: u32,
    listed: Vec<Members<'static>>,
}

impl Report<'_> {
    fn families(&self) -> impl Iterator<Item = (&str, &Family<'static>)> {
        self.plan
            .families()
            .skip(1)
            .map(|(name, family, _)| (name, family))
    }

    fn shown(
        &self,
        family: &Family<'static>,
    ) -> impl Iterator<Item = Members<'static>> + Clone + use<> {
        let own = self
            .rank
            .and_then(|rank| family.group_of(rank))
            .map(|(_, members)| members);
        own.into_iter()
            .chain(
                family
                    .groups()
                    .take(if self.rank.is_some() { 0 } else { usize::MAX }),
            )
    }

    /// The rank asked for, or else rank 0, which is in a group of each usual kind.
    fn device(&self) -> Rank {
        self.rank.unwrap_or_default()
    }

    pub fn json(&self, out: &mut Output) -> io::Result<()> {
        #[derive(Serialize)]
        struct Json<G, L> {
            #[serde(flatten)]
            summary: serde_json::Value,
            groups: G,
            #[serde(skip_serializing_if = "Option::is_none")]
            links: Option<L>,
        }
        let (degrees, memory) = (
            self.meshes.degrees(),
            self.plan.buffer_memory(self.device()),
        );
        out.json(&Json {
            summary: json!({
                "devices": self.meshes.world(),
                "axis_order": self.meshes.order(),
                "degrees": {
                    "tp": degrees.tp, "cp": degrees.cp, "dp": self.meshes.dp(), "pp": degrees.pp,
                    "ep": degrees.ep, "etp": degrees.etp, "edp": self.meshes.edp(),
                },
                "fingerprint": self.plan.fingerprint().to_string(),
                "buffers": {
                    "rank": self.device(),
                    "communicators": memory.communicators,
                    "bytes": memory.with_reuse,
                    "bytes_without_reuse": memory.without_reuse,
                },
            }),
            groups: PerGroup(self, |members| members),
            links: self.links.as_ref().map(|links| {
                PerGroup(self, |members| {
                    links.crossed_by(members).map(LinkJson::from)
                })
            }),
        })
    }

    /// Whose communicator serves a group: the first name that has the same one.
    fn owner(&self, name: &str, group: Members<'_>) -> String {
        let places = || self.plan.memberships(group.first());
        match places()
            .find(|place| place.family == name)
            .and_then(|place| place.communicator)
        {
            None => "none".into(),
            Some(CommunicatorId::WORLD) => "the world's".into(),
            id => match places()
                .find(|place| place.communicator == id)
                .filter(|first| first.family != name)
            {
                Some(first) => format!("shares {}'s", first.family),
                None => "its own".into(),
            },
        }
    }

    /// A row for each group, made as it is asked for.
    fn each_group(&self, family: &Family<'static>) -> impl Iterator<Item = Row> {
        self.shown(family).map(|group| Row {
            link: self.links.and_then(|links| links.crossed_by(group)),
            count: 1,
            listed: vec![group],
        })
    }

    /// A row for each link.
    fn each_link(&self, family: &Family<'static>) -> Vec<Row> {
        let mut rows: Vec<Row> = Vec::new();
        for next in self.each_group(family) {
            match rows.iter_mut().find(|row| row.link == next.link) {
                Some(row) if row.listed.len() == FIRST_FEW => row.count += 1,
                Some(row) => {
                    row.count += 1;
                    row.listed.extend(next.listed);
                }
                None => rows.push(next),
            }
        }
        rows
    }

    pub fn table(&self, out: &mut Output, all: bool) -> io::Result<()> {
        let rows = self.families().flat_map(|(name, family)| {
            let rows: Box<dyn Iterator<Item = Row>> = if all {
                Box::new(self.each_group(family))
            } else {
                Box::new(self.each_link(family).into_iter())
            };
            rows.map(|row| self.cells(name, row))
        });
        let mut header = vec!["name", "groups", "size", "communicator", "link", "ranks"];
        header.retain(|&title| title != "link" || self.links.is_some());
        out.table(&header, rows)?;
        let memory = self.plan.buffer_memory(self.device());
        writeln!(
            out,
            "\nCommunicators on rank {}: {}, with the world's. Their buffers take {}, and would take {} without reuse.",
            self.device(),
            memory.communicators,
            memory.with_reuse,
            memory.without_reuse
        )
    }

    fn cells(
        &self,
        name: &str,
        Row {
            link,
            count,
            listed,
        }: Row,
    ) -> Vec<String> {
        let mut ranks: Vec<_> = listed.iter().map(|group| format!("[{group}]")).collect();
        ranks.extend((listed.len() < count as usize).then(|| "…".to_owned()));
        let mut row = vec![
            name.to_owned(),
            count.to_string(),
            listed[0].size().to_string(),
            self.owner(name, listed[0]),
        ];
        row.extend(
            self.links
                .as_ref()
                .map(|_| link.map_or_else(|| "none".to_owned(), |link| link.to_string())),
        );
        row.push(ranks.join(" "));
        row
    }
}
