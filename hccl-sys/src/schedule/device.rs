//! A thread's device.

use std::cell::{Cell, RefCell};
use std::ptr::null;
use std::rc::{Rc, Weak};
use std::time::Duration;

use shardwright_det_pipeline::{DType, Op};

use super::error::{release, text};
use super::{Error, types};
use crate::{
    ACL_ERROR_REPEAT_INITIALIZE, ACL_RT_OVERFLOW_MODE_INFNAN, ACL_RT_OVERFLOW_MODE_UNDEF,
    HcclRootInfo, Library,
};

thread_local!(static CURRENT: RefCell<Weak<Binding>> = const { RefCell::new(Weak::new()) });

/// The device of this thread. It is released with the last clone, buffer, stream and communicator made from it.
#[derive(Clone, Debug)]
pub struct Device(Rc<Binding>);

#[derive(Debug)]
struct Binding {
    library: Library,
    id: i32,
    chip: String,
    timeout_ms: Cell<i32>,
}

impl Device {
    /// Starts the runtime, unless it runs, and binds this thread to a device. The runtime is never shut down, as other
    /// code in the process may use it.
    ///
    /// # Errors
    /// If there is no such device, or the thread has one already.
    pub fn open(library: &Library, id: u32) -> Result<Self, Error> {
        if let Some(open) = CURRENT.with_borrow(Weak::upgrade) {
            return Err(Error::Invalid(format!(
                "this thread has device {} open; use a thread for each device",
                open.id
            )));
        }
        let id =
            i32::try_from(id).map_err(|_| Error::Invalid(format!("there is no device {id}")))?;
        start(library)?;
        // SAFETY: the first takes a number, and the second gives null or a static C string.
        let chip = unsafe {
            call!(library, aclrtSetDevice(id))?;
            text(library.aclrtGetSocName())
        };
        let binding = Rc::new(Binding {
            library: library.clone(),
            id,
            chip,
            timeout_ms: Cell::new(600_000),
        });
        CURRENT.set(Rc::downgrade(&binding));
        Ok(Self(binding))
    }

    /// How many devices this machine has.
    ///
    /// # Errors
    /// If the runtime does not start.
    pub fn count(library: &Library) -> Result<u32, Error> {
        start(library)?;
        let mut count = 0;
        // SAFETY: it writes one `u32`.
        unsafe { call!(library, aclrtGetDeviceCount(&mut count)) }.map(|()| count)
    }

    /// The library, for raw calls.
    pub fn library(&self) -> &Library {
        &self.0.library
    }

    /// The chip's name, such as `Ascend910B3`; empty if the runtime does not say.
    pub fn chip(&self) -> &str {
        &self.0.chip
    }

    /// Sets how long any wait for a stream may last: ten minutes at first, and at most 24 days. Set one above half an
    /// hour before making communicators, which are told of it then.
    pub fn set_timeout(&self, timeout: Duration) {
        self.0
            .timeout_ms
            .set(timeout.as_millis().try_into().unwrap_or(i32::MAX).max(1));
    }

    /// Whether the device itself gives the promised bits for one step of this reduction. It never
    /// does for floats while it [saturates](Self::saturates).
    pub fn can_combine(&self, dtype: DType, op: Op) -> bool {
        let adds = matches!(op, Op::Sum | Op::Mean);
        let chip_can = if self.is_first_910() {
            adds && dtype == DType::F32
        } else if self.is_310() {
            adds && matches!(dtype, DType::F32 | DType::F16 | DType::I16)
        } else {
            types::reducible_type(dtype).is_some()
        };
        chip_can
            && self.library().has("aclrtReduceAsync")
            && !(dtype.is_float() && self.saturates())
    }

    /// Whether the device turns infinities into the largest finite value, and NaNs into zero. A
    /// framework can change this at any time, so it is asked anew. If the runtime will not say, only
    /// chips that start out with infinities and NaNs are taken to keep them.
    pub fn saturates(&self) -> bool {
        let mut mode = ACL_RT_OVERFLOW_MODE_UNDEF;
        // SAFETY: it writes one mode.
        match unsafe { call!(self.library(), aclrtGetDeviceSatMode(&mut mode)) } {
            Err(Error::Load(_)) => self.is_first_910() || self.is_310(),
            asked => asked.is_err() || mode != ACL_RT_OVERFLOW_MODE_INFNAN,
        }
    }

    fn is_first_910(&self) -> bool {
        matches!(
            self.chip().strip_prefix("Ascend910"),
            Some("" | "A" | "B" | "ProA" | "ProB" | "PremiumA")
        )
    }

    fn is_310(&self) -> bool {
        self.chip().starts_with("Ascend310")
    }

    pub(super) fn has_batches(&self) -> bool {
        !self.is_310()
    }

    /// Makes this rank the meeting point of a new communicator. Carry the result to the other ranks.
    ///
    /// # Errors
    /// If HCCL finds no network interface.
    pub fn root_info(&self) -> Result<HcclRootInfo, Error> {
        let mut info = HcclRootInfo::default();
        // SAFETY: it writes one `HcclRootInfo`.
        unsafe { call!(self.library(), HcclGetRootInfo(&mut info)) }.map(|()| info)
    }

    pub(super) fn timeout_ms(&self) -> i32 {
        self.0.timeout_ms.get()
    }
}

fn start(library: &Library) -> Result<(), Error> {
    // SAFETY: null stands for no configuration file.
    match unsafe { call!(library, aclInit(null())) } {
        Err(Error::Acl {
            code: ACL_ERROR_REPEAT_INITIALIZE,
            ..
        }) => Ok(()),
        other => other,
    }
}

impl Drop for Binding {
    fn drop(&mut self) {
        // SAFETY: all that was made on the device held this binding, and so is gone.
        release(|| unsafe { call!(&self.library, aclrtResetDevice(self.id)) });
    }
}
