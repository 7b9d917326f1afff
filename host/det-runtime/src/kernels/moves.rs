//! The kinds of copy that the runtime makes.

/// A copy of some bytes, between memory that does not overlap.
#[derive(Clone, Copy)]
pub enum Move {
    Copy {
        to: *mut u8,
        from: *const u8,
    },
    /// A copy that goes past the caches, which spares reading the target's old contents.
    Stream {
        to: *mut u8,
        from: *const u8,
    },
    /// Empties a `slot` and refills it. Each of its cache lines then changes hands once, and not twice.
    Refill {
        to: *mut u8,
        slot: *mut u8,
        from: *const u8,
    },
}

impl Move {
    /// The same move, without its first `bytes`.
    pub fn skip(mut self, bytes: usize) -> Self {
        let (Self::Copy { to, from } | Self::Stream { to, from } | Self::Refill { to, from, .. }) =
            &mut self;
        *to = to.wrapping_add(bytes);
        *from = from.wrapping_add(bytes);
        if let Self::Refill { slot, .. } = &mut self {
            *slot = slot.wrapping_add(bytes);
        }
        self
    }

    /// Makes the move with `memcpy`.
    ///
    /// # Safety
    /// As for `ptr::copy_nonoverlapping`, for each pair of its pointers.
    #[inline]
    pub unsafe fn memcpy(self, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Copy { to, from } | Self::Stream { to, from } => {
                    to.copy_from_nonoverlapping(from, bytes)
                }
                Self::Refill { to, slot, from } => {
                    to.copy_from_nonoverlapping(slot, bytes);
                    slot.copy_from_nonoverlapping(from, bytes);
                }
            }
        }
    }
}
