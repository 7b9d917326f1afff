//! Copies on x86-64 to and from memory that another core has in its cache, a cache line at a time.
//!
//! There, the string instruction behind `memcpy` can take twice as long as vector loads and stores.

use super::Move;
use super::tree::{LINE_BYTES, prefetch_ahead};

/// Registers that hold one cache line.
pub trait Line: Copy {
    /// Stores past the caches. `to` starts a cache line, and the processor supports the registers.
    unsafe fn stream(to: *mut u8, line: Self);
}

/// Moves the first bytes, up to the end of the last whole line, and returns their number.
///
/// # Safety
/// As for `Move::memcpy`; `bytes` is at least one line, and the processor supports `L`.
#[inline(always)]
pub unsafe fn whole_lines<L: Line>(what: Move, bytes: usize) -> usize {
    let mut done = 0;
    // SAFETY: every line lies within the first `bytes`, and streamed ones are aligned. The fence
    // orders streamed stores before anything that this thread does next.
    unsafe {
        match what {
            Move::Copy { to, from } => {
                while bytes - done >= LINE_BYTES {
                    let line = load::<L>(from.add(done));
                    to.add(done).cast::<L>().write_unaligned(line);
                    done += LINE_BYTES;
                }
            }
            Move::Stream { to, from } => {
                done = to.addr().wrapping_neg() % LINE_BYTES;
                what.memcpy(done);
                while bytes - done >= LINE_BYTES {
                    L::stream(to.add(done), load(from.add(done)));
                    done += LINE_BYTES;
                }
                std::arch::x86_64::_mm_sfence();
            }
            Move::Refill { to, slot, from } => {
                while bytes - done >= LINE_BYTES {
                    let slot = slot.add(done).cast::<L>();
                    let (old, new) = (load::<L>(slot.cast()), load::<L>(from.add(done)));
                    slot.write_unaligned(new);
                    to.add(done).cast::<L>().write_unaligned(old);
                    done += LINE_BYTES;
                }
            }
        }
    }
    done
}

/// # Safety
/// A line is readable at `from`.
#[inline(always)]
unsafe fn load<L: Line>(from: *const u8) -> L {
    prefetch_ahead(from);
    // SAFETY: the caller's promise.
    unsafe { from.cast::<L>().read_unaligned() }
}
