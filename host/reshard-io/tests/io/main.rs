//! Tests of the public API.

mod accounting;
mod attachments;
mod awkward_splits;
mod comparing;
mod damage;
mod deepspeed;
mod every_family;
mod exports;
mod families;
mod folders;
mod named_state;
mod one_layout;
mod output;
mod packed;
mod placements;
mod properties;
mod published_names;
mod recorded;
mod rule_files;
mod runtime;
mod sharing;
mod stages;
mod stored;
mod support;
mod trainers;
mod verl;
