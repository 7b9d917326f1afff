//! Collective schedules whose bits survive any change of cluster, without std.
#![no_std]
