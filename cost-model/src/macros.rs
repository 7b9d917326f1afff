//! Lists of rules, and enums and sets whose members have one spelling.

/// The words of the first rule whose condition holds. Later conditions are not worked out.
macro_rules! first_of {
    ($($condition:expr => $words:literal,)+) => {
        $(if $condition { Some($words) } else)+ { None }
    };
}

/// An enum whose variants are spelt alike in flags, files and serialised values.
macro_rules! named_enum {
    ($(#[$meta:meta])* $type:ident { $($(#[$variant_meta:meta])* $variant:ident = $name:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
        pub enum $type {
            $($(#[$variant_meta])* #[cfg_attr(feature = "serde", serde(rename = $name))] $variant,)+
        }

        impl $type {
            /// Every variant, in order.
            pub const ALL: &'static [Self] = &[$(Self::$variant),+];

            /// Its spelling in flags and files.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }

            /// The variant with this spelling.
            pub fn from_name(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|variant| variant.name() == name)
            }
        }

        impl core::fmt::Display for $type {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.pad(self.name())
            }
        }
    };
}

/// A named enum of fitted constants, each with its range, its prior and its meaning.
macro_rules! constants {
    ($(#[$meta:meta])* $type:ident: $(
        $constant:ident = $name:literal, $min:literal..=$max:literal,
        textbook $textbook:literal, spread $spread:literal, $meaning:literal;
    )+) => {
        named_enum! {
            $(#[$meta])*
            #[non_exhaustive]
            $type { $(#[doc = $meaning] $constant = $name,)+ }
        }

        impl $type {
            pub(crate) const fn prior(self) -> crate::fit::Prior {
                match self {$(
                    Self::$constant => crate::fit::Prior {
                        min: $min,
                        textbook: $textbook,
                        max: $max,
                        spread: $spread,
                        meaning: $meaning,
                    },
                )+}
            }

            /// Its physical meaning, in a line.
            pub fn meaning(self) -> &'static str {
                self.prior().meaning
            }

            /// The values that it may take.
            pub fn range(self) -> core::ops::RangeInclusive<f64> {
                self.prior().min..=self.prior().max
            }
        }
    };
}

/// A set of a named enum's variants, in one byte. It is stored as a list of their names.
macro_rules! named_set {
    ($(#[$meta:meta])* $type:ident of $member:ident) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $type(u8);

        impl $type {
            /// The set with nothing in it.
            pub const NONE: Self = Self(0);

            /// The same set with one more member.
            #[must_use]
            pub const fn with(self, member: $member) -> Self {
                Self(self.0 | 1 << member as u8)
            }

            /// The same set without a member.
            #[must_use]
            pub const fn without(self, member: $member) -> Self {
                Self(self.0 & !(1 << member as u8))
            }

            /// Whether it has this member.
            pub const fn contains(self, member: $member) -> bool {
                self.0 & 1 << member as u8 != 0
            }

            /// Whether it has no member.
            pub const fn is_empty(self) -> bool {
                self.0 == 0
            }

            /// Its members, in order.
            pub fn iter(self) -> impl Iterator<Item = $member> + Clone {
                $member::ALL.iter().copied().filter(move |&member| self.contains(member))
            }
        }

        impl FromIterator<$member> for $type {
            fn from_iter<I: IntoIterator<Item = $member>>(members: I) -> Self {
                members.into_iter().fold(Self::NONE, Self::with)
            }
        }

        impl core::fmt::Debug for $type {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.debug_set().entries(self.iter()).finish()
            }
        }

        /// The names with commas between, as a flag takes them.
        impl core::fmt::Display for $type {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                crate::macros::with_commas(f, self.iter())
            }
        }

        #[cfg(feature = "serde")]
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_seq(self.iter())
            }
        }

        #[cfg(feature = "serde")]
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                crate::macros::fold_list(deserializer, |set: Self, member| Ok(set.with(member)))
            }
        }
    };
}

pub(crate) fn with_commas(
    f: &mut core::fmt::Formatter<'_>,
    items: impl Iterator<Item: core::fmt::Display>,
) -> core::fmt::Result {
    let mut items = items.enumerate();
    items.try_for_each(|(index, item)| write!(f, "{}{item}", if index > 0 { "," } else { "" }))
}

/// Reads a stored list into a value of fixed size, one item at a time.
#[cfg(feature = "serde")]
pub(crate) fn fold_list<'de, D, Item, T>(
    deserializer: D,
    add: fn(T, Item) -> Result<T, crate::Rejection>,
) -> Result<T, D::Error>
where
    D: serde::Deserializer<'de>,
    Item: serde::Deserialize<'de>,
    T: Default,
{
    struct Fold<T, Item>(fn(T, Item) -> Result<T, crate::Rejection>);

    impl<'de, T: Default, Item: serde::Deserialize<'de>> serde::de::Visitor<'de> for Fold<T, Item> {
        type Value = T;

        fn expecting(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
            f.write_str("a list")
        }

        fn visit_seq<A: serde::de::SeqAccess<'de>>(self, mut list: A) -> Result<T, A::Error> {
            let mut value = T::default();
            while let Some(item) = list.next_element()? {
                value = self.0(value, item).map_err(serde::de::Error::custom)?;
            }
            Ok(value)
        }
    }

    deserializer.deserialize_seq(Fold(add))
}
