//! Joining views along their rows.

use crate::view::{Mismatch, View};

/// One below another, unless any is a mismatch.
pub(crate) fn concat(
    parts: impl Iterator<Item = Result<View, Mismatch>>,
) -> Result<View, Mismatch> {
    View::concat(&parts.collect::<Result<Vec<_>, _>>()?)
}

/// For each of so many equal groups in turn, that group's rows of each part.
pub(crate) fn interleave(parts: &[View], groups: u64) -> Result<View, Mismatch> {
    let of_group = |group| parts.iter().map(move |part| part.part(0, group, groups));
    concat((0..groups).flat_map(of_group))
}
