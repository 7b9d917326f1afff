//! Where threads find the shared state of their subgroups.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use super::SharedState;
use crate::{Error, lock};

/// How far a member has come in making a subgroup.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Membership {
    Absent,
    /// It has asked for the subgroup, and may yet find that others have asked for something else.
    Asked,
    /// It has seen all members ask, or does not wait for them.
    Confirmed,
}

/// A subgroup that some members have yet to confirm.
pub struct Forming {
    pub state: SharedState,
    members: Box<[AtomicU8]>,
}

impl Forming {
    pub fn has_reached(&self, member: usize, stage: Membership) -> bool {
        self.members[member].load(SeqCst) >= stage as u8
    }
}

#[derive(Default)]
pub struct SubgroupRegistry(Mutex<HashMap<u64, Arc<Forming>>>);

impl SubgroupRegistry {
    /// The subgroup of this `id`, which the first member to ask creates.
    pub fn find(&self, id: u64, members: usize) -> Result<Arc<Forming>, Error> {
        Ok(match lock(&self.0).entry(id) {
            Entry::Occupied(entry) => entry.get().clone(),
            Entry::Vacant(entry) => {
                let forming = Forming {
                    state: SharedState::private(members)?,
                    members: (0..members).map(|_| AtomicU8::default()).collect(),
                };
                entry.insert(Arc::new(forming)).clone()
            }
        })
    }

    /// Records how far a member has come, and forgets the subgroup once all have confirmed it.
    pub fn advance(&self, id: u64, forming: &Forming, member: usize, stage: Membership) {
        forming.members[member].store(stage as u8, SeqCst);
        if (0..forming.members.len()).all(|other| forming.has_reached(other, Membership::Confirmed))
        {
            lock(&self.0).remove(&id);
        }
    }
}
