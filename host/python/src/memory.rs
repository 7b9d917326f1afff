//! The memory of tensors, which Python names by address and length, or DLPack describes.
//!
//! The module does not link to PyTorch, so it cannot check an address. Its only callers are the
//! package's own modules, which pass `data_ptr()` and `nbytes` of contiguous CPU tensors.

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use dlpark::TensorRef;
use dlpark::ffi::DLDeviceType;
use dlpark::python::consumer::exchange::ExchangeApi;
use pyo3::prelude::*;

use crate::arguments::value_error;

/// A run of bytes, with the object that keeps it allocated.
#[derive(FromPyObject)]
pub struct Memory(
    #[allow(dead_code, reason = "it is only held")] Py<PyAny>,
    usize,
    usize,
);

impl Memory {
    /// The bytes of a contiguous CPU tensor that has some. One call of DLPack's C interface tells
    /// what six attributes of the tensor would, in a fraction of their time.
    pub fn of_plain_tensor(tensor: &Bound<'_, PyAny>) -> Option<Self> {
        let exchange = ExchangeApi::from_object(tensor.as_borrowed()).ok()??;
        // PyTorch refuses to describe a sparse or a nested tensor.
        let found = exchange.with_tensor_view_no_sync(tensor.as_borrowed(), |view, _| {
            // SAFETY: DLPack keeps the shape and the strides of a view readable during this closure.
            let view = unsafe { TensorRef::from_raw(view) }.ok()?;
            let is_plain = view.device().device_type == DLDeviceType::CPU
                && !view.data_ptr().is_null()
                && view.is_compact().ok()?;
            let start = view.data_ptr().expose_provenance() + view.byte_offset() as usize;
            is_plain.then(|| Self(tensor.clone().unbind(), start, view.num_bytes()))
        });
        found.ok()?
    }

    /// Refuses a tensor without storage, such as a parameter that FSDP2 has freed.
    pub fn check(&self) -> PyResult<()> {
        if self.1 == 0 && self.2 > 0 {
            return Err(value_error("the tensor has no memory"));
        }
        Ok(())
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.1.max(other.1) < (self.1 + self.2).min(other.1 + other.2)
    }

    fn parts(&self) -> (*mut u8, usize) {
        match NonNull::new(std::ptr::with_exposed_provenance_mut(self.1)) {
            Some(start) => (start.as_ptr(), self.2),
            None => (NonNull::dangling().as_ptr(), 0),
        }
    }
}

impl Deref for Memory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        let (start, len) = self.parts();
        // SAFETY: the tensor that we hold owns these bytes, and `torch.distributed` forbids
        // changing or freeing a tensor until its call has ended.
        unsafe { std::slice::from_raw_parts(start, len) }
    }
}

impl DerefMut for Memory {
    fn deref_mut(&mut self) -> &mut [u8] {
        let (start, len) = self.parts();
        // SAFETY: the tensor that we hold owns these bytes, `torch.distributed` forbids reading an
        // output until its call has ended, and a call refuses an input that overlaps its output.
        // A load has the tensor to itself, as `copy_` would.
        unsafe { std::slice::from_raw_parts_mut(start, len) }
    }
}
