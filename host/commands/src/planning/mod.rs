//! `plan`, `estimate`, `calibrate` and `clusters`.

pub mod calibrate;
pub mod clusters;
pub mod estimate;
pub mod figures;
pub mod plan;
pub mod runs;
pub mod setup;
