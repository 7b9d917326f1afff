//! Conversions to the other core crates, each behind a feature of that crate's name.

#[cfg(feature = "comm-groups")]
mod groups;
#[cfg(feature = "det-pipeline")]
pub(crate) mod schedules;
#[cfg(feature = "comm-groups")]
mod serving;
