//! Start-up through a key-value store, which only has to tell the others where rank 0 listens.

use std::cell::Cell;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardwright_det_pipeline::Shape;

use super::meeting::{decode, encode};
use super::{JobName, Waiting, shared_memory};
use crate::launch::host::{Host, fresh_name};
use crate::options::POLL_INTERVAL;
use crate::protocol::Endpoint;
use crate::{Error, Options, Store};

const INVITATION_KEY: &str = "shardwright/job";
/// Why a rank cannot follow the invitation.
const OBJECTION_KEY: &str = "shardwright/objection";

#[derive(Serialize, Deserialize)]
struct Invitation {
    job: String,
    host: Host,
}

fn get(store: &dyn Store, key: &str) -> Result<Option<Vec<u8>>, Error> {
    store.get(key).map_err(Error::system("read from the store"))
}

fn set(store: &dyn Store, key: &str, value: &[u8]) -> Result<(), Error> {
    store
        .set(key, value)
        .map_err(Error::system("write to the store"))
}

fn check_objection(store: &dyn Store) -> Result<(), Error> {
    let objection = get(store, OBJECTION_KEY)?;
    objection.map_or(Ok(()), |why| {
        Err(Error::Setup(String::from_utf8_lossy(&why).into_owned()))
    })
}

fn await_invitation(store: &dyn Store, options: &Options) -> Result<Invitation, Error> {
    let mut deadline = options.deadline();
    loop {
        if let Some(bytes) = get(store, INVITATION_KEY)? {
            return decode(&bytes);
        }
        if deadline.has_passed()? {
            return Err(Error::timeout(0, options.timeout));
        }
        std::thread::sleep(
            (deadline.waited() / 4).clamp(Duration::from_micros(200), POLL_INTERVAL),
        );
    }
}

pub fn from_store(
    store: &dyn Store,
    rank: u32,
    ranks: u32,
    options: &Options,
) -> Result<Endpoint, Error> {
    let shape = Shape::new(1, ranks)?;
    let own_key = format!("shardwright/rank/{rank}");
    if get(store, &own_key)?.is_some() {
        return Err(Error::Setup(format!(
            "the store has the key {own_key:?} already: give each communicator a prefix of its own"
        )));
    }
    set(store, &own_key, b"taken")?;

    let here = Host::this_one();
    let invitation = match rank {
        0 => Invitation {
            job: fresh_name(),
            host: Host::this_one(),
        },
        _ => await_invitation(store, options)?,
    };
    if invitation.host.id != here.id {
        let why = format!(
            "rank 0 is on host {:?} and rank {rank} on host {:?}, or in another container: \
             shared memory needs all ranks on one",
            invitation.host.name, here.name
        );
        set(store, OBJECTION_KEY, why.as_bytes())?;
        return Err(Error::Setup(why));
    }
    let has_invited = Cell::new(false);
    let check = |waiting| match waiting {
        Waiting::ForOthers if has_invited.replace(true) => check_objection(store),
        Waiting::ForOthers => set(store, INVITATION_KEY, &encode(&invitation)),
        // Rank 0 listened before it invited us, so it has given up or died.
        Waiting::ForFirstRank(_) => check_objection(store).and(Err(Error::gone(0))),
    };
    let job = JobName {
        check: &check,
        ..JobName::unique(&invitation.job)
    };
    shared_memory(job, rank, shape, options)
}
