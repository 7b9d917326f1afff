//! Links are made inside the first call that names a peer, which blocks until that peer names us too.

use std::time::Duration;

use hccl_sys::HCCL_E_TIMEOUT;

use crate::progress::wait;
use crate::state::{LinkEnd, Locked, State};
use crate::status::{Outcome, require};
use crate::work::Seat;

/// The default of `HCCL_CONNECT_TIMEOUT`, which no caller's timeout extends.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(120);

pub fn link(
    mut state: Locked,
    seat: Seat,
    is_for_transfers: bool,
    mut peers: Vec<u32>,
) -> Outcome<Locked> {
    let end = |rank, peer| LinkEnd {
        group: seat.group,
        is_for_transfers,
        rank,
        peer,
    };
    peers.retain(|&peer| state.link_ends.insert(end(seat.rank, peer)));
    if peers.is_empty() {
        return Ok(state);
    }
    state.changed();
    let absences = state.absences;
    let is_linked = |state: &State| {
        peers
            .iter()
            .all(|&peer| state.link_ends.contains(&end(peer, seat.rank)))
    };
    let is_over = |state: &State| is_linked(state) || state.absences != absences;
    let state = wait(state, Some(CONNECT_TIMEOUT), HCCL_E_TIMEOUT, is_over)?;
    require(
        state.absences == absences,
        HCCL_E_TIMEOUT,
        "a peer came too late to make a link",
    )?;
    Ok(state)
}
