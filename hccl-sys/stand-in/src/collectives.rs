//! Queuing collectives and transfers.

use std::collections::BTreeSet;
use std::ffi::c_void;

use hccl_sys::*;
use shardwright_det_pipeline::{DType, Op, Reduction};

use crate::control::{Outcome, refuse, require};
use crate::runtime::reads_and_writes;
use crate::state::{Access, State};
use crate::work::{Call, Item, Pattern, Seat, Work};

fn element(dtype: HcclDataType) -> Outcome<DType> {
    use DType::*;
    let known = [I8, I16, I32, F16, F32, I64, U64, U8, U16, U32, F64, Bf16]
        .get(dtype.0 as usize)
        .copied();
    known.ok_or_else(|| refuse(HCCL_E_NOT_SUPPORT, "there is no such type"))
}

fn size(count: u64, dtype: HcclDataType) -> Outcome<usize> {
    require(count < 1 << 35, HCCL_E_PARA, "the count is too large")?;
    Ok((count * element(dtype)?.size()) as usize)
}

/// Products are not imitated.
fn reduction(dtype: HcclDataType, op: HcclReduceOp) -> Outcome<Reduction> {
    let op = [Some(Op::Sum), None, Some(Op::Max), Some(Op::Min)]
        .get(op.0 as usize)
        .copied()
        .flatten();
    let op = op
        .filter(|_| matches!(dtype.0, 0..=5 | 11))
        .ok_or_else(|| refuse(HCCL_E_NOT_SUPPORT, "there is no such reduction"))?;
    Ok(Reduction::new(element(dtype)?, op).unwrap())
}

impl State {
    fn seat(&mut self, comm: HcclComm, stream: aclrtStream) -> Outcome<Seat> {
        require(!stream.is_null(), HCCL_E_PTR, "the stream is null")?;
        let comm = self.comm(comm)?;
        comm.streams.insert(stream.addr());
        Ok(comm.seat)
    }

    fn enqueue_on(
        &mut self,
        comm: HcclComm,
        stream: aclrtStream,
        work: Work,
        mut accesses: Vec<Access>,
    ) -> Outcome {
        accesses.push(Access {
            bytes: comm.addr()..comm.addr() + 1,
            writes: true,
        });
        self.enqueue(stream.addr(), work, accesses)
    }

    fn enqueue_collective(
        &mut self,
        pattern: Outcome<Pattern>,
        buffers: [*const c_void; 2],
        count: u64,
        dtype: HcclDataType,
        comm: HcclComm,
        stream: aclrtStream,
    ) -> Outcome {
        if count == 0 {
            return Ok(());
        }
        let (seat, size, pattern) = (self.seat(comm, stream)?, size(count, dtype)?, pattern?);
        let (all, alignment) = (size * seat.ranks as usize, element(dtype)?.size() as usize);
        let at_root = |root, size| {
            require(root < seat.ranks, HCCL_E_PARA, "the root is out of range")
                .map(|()| usize::from(root == seat.rank) * size)
        };
        let (sizes, alignment) = match pattern {
            Pattern::AllReduce(_) => ([size, size], alignment),
            Pattern::Reduce(_, root) => ([size, at_root(root, size)?], alignment),
            Pattern::ReduceScatter(_) => ([all, size], alignment),
            Pattern::AllGather => ([size, all], 1),
            Pattern::Broadcast(root) => ([at_root(root, size)?, size], 1),
            Pattern::Scatter(root) => ([at_root(root, all)?, size], 1),
            Pattern::AllToAll => ([all, all], 1),
        };
        let [source, target] = [0, 1].map(|end| match sizes[end] {
            0 => Ok(0..0),
            _ if buffers[end].is_null() => Err(refuse(HCCL_E_PTR, "a buffer is null")),
            size => self.on_device(buffers[end].addr(), size, alignment),
        });
        let (source, target, call) = (
            source?,
            target?,
            Call {
                pattern,
                size,
                dtype: dtype.0,
            },
        );
        let accesses = reads_and_writes(&source, &target);
        self.enqueue_on(
            comm,
            stream,
            Work::Collective {
                seat,
                call,
                source,
                target,
            },
            accesses,
        )
    }

    fn enqueue_transfers(
        &mut self,
        given: &[HcclSendRecvItem],
        is_batch: bool,
        comm: HcclComm,
        stream: aclrtStream,
    ) -> Outcome {
        if !is_batch && given[0].count == 0 {
            return Ok(());
        }
        let (seat, mut items, mut ends) = (
            self.seat(comm, stream)?,
            Vec::<Item>::new(),
            BTreeSet::new(),
        );
        for item in given {
            let (sends, peer) = (item.sendRecvType == HCCL_SEND, item.remoteRank);
            require(!item.buf.is_null(), HCCL_E_PTR, "a buffer is null")?;
            require(
                peer < seat.ranks && (sends || item.sendRecvType == HCCL_RECV),
                HCCL_E_PARA,
                "a peer or direction is out of range",
            )?;
            require(
                is_batch || peer != seat.rank,
                HCCL_E_NOT_SUPPORT,
                "a rank cannot send to itself",
            )?;
            require(
                ends.insert((sends, peer)),
                HCCL_E_PARA,
                "a batch has one send and one receive for each peer",
            )?;
            let bytes = self.on_device(item.buf.addr(), size(item.count, item.dataType)?, 1)?;
            let clashes = |other: &Item| {
                !(sends && other.sends)
                    && other.bytes.start < bytes.end
                    && bytes.start < other.bytes.end
            };
            require(
                !items.iter().any(clashes),
                HCCL_E_PARA,
                "a batch receives into memory that it also uses",
            )?;
            items.push(Item {
                sends,
                peer,
                bytes,
                dtype: item.dataType.0,
            });
        }
        require(
            ends.contains(&(true, seat.rank)) == ends.contains(&(false, seat.rank)),
            HCCL_E_PARA,
            "items to oneself must pair up",
        )?;
        let accesses = items
            .iter()
            .map(|item| Access {
                bytes: item.bytes.clone(),
                writes: !item.sends,
            })
            .collect();
        self.enqueue_on(
            comm,
            stream,
            Work::Transfers {
                seat,
                is_batch,
                items,
            },
            accesses,
        )
    }
}

type Buffer = *mut c_void;

export! {
    fn HcclAllReduce(state, from: Buffer, to: Buffer, count: u64, dtype: HcclDataType, op: HcclReduceOp, comm: HcclComm, stream: aclrtStream) -> HcclResult {
        state.enqueue_collective(reduction(dtype, op).map(Pattern::AllReduce), [from, to], count, dtype, comm, stream)
    }
    fn HcclReduce(
        state, from: Buffer, to: Buffer, count: u64, dtype: HcclDataType, op: HcclReduceOp, root: u32, comm: HcclComm, stream: aclrtStream
    ) -> HcclResult {
        state.enqueue_collective(reduction(dtype, op).map(|how| Pattern::Reduce(how, root)), [from, to], count, dtype, comm, stream)
    }
    fn HcclReduceScatter(state, from: Buffer, to: Buffer, count: u64, dtype: HcclDataType, op: HcclReduceOp, comm: HcclComm, stream: aclrtStream) -> HcclResult {
        state.enqueue_collective(reduction(dtype, op).map(Pattern::ReduceScatter), [from, to], count, dtype, comm, stream)
    }
    fn HcclAllGather(state, from: Buffer, to: Buffer, count: u64, dtype: HcclDataType, comm: HcclComm, stream: aclrtStream) -> HcclResult {
        state.enqueue_collective(Ok(Pattern::AllGather), [from, to], count, dtype, comm, stream)
    }
    fn HcclBroadcast(state, buffer: Buffer, count: u64, dtype: HcclDataType, root: u32, comm: HcclComm, stream: aclrtStream) -> HcclResult {
        state.enqueue_collective(Ok(Pattern::Broadcast(root)), [buffer, buffer], count, dtype, comm, stream)
    }
    fn HcclScatter(state, from: Buffer, to: Buffer, count: u64, dtype: HcclDataType, root: u32, comm: HcclComm, stream: aclrtStream) -> HcclResult {
        state.enqueue_collective(Ok(Pattern::Scatter(root)), [from, to], count, dtype, comm, stream)
    }
    fn HcclAlltoAll(
        state, from: *const c_void, count: u64, dtype: HcclDataType, to: *const c_void, their_count: u64, their_dtype: HcclDataType,
        comm: HcclComm, stream: aclrtStream
    ) -> HcclResult {
        require((count, dtype) == (their_count, their_dtype), HCCL_E_PARA, "the two counts or types differ")?;
        state.enqueue_collective(Ok(Pattern::AllToAll), [from, to], count, dtype, comm, stream)
    }
    fn HcclBarrier(state, comm: HcclComm, stream: aclrtStream) -> HcclResult {
        let (seat, call) = (state.seat(comm, stream)?, Call { pattern: Pattern::AllGather, size: 0, dtype: 0 });
        state.enqueue_on(comm, stream, Work::Collective { seat, call, source: 0..0, target: 0..0 }, vec![])
    }
    fn HcclSend(state, buf: Buffer, count: u64, dataType: HcclDataType, remoteRank: u32, comm: HcclComm, stream: aclrtStream) -> HcclResult {
        state.enqueue_transfers(&[HcclSendRecvItem { sendRecvType: HCCL_SEND, buf, count, dataType, remoteRank }], false, comm, stream)
    }
    fn HcclRecv(state, buf: Buffer, count: u64, dataType: HcclDataType, remoteRank: u32, comm: HcclComm, stream: aclrtStream) -> HcclResult {
        state.enqueue_transfers(&[HcclSendRecvItem { sendRecvType: HCCL_RECV, buf, count, dataType, remoteRank }], false, comm, stream)
    }
    fn HcclBatchSendRecv(state, items: *mut HcclSendRecvItem, count: u32, comm: HcclComm, stream: aclrtStream) -> HcclResult {
        if count == 0 {
            return Ok(());
        }
        require(!items.is_null(), HCCL_E_PTR, "the items are null")?;
        state.enqueue_transfers(std::slice::from_raw_parts(items, count as usize), true, comm, stream)
    }
}
