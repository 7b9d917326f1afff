//! Records that are read alike from flags, keywords, files and tables.
//!
//! [`read`] fills any type that derives `Deserialize` from a tree of values, as people type them:
//!
//! ```
//! use shardwright_config_io::keys::{self, LayoutKeys};
//!
//! let typed = serde_json::json!({"tp": "4", "pp": 2.0, "recompute_modules": "norm, MLA_UP", "ep": null});
//! let layout = keys::read::<LayoutKeys>(&typed)?.space()?.pinned_layout();
//! assert_eq!(layout.to_string(), "tp 4, pp 2, zero 0, micro-batch 1, recomputing norm,mla-up");
//!
//! let error = keys::read::<LayoutKeys>(&serde_json::json!({"microbatch": 2})).unwrap_err();
//! assert_eq!(error.to_string(), r#"unknown key "microbatch"; did you mean "micro_batch"?"#);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#[cfg(feature = "clap")]
pub mod flags;
mod job;
mod layout;
mod lenient;
mod serving;

pub use job::{JobKeys, TrainingKeys};
pub use layout::{LayoutKeys, with_stage_layers};
pub use lenient::{KeyError, KeyProblem, read, read_known};
pub(crate) use lenient::{names, read_file, split_items};
pub use serving::{DeploymentKeys, WorkloadKeys};

/// Declares a record of options that [`keys::read`](crate::keys::read) can fill, and clap too if the
/// calling crate's `clap` feature is on. Each field's doc is then its help.
///
/// A field's attributes come in this order: docs, `#[serde(..)]`, `#[arg(..)]`. The last fields may be
/// marked `#[flatten = "..name"]`. They hold other such records, whose keys and flags stand beside this
/// one's.
#[macro_export]
macro_rules! options {
    ($(#[doc = $doc:literal])+ $(#[heading = $heading:literal])? $(#[derive $derives:tt])? pub struct $type:ident {
        $(
            $(#[doc = $help:literal])+ $(#[serde $serde:tt])? $(#[arg $arg:tt])+
            pub $field:ident: $field_type:ty,
        )*
        $(#[flatten = $marker:literal] pub $part:ident: $part_type:ty,)*
    }) => {
        $(#[doc = $doc])+
        #[derive(Clone, Debug, Default, PartialEq, serde::Deserialize)]
        $(#[derive $derives])?
        #[serde(default)]
        #[cfg_attr(feature = "clap", derive(clap::Args), group(skip) $(, command(next_help_heading = $heading))?)]
        #[allow(rustdoc::broken_intra_doc_links, reason = "help gives a default in brackets")]
        pub struct $type {
            $(
                $(#[doc = $help])+ $(#[serde $serde])? $(#[cfg_attr(feature = "clap", arg $arg)])+
                pub $field: $field_type,
            )*
            $(
                #[serde(rename = $marker)]
                #[cfg_attr(feature = "clap", command(flatten))]
                #[allow(missing_docs, reason = "its type says what it is")]
                pub $part: $part_type,
            )*
        }
    };
}
