//! Process groups and their creation order for distributed training, without std.
#![no_std]
