//! Reads, writes and reshards model checkpoints.
