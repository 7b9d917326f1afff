//! The project's checks and benchmarks.

fn main() {}
