//! The sizes of the processor's caches, from which pieces are sized.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

// Linux's numbers for the caches, after the two of the first level.
const SECOND_LEVEL: u32 = 2;
const THIRD_LEVEL: u32 = 3;
const USUAL_SECOND_LEVEL_KIB: u32 = 1 << 10;
const USUAL_THIRD_LEVEL_KIB: u32 = 32 << 10;

#[derive(Clone, Copy)]
pub struct Caches {
    /// The second level, which a core has to itself.
    pub own_bytes: u64,
    /// The third level.
    pub shared_bytes: u64,
}

/// The size that Linux gives for one of the first processor's caches.
fn kib_of(index: u32) -> Option<u32> {
    let path = format!("/sys/devices/system/cpu/cpu0/cache/index{index}/size");
    let kib = std::fs::read_to_string(path)
        .ok()?
        .trim()
        .strip_suffix('K')?
        .parse()
        .ok();
    kib.filter(|&kib| kib > 0)
}

impl Caches {
    /// Ranks must cut a buffer alike, even if one is denied the sizes. So the first to come stores
    /// its finding in `shared`, which starts as zero, and all take that.
    pub(super) fn agreed_through(shared: &AtomicU64) -> Self {
        if shared.load(Relaxed) == 0 {
            let own = u64::from(kib_of(SECOND_LEVEL).unwrap_or(USUAL_SECOND_LEVEL_KIB));
            let last = u64::from(kib_of(THIRD_LEVEL).unwrap_or(USUAL_THIRD_LEVEL_KIB));
            let _ = shared.compare_exchange(0, last << 32 | own, Relaxed, Relaxed);
        }
        let kib = shared.load(Relaxed);
        Self {
            own_bytes: (kib & 0xffff_ffff) << 10,
            shared_bytes: kib >> 32 << 10,
        }
    }
}
