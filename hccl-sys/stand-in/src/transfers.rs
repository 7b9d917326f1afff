//! Sends and receives. A batch has one queue of each, and each queue serves one peer at a time.

use std::collections::{BTreeSet, VecDeque};
use std::ffi::c_void;

use hccl_sys::*;

use crate::collectives::{element, size};
use crate::links::link;
use crate::state::{Locked, State, Stream};
use crate::status::{Outcome, require};
use crate::work::{Item, Seat, Transfers, Work};

impl State {
    /// Receives run on a stream of their communicator, so they outlive a stream that is destroyed by force.
    pub fn orphan_receives(&mut self, destroyed: Stream) {
        for work in destroyed.queue {
            let Work::Transfers(mut transfers) = work else {
                continue;
            };
            transfers.sends.clear();
            let Some(&comm) = self.seats.get(&(transfers.seat.group, transfers.seat.rank)) else {
                continue;
            };
            self.comms.get_mut(&comm).unwrap().streams.insert(comm);
            // The communicator's own stream goes by its handle. The host never sees it finish.
            let stream = self.streams.entry(comm).or_insert_with(|| Stream {
                device: destroyed.device,
                ..Stream::default()
            });
            stream.accesses.extend(
                transfers
                    .accesses()
                    .into_iter()
                    .map(|access| (u64::MAX, access)),
            );
            stream.queue.push_back(Work::Transfers(transfers));
        }
    }

    fn checked_item(
        &mut self,
        given: &HcclSendRecvItem,
        seat: Seat,
        is_batch: bool,
    ) -> Outcome<Item> {
        let peer = given.remoteRank;
        require(!given.buf.is_null(), HCCL_E_PTR, "a buffer is null")?;
        require(
            peer < seat.ranks && [HCCL_SEND, HCCL_RECV].contains(&given.sendRecvType),
            HCCL_E_PARA,
            "a peer or direction is out of range",
        )?;
        require(
            is_batch || peer != seat.rank,
            HCCL_E_NOT_SUPPORT,
            "a rank cannot send to itself",
        )?;
        require(
            !is_batch || self.chip().can_batch(element(given.dataType)?),
            HCCL_E_NOT_SUPPORT,
            "this chip has no batches of this type",
        )?;
        let bytes = self.on_device(given.buf.addr(), size(given.count, given.dataType)?, 1)?;
        Ok(Item {
            peer,
            bytes,
            dtype: given.dataType.0,
            turn: 0,
        })
    }
}

/// Sorts items by their `distance`, of which each must have its own.
fn in_turn(mut items: Vec<Item>, distance: impl Fn(u32) -> u32) -> Outcome<VecDeque<Item>> {
    items.sort_by_key(|item| distance(item.peer));
    let is_unique = items.windows(2).all(|pair| pair[0].peer != pair[1].peer);
    require(
        is_unique,
        HCCL_E_PARA,
        "a batch has one send and one receive for each peer",
    )?;
    Ok(items
        .into_iter()
        .enumerate()
        .map(|(turn, item)| Item { turn, ..item })
        .collect())
}

fn enqueue(
    mut state: Locked,
    given: &[HcclSendRecvItem],
    is_batch: bool,
    comm: HcclComm,
    stream: aclrtStream,
) -> Outcome {
    if !is_batch && given[0].count == 0 {
        return Ok(());
    }
    let seat = state.seat(comm, stream)?;
    let (mut sends, mut receives) = (Vec::new(), Vec::new());
    for item in given {
        let queue = if item.sendRecvType == HCCL_SEND {
            &mut sends
        } else {
            &mut receives
        };
        queue.push(state.checked_item(item, seat, is_batch)?);
    }
    let has_self = |items: &[Item]| items.iter().any(|item| item.peer == seat.rank);
    require(
        has_self(&sends) == has_self(&receives),
        HCCL_E_PARA,
        "items to oneself must pair up",
    )?;
    let transfers = Transfers {
        seat,
        is_batch,
        is_lockstep: state.option("lockstep") || state.comm(comm)?.retries,
        sends: in_turn(sends, |peer| (seat.rank + seat.ranks - peer) % seat.ranks)?,
        receives: in_turn(receives, |peer| {
            (peer + seat.ranks - seat.rank) % seat.ranks
        })?,
    };
    let accesses = transfers.accesses();
    let clashes = (1..accesses.len()).any(|place| {
        accesses[..place]
            .iter()
            .any(|earlier| earlier.clashes_with(&accesses[place]))
    });
    require(
        !clashes,
        HCCL_E_PARA,
        "a batch receives into memory that it also uses",
    )?;
    let peers: BTreeSet<u32> = given.iter().map(|item| item.remoteRank).collect();
    let mut state = link(state, seat, true, peers.into_iter().collect())?;
    state.enqueue_on(comm, stream, Work::Transfers(transfers), accesses)
}

export! {
    fn HcclSend(
        state, buf: *mut c_void, count: u64, dataType: HcclDataType, to: u32, comm: HcclComm, stream: aclrtStream
    ) -> HcclResult {
        let item = HcclSendRecvItem { sendRecvType: HCCL_SEND, buf, count, dataType, remoteRank: to };
        enqueue(state, &[item], false, comm, stream)
    }
    fn HcclRecv(
        state, buf: *mut c_void, count: u64, dataType: HcclDataType, from: u32, comm: HcclComm, stream: aclrtStream
    ) -> HcclResult {
        let item = HcclSendRecvItem { sendRecvType: HCCL_RECV, buf, count, dataType, remoteRank: from };
        enqueue(state, &[item], false, comm, stream)
    }
    fn HcclBatchSendRecv(
        state, items: *mut HcclSendRecvItem, count: u32, comm: HcclComm, stream: aclrtStream
    ) -> HcclResult {
        if count == 0 {
            return Ok(());
        }
        require(!items.is_null(), HCCL_E_PTR, "the items are null")?;
        enqueue(state, std::slice::from_raw_parts(items, count as usize), true, comm, stream)
    }
}
