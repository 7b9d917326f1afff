//! Device memory.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::rc::Rc;

use shardwright_det_pipeline::{Buffer, BufferSizes, DType, Region};

use super::error::release;
use super::stream::{Resource, Users};
use super::{Device, Error};
use crate::abi::*;

/// Bytes on a device. They are freed once this is dropped and no queued work uses them.
#[derive(Debug)]
pub struct DeviceBuffer(pub(super) Rc<Allocation>);

/// Some bytes of device memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct Span {
    pub start: *mut c_void,
    pub size: usize,
}

#[derive(Debug)]
pub(super) struct Allocation {
    pub span: Span,
    is_ours: bool,
    users: Users,
    device: Device,
}

impl Device {
    /// A buffer of `bytes` whose contents are arbitrary. It may be empty.
    ///
    /// # Errors
    /// If the device has too little memory.
    pub fn allocate(&self, bytes: u64) -> Result<DeviceBuffer, Error> {
        let size = usize::try_from(bytes)
            .map_err(|_| Error::Invalid(format!("{bytes} bytes cannot be addressed")))?;
        let mut pointer = null_mut();
        if size > 0 {
            // SAFETY: it writes one pointer.
            unsafe {
                call!(
                    self.library(),
                    aclrtMalloc(&mut pointer, size, ACL_MEM_MALLOC_HUGE_FIRST)
                )
            }?;
        }
        Ok(self.buffer(pointer, size, size > 0))
    }

    /// A buffer with a copy of `bytes`.
    ///
    /// # Errors
    /// If the device has too little memory.
    pub fn upload(&self, bytes: &[u8]) -> Result<DeviceBuffer, Error> {
        let mut buffer = self.allocate(bytes.len() as u64)?;
        buffer.write(bytes).map(|()| buffer)
    }

    /// Wraps memory that something else owns, such as a framework's tensor. It is never freed here.
    ///
    /// # Safety
    /// `pointer` is to `bytes` of this device's memory, aligned to its elements. It stays valid, and no other work
    /// touches it, until the buffer is dropped and every stream that used it is synchronised or dropped.
    pub unsafe fn borrow_raw(&self, pointer: *mut c_void, bytes: usize) -> DeviceBuffer {
        self.buffer(pointer, bytes, false)
    }

    fn buffer(&self, start: *mut c_void, size: usize, is_ours: bool) -> DeviceBuffer {
        DeviceBuffer(Rc::new(Allocation {
            span: Span { start, size },
            is_ours,
            users: Users::default(),
            device: self.clone(),
        }))
    }
}

impl DeviceBuffer {
    /// Its size in bytes.
    pub fn size(&self) -> u64 {
        self.0.span.size as u64
    }

    /// Its address on the device; null if it is empty.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.span.start
    }

    /// Waits for the work queued on the buffer, then overwrites it.
    ///
    /// # Errors
    /// If `bytes` has another size, that work or the copy fails, or the buffer was in a call that failed and
    /// that call's communicator still exists.
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.expect("buffer", bytes.len() as u64)?;
        self.0.users.wait_to_overwrite()?;
        // SAFETY: the sizes are equal, and no work is queued on the buffer.
        unsafe { self.0.device.copy_in(self.as_raw(), bytes) }
    }

    /// Waits for the work queued on the buffer, then copies it to the host.
    ///
    /// # Errors
    /// If that work or the copy fails.
    pub fn to_vec(&self) -> Result<Vec<u8>, Error> {
        self.0.users.wait()?;
        // SAFETY: the buffer has this size, and no work is queued on it.
        unsafe { self.0.device.copy_out(self.0.span) }
    }

    pub(super) fn elements(&self, dtype: DType) -> Result<u64, Error> {
        match self.size() {
            size if size.is_multiple_of(dtype.size()) => Ok(size / dtype.size()),
            size => Err(Error::Invalid(format!(
                "{size} bytes are no whole number of {dtype} elements"
            ))),
        }
    }

    pub(super) fn expect(&self, what: &str, needed: u64) -> Result<(), Error> {
        match self.size() {
            size if size == needed => Ok(()),
            size => Err(Error::Invalid(format!(
                "the {what} has {size} bytes where {needed} are needed"
            ))),
        }
    }
}

impl Device {
    /// `target` is device memory of that size.
    pub(super) unsafe fn copy_in(&self, target: *mut c_void, bytes: &[u8]) -> Result<(), Error> {
        // SAFETY: the caller's promise, and the slice is the host's memory.
        unsafe {
            self.copy(
                target,
                bytes.as_ptr().cast(),
                bytes.len(),
                ACL_MEMCPY_HOST_TO_DEVICE,
            )
        }
    }

    /// `source` is device memory.
    pub(super) unsafe fn copy_out(&self, source: Span) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0u8; source.size];
        let target = bytes.as_mut_ptr().cast();
        // SAFETY: the caller's promise, and the vector has that size.
        unsafe { self.copy(target, source.start, source.size, ACL_MEMCPY_DEVICE_TO_HOST) }?;
        Ok(bytes)
    }

    unsafe fn copy(
        &self,
        to: *mut c_void,
        from: *const c_void,
        size: usize,
        kind: aclrtMemcpyKind,
    ) -> Result<(), Error> {
        if size == 0 {
            return Ok(());
        }
        // SAFETY: the caller passes `size` bytes at each end, where `kind` says; the copy ends before the call does.
        unsafe { call!(self.library(), aclrtMemcpy(to, size, from, size, kind)) }
    }
}

impl Resource for Allocation {
    fn users(&self) -> &Users {
        &self.users
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if self.is_ours {
            // SAFETY: it came from `aclrtMalloc`, and a stream with work on it would still hold it.
            release(|| unsafe { call!(self.device.library(), aclrtFree(self.span.start)) });
        }
    }
}

/// A rank's memory for one schedule, of the sizes that its
/// [`buffer_sizes`](shardwright_det_pipeline::lowered::RankLowered::buffer_sizes) gives.
#[derive(Debug)]
pub struct Buffers<'b> {
    /// The rank's one leaf, its partial sums in leaf order, or nothing when the job is in place.
    pub inputs: &'b [&'b DeviceBuffer],
    /// The result.
    pub output: &'b mut DeviceBuffer,
    /// Working memory, which may be larger than needed.
    pub scratch: &'b mut DeviceBuffer,
}

impl Buffers<'_> {
    pub(super) fn check(&self, sizes: BufferSizes) -> Result<(), Error> {
        let inputs = self.inputs.iter().map(|input| input.size());
        let checked = sizes.check(inputs, self.output.size(), self.scratch.size());
        checked.map_err(|why| Error::Invalid(why.to_string()))
    }

    /// The address and size of a region.
    pub(super) fn locate(&self, region: Region) -> Span {
        let buffer: &DeviceBuffer = match region.buffer {
            Buffer::Input(part) => self.inputs[usize::from(part)],
            Buffer::Output => self.output,
            Buffer::Scratch => self.scratch,
        };
        let bytes = region.bytes();
        assert!(
            bytes.end <= buffer.size(),
            "the schedule names {region}, outside its buffer"
        );
        Span {
            start: buffer.as_raw().wrapping_byte_add(bytes.start as usize),
            size: region.size() as usize,
        }
    }
}
