//! The C interface, under its own names.
//!
//! The included files are bare lists, so that the loader and the checks against the headers expand the very same text.

#![allow(non_camel_case_types, non_snake_case, reason = "these are the C names")]

use core::ffi::{c_char, c_int, c_void};

macro_rules! enums {
    ($($(#[$doc:meta])* $name:ident { $($variant:ident = $value:expr,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        #[repr(transparent)]
        pub struct $name(pub c_int);

        impl $name {
            /// The value's name in C. A newer library may use values that have none here.
            pub const fn name(self) -> Option<&'static str> {
                match self {
                    $($variant => Some(stringify!($variant)),)*
                    _ => None,
                }
            }
        }

        $(
            #[doc = concat!("A value of [`", stringify!($name), "`].")]
            pub const $variant: $name = $name($value);
        )*
    )*};
}

macro_rules! aliases {
    ($($(#[$doc:meta])* $name:ident = $type:ty;)*) => {$($(#[$doc])* pub type $name = $type;)*};
}

macro_rules! constants {
    ($($name:ident: $type:ty = $value:expr;)*) => {$(
        /// The C constant of this name.
        pub const $name: $type = $value;
    )*};
}

macro_rules! records {
    ($($(#[$attribute:meta])* $kind:ident $name:ident { $($field:ident: $type:ty,)* })*) => {$(
        $(#[$attribute])*
        #[derive(Clone, Copy)]
        #[repr(C)]
        #[allow(missing_docs, reason = "the fields are those of the header")]
        pub $kind $name { $(pub $field: $type,)* }
    )*};
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        #[cfg_attr(feature = "link", link(name = "hccl"), link(name = "hcomm"), link(name = "acl_rt"))]
        unsafe extern "C" {$(
            /// The C function of this name. Calling it needs the `link` feature, or your own linker flags.
            pub fn $name($($argument: $type),*) -> $result;
        )*}
    };
}

include!("enums.rs");
include!("aliases.rs");
include!("constants.rs");
include!("records.rs");
include!("functions.rs");
