//! Counts of layers for each chunk or stage, held inline so that a layout stays `Copy`.

use core::fmt;

use crate::{Module, Rejection};

/// Up to `N` counts of layers, each at most 255.
///
/// ```
/// use shardwright_cost_model::StageLayers;
///
/// let sizes = StageLayers::new([7, 9, 9, 7])?;
/// assert_eq!((sizes.len(), sizes.to_string()), (4, "7,9,9,7".to_owned()));
/// # Ok::<(), shardwright_cost_model::Rejection>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LayerCounts<const N: usize> {
    len: u16,
    counts: [u8; N],
}

/// The layers in each of a pipeline's chunks, in the model's order.
pub type StageLayers = LayerCounts<256>;

impl<const N: usize> Default for LayerCounts<N> {
    fn default() -> Self {
        Self {
            len: 0,
            counts: [0; N],
        }
    }
}

impl<const N: usize> LayerCounts<N> {
    /// A list of these counts.
    ///
    /// # Errors
    /// If there are more than `N` counts, or one is above 255.
    pub fn new(counts: impl IntoIterator<Item = u32>) -> Result<Self, Rejection> {
        let mut list = Self::default();
        counts.into_iter().try_for_each(|count| list.push(count))?;
        Ok(list)
    }

    fn push(&mut self, count: u32) -> Result<(), Rejection> {
        let place = self.counts.get_mut(usize::from(self.len));
        match (place, u8::try_from(count), self.len.checked_add(1)) {
            (Some(place), Ok(count), Some(len)) => (*place, self.len) = (count, len),
            _ => return Err(Rejection::LongList { most: N }),
        }
        Ok(())
    }

    /// How many counts there are.
    pub fn len(&self) -> usize {
        self.len.into()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The counts.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = u32> + Clone {
        self.as_slice().iter().copied().map(u32::from)
    }

    pub(crate) fn as_slice(&self) -> &[u8] {
        &self.counts[..self.len()]
    }
}

impl<const N: usize> fmt::Debug for LayerCounts<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_slice().fmt(f)
    }
}

/// The counts with commas between, as a flag takes them.
impl<const N: usize> fmt::Display for LayerCounts<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        crate::macros::with_commas(f, self.iter())
    }
}

type PerStage = LayerCounts<32>;

/// For each [`Module`] that is not recomputed in every layer: in how many layers of each stage it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ModuleLayers([PerStage; Module::ALL.len()]);

impl ModuleLayers {
    /// Sets a module's counts: one for each stage, or one for all of them.
    ///
    /// # Errors
    /// If a count is above 255, or more than 32 stages are listed and they are not all alike.
    pub fn with(mut self, module: Module, counts: &[u32]) -> Result<Self, Rejection> {
        let alike = counts.windows(2).all(|pair| pair[0] == pair[1]);
        let kept = if alike { 1 } else { counts.len() };
        self.0[module as usize] = PerStage::new(counts.iter().copied().take(kept))?;
        Ok(self)
    }

    /// In how many layers of a stage the module is recomputed, or `None` for all.
    pub fn on(&self, module: Module, stage: u32) -> Option<u32> {
        let counts = self.0[module as usize].as_slice();
        counts
            .get(stage as usize)
            .or(counts.first())
            .map(|&count| count.into())
    }

    /// The lengths of the lists whose stages are not all alike.
    pub(crate) fn uneven(&self) -> impl Iterator<Item = usize> {
        self.0
            .iter()
            .map(PerStage::len)
            .filter(|&stages| stages > 1)
    }
}

#[cfg(feature = "serde")]
mod stored {
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::{LayerCounts, Module, ModuleLayers, PerStage};
    use crate::macros::fold_list;

    impl<const N: usize> Serialize for LayerCounts<N> {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.collect_seq(self.iter())
        }
    }

    impl<'de, const N: usize> Deserialize<'de> for LayerCounts<N> {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            fold_list(deserializer, |mut list: Self, count| {
                list.push(count).map(|()| list)
            })
        }
    }

    /// A list of pairs: a module, and its counts.
    impl Serialize for ModuleLayers {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            let pairs = Module::ALL.iter().zip(&self.0);
            serializer.collect_seq(pairs.filter(|(_, counts)| !counts.is_empty()))
        }
    }

    impl<'de> Deserialize<'de> for ModuleLayers {
        fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
            fold_list(
                deserializer,
                |mut all: Self, (module, counts): (Module, PerStage)| {
                    all.0[module as usize] = counts;
                    Ok(all)
                },
            )
        }
    }
}
