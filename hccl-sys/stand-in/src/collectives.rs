//! Queuing collectives.

use std::ffi::c_void;
use std::ops::Range;

use hccl_sys::*;
use shardwright_det_pipeline::{DType, Op, Reduction};

use crate::links::link;
use crate::state::{Locked, State};
use crate::status::{Outcome, refuse, require};
use crate::work::{Access, Call, Pattern, Seat, Work};

/// The types are listed in the order of their numbers.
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
    use DType::*;
    let dtype = element(dtype)?;
    let op = match op {
        _ if !matches!(dtype, I8 | I16 | I32 | I64 | F16 | Bf16 | F32) => None,
        HCCL_REDUCE_SUM => Some(Op::Sum),
        HCCL_REDUCE_MAX => Some(Op::Max),
        HCCL_REDUCE_MIN => Some(Op::Min),
        _ => None,
    };
    let op = op.ok_or_else(|| refuse(HCCL_E_NOT_SUPPORT, "there is no such reduction"))?;
    Ok(Reduction::new(dtype, op).unwrap())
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
        accesses.push(Access::writing(&(comm.addr()..comm.addr() + 1)));
        self.enqueue(stream.addr(), work, accesses)
    }

    fn enqueue_collective(
        &mut self,
        pattern: Pattern,
        [from, to]: [Buffer; 2],
        count: u64,
        dtype: HcclDataType,
        comm: HcclComm,
        stream: aclrtStream,
    ) -> Outcome {
        if count == 0 {
            return Ok(());
        }
        let seat = self.seat(comm, stream)?;
        let size = size(count, dtype)?;
        let all = size * seat.ranks as usize;
        let element_size = element(dtype)?.size() as usize;
        let (source_size, target_size, alignment) = match pattern {
            Pattern::AllReduce(_) => (size, size, element_size),
            Pattern::ReduceScatter(_) => (all, size, element_size),
            Pattern::AllGather => (size, all, 1),
            Pattern::Broadcast(root) => {
                require(root < seat.ranks, HCCL_E_PARA, "the root is out of range")?;
                (if root == seat.rank { size } else { 0 }, size, 1)
            }
        };
        let mut bytes = |start: Buffer, size| match size {
            0 => Ok(0..0),
            _ if start.is_null() => Err(refuse(HCCL_E_PTR, "a buffer is null")),
            size => self.on_device(start.addr(), size, alignment),
        };
        let (source, target) = (bytes(from, source_size)?, bytes(to, target_size)?);
        let accesses = Access::of_copy(&source, &target);
        let call = Call {
            pattern,
            size,
            dtype: dtype.0,
        };
        let work = Work::Collective {
            seat,
            call,
            source,
            target,
        };
        self.enqueue_on(comm, stream, work, accesses)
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
        let mut accesses: Vec<_> = sends.iter().map(Access::reading).collect();
        accesses.push(Access::writing(&received));
        let work = Work::AllToAllV {
            seat,
            sends,
            receives,
            span: received,
        };
        self.enqueue_on(comm, stream, work, accesses)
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
    fn HcclAllReduce(
        state, from: Buffer, to: Buffer, count: u64, dtype: HcclDataType, op: HcclReduceOp,
        comm: HcclComm, stream: aclrtStream
    ) -> HcclResult {
        let pattern = Pattern::AllReduce(reduction(dtype, op)?);
        linked(state, comm)?.enqueue_collective(pattern, [from, to], count, dtype, comm, stream)
    }
    fn HcclReduceScatter(
        state, from: Buffer, to: Buffer, count: u64, dtype: HcclDataType, op: HcclReduceOp,
        comm: HcclComm, stream: aclrtStream
    ) -> HcclResult {
        let pattern = Pattern::ReduceScatter(reduction(dtype, op)?);
        linked(state, comm)?.enqueue_collective(pattern, [from, to], count, dtype, comm, stream)
    }
    fn HcclAllGather(
        state, from: Buffer, to: Buffer, count: u64, dtype: HcclDataType, comm: HcclComm, stream: aclrtStream
    ) -> HcclResult {
        linked(state, comm)?.enqueue_collective(Pattern::AllGather, [from, to], count, dtype, comm, stream)
    }
    fn HcclBroadcast(
        state, buffer: Buffer, count: u64, dtype: HcclDataType, root: u32, comm: HcclComm, stream: aclrtStream
    ) -> HcclResult {
        linked(state, comm)?.enqueue_collective(Pattern::Broadcast(root), [buffer; 2], count, dtype, comm, stream)
    }
    fn HcclAlltoAllV(
        state, from: Buffer, send_counts: *const u64, send_offsets: *const u64, send_dtype: HcclDataType,
        to: Buffer, counts: *const u64, offsets: *const u64, dtype: HcclDataType, comm: HcclComm, stream: aclrtStream
    ) -> HcclResult {
        let sending = Side { base: from.addr(), counts: send_counts, offsets: send_offsets, dtype: send_dtype };
        let receiving = Side { base: to.addr(), counts, offsets, dtype };
        linked(state, comm)?.enqueue_all_to_all_v([sending, receiving], comm, stream)
    }
    fn HcclBarrier(state, comm: HcclComm, stream: aclrtStream) -> HcclResult {
        let call = Call { pattern: Pattern::AllGather, size: 0, dtype: 0 };
        let work = Work::Collective { seat: state.seat(comm, stream)?, call, source: 0..0, target: 0..0 };
        linked(state, comm)?.enqueue_on(comm, stream, work, vec![])
    }
}
