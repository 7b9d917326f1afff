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

use shardwright_det_pipeline::{DType, Op, Reduction};

pub(crate) use moves::Move;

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
        let sets = [
            #[cfg(target_arch = "x86_64")]
            (
                Instructions::Avx512,
                is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512dq"),
            ),
            #[cfg(target_arch = "x86_64")]
            (
                Instructions::Avx2,
                is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c"),
            ),
            #[cfg(target_arch = "aarch64")]
            (
                Instructions::Neon,
                std::arch::is_aarch64_feature_detected!("neon"),
            ),
            (Instructions::Portable, true),
        ];
        sets.into_iter()
            .filter_map(|(set, is_there)| is_there.then_some(Self(set)))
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

/// An operand in postfix form, as in a schedule.
#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub start: *const u8,
    pub merges: u8,
}

/// One tree to compute.
#[derive(Clone, Copy)]
pub(crate) struct Tree<'a> {
    pub reduction: Reduction,
    /// The type of the sources: that of the leaves, or of partial sums.
    pub source_dtype: DType,
    /// The number of leaves, when this is the result; otherwise the targets are partial sums.
    pub finish: Option<u64>,
    pub sources: &'a [Source],
    pub targets: &'a [*mut u8],
    pub len: usize,
}

impl Tree<'_> {
    fn target_dtype(&self) -> DType {
        if self.finish.is_some() {
            self.reduction.dtype()
        } else {
            self.reduction.partial_dtype()
        }
    }

    fn divisor(&self) -> Option<f64> {
        self.finish
            .filter(|_| self.reduction.op() == Op::Mean)
            .map(|leaves| leaves as f64)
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
    /// As for `Move::plainly`.
    #[inline]
    pub(crate) unsafe fn move_bytes(self, what: Move, bytes: usize) {
        // SAFETY: the caller's promise is passed on, and `detect` found these instructions.
        unsafe {
            let done = match self.0 {
                #[cfg(target_arch = "x86_64")]
                Instructions::Avx2 if bytes >= 512 => avx2::move_lines(what, bytes),
                #[cfg(target_arch = "x86_64")]
                Instructions::Avx512 if bytes >= 512 => avx512::move_lines(what, bytes),
                _ => 0,
            };
            what.skip(done).plainly(bytes - done);
        }
    }

    /// Turns `leaf` into a partial sum in `target`.
    pub(crate) fn convert(self, reduction: Reduction, target: &mut [u8], leaf: &[u8]) {
        let len = leaf.len() / reduction.dtype().size() as usize;
        let target = &mut target[..len * reduction.partial_dtype().size() as usize];
        let (sources, targets) = (
            &[Source {
                start: leaf.as_ptr(),
                merges: 0,
            }],
            &[target.as_mut_ptr()],
        );
        // SAFETY: two distinct slices of `len` elements each, and a tree of one operand.
        unsafe {
            self.reduce(&Tree {
                reduction,
                source_dtype: reduction.dtype(),
                finish: None,
                sources,
                targets,
                len,
            })
        }
    }

    /// Turns `sum`, the partial sum of all `leaves`, into the result in `target`.
    pub(crate) fn finish(self, reduction: Reduction, leaves: u64, target: &mut [u8], sum: &[u8]) {
        let source_dtype = reduction.partial_dtype();
        let len = sum.len() / source_dtype.size() as usize;
        let target = &mut target[..len * reduction.dtype().size() as usize];
        let tree = Tree {
            reduction,
            source_dtype,
            finish: Some(leaves),
            sources: &[Source {
                start: sum.as_ptr(),
                merges: 0,
            }],
            targets: &[target.as_mut_ptr()],
            len,
        };
        // SAFETY: a tree of one operand, and a distinct target that was just cut to its length.
        unsafe { self.reduce(&tree) }
    }

    /// Adds the partial sum `last` to the top of `stack`, that to the one below, and so on, in one
    /// pass that leaves the result at the bottom.
    pub(crate) fn collapse(self, reduction: Reduction, stack: &mut [u8], last: &[u8]) {
        let mut sources = [Source {
            start: last.as_ptr(),
            merges: 0,
        }; tree::MAX_DEPTH];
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
