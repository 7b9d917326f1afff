#![doc = include_str!("../README.md")]
#![cfg_attr(docsrs, feature(doc_cfg))]
#![forbid(unsafe_code)]

mod boxes;
mod digest;
mod error;
mod naming;
mod plan;
mod route;
mod side;
mod stream;
mod transport;

pub use boxes::{BoxMove, HeldBox, box_moves};
pub use error::{Error, TransportError};
pub use naming::Naming;
pub use plan::{SyncPlan, Traffic};
pub use side::Side;
pub use transport::AllToAll;
