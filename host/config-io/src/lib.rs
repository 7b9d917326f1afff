//! Reads model configs, cluster files, rank tables and measured runs.
