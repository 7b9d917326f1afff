//! The reports of `plan`, `estimate`, `calibrate` and `clusters`, for people.

pub mod calibrate;
pub mod clusters;
pub mod estimate;
pub mod page;
pub mod plan;
pub mod words;
