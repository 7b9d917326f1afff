//! Tests that need the crate's insides: the loopback network, and mishaps in the middle of a stage.

mod in_a_stage;
mod over_loopback;
#[path = "../../tests/runtime/suite/mod.rs"]
mod suite;

use std::cell::Cell;

thread_local! {
    /// Runs once, when this thread has started work on its next stage.
    static BEFORE_STAGE: Cell<Option<Box<dyn FnOnce()>>> = const { Cell::new(None) };
}

pub fn before_stage() {
    BEFORE_STAGE.take().into_iter().for_each(|fault| fault());
}
