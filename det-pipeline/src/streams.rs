//! The streams that a step waits for.

/// The most streams for reductions. With that of the exchanges, they fill a set.
pub(crate) const MAX_STREAMS: u8 = 31;
#[cfg(feature = "alloc")]
pub(crate) const STREAMS: usize = MAX_STREAMS as usize + 1;

/// A set of streams: bit `i` stands for stream `i`. It is serialised as a list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Streams(pub u32);

impl Streams {
    /// The streams, ascending.
    pub fn iter(self) -> impl Iterator<Item = u8> + Clone {
        (0..(u32::BITS - self.0.leading_zeros()) as u8)
            .filter(move |stream| self.0 >> stream & 1 == 1)
    }
}

#[cfg(feature = "serde")]
mod stored {
    use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Visitor};
    use serde::ser::{Serialize, SerializeSeq, Serializer};

    use super::Streams;

    impl Serialize for Streams {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            let mut list = serializer.serialize_seq(Some(self.0.count_ones() as usize))?;
            self.iter()
                .try_for_each(|stream| list.serialize_element(&stream))?;
            list.end()
        }
    }

    struct List;

    impl<'de> Visitor<'de> for List {
        type Value = Streams;

        fn expecting(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
            f.write_str("a list of streams")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Streams, A::Error> {
            let mut streams = Streams(0);
            while let Some(stream) = list.next_element::<u8>()? {
                let bit = 1u32.checked_shl(stream.into());
                streams.0 |= bit
                    .ok_or_else(|| A::Error::custom(format_args!("there is no stream {stream}")))?;
            }
            Ok(streams)
        }
    }

    impl<'de> Deserialize<'de> for Streams {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            deserializer.deserialize_seq(List)
        }
    }
}
