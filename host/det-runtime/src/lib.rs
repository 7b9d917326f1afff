//! Deterministic collectives on threads, shared memory and MPI.
