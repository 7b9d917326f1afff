//! Errors whose variants carry their own messages.

/// Declares an error enum, with each variant's message beside it as `write!` takes one.
///
/// The core crates depend on no derive macro but serde's, so they share this one.
#[doc(hidden)]
#[macro_export]
macro_rules! error_enum {
    ($(#[$meta:meta])* pub enum $type:ident {$(
        $(#[$variant_meta:meta])*
        $variant:ident $({ $($field:ident: $field_type:ty),+ })? $(($inner:ident: $inner_type:ty))?
            => $message:literal $(, $argument:expr)*;
    )+}) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[non_exhaustive]
        #[allow(missing_docs, reason = "fields are named for what they carry")]
        pub enum $type {
            $($(#[$variant_meta])* $variant $({ $($field: $field_type),+ })? $(($inner_type))?,)+
        }

        impl core::fmt::Display for $type {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                match *self {
                    $(Self::$variant $({ $($field),+ })? $(($inner))? => write!(f, $message $(, $argument)*),)+
                }
            }
        }

        impl core::error::Error for $type {}
    };
}
