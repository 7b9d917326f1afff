//! Fused tree reductions: every operand is read once, and every target written once.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "x86_64")]
mod lines;
mod moves;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;
#[cfg(test)]
mod tests;
mod tree;

use std::fmt;

use shardwright_det_pipeline::{DType, Reduction};

pub(crate) use moves::Move;
pub(crate) use tree::{Source, Tree};

/// Below so many bytes, `memcpy` is as fast.
#[cfg(target_arch = "x86_64")]
const SHORTEST_MOVE_BY_LINES: usize = 512;

/// A set of kernels that this processor can run. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Simd(Instructions);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Instructions {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx512,
    #[cfg(target_arch = "aarch64")]
    Neon,
}

impl Simd {
    /// Plain Rust, for any processor.
    pub const PORTABLE: Self = Self(Instructions::Portable);

    /// The widest that the processor has: AVX-512, AVX2 with F16C, or NEON.
    pub fn detect() -> Self {
        Self::available().next().unwrap_or(Self::PORTABLE)
    }

    /// All that this processor can run, the widest first.
    fn available() -> impl Iterator<Item = Self> {
        [
            #[cfg(target_arch = "x86_64")]
            (is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512dq"))
                .then_some(Instructions::Avx512),
            #[cfg(target_arch = "x86_64")]
            (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c"))
                .then_some(Instructions::Avx2),
            #[cfg(target_arch = "aarch64")]
            std::arch::is_aarch64_feature_detected!("neon").then_some(Instructions::Neon),
            Some(Instructions::Portable),
        ]
        .into_iter()
        .flatten()
        .map(Self)
    }
}

impl fmt::Display for Simd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self.0 {
            Instructions::Portable => "portable",
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2 => "avx2",
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx512 => "avx512",
            #[cfg(target_arch = "aarch64")]
            Instructions::Neon => "neon",
        })
    }
}

impl Simd {
    /// Computes `tree`.
    ///
    /// # Safety
    /// The sources form one tree, no deeper than a schedule's. Each is readable and each target
    /// writable for `len` elements, at any alignment, and nothing else uses the targets or writes
    /// the sources meanwhile. A target overlaps a source exactly, in one type, or not at all.
    #[inline]
    pub(crate) unsafe fn reduce(self, tree: &Tree<'_>) {
        // SAFETY: the caller's promise is passed on, and `detect` found these instructions.
        unsafe {
            let done = match self.0 {
                _ if tree.len < tree::SHORTEST_VECTOR_RUN => 0,
                Instructions::Portable => 0,
                #[cfg(target_arch = "x86_64")]
                Instructions::Avx2 => avx2::reduce(tree),
                #[cfg(target_arch = "x86_64")]
                Instructions::Avx512 => avx512::reduce(tree),
                #[cfg(target_arch = "aarch64")]
                Instructions::Neon => neon::reduce(tree),
            };
            if done < tree.len {
                portable::reduce(tree, done);
            }
        }
    }

    /// Moves bytes to or from memory that another core has in its cache.
    ///
    /// # Safety
    /// As for `Move::memcpy`.
    #[inline]
    pub(crate) unsafe fn move_bytes(self, what: Move, bytes: usize) {
        // SAFETY: the caller's promise is passed on, and `detect` found these instructions.
        unsafe {
            let done = match self.0 {
                #[cfg(target_arch = "x86_64")]
                Instructions::Avx2 if bytes >= SHORTEST_MOVE_BY_LINES => {
                    avx2::move_lines(what, bytes)
                }
                #[cfg(target_arch = "x86_64")]
                Instructions::Avx512 if bytes >= SHORTEST_MOVE_BY_LINES => {
                    avx512::move_lines(what, bytes)
                }
                _ => 0,
            };
            what.skip(done).memcpy(bytes - done);
        }
    }

    /// Turns `leaf` into a partial sum in `target`.
    pub(crate) fn convert(self, reduction: Reduction, target: &mut [u8], leaf: &[u8]) {
        self.reduce_one(reduction, None, target, leaf, reduction.dtype());
    }

    /// Turns `sum`, the partial sum of all `leaves`, into the result in `target`.
    pub(crate) fn finish(self, reduction: Reduction, leaves: u64, target: &mut [u8], sum: &[u8]) {
        let dtype = reduction.partial_dtype();
        self.reduce_one(reduction, Some(leaves), target, sum, dtype);
    }

    /// Computes a tree of one operand.
    #[inline]
    fn reduce_one(
        self,
        reduction: Reduction,
        finish: Option<u64>,
        target: &mut [u8],
        source: &[u8],
        source_dtype: DType,
    ) {
        let tree = Tree {
            reduction,
            source_dtype,
            finish,
            sources: &[Source::new(source.as_ptr(), 0)],
            targets: &[target.as_mut_ptr()],
            len: source.len() / source_dtype.size() as usize,
        };
        assert!(target.len() >= tree.len * tree.target_dtype().size() as usize);
        // SAFETY: the two slices are distinct, and each has room for `len` elements.
        unsafe { self.reduce(&tree) }
    }

    /// Adds the partial sum `last` to the top of `stack`, that to the one below, and so on, in one
    /// pass that leaves the result at the bottom.
    pub(crate) fn collapse(self, reduction: Reduction, stack: &mut [u8], last: &[u8]) {
        let mut sources = [Source::new(last.as_ptr(), 0); tree::MAX_DEPTH];
        let Some(below @ 1..) = stack.len().checked_div(last.len()) else {
            return;
        };
        let bottom = stack.as_mut_ptr();
        for (index, source) in sources[..below].iter_mut().enumerate() {
            source.start = bottom.wrapping_add(index * last.len());
        }
        sources[below].merges = below as u8;
        let source_dtype = reduction.partial_dtype();
        let len = last.len() / source_dtype.size() as usize;
        let tree = Tree {
            reduction,
            source_dtype,
            finish: None,
            sources: &sources[..=below],
            targets: &[bottom],
            len,
        };
        // SAFETY: the sources are `last` and disjoint parts of `stack` of its size, the first of
        // which is the target; indexing has checked their number.
        unsafe { self.reduce(&tree) }
    }
}
