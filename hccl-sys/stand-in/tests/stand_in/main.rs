//! `hccl-sys` against the stand-in, loaded as the real libraries are.

#![cfg(target_os = "linux")]
#![allow(unsafe_code, reason = "loading a library and calling C are unsafe")]

#[path = "../../../examples/ascend_check.rs"]
mod ascend_check;
mod bits;
mod failures;
mod harness;
mod kernels;
mod loading;
mod ownership;
mod strictness;
