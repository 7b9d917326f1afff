//! The groups as JSON or as a table.

use std::io::{self, Write};

use serde::{Serialize, Serializer};
use serde_json::json;
use shardwright_comm_groups::{CommunicatorId, Family, Members, Meshes, Plan, Rank};

use super::links::{Link, Links};
use crate::output::Output;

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
        struct Lazy<I>(I);
        impl<I: Iterator<Item: Serialize> + Clone> Serialize for Lazy<I> {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_seq(self.0.clone())
            }
        }
        let Self(report, value) = self;
        serializer.collect_map(
            report
                .families()
                .map(|(name, family)| (name, Lazy(report.shown(family).map(value)))),
        )
    }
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
            links: self
                .links
                .as_ref()
                .map(|links| PerGroup(self, |members| links.crossed_by(members))),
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

    pub fn table(&self, out: &mut Output, all: bool) -> io::Result<()> {
        let mut rows = Vec::new();
        for (name, family) in self.families() {
            // For each link: its groups' number, and those to list.
            let mut by_link = Vec::<(_, u32, Vec<Members<'_>>)>::new();
            for group in self.shown(family) {
                let link = self
                    .links
                    .as_ref()
                    .and_then(|links| links.crossed_by(group));
                match by_link.iter_mut().find(|row| row.0 == link) {
                    Some((_, count, listed)) => {
                        *count += 1;
                        listed.extend((listed.len() < FIRST_FEW).then_some(group));
                    }
                    None => by_link.push((link, 1, vec![group])),
                }
                if all {
                    rows.extend(by_link.drain(..).map(|row| self.row(name, row)));
                }
            }
            rows.extend(by_link.into_iter().map(|row| self.row(name, row)));
        }
        let mut header = vec!["name", "groups", "size", "communicator", "link", "ranks"];
        header.retain(|&title| title != "link" || self.links.is_some());
        out.table(&header, &rows)?;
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

    fn row(
        &self,
        name: &str,
        (link, count, listed): (Option<Link>, u32, Vec<Members<'_>>),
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
