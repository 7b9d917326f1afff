//! What ranks say to each other, written once for threads, processes and any network.
//!
//! | Module | Job |
//! |---|---|
//! | `call`, `agreement`, `verdict`, `relay` | describing a collective call, and learning that all mean the same one |
//! | `messages` | matching sends with receives, and finding calls that wait for each other |
//! | `watch`, `fault` | deadlines, dead ranks, and naming the rank that is at fault |
//! | `startup`, `subgroup` | making a [`Group`] |
//!
//! A rank has one [`World`] for all its groups. Packets between ranks use *world ranks*, the
//! numbers in the job's first communicator; everything that a caller sees uses ranks in the group.

mod agreement;
mod call;
mod exchange;
mod fault;
mod group;
mod links;
pub mod messages;
mod relay;
pub mod startup;
mod subgroup;
mod verdict;
mod watch;
mod world;

pub use agreement::{Agreed, Endpoint, Negotiation};
pub use call::{ANY_RANK, Call, Description, Kind, RankCall, Route};

pub use fault::Fault;
pub use group::{Group, Roster};
pub use relay::doubling_of_one_byte;
use world::World;

/// What the channels of a network are for.
mod channel {
    #[allow(dead_code, reason = "only a build with a network starts on one")]
    pub const START_UP: u64 = 0;
    pub const ENVELOPES: u64 = 1;
    pub const BODIES: u64 = 2;
    /// From here on, each is the id of a group, and carries its collectives.
    pub const FIRST_GROUP: u64 = 3;
}
