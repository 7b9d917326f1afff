//! The arithmetic that the runtime lacks.

use std::ffi::c_void;

use shardwright_det_pipeline::{Reduction, arithmetic};

use super::buffer::Span;
use super::{Device, Error, Kernel};
use crate::aclrtStream;

/// One kernel to queue. Only the executor makes these, so the memory and the stream are valid.
#[derive(Debug)]
pub struct Launch<'e> {
    pub(super) kernel: Kernel,
    pub(super) reduction: Reduction,
    pub(super) leaves: u64,
    pub(super) elements: u64,
    pub(super) source: Span,
    pub(super) target: Span,
    pub(super) stream: aclrtStream,
    pub(super) device: &'e Device,
}

impl Launch<'_> {
    /// What to compute.
    pub fn kernel(&self) -> Kernel {
        self.kernel
    }

    /// The types and the operation.
    pub fn reduction(&self) -> Reduction {
        self.reduction
    }

    /// The number of leaves, by which a mean divides.
    pub fn leaves(&self) -> u64 {
        self.leaves
    }

    /// The number of elements in the source and in the target.
    pub fn elements(&self) -> u64 {
        self.elements
    }

    /// The device memory to read.
    pub fn source(&self) -> *const c_void {
        self.source.start
    }

    /// The device memory to write, which does not overlap the source.
    pub fn target(&self) -> *mut c_void {
        self.target.start
    }

    /// The stream to queue on.
    pub fn stream(&self) -> aclrtStream {
        self.stream
    }

    /// Waits for the stream and computes this on the host: exact, and slow.
    ///
    /// # Errors
    /// If the stream or a copy fails.
    pub fn run_on_host(&self) -> Result<(), Error> {
        // SAFETY: the executor made the stream and both regions, and they are only touched once the stream is idle.
        unsafe {
            self.device.wait_for(self.stream)?;
            let source = self.device.copy_out(self.source)?;
            let mut target = match self.kernel {
                Kernel::Combine => self.device.copy_out(self.target)?,
                Kernel::Convert | Kernel::Finish => vec![0; self.target.size],
            };
            match self.kernel {
                Kernel::Combine => arithmetic::combine(self.reduction, &mut target, &source),
                Kernel::Convert => arithmetic::convert(self.reduction, &mut target, &source),
                Kernel::Finish => {
                    arithmetic::finish(self.reduction, self.leaves, &mut target, &source)
                }
            }
            self.device.copy_in(self.target.start, &target)
        }
    }
}

/// The caller's arithmetic, for [`Communicator::execute_with`](super::Communicator::execute_with).
pub trait Kernels {
    /// Whether to do this step of this reduction here. `device_can` says whether the runtime could do it instead.
    fn takes(&self, kernel: Kernel, reduction: Reduction, device_can: bool) -> bool;

    /// Queues one step on its stream.
    ///
    /// # Errors
    /// Whatever stops it; wrap your own in [`Error::Kernel`].
    fn launch(&mut self, launch: &Launch<'_>) -> Result<(), Error>;
}

/// Arithmetic on the host, for any type and operation. Each step waits for its stream and copies both ways.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HostKernels {
    /// Only what the device cannot do.
    Fallback,
    /// Everything, so that no bit depends on the device, not even a NaN's.
    Always,
}

impl Kernels for HostKernels {
    fn takes(&self, _: Kernel, _: Reduction, device_can: bool) -> bool {
        *self == Self::Always || !device_can
    }

    fn launch(&mut self, launch: &Launch<'_>) -> Result<(), Error> {
        launch.run_on_host()
    }
}
