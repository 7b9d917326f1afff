//! Tests of the public API.

mod comparing;
mod damage;
mod families;
mod field_cases;
mod one_layout;
mod output;
mod placements;
mod properties;
mod rule_files;
mod runtime;
mod sharing;
mod stored;
mod support;
