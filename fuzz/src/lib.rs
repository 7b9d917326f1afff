//! Drawing arguments from the fuzzer's bytes.

use libfuzzer_sys::arbitrary::{Arbitrary, Unstructured};

/// Gives zeros once the bytes run out, so that drawing never fails.
pub struct Draw<'a>(Unstructured<'a>);

impl<'a> Draw<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(Unstructured::new(bytes))
    }

    pub fn any<T: Arbitrary<'a> + Default>(&mut self) -> T {
        self.0.arbitrary().unwrap_or_default()
    }

    pub fn below(&mut self, end: u32) -> u32 {
        self.0.int_in_range(0..=end - 1).unwrap_or(0)
    }

    pub fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len() as u32) as usize]
    }

    pub fn list<T>(&mut self, most: u32, mut item: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.below(most + 1)).map(|_| item(self)).collect()
    }

    pub fn maybe<T>(&mut self, item: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.any::<bool>().then(|| item(self))
    }

    /// Mostly small, and else a power of two, just below one, or anything.
    pub fn size(&mut self) -> u64 {
        match self.below(8) {
            0..=3 => (1 + self.below(9)).into(),
            4 | 5 => 1 << self.below(64),
            6 => u64::MAX >> self.below(64),
            _ => self.any(),
        }
    }

    pub fn count(&mut self) -> u32 {
        let size = self.size();
        u32::try_from(size).unwrap_or((size >> 32) as u32)
    }
}

/// The running totals of `counts`.
pub fn ends(mut counts: Vec<u64>) -> Vec<u64> {
    for index in 1..counts.len() {
        counts[index] += counts[index - 1];
    }
    counts
}

/// Drops the value, after printing the error as a user would see it.
pub fn shown<T>(result: Result<T, impl ToString>) -> Option<T> {
    result
        .inspect_err(|error| assert!(!error.to_string().is_empty()))
        .ok()
}
