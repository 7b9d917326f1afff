//! Serialisation, with every value read back through its constructor.

use core::fmt;
use core::marker::PhantomData;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::list::List;
use crate::region::Dims;
use crate::{Layout, MAX_AXES, Mesh, Region, Shape, Split, Window};

impl<T: Serialize, const N: usize> Serialize for List<T, N> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

struct ListVisitor<T, const N: usize>(PhantomData<T>);

impl<'de, T: Deserialize<'de> + Copy + Default, const N: usize> Visitor<'de> for ListVisitor<T, N> {
    type Value = List<T, N>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a list of at most {N} items")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let mut list = List::default();
        while let Some(item) = items.next_element()? {
            list.push(item)
                .ok_or_else(|| A::Error::invalid_length(N + 1, &self))?;
        }
        Ok(list)
    }
}

impl<'de, T: Deserialize<'de> + Copy + Default, const N: usize> Deserialize<'de> for List<T, N> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(ListVisitor(PhantomData))
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct RegionFields {
    start: Dims,
    size: Shape,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct WindowFields {
    shape: Shape,
    region: Region,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct LayoutFields {
    shape: Shape,
    mesh: Mesh,
    splits: List<Split, MAX_AXES>,
}

/// Writes a type as its plain form, and reads it by checking that form.
macro_rules! through {
    ($checked:ty, $plain:ty, $to_plain:expr, $check:expr) => {
        impl Serialize for $checked {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                let to_plain: fn(&Self) -> $plain = $to_plain;
                to_plain(self).serialize(serializer)
            }
        }

        impl<'de> Deserialize<'de> for $checked {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let check: fn($plain) -> Result<Self, crate::LayoutError> = $check;
                check(<$plain>::deserialize(deserializer)?).map_err(D::Error::custom)
            }
        }
    };
}

through!(Shape, Dims, |shape| shape.0, |dims| Shape::new(&dims));
through!(Mesh, List<u32, MAX_AXES>, |mesh| mesh.sizes, |sizes| Mesh::new(&sizes));
through!(
    Region,
    RegionFields,
    |&Region { start, size }| RegionFields { start, size },
    |fields| Region::new(&fields.start, &fields.size)
);
through!(
    Window,
    WindowFields,
    |&Window { shape, region }| WindowFields { shape, region },
    |fields| Window::new(fields.shape, fields.region)
);
through!(
    Layout,
    LayoutFields,
    |&Layout {
         shape,
         mesh,
         splits,
     }| LayoutFields {
        shape,
        mesh,
        splits
    },
    |fields| Layout::new(&fields.shape, fields.mesh, &fields.splits)
);
