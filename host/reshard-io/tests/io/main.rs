//! Tests of the public API.

mod accounting;
mod attachments;
mod awkward_splits;
mod comparing;
mod damage;
mod every_family;
mod exports;
mod families;
mod folders;
mod one_layout;
mod output;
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
