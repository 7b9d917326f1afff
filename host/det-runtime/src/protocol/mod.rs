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
mod channel;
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
