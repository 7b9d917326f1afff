//! `schedule`, `sum` and `bench`.

pub mod bench;
pub mod group;
pub mod launcher;
pub mod listing;
pub mod options;
pub mod schedule;
pub mod sum;
pub mod trace;
mod workload;
