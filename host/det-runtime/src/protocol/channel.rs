//! What the channels of a network are for.

#[allow(dead_code, reason = "only a build with a network starts on one")]
pub const START_UP: u64 = 0;
pub const ENVELOPES: u64 = 1;
pub const BODIES: u64 = 2;
/// From here on, each is the id of a group, and carries its collectives.
pub const FIRST_GROUP: u64 = 3;
