//! `serving estimate`, `serving plan` and `serving calibrate`.

pub mod calibrate;
pub mod estimate;
pub mod figures;
pub mod plan;
pub mod setup;
