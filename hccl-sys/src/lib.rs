//! Bindings to Huawei's HCCL and ACL, with deterministic schedules on top.
#![no_std]
