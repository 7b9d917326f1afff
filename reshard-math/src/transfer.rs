//! One box of elements on its way from one rank to another.

use crate::{CopyError, ElementSize, Region, Runs, Window};

/// One box of elements that goes from one rank's source shard to one rank's target shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Transfer {
    /// The sending rank.
    pub from: u32,
    /// The receiving rank.
    pub to: u32,
    /// The box in the whole tensor.
    pub region: Region,
    /// The same elements in the sender's shard.
    pub source: Window,
    /// The same elements in the receiver's shard.
    pub target: Window,
}

impl Transfer {
    /// Whether the rank already has the elements.
    pub fn is_local(&self) -> bool {
        self.from == self.to
    }

    /// The number of elements.
    pub fn elements(&self) -> u64 {
        self.region.size().elements()
    }

    /// The byte runs straight from the source shard to the target shard.
    ///
    /// # Errors
    /// As [`Runs::new`].
    pub fn runs(&self, element: ElementSize) -> Result<Runs, CopyError> {
        Runs::new(element, &self.source, &self.target)
    }

    /// Gathers the elements from the sender's shard into a row-major message.
    ///
    /// # Errors
    /// As [`Runs::new`] and [`Runs::copy`].
    pub fn pack(
        &self,
        element: ElementSize,
        shard: &[u8],
        message: &mut [u8],
    ) -> Result<(), CopyError> {
        Runs::new(element, &self.source, &Window::whole(*self.region.size()))?.copy(shard, message)
    }

    /// Puts a message made by [`Transfer::pack`] in its place in the receiver's shard.
    ///
    /// # Errors
    /// As [`Runs::new`] and [`Runs::copy`].
    pub fn unpack(
        &self,
        element: ElementSize,
        message: &[u8],
        shard: &mut [u8],
    ) -> Result<(), CopyError> {
        Runs::new(element, &Window::whole(*self.region.size()), &self.target)?.copy(message, shard)
    }
}
