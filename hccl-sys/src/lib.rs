#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![cfg_attr(not(feature = "load"), no_std)]
#![allow(unsafe_code, reason = "this crate is the boundary to C")]

mod abi;
mod config;
#[cfg(feature = "load")]
mod load;
#[cfg(feature = "schedule")]
pub mod schedule;
#[cfg(feature = "serde")]
mod stored;

pub use abi::*;
pub use config::HcclCommConfigInit;
#[cfg(feature = "load")]
pub use load::{Library, LoadError};
