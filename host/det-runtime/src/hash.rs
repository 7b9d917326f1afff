//! A hash that is stable across builds, since the ranks of a job may run different ones.

/// The mixing step of SplitMix64.
pub fn mix(x: u64) -> u64 {
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

pub fn of_words(words: impl IntoIterator<Item = u64>) -> u64 {
    let absorb = |hash: u64, word| mix(hash.wrapping_add(0x9e37_79b9_7f4a_7c15) ^ word);
    words.into_iter().fold(0, absorb)
}

pub fn of_text(text: &str) -> u64 {
    of_words(text.bytes().map(u64::from))
}
