//! Ranks, meshes and clusters for distributed training, without std.
#![no_std]
