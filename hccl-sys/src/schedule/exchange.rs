//! Queues the calls that an exchange becomes. All data moves as bytes, which every chip takes.

use std::ffi::c_void;

use shardwright_det_pipeline::Shape;
use shardwright_det_pipeline::lowered::{Direction, Transfer};
use shardwright_det_pipeline::queueing::{Call, CallKind, Team};

use super::buffer::Span;
use super::stream::Queue;
use super::{Buffers, Communicator, Error};
use crate::abi::*;

const BYTES: HcclDataType = HCCL_DATA_TYPE_INT8;

/// One direction of an all-to-all: where its data starts, and each member's size and offset.
struct Side {
    base: *mut c_void,
    sizes: Vec<u64>,
    offsets: Vec<u64>,
}

impl Side {
    fn new(
        direction: Direction,
        call: &Call,
        rank: u32,
        members: &[u32],
        buffers: &Buffers<'_>,
    ) -> Self {
        let transfers = call
            .transfers
            .iter()
            .filter(|transfer| transfer.direction == direction);
        let own = call.own_block.map(|own| match direction {
            Direction::Send => (rank, own.source),
            Direction::Receive => (rank, own.target),
        });
        let regions = transfers
            .map(|transfer| (transfer.peer, transfer.region))
            .chain(own);
        let located = regions.map(|(peer, region)| (peer, buffers.locate(region)));
        let base = located
            .clone()
            .map(|(_, span)| span.start)
            .min()
            .expect("a team of several");
        let mut side = Self {
            base,
            sizes: vec![0; members.len()],
            offsets: vec![0; members.len()],
        };
        for (peer, Span { start, size }) in located {
            let place = members.binary_search(&peer).expect("a member");
            side.sizes[place] = size as u64;
            side.offsets[place] = (start.addr() - base.addr()) as u64;
        }
        side
    }
}

impl Communicator {
    /// Queues one batch of transfers, each with its peer, unless there is none. `queue` holds their memory.
    pub(super) fn queue_batch(
        &self,
        transfers: impl Iterator<Item = (Direction, u32, Span)>,
        queue: &Queue,
    ) -> Result<(), Error> {
        let item = |(direction, peer, span): (_, _, Span)| HcclSendRecvItem {
            sendRecvType: match direction {
                Direction::Send => HCCL_SEND,
                Direction::Receive => HCCL_RECV,
            },
            buf: span.start,
            count: span.size as u64,
            dataType: BYTES,
            remoteRank: peer,
        };
        let mut items: Vec<_> = transfers.map(item).collect();
        if items.is_empty() {
            return Ok(());
        }
        let library = queue.device.library();
        let lane = queue.lane_for_peers();
        let (list, count) = (items.as_mut_ptr(), items.len() as u32);
        // SAFETY: each item lies within a held buffer, and the list is read before the call returns.
        unsafe { call!(library, HcclBatchSendRecv(list, count, self.as_raw(), lane)) }
    }

    /// `queue` holds the buffers, this communicator and its teams.
    pub(super) fn queue_call(
        &self,
        call: &Call,
        shape: &Shape<'_>,
        buffers: &Buffers<'_>,
        queue: &Queue,
    ) -> Result<(), Error> {
        let library = queue.device.library();
        let lane = queue.lane_for_peers();
        let sides = |team: Team| {
            let members = team.members(shape, self.rank());
            [Direction::Send, Direction::Receive]
                .map(|direction| Side::new(direction, call, self.rank(), &members, buffers))
        };
        match call.kind {
            CallKind::Batch => {
                let locate = |end: &Transfer| (end.direction, end.peer, buffers.locate(end.region));
                self.queue_batch(call.transfers.iter().map(locate), queue)
            }
            CallKind::AllToAll(team) => {
                let [from, to] = sides(team);
                let comm = self.team(shape, team).as_raw();
                let list = |numbers: &[u64]| numbers.as_ptr().cast();
                // SAFETY: each size and offset describes a region of a held buffer, and the lists, which
                // have one number for each member, are read before the call returns.
                unsafe {
                    call!(
                        library,
                        HcclAlltoAllV(
                            from.base,
                            list(&from.sizes),
                            list(&from.offsets),
                            BYTES,
                            to.base,
                            list(&to.sizes),
                            list(&to.offsets),
                            BYTES,
                            comm,
                            lane
                        )
                    )
                }
            }
            CallKind::AllGather(team) => {
                let [from, to] = sides(team);
                let comm = self.team(shape, team).as_raw();
                let size = from.sizes.iter().copied().max().unwrap_or(0);
                // SAFETY: the members' regions of this size follow each other in a held buffer, ours among them.
                unsafe {
                    call!(
                        library,
                        HcclAllGather(from.base, from.base.min(to.base), size, BYTES, comm, lane)
                    )
                }
            }
        }
    }
}
