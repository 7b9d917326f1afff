//! `reshard`, `inspect` and `diff`.

pub(crate) mod diff;
pub(crate) mod inspect;
pub(crate) mod layout;
pub(crate) mod reshard;
pub(crate) mod source;
pub(crate) mod target;
