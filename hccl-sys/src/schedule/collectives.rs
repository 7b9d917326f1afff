//! HCCL's own operations, on whole buffers.

use shardwright_det_pipeline::{DType, Op};

use super::types::hccl_op;
use super::{Communicator, DeviceBuffer, Error, Stream};
use crate::{HCCL_DATA_TYPE_INT8 as BYTES, HcclComm, Library, aclrtStream};

/// These queue HCCL's own algorithms, whose order of addition is HCCL's choice. Each fails if its buffers do not fit
/// together, a rank is out of range, or HCCL refuses the call.
#[allow(
    clippy::missing_errors_doc,
    reason = "the block's documentation covers all calls"
)]
impl Communicator {
    /// Writes the reduction of every rank's `input` to `output`.
    pub fn all_reduce_vendor_order(
        &mut self,
        input: &DeviceBuffer,
        output: &mut DeviceBuffer,
        dtype: DType,
        op: Op,
        stream: &Stream,
    ) -> Result<(), Error> {
        output.expect("output", input.size())?;
        let count = input.elements(dtype)?;
        let op = hccl_op(dtype, op)?;
        let dtype = dtype.try_into()?;
        let (from, to) = (input.as_raw(), output.as_raw());
        // SAFETY: both buffers have `count` elements, and the stream holds them.
        self.enqueue_call(&[input, output], stream, |library, comm, lane| unsafe {
            call!(
                library,
                HcclAllReduce(from, to, count, dtype, op, comm, lane)
            )
        })
    }

    /// Writes this rank's equal share of the reduction of every rank's `input` to `output`.
    pub fn reduce_scatter_vendor_order(
        &mut self,
        input: &DeviceBuffer,
        output: &mut DeviceBuffer,
        dtype: DType,
        op: Op,
        stream: &Stream,
    ) -> Result<(), Error> {
        input.expect("input", output.size().saturating_mul(self.ranks().into()))?;
        let count = output.elements(dtype)?;
        let op = hccl_op(dtype, op)?;
        let dtype = dtype.try_into()?;
        let (from, to) = (input.as_raw(), output.as_raw());
        // SAFETY: the output has `count` elements and the input as many for each rank; the stream holds them.
        self.enqueue_call(&[input, output], stream, |library, comm, lane| unsafe {
            call!(
                library,
                HcclReduceScatter(from, to, count, dtype, op, comm, lane)
            )
        })
    }

    /// Joins every rank's `input` in `output`.
    pub fn all_gather(
        &mut self,
        input: &DeviceBuffer,
        output: &mut DeviceBuffer,
        stream: &Stream,
    ) -> Result<(), Error> {
        output.expect("output", input.size().saturating_mul(self.ranks().into()))?;
        let (from, to) = (input.as_raw(), output.as_raw());
        // SAFETY: the output has room for each rank's input, and the stream holds both.
        self.enqueue_call(&[input, output], stream, |library, comm, lane| unsafe {
            call!(
                library,
                HcclAllGather(from, to, input.size(), BYTES, comm, lane)
            )
        })
    }

    /// Replaces `buffer` by that of `root`.
    pub fn broadcast(
        &mut self,
        buffer: &mut DeviceBuffer,
        root: u32,
        stream: &Stream,
    ) -> Result<(), Error> {
        if root != self.rank() {
            self.check_peer(root)?;
        }
        let (start, size) = (buffer.as_raw(), buffer.size());
        // SAFETY: the buffer has this size, and the stream holds it.
        self.enqueue_call(&[buffer], stream, |library, comm, lane| unsafe {
            call!(library, HcclBroadcast(start, size, BYTES, root, comm, lane))
        })
    }

    /// Sends `data`. The stream goes on only once `to` has received it, so two ranks must not both send first.
    pub fn send(&mut self, data: &DeviceBuffer, to: u32, stream: &Stream) -> Result<(), Error> {
        self.check_peer(to)?;
        let (start, size) = (data.as_raw(), data.size());
        // SAFETY: the buffer has this size, and the stream holds it.
        self.enqueue_call(&[data], stream, |library, comm, lane| unsafe {
            call!(library, HcclSend(start, size, BYTES, to, comm, lane))
        })
    }

    /// Fills `buffer` with the next message from another rank, which must have its size.
    pub fn receive(
        &mut self,
        buffer: &mut DeviceBuffer,
        from: u32,
        stream: &Stream,
    ) -> Result<(), Error> {
        self.check_peer(from)?;
        let (start, size) = (buffer.as_raw(), buffer.size());
        // SAFETY: the buffer has this size, and the stream holds it.
        self.enqueue_call(&[buffer], stream, |library, comm, lane| unsafe {
            call!(library, HcclRecv(start, size, BYTES, from, comm, lane))
        })
    }

    /// Holds the stream back until every rank's has come this far.
    pub fn barrier(&mut self, stream: &Stream) -> Result<(), Error> {
        // SAFETY: both handles are live.
        self.enqueue_call(&[], stream, |library, comm, lane| unsafe {
            call!(library, HcclBarrier(comm, lane))
        })
    }

    /// Queues one call of this communicator, which gets the library and the handles.
    pub(super) fn enqueue_call(
        &self,
        buffers: &[&DeviceBuffer],
        stream: &Stream,
        call: impl FnOnce(&Library, HcclComm, aclrtStream) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.enqueue(buffers, stream, |queue| {
            call(
                queue.device.library(),
                self.as_raw(),
                queue.lane_for_peers(),
            )
        })
    }

    fn check_peer(&self, peer: u32) -> Result<(), Error> {
        if peer < self.ranks() && peer != self.rank() {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "rank {peer} is no peer of rank {} among {}",
            self.rank(),
            self.ranks()
        )))
    }
}
