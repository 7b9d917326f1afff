//! The one loop of all kernels, over any kind of vector.
//!
//! It evaluates the postfix operands on a block of a few registers, with a stack that stays in the
//! first-level cache. The branches repeat for every block, so they predict perfectly, and one
//! loop serves every tree.

use std::mem::MaybeUninit;

use shardwright_det_pipeline::arithmetic::{Bf16, F16};
use shardwright_det_pipeline::schedule::Operands;
use shardwright_det_pipeline::{DType, Op, Reduction};

pub const MAX_DEPTH: usize = Operands::MAX_DEPTH;

/// Below this, setting up vectors costs more than it saves.
pub const SHORTEST_VECTOR_RUN: usize = 16;

pub const LINE_BYTES: usize = 64;
/// How far ahead of a loop memory is fetched.
const PREFETCH_BYTES: usize = 2048;

/// An operand in postfix form, as in a schedule.
#[derive(Clone, Copy)]
pub struct Source {
    pub start: *const u8,
    pub merges: u8,
}

// SAFETY: the pointer is only followed within the call that stored it.
unsafe impl Send for Source {}

impl Source {
    #[inline]
    pub fn new(start: *const u8, merges: u8) -> Self {
        Self { start, merges }
    }
}

/// One tree to compute.
#[derive(Clone, Copy)]
pub struct Tree<'a> {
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
    pub fn target_dtype(&self) -> DType {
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

/// Asks for the cache line that a loop which is now at `here` will soon need. The processor's own
/// prefetcher stops at every page, and does not follow lines that lie in another core's cache.
#[inline(always)]
pub fn prefetch_ahead(here: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch is only a hint, and may name any address.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(here.wrapping_add(PREFETCH_BYTES).cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = (here, PREFETCH_BYTES);
}

/// Values being reduced.
///
/// Its methods and those of [`Format`] are unsafe because they need the processor's support, and
/// are always inlined so that they are compiled with it.
pub trait Vector: Copy {
    const LANES: usize;
    unsafe fn add(self, other: Self) -> Self;
    unsafe fn minimum(self, other: Self) -> Self;
    unsafe fn maximum(self, other: Self) -> Self;
    unsafe fn fix_nans(self) -> Self;
    /// Divides in f64, rounding so that a later `Format::round` is the only one if `narrows`.
    unsafe fn divide(self, divisor: f64, narrows: bool) -> Self;
}

/// An element type in memory, which a `V` holds exactly.
pub trait Format<V>: Sized {
    unsafe fn load(from: *const Self) -> V;
    /// `value` is already rounded.
    unsafe fn store(to: *mut Self, value: V);
    /// Rounds to this type. A NaN is the fixed one, or comes from adding two values of this type.
    #[inline(always)]
    unsafe fn round(value: V) -> V {
        value
    }
}

/// Implements [`Format`] for the type of a vector's own lanes, which needs no conversion.
macro_rules! native_format {
    ($vector:ty, $lane:ty) => {
        impl Format<$vector> for $lane {
            #[inline(always)]
            unsafe fn load(from: *const Self) -> $vector {
                // SAFETY: the caller passes a readable element for each lane.
                unsafe { from.cast::<$vector>().read_unaligned() }
            }

            #[inline(always)]
            unsafe fn store(to: *mut Self, value: $vector) {
                // SAFETY: the caller passes a writable element for each lane.
                unsafe { to.cast::<$vector>().write_unaligned(value) }
            }
        }
    };
}
pub(super) use native_format;

/// Reduces the float types, and returns where it stopped: at `from` for integers.
///
/// # Safety
/// As for `Simd::reduce`, and the processor supports the vectors.
#[inline(always)]
pub unsafe fn reduce_floats<V: Vector, W: Vector, const BLOCK: usize>(
    tree: &Tree<'_>,
    from: usize,
) -> usize
where
    f32: Format<V>,
    F16: Format<V>,
    Bf16: Format<V>,
    f64: Format<W>,
{
    use DType as D;
    let partial_dtype = tree.reduction.partial_dtype();
    // SAFETY: each arm names the types that the tree has.
    unsafe {
        match (tree.source_dtype, partial_dtype, tree.target_dtype()) {
            (D::F64, ..) => reduce::<W, f64, f64, f64, BLOCK>(tree, from),
            (D::F32, _, D::F16) => reduce::<V, f32, f32, F16, BLOCK>(tree, from),
            (D::F32, _, D::Bf16) => reduce::<V, f32, f32, Bf16, BLOCK>(tree, from),
            (D::F32, ..) => reduce::<V, f32, f32, f32, BLOCK>(tree, from),
            (D::F16, _, D::F32) => reduce::<V, F16, f32, f32, BLOCK>(tree, from),
            (D::F16, D::F32, _) => reduce::<V, F16, f32, F16, BLOCK>(tree, from),
            (D::F16, ..) => reduce::<V, F16, F16, F16, BLOCK>(tree, from),
            (D::Bf16, _, D::F32) => reduce::<V, Bf16, f32, f32, BLOCK>(tree, from),
            (D::Bf16, D::F32, _) => reduce::<V, Bf16, f32, Bf16, BLOCK>(tree, from),
            (D::Bf16, ..) => reduce::<V, Bf16, Bf16, Bf16, BLOCK>(tree, from),
            _ => from,
        }
    }
}

/// Reduces whole blocks of `BLOCK` vectors from element `from` on, and returns where it stopped.
///
/// # Safety
/// As for `reduce_floats`; the three formats are the tree's source, partial and target types.
#[inline(always)]
#[allow(
    clippy::needless_range_loop,
    reason = "closures would lose the caller's target features"
)]
pub unsafe fn reduce<
    V: Vector,
    In: Format<V>,
    Partial: Format<V>,
    Out: Format<V>,
    const BLOCK: usize,
>(
    tree: &Tree<'_>,
    mut from: usize,
) -> usize {
    let (sources, targets) = (tree.sources, tree.targets);
    let len = tree.len;
    let op = tree.reduction.op();
    let divisor = tree.divisor();
    let finishes = tree.finish.is_some();
    let narrows = size_of::<Out>() < size_of::<Partial>();
    let mut stack = [MaybeUninit::<[V; BLOCK]>::uninit(); MAX_DEPTH];
    while len - from >= BLOCK * V::LANES {
        // SAFETY: the block lies within every source and target. The sources form a tree, so each
        // value that is popped was pushed. All loads of a block come before its stores, which
        // lets a target be a source.
        unsafe {
            // What follows a short source may be in use on another core.
            let prefetches = len * size_of::<In>() > 8 * PREFETCH_BYTES;
            let mut top = load::<V, In, BLOCK>(sources[0].start, from, prefetches);
            let mut depth = 0;
            for source in &sources[1..] {
                let next = load::<V, In, BLOCK>(source.start, from, prefetches);
                if source.merges == 0 {
                    stack[depth].write(top);
                    top = next;
                    depth += 1;
                    continue;
                }
                combine::<V, Partial, BLOCK>(op, &mut top, &next);
                for _ in 1..source.merges {
                    depth -= 1;
                    combine::<V, Partial, BLOCK>(op, &mut top, stack[depth].assume_init_ref());
                }
            }
            if let Some(divisor) = divisor {
                for i in 0..BLOCK {
                    top[i] = Out::round(top[i].divide(divisor, size_of::<Out>() == 2).fix_nans());
                }
            } else if finishes {
                for i in 0..BLOCK {
                    top[i] = if narrows {
                        Out::round(top[i].fix_nans())
                    } else {
                        top[i].fix_nans()
                    };
                }
            }
            for target in targets {
                for i in 0..BLOCK {
                    Out::store(target.cast::<Out>().add(from + i * V::LANES), top[i]);
                }
            }
        }
        from += BLOCK * V::LANES;
    }
    from
}

#[inline(always)]
#[allow(
    clippy::needless_range_loop,
    reason = "closures would lose the caller's target features"
)]
unsafe fn load<V: Vector, In: Format<V>, const BLOCK: usize>(
    start: *const u8,
    from: usize,
    prefetches: bool,
) -> [V; BLOCK] {
    // SAFETY: the caller has checked that the block is within the source.
    unsafe {
        let first = start.cast::<In>().add(from);
        for line in 0..BLOCK * V::LANES * size_of::<In>() / LINE_BYTES {
            if prefetches {
                prefetch_ahead(first.cast::<u8>().add(line * LINE_BYTES));
            }
        }
        let mut block = [In::load(first); BLOCK];
        for i in 1..BLOCK {
            block[i] = In::load(first.add(i * V::LANES));
        }
        block
    }
}

#[inline(always)]
unsafe fn combine<V: Vector, Partial: Format<V>, const BLOCK: usize>(
    op: Op,
    top: &mut [V; BLOCK],
    other: &[V; BLOCK],
) {
    macro_rules! each {
        ($a:ident, $b:ident => $value:expr) => {
            for i in 0..BLOCK {
                let ($a, $b) = (top[i], other[i]);
                // SAFETY: the caller knows that the processor supports the vector.
                top[i] = unsafe { $value };
            }
        };
    }
    match op {
        Op::Sum | Op::Mean => each!(a, b => Partial::round(a.add(b))),
        Op::Min => each!(a, b => a.minimum(b)),
        Op::Max => each!(a, b => a.maximum(b)),
    }
}

/// Divides the lanes of a vector that is laid out as `[f32; N]`; the compiler vectorises this.
#[inline(always)]
pub fn divide_lanes<const N: usize>(mut lanes: [f32; N], divisor: f64, narrows: bool) -> [f32; N] {
    for lane in &mut lanes {
        *lane = match narrows {
            true => shardwright_det_pipeline::arithmetic::quotient_for_narrowing(*lane, divisor),
            false => (f64::from(*lane) / divisor) as f32,
        };
    }
    lanes
}
