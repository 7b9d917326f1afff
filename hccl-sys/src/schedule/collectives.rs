//! HCCL's own operations, on whole buffers.

use std::rc::Rc;

use shardwright_det_pipeline::{DType, Op};

use super::ownership::Resource;
use super::stream::Queue;
use super::types::{hccl_op, hccl_type};
use super::{Communicator, DeviceBuffer, Error, Stream};
use crate::{HCCL_DATA_TYPE_INT8 as BYTES, Library};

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
        let (count, op, dtype) = (
            elements(input, dtype)?,
            hccl_op(dtype, op)?,
            hccl_type(dtype)?,
        );
        let (from, to, comm) = (input.as_raw(), output.as_raw(), self.as_raw());
        // SAFETY: both buffers have `count` elements, and the stream holds them.
        self.enqueue(&[input, output], stream, |library, queue| unsafe {
            call!(
                library,
                HcclAllReduce(from, to, count, dtype, op, comm, queue.lane_for_peers())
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
        let (count, op, dtype) = (
            elements(output, dtype)?,
            hccl_op(dtype, op)?,
            hccl_type(dtype)?,
        );
        let (from, to, comm) = (input.as_raw(), output.as_raw(), self.as_raw());
        // SAFETY: the output has `count` elements and the input as many for each rank; the stream holds them.
        self.enqueue(&[input, output], stream, |library, queue| unsafe {
            call!(
                library,
                HcclReduceScatter(from, to, count, dtype, op, comm, queue.lane_for_peers())
            )
        })
    }

    /// The earlier name of [`all_reduce_vendor_order`](Self::all_reduce_vendor_order).
    #[deprecated(
        note = "its bits depend on the cluster: say so with `all_reduce_vendor_order`, or keep them with `all_reduce_canonical`"
    )]
    pub fn all_reduce(
        &mut self,
        input: &DeviceBuffer,
        output: &mut DeviceBuffer,
        dtype: DType,
        op: Op,
        stream: &Stream,
    ) -> Result<(), Error> {
        self.all_reduce_vendor_order(input, output, dtype, op, stream)
    }

    /// The earlier name of [`reduce_scatter_vendor_order`](Self::reduce_scatter_vendor_order).
    #[deprecated(
        note = "its bits depend on the cluster: say so with `reduce_scatter_vendor_order`, or keep them with `execute`"
    )]
    pub fn reduce_scatter(
        &mut self,
        input: &DeviceBuffer,
        output: &mut DeviceBuffer,
        dtype: DType,
        op: Op,
        stream: &Stream,
    ) -> Result<(), Error> {
        self.reduce_scatter_vendor_order(input, output, dtype, op, stream)
    }

    /// Joins every rank's `input` in `output`.
    pub fn all_gather(
        &mut self,
        input: &DeviceBuffer,
        output: &mut DeviceBuffer,
        stream: &Stream,
    ) -> Result<(), Error> {
        output.expect("output", input.size().saturating_mul(self.ranks().into()))?;
        let (from, to, comm) = (input.as_raw(), output.as_raw(), self.as_raw());
        // SAFETY: the output has room for each rank's input, and the stream holds both.
        self.enqueue(&[input, output], stream, |library, queue| unsafe {
            call!(
                library,
                HcclAllGather(from, to, input.size(), BYTES, comm, queue.lane_for_peers())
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
        // SAFETY: the buffer has this size, and the stream holds it.
        self.enqueue(&[buffer], stream, |library, queue| unsafe {
            call!(
                library,
                HcclBroadcast(
                    buffer.as_raw(),
                    buffer.size(),
                    BYTES,
                    root,
                    self.as_raw(),
                    queue.lane_for_peers()
                )
            )
        })
    }

    /// Sends `data`. The stream goes on only once `to` has received it, so two ranks must not both send first.
    pub fn send(&mut self, data: &DeviceBuffer, to: u32, stream: &Stream) -> Result<(), Error> {
        self.check_peer(to)?;
        // SAFETY: the buffer has this size, and the stream holds it.
        self.enqueue(&[data], stream, |library, queue| unsafe {
            call!(
                library,
                HcclSend(
                    data.as_raw(),
                    data.size(),
                    BYTES,
                    to,
                    self.as_raw(),
                    queue.lane_for_peers()
                )
            )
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
        // SAFETY: the buffer has this size, and the stream holds it.
        self.enqueue(&[buffer], stream, |library, queue| unsafe {
            call!(
                library,
                HcclRecv(
                    buffer.as_raw(),
                    buffer.size(),
                    BYTES,
                    from,
                    self.as_raw(),
                    queue.lane_for_peers()
                )
            )
        })
    }

    /// Holds the stream back until every rank's has come this far.
    pub fn barrier(&mut self, stream: &Stream) -> Result<(), Error> {
        // SAFETY: both handles are live.
        self.enqueue(&[], stream, |library, queue| unsafe {
            call!(library, HcclBarrier(self.as_raw(), queue.lane_for_peers()))
        })
    }

    pub(super) fn enqueue(
        &self,
        buffers: &[&DeviceBuffer],
        stream: &Stream,
        work: impl FnOnce(&Library, &Queue) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let buffers = buffers
            .iter()
            .map(|buffer| buffer.0.clone() as Rc<dyn Resource>);
        let teams = self
            .prepared
            .iter()
            .flat_map(|prepared| prepared.teams())
            .map(|(_, team)| team);
        let communicators = teams
            .chain([self])
            .map(|communicator| communicator.handle.clone() as Rc<dyn Resource>);
        stream.enqueue(buffers.chain(communicators), |queue| {
            work(queue.device.library(), queue)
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

pub(super) fn elements(buffer: &DeviceBuffer, dtype: DType) -> Result<u64, Error> {
    match buffer.size() {
        size if size.is_multiple_of(dtype.size()) => Ok(size / dtype.size()),
        size => Err(Error::Invalid(format!(
            "{size} bytes are no whole number of {dtype} elements"
        ))),
    }
}
