//! Syncs among threads, judged against whole tensors that only the tests hold.

mod boxes;
mod failures;
mod moving;
mod support;
