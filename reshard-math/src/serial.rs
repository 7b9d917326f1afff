//! Serialisation, with every value read back through its constructor.

use core::fmt;
use core::marker::PhantomData;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::list::List;
use crate::region::PerDim;
use crate::{Dims, Layout, MAX_AXES, Mesh, Region, Split, Window};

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

#[derive(Deserialize)]
#[serde(rename = "Region", deny_unknown_fields)]
struct RegionFields {
    start: PerDim,
    size: Dims,
}

#[derive(Deserialize)]
#[serde(rename = "Window", deny_unknown_fields)]
struct WindowFields {
    shape: Dims,
    region: Region,
}

#[derive(Deserialize)]
#[serde(rename = "Layout", deny_unknown_fields)]
struct LayoutFields {
    shape: Dims,
    mesh: Mesh,
    splits: List<Split, MAX_AXES>,
}

/// Reads a type by checking its plain form.
macro_rules! checked {
    ($checked:ty, |$value:ident: $plain:ty| $check:expr) => {
        impl<'de> Deserialize<'de> for $checked {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                let $value = <$plain>::deserialize(deserializer)?;
                $check.map_err(D::Error::custom)
            }
        }
    };
}

checked! { Dims, |lengths: PerDim| Dims::new(&lengths) }
checked! { Mesh, |sizes: List<u32, MAX_AXES>| Mesh::new(&sizes) }
checked! { Region, |plain: RegionFields| Region::new(&plain.start, &plain.size) }
checked! { Window, |plain: WindowFields| Window::new(plain.shape, plain.region) }
checked! { Layout, |plain: LayoutFields| Layout::new(&plain.shape, plain.mesh, &plain.splits) }
