//! Tests of the public API.

#[cfg(all(feature = "comm-groups", feature = "det-pipeline"))]
mod bridges;
mod conformance;
mod known_pitfalls;
mod oracle;
mod plans;
mod refusals;
#[cfg(feature = "serde")]
mod serial;

use shardwright_reshard_math::{Layout, Mesh, Split};

fn layout(shape: &[u64], mesh: &[u32], splits: &[Split]) -> Layout {
    Layout::new(shape, Mesh::new(mesh).unwrap(), splits).unwrap()
}
