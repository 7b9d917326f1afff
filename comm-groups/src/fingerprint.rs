//! A short summary of a plan.

use core::fmt;

use crate::Plan;

/// A hash of a plan's names, groups and settings, for ranks to compare before they block.
///
/// It is the same on every machine and in every release, and does not depend on how the groups were described. It
/// finds mistakes, and is no defence against forgery.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Fingerprint(pub u64);

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl Plan<'_> {
    /// The plan's fingerprint. It takes a step for each evenly spaced group, and for each rank of the others.
    pub fn fingerprint(&self) -> Fingerprint {
        let mut state = 0u64;
        // SplitMix64's finaliser: a bijection, so a change of one word always shows.
        let mut feed = |word: u32| {
            let mut x = (state ^ u64::from(word)).wrapping_add(0x9e37_79b9_7f4a_7c15);
            x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
            state = x ^ (x >> 31);
        };
        for (name, family, settings) in self.families() {
            feed(name.len() as u32);
            name.bytes().for_each(|byte| feed(byte.into()));
            feed(settings.buffer_mib);
            feed(settings.platform as u32);
            feed(settings.mode.code());
            feed(u32::from(settings.exclusive) | u32::from(settings.on_host) << 1);
            feed(family.count());
            for group in family.groups() {
                let stride = group.stride();
                feed(group.size());
                feed(stride.unwrap_or(0));
                match stride {
                    Some(_) => feed(group.first().0),
                    None => group.ranks().for_each(|rank| feed(rank.0)),
                }
            }
        }
        Fingerprint(state)
    }
}
