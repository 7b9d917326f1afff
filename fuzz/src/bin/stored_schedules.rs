//! The verifier gives a verdict on any schedule that can be read.
#![no_main]

use shardwright_det_pipeline::{FusedListing, LoweredListing, ScheduleListing};
use shardwright_fuzz::shown;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(listing) = serde_json::from_slice::<LoweredListing>(bytes) {
        shown(listing.timeline(|_, _, _| 1.0, |_| 1.0));
    }
    if let Ok(listing) = serde_json::from_slice::<FusedListing>(bytes) {
        shown(listing.verify());
    }
    if let Ok(listing) = serde_json::from_slice::<ScheduleListing>(bytes) {
        shown(listing.verify());
    }
});
