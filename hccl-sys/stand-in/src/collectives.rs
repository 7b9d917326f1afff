//! Queuing collectives.

use std::ffi::c_void;
use std::ops::Range;

use hccl_sys::*;
use shardwright_det_pipeline::{DType, Op, Reduction};

use crate::control::{Locked, Outcome, refuse, require};
use crate::links::link;
use crate::runtime::reads_and_writes;
use crate::state::{Access, State};
use crate::work::{Call, Pattern, Seat, Work};

pub fn element(dtype: HcclDataType) -> Outcome<DType> {
    use DType::*;
    let known = [I8, I16, I32, F16, F32, I64, U64, U8, U16, U32, F64, Bf16]
        .get(dtype.0 as usize)
        .copied();
    known.ok_or_else(|| refuse(HCCL_E_NOT_SUPPORT, "there is no such type"))
}

pub fn size(count: u64, dtype: HcclDataType) -> Outcome<usize> {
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
    pub fn seat(&mut self, comm: HcclComm, stream: aclrtStream) -> Outcome<Seat> {
        require(!stream.is_null(), HCCL_E_PTR, "the stream is null")?;
        let comm = self.comm(comm)?;
        comm.streams.insert(stream.addr());
        Ok(comm.seat)
    }

    pub fn enqueue_on(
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

    fn enqueue_all_to_all_v(
        &mut self,
        sides: [Side; 2],
        comm: HcclComm,
        stream: aclrtStream,
    ) -> Outcome {
        let seat = self.seat(comm, stream)?;
        let [sends, receives] = sides.map(|side| side.parts(self, seat.ranks));
        let (sends, receives) = (sends?, receives?);
        let stretch = |side: Side, parts: &[Range<usize>]| {
            side.base
                ..parts
                    .iter()
                    .map(|part| part.end)
                    .fold(side.base, usize::max)
        };
        let (sent, received) = (stretch(sides[0], &sends), stretch(sides[1], &receives));
        require(
            sent.end <= received.start || received.end <= sent.start,
            HCCL_E_PARA,
            "the two buffers overlap",
        )?;
        let reads = sends.iter().map(|send| Access {
            bytes: send.clone(),
            writes: false,
        });
        let accesses = reads
            .chain([Access {
                bytes: received.clone(),
                writes: true,
            }])
            .collect();
        self.enqueue_on(
            comm,
            stream,
            Work::AllToAllV {
                seat,
                sends,
                receives,
                span: received,
            },
            accesses,
        )
    }
}

/// The sending or the receiving arguments of `HcclAlltoAllV`.
#[derive(Clone, Copy)]
struct Side {
    base: usize,
    counts: *const u64,
    offsets: *const u64,
    dtype: HcclDataType,
}

impl Side {
    fn parts(self, state: &mut State, ranks: u32) -> Outcome<Vec<Range<usize>>> {
        require(
            !self.counts.is_null() && !self.offsets.is_null(),
            HCCL_E_PTR,
            "a list is null",
        )?;
        // SAFETY: the C caller passes lists with a number for each rank.
        let [counts, offsets] = [self.counts, self.offsets]
            .map(|list| unsafe { std::slice::from_raw_parts(list, ranks as usize) });
        let part = |(&count, &offset)| match size(count, self.dtype)? {
            0 => Ok(0..0),
            bytes => state.on_device(self.base + size(offset, self.dtype)?, bytes, 1),
        };
        counts.iter().zip(offsets).map(part).collect()
    }
}

/// The first collective of a communicator makes its links, and so waits for all its ranks.
fn linked(mut state: Locked, comm: HcclComm) -> Outcome<Locked> {
    let seat = state.comm(comm)?.seat;
    link(state, seat, false, (0..seat.ranks).collect())
}

type Buffer = *mut c_void;

export! {
    fn HcclAllReduce(state, from: Buffer, to: Buffer, count: u64, dtype: HcclDataType, op: HcclReduceOp, comm: HcclComm, stream: aclrtStream) -> HcclResult {
        linked(state, comm)?.enqueue_collective(reduction(dtype, op).map(Pattern::AllReduce), [from, to], count, dtype, comm, stream)
    }
    fn HcclReduce(
        state, from: Buffer, to: Buffer, count: u64, dtype: HcclDataType, op: HcclReduceOp, root: u32, comm: HcclComm, stream: aclrtStream
    ) -> HcclResult {
        linked(state, comm)?.enqueue_collective(reduction(dtype, op).map(|how| Pattern::Reduce(how, root)), [from, to], count, dtype, comm, stream)
    }
    fn HcclReduceScatter(state, from: Buffer, to: Buffer, count: u64, dtype: HcclDataType, op: HcclReduceOp, comm: HcclComm, stream: aclrtStream) -> HcclResult {
        linked(state, comm)?.enqueue_collective(reduction(dtype, op).map(Pattern::ReduceScatter), [from, to], count, dtype, comm, stream)
    }
    fn HcclAllGather(state, from: Buffer, to: Buffer, count: u64, dtype: HcclDataType, comm: HcclComm, stream: aclrtStream) -> HcclResult {
        linked(state, comm)?.enqueue_collective(Ok(Pattern::AllGather), [from, to], count, dtype, comm, stream)
    }
    fn HcclBroadcast(state, buffer: Buffer, count: u64, dtype: HcclDataType, root: u32, comm: HcclComm, stream: aclrtStream) -> HcclResult {
        linked(state, comm)?.enqueue_collective(Ok(Pattern::Broadcast(root)), [buffer, buffer], count, dtype, comm, stream)
    }
    fn HcclScatter(state, from: Buffer, to: Buffer, count: u64, dtype: HcclDataType, root: u32, comm: HcclComm, stream: aclrtStream) -> HcclResult {
        linked(state, comm)?.enqueue_collective(Ok(Pattern::Scatter(root)), [from, to], count, dtype, comm, stream)
    }
    fn HcclAlltoAll(
        state, from: *const c_void, count: u64, dtype: HcclDataType, to: *const c_void, their_count: u64, their_dtype: HcclDataType,
        comm: HcclComm, stream: aclrtStream
    ) -> HcclResult {
        require((count, dtype) == (their_count, their_dtype), HCCL_E_PARA, "the two counts or types differ")?;
        linked(state, comm)?.enqueue_collective(Ok(Pattern::AllToAll), [from, to], count, dtype, comm, stream)
    }
    fn HcclAlltoAllV(
        state, from: *const c_void, counts: *const c_void, offsets: *const c_void, dtype: HcclDataType, to: *const c_void,
        their_counts: *const c_void, their_offsets: *const c_void, their_dtype: HcclDataType, comm: HcclComm, stream: aclrtStream
    ) -> HcclResult {
        let sending = Side { base: from.addr(), counts: counts.cast(), offsets: offsets.cast(), dtype };
        let receiving = Side { base: to.addr(), counts: their_counts.cast(), offsets: their_offsets.cast(), dtype: their_dtype };
        linked(state, comm)?.enqueue_all_to_all_v([sending, receiving], comm, stream)
    }
    fn HcclBarrier(state, comm: HcclComm, stream: aclrtStream) -> HcclResult {
        let (seat, call) = (state.seat(comm, stream)?, Call { pattern: Pattern::AllGather, size: 0, dtype: 0 });
        linked(state, comm)?.enqueue_on(comm, stream, Work::Collective { seat, call, source: 0..0, target: 0..0 }, vec![])
    }
}
