//! Tensor shards and the transfers between two layouts, without std.
#![no_std]
