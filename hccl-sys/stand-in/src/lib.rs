//! A shared library with the symbols of HCCL and ACL, in which each thread plays a rank.
//!
//! It is as awkward as the documents allow. Work runs only while someone waits for it, in a random order that respects
//! streams and events. A send blocks until it is received, and a batch serves one peer at a time. Links are made at
//! first use. An all-to-all overwrites the gaps between its receives. A failed task is reported on its own stream only.
//! Device addresses cannot be dereferenced. Misuse that a real library might let pass, such as a race between streams,
//! is noted as a violation. The `StandIn*` functions steer it.
//!
//! Each exported function is unsafe on the terms of the C function that it imitates.

#![allow(
    unsafe_code,
    non_snake_case,
    clippy::missing_safety_doc,
    reason = "these are C functions"
)]

/// Exports C functions whose bodies get the locked state and may use `?`. Each can be made to fail.
macro_rules! export {
    ($(fn $name:ident($state:ident $(, $argument:ident: $type:ty)*) -> $status:ty $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> $status {
            #[allow(unused_mut, unused_unsafe, reason = "only some bodies need them")]
            $crate::control::enter(stringify!($name), |mut $state| {
                // SAFETY: the caller passes pointers that are valid as C requires.
                unsafe { $body }
            })
        }
    )*};
}

mod chip;
mod collectives;
mod communicators;
mod control;
mod links;
mod progress;
mod runtime;
mod state;
mod status;
mod transfers;
mod unsupported;
mod work;
