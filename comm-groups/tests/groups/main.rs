//! Vectors, field cases and properties.

mod conformance;
mod hsdp;
mod properties;
mod realize;
mod reuse_and_refusals;
mod serving;
#[cfg(feature = "serde")]
mod stored;

use shardwright_comm_groups::{Family, Members, Rank};

fn numbers(members: Members<'_>) -> Vec<u32> {
    members.ranks().map(|rank| rank.0).collect()
}

fn lists(family: &Family<'_>) -> Vec<Vec<u32>> {
    family.groups().map(numbers).collect()
}

/// Ranks that live as long as any plan.
fn ranks(numbers: &[u32]) -> &'static [Rank] {
    numbers.iter().copied().map(Rank).collect::<Vec<_>>().leak()
}

fn groups(lists: &[impl AsRef<[u32]>]) -> &'static [&'static [Rank]] {
    lists
        .iter()
        .map(|list| ranks(list.as_ref()))
        .collect::<Vec<_>>()
        .leak()
}
