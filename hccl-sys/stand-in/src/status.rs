//! How a call is refused.

use std::cell::Cell;

use hccl_sys::*;

thread_local!(pub static DEVICE: Cell<Option<i32>> = const { Cell::new(None) });

/// A status code of either library, and why.
pub struct Refusal(pub i32, pub String);

pub type Outcome<T = ()> = Result<T, Refusal>;

pub trait Status: Sized {
    const INTERNAL: Self;
    fn of(code: i32) -> Self;
    fn code(self) -> i32;
}

impl Status for aclError {
    const INTERNAL: Self = ACL_ERROR_RT_INTERNAL_ERROR;
    fn of(code: i32) -> Self {
        code
    }
    fn code(self) -> i32 {
        self
    }
}

impl Status for HcclResult {
    const INTERNAL: Self = HCCL_E_INTERNAL;
    fn of(code: i32) -> Self {
        if code >= ACL_ERROR_INVALID_PARAM {
            HCCL_E_PARA
        } else {
            Self(code)
        }
    }
    fn code(self) -> i32 {
        self.0
    }
}

pub fn refuse(status: impl Status, why: impl Into<String>) -> Refusal {
    Refusal(status.code(), why.into())
}

pub fn require(condition: bool, status: impl Status, why: &str) -> Outcome {
    if condition {
        Ok(())
    } else {
        Err(refuse(status, why))
    }
}

pub fn device() -> Outcome<i32> {
    DEVICE
        .get()
        .ok_or_else(|| refuse(ACL_ERROR_RT_CONTEXT_NULL, "this thread has set no device"))
}

/// Writes an output parameter.
pub unsafe fn put<T>(target: *mut T, value: T) -> Outcome {
    require(!target.is_null(), HCCL_E_PTR, "an output is null")?;
    // SAFETY: the C caller's promise.
    unsafe { target.write(value) };
    Ok(())
}
