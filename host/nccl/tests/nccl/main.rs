//! The real executor and the real kernel's source, on a stand-in for NVIDIA's libraries. It needs a C++ compiler.
#![cfg(target_os = "linux")]
#![allow(unsafe_code, reason = "the tests steer a C library")]

mod bits;
#[path = "../../examples/nccl_check.rs"]
#[allow(dead_code, reason = "its `main`")]
mod check;
mod failures;
mod groups;
mod harness;
