//! Device memory.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::rc::Rc;

use super::error::release;
use super::ownership::{Resource, Users};
use super::{Device, Error};
use crate::{ACL_MEM_MALLOC_HUGE_FIRST, ACL_MEMCPY_DEVICE_TO_HOST, ACL_MEMCPY_HOST_TO_DEVICE};

/// Bytes on a device. They are freed once this is dropped and no queued work uses them.
#[derive(Debug)]
pub struct DeviceBuffer(pub(super) Rc<Allocation>);

#[derive(Debug)]
pub(super) struct Allocation {
    pointer: *mut c_void,
    size: usize,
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

    fn buffer(&self, pointer: *mut c_void, size: usize, is_ours: bool) -> DeviceBuffer {
        DeviceBuffer(Rc::new(Allocation {
            pointer,
            size,
            is_ours,
            users: Users::default(),
            device: self.clone(),
        }))
    }
}

impl DeviceBuffer {
    /// Its size in bytes.
    pub fn size(&self) -> u64 {
        self.0.size as u64
    }

    /// Its address on the device; null if it is empty.
    pub fn as_raw(&self) -> *mut c_void {
        self.0.pointer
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
        unsafe { self.0.device.copy_out(self.as_raw(), self.0.size) }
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
        if bytes.is_empty() {
            return Ok(());
        }
        let (source, size) = (bytes.as_ptr().cast(), bytes.len());
        // SAFETY: the caller's promise; the copy ends before the call does.
        unsafe {
            call!(
                self.library(),
                aclrtMemcpy(target, size, source, size, ACL_MEMCPY_HOST_TO_DEVICE)
            )
        }
    }

    /// `source` is device memory of that size.
    pub(super) unsafe fn copy_out(
        &self,
        source: *const c_void,
        size: usize,
    ) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0u8; size];
        if size > 0 {
            let target = bytes.as_mut_ptr().cast();
            // SAFETY: the caller's promise; the copy ends before the call does.
            unsafe {
                call!(
                    self.library(),
                    aclrtMemcpy(target, size, source, size, ACL_MEMCPY_DEVICE_TO_HOST)
                )
            }?;
        }
        Ok(bytes)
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
            release(|| unsafe { call!(self.device.library(), aclrtFree(self.pointer)) });
        }
    }
}
