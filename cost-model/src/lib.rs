//! Step time, memory and layout search for distributed LLM training, without std.
#![no_std]
