//! Tests of the readers.

mod deployments;
mod input;
mod our_formats;
mod rank_tables;
mod runs;
mod saved_layouts;

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(
    result: Result<T, impl std::borrow::Borrow<shardwright_config_io::Error>>,
    cause: &str,
) {
    let message = result
        .map_err(|error| error.borrow().to_string())
        .unwrap_err();
    assert!(message.contains(cause), "{message:?} should say {cause:?}");
}
