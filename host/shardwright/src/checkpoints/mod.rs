//! What `reshard`, `inspect` and `diff` print.

pub mod diff;
pub mod inspect;
pub mod reshard;
mod words;
