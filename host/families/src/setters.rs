//! Builder methods for the records that are written as constants.

/// Declares methods that each set one field, as `name(arguments): field = value;`.
macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident($($argument:ident: $kind:ty),*): $($field:ident).+ = $value:expr;)*) => {$(
        $(#[$doc])*
        pub const fn $name(mut self, $($argument: $kind),*) -> Self {
            self.$($field).+ = $value;
            self
        }
    )*};
}
