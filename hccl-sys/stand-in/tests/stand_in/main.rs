//! `hccl-sys` against the stand-in, loaded as the real libraries are.

#![cfg(target_os = "linux")]
#![allow(unsafe_code, reason = "loading a library and calling C are unsafe")]

#[path = "../../../examples/ascend_check/main.rs"]
mod ascend_check;
mod bits;
mod chips;
mod failures;
mod harness;
mod kernels;
mod lending;
mod loading;
mod ownership;
mod queueing;
mod strictness;
