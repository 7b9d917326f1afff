//! Start-up through a key-value store: rank 0 hears where everyone runs, and names the job.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardwright_det_pipeline::Shape;

use super::{JobName, shared_memory};
use crate::launch::host::{Host, fresh_name};
use crate::options::{Deadline, NAP};
use crate::protocol::Endpoint;
use crate::{Error, Options, Store};

const DECISION_KEY: &str = "shardwright/job";
/// Rank 0 knows who is missing, so the others wait this much longer for it to say so.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct Presence {
    ranks: u32,
    host: Host,
}

#[derive(Serialize, Deserialize)]
enum Decision {
    Start { job: String },
    Late(u32),
    Refused(String),
}

fn presence_key(rank: u32) -> String {
    format!("shardwright/rank/{rank}")
}

fn put(store: &dyn Store, key: &str, value: &impl Serialize) -> Result<(), Error> {
    let bytes = postcard::to_extend(value, Vec::new()).expect("a vector takes any value");
    store
        .set(key, &bytes)
        .map_err(Error::system("write to the store"))
}

/// `None` if the key is not set by the deadline.
fn await_key<T: for<'de> Deserialize<'de>>(
    store: &dyn Store,
    key: &str,
    deadline: &mut Deadline,
) -> Result<Option<T>, Error> {
    loop {
        if let Some(bytes) = store
            .get(key)
            .map_err(Error::system("read from the store"))?
        {
            let foreign = |_| {
                Error::Setup(format!(
                    "the store's key {key:?} was not written by this version"
                ))
            };
            return postcard::from_bytes(&bytes).map(Some).map_err(foreign);
        }
        if deadline.has_passed()? {
            return Ok(None);
        }
        std::thread::sleep((deadline.waited() / 4).clamp(Duration::from_micros(200), NAP));
    }
}

fn decide(store: &dyn Store, own: &Presence, deadline: &mut Deadline) -> Result<Decision, Error> {
    for rank in 1..own.ranks {
        let Some(other) = await_key::<Presence>(store, &presence_key(rank), deadline)? else {
            return Ok(Decision::Late(rank));
        };
        if other.ranks != own.ranks {
            let (first, second) = (own.ranks, other.ranks);
            return Ok(Decision::Refused(format!(
                "rank 0 is one of {first} ranks, and rank {rank} of {second}"
            )));
        }
        if other.host.id != own.host.id {
            return Ok(Decision::Refused(format!(
                "rank 0 is on host {:?} and rank {rank} on host {:?}, or in another container: shared memory needs all ranks on one",
                own.host.name, other.host.name
            )));
        }
    }
    Ok(Decision::Start { job: fresh_name() })
}

pub fn from_store(
    store: &dyn Store,
    rank: u32,
    ranks: u32,
    options: &Options,
) -> Result<Endpoint, Error> {
    let shape = Shape::new(1, ranks)?;
    if rank >= ranks {
        return Err(Error::Setup(format!(
            "there is no rank {rank} in a job of {ranks}"
        )));
    }
    let own_key = presence_key(rank);
    if store
        .get(&own_key)
        .map_err(Error::system("read from the store"))?
        .is_some()
    {
        return Err(Error::Setup(format!(
            "the store has the key {own_key:?} already: give each communicator a prefix of its own"
        )));
    }
    let own = Presence {
        ranks,
        host: Host::this_one(),
    };
    put(store, &own_key, &own)?;
    let decision = if rank == 0 {
        let decision = decide(store, &own, &mut options.deadline())?;
        put(store, DECISION_KEY, &decision)?;
        decision
    } else {
        let mut deadline = options.with_timeout(options.timeout + GRACE).deadline();
        await_key(store, DECISION_KEY, &mut deadline)?.unwrap_or(Decision::Late(0))
    };
    match decision {
        Decision::Start { job } => shared_memory(JobName::unique(&job), rank, shape, options),
        Decision::Late(rank) => Err(Error::Timeout {
            rank,
            timeout: options.timeout,
            note: String::new(),
        }),
        Decision::Refused(why) => Err(Error::Setup(why)),
    }
}
