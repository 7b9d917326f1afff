//! The safe calls, on cudarc's slices. Their scratch is allocated and freed in the order of the stream.

use std::sync::Arc;

use cudarc::driver::{
    CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop,
};
use shardwright_det_pipeline::{DType, Job, LeafRun, Lowered, Partition, Reduction};

use crate::kernel::{MOST_OPERANDS, Tree};
use crate::library::{FLOAT32, SUM, call};
use crate::{Buffers, Communicator, Error, Span};

/// A longer all-reduce takes several passes.
const MOST_SCRATCH_BYTES: u64 = 256 << 20;
/// NCCL moves regions that are so aligned in its widest words.
const ALIGNMENT: u32 = 16;

/// A type that the slices of a collective may hold. A slice of `u8` also serves as the bytes of any other type.
pub trait Element: sealed::Sealed {
    /// Its name in schedules.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($type:ty = $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f64 = F64, f32 = F32, half::f16 = F16, half::bf16 = Bf16);
elements!(
    i8 = I8,
    i16 = I16,
    i32 = I32,
    i64 = I64,
    u8 = U8,
    u16 = U16,
    u32 = U32,
    u64 = U64
);

/// Memory in use on a stream. cudarc orders later uses, and its release, after all that is queued while this lives.
struct Held<'a> {
    span: Span,
    _in_use: SyncOnDrop<'a>,
}

impl Communicator {
    /// Queues the reduction of every rank's `input` to `output`, in the canonical order.
    ///
    /// # Errors
    /// As for [`run`](Self::run).
    pub fn all_reduce<T: Element>(
        &self,
        input: &CudaView<'_, T>,
        output: &mut CudaViewMut<'_, T>,
        reduction: Reduction,
        stream: &Arc<CudaStream>,
    ) -> Result<(), Error> {
        let schedule = self.all_reduce_job(reduction, output).lower()?;
        self.run(&schedule, std::slice::from_ref(input), output, stream)
    }

    /// Queues the reduction of the `leaves` of all ranks to `output`, whose bits then do not depend on the number of
    /// ranks. `own` is this rank's run of them, such as the products of its pieces of a block.
    ///
    /// # Errors
    /// As for [`run`](Self::run), or `own` is not as many leaves as that run.
    pub fn all_reduce_leaves<T: Element>(
        &self,
        leaves: Partition<'_>,
        own: &[CudaView<'_, T>],
        output: &mut CudaViewMut<'_, T>,
        reduction: Reduction,
        stream: &Arc<CudaStream>,
    ) -> Result<(), Error> {
        let job = self.all_reduce_job(reduction, output).with_leaves(leaves);
        let schedule = job.lower()?;
        let run = LeafRun::new(leaves.range(self.rank), leaves.total())?;
        let needed = leaves.count(self.rank);
        if own.len() as u64 != needed || own.iter().any(|leaf| leaf.len() != output.len()) {
            let why = format!("this rank must give {needed} leaves, each as long as the output");
            return Err(Error::Invalid(why));
        }
        self.check_slice(output, reduction.dtype())?;
        let mut rest = own;
        let mut sums = Vec::new();
        for subtree in run.subtrees() {
            let (these, later) = rest.split_at((subtree.end - subtree.start) as usize);
            sums.push(self.partial_sum(&job, these, reduction.dtype(), stream)?);
            rest = later;
        }
        let inputs = Vec::from_iter(sums.iter().map(CudaSlice::as_view));
        let queued = self.run(&schedule, &inputs, output, stream);
        drop(inputs);
        queued.inspect_err(|_| self.release_after_failure(sums))
    }

    /// Queues this rank's part of any `schedule`, as [`execute`](Self::execute) does, with scratch of its own.
    ///
    /// # Errors
    /// Also, a slice has another type than the job, or is on another device.
    pub fn run<I: Element, T: Element>(
        &self,
        schedule: &Lowered<'_>,
        inputs: &[CudaView<'_, I>],
        output: &mut CudaViewMut<'_, T>,
        stream: &Arc<CudaStream>,
    ) -> Result<(), Error> {
        let job = schedule.job();
        let (leaf, partial) = (job.reduction().dtype(), job.reduction().partial_dtype());
        let brought = job.dealt_leaves().map_or(leaf, |_| partial);
        let mut scratch = self.allocate(schedule.scratch_bytes(), stream)?;
        let queued = {
            let inputs = inputs.iter().map(|input| self.read(input, brought, stream));
            let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
            let output = self.write(output, leaf, stream)?;
            let scratch = self.write(&mut scratch, DType::U8, stream)?;
            let buffers = Buffers {
                inputs: &Vec::from_iter(inputs.iter().map(|input| input.span)),
                output: output.span,
                scratch: scratch.span,
            };
            // SAFETY: these are held slices of our device, so cudarc orders their later uses after this.
            unsafe { self.execute(schedule, buffers, stream) }
        };
        queued.inspect_err(|_| self.release_after_failure(scratch))
    }

    /// Queues `ncclAllReduce`, to compare with. Its order of additions is NCCL's choice, and depends on the cluster.
    ///
    /// # Errors
    /// As for [`run`](Self::run).
    pub fn sum_in_vendor_order(
        &self,
        buffer: &mut CudaViewMut<'_, f32>,
        stream: &Arc<CudaStream>,
    ) -> Result<(), Error> {
        let len = buffer.len();
        let held = self.write(buffer, DType::F32, stream)?;
        let start = held.span.address;
        self.enqueue(stream, |link, lane| {
            if self.ranks() > 1 {
                // SAFETY: the held slice has so many elements, and a communicator with a peer has a live handle.
                unsafe {
                    call!(
                        self.nccl,
                        ncclAllReduce(start, start, len, FLOAT32, SUM, link.handle, lane)
                    )
                }?;
            }
            self.settle(link, "ncclAllReduce", self.timeout)
        })
    }

    fn all_reduce_job<T>(&self, reduction: Reduction, output: &CudaViewMut<'_, T>) -> Job<'_> {
        let elements = output.num_bytes() as u64 / reduction.dtype().size();
        Job::all_reduce(self.shape(), reduction, elements)
            .with_alignment(ALIGNMENT)
            .with_scratch_cap(MOST_SCRATCH_BYTES)
    }

    /// The canonical tree over one or more `terms` of `dtype`, each as long as the job, in its partial type.
    fn partial_sum<T: Element>(
        &self,
        job: &Job<'_>,
        terms: &[CudaView<'_, T>],
        dtype: DType,
        stream: &Arc<CudaStream>,
    ) -> Result<CudaSlice<u8>, Error> {
        let partial = job.reduction().partial_dtype();
        if terms.len() > MOST_OPERANDS {
            // That is a power of two, so each chunk is a subtree.
            let chunks = terms.chunks(MOST_OPERANDS);
            let sums = chunks.map(|chunk| self.partial_sum(job, chunk, dtype, stream));
            let sums = sums.collect::<Result<Vec<_>, _>>()?;
            let terms = Vec::from_iter(sums.iter().map(CudaSlice::as_view));
            return self.partial_sum::<u8>(job, &terms, partial, stream);
        }
        let mut sum = self.allocate(job.elements() * partial.size(), stream)?;
        let target = self.write(&mut sum, partial, stream)?;
        let mut tree = Tree::new(job.reduction(), target.span.address, job.elements())?;
        let all = LeafRun::new(0..terms.len() as u64, terms.len() as u64)?;
        let mut held = Vec::new();
        for (term, fold) in terms
            .iter()
            .zip(all.leaves().filter_map(|leaf| all.fold(leaf)))
        {
            let source = self.read(term, dtype, stream)?;
            source.span.check_alignment("leaf", dtype.size())?;
            tree.push(source.span.address, dtype, fold.merges)?;
            held.push(source);
        }
        // SAFETY: the folds make one tree, over held and aligned slices that have the job's elements.
        self.enqueue(stream, |_, lane| unsafe { self.kernel.launch(tree, lane) })?;
        drop(target);
        Ok(sum)
    }

    fn allocate(&self, bytes: u64, stream: &Arc<CudaStream>) -> Result<CudaSlice<u8>, Error> {
        self.check_context(stream.context(), "stream")?;
        let allocated = match bytes {
            0 => stream.null(),
            // SAFETY: a schedule or a tree writes these bytes before anything reads them.
            _ => unsafe { stream.alloc(bytes as usize) },
        };
        // The other ranks would wait for this one.
        Ok(allocated.inspect_err(|_| self.abort())?)
    }

    fn check_slice<T: Element>(
        &self,
        slice: &impl DeviceSlice<T>,
        dtype: DType,
    ) -> Result<(), Error> {
        if T::DTYPE != dtype && T::DTYPE != DType::U8 {
            let why = format!("a slice holds {}, where the job has {dtype}", T::DTYPE);
            return Err(Error::Invalid(why));
        }
        self.check_context(slice.stream().context(), "slice")
    }

    fn read<'a, T: Element>(
        &self,
        slice: &'a CudaView<'_, T>,
        dtype: DType,
        stream: &'a CudaStream,
    ) -> Result<Held<'a>, Error> {
        self.check_slice(slice, dtype)?;
        Ok(Held::new(slice.num_bytes(), slice.device_ptr(stream)))
    }

    fn write<'a, T: Element>(
        &self,
        slice: &'a mut impl DevicePtrMut<T>,
        dtype: DType,
        stream: &'a CudaStream,
    ) -> Result<Held<'a>, Error> {
        self.check_slice(slice, dtype)?;
        Ok(Held::new(slice.num_bytes(), slice.device_ptr_mut(stream)))
    }
}

impl<'a> Held<'a> {
    fn new(bytes: usize, (address, in_use): (u64, SyncOnDrop<'a>)) -> Self {
        Self {
            span: Span {
                address,
                bytes: bytes as u64,
            },
            _in_use: in_use,
        }
    }
}
