//! Matrix products in which an element depends on its own two rows, and on nothing else.
//!
//! A matrix library chooses its order of additions by the shape of the call. Here term `k` of a dot
//! product always goes into lane `k % 8` by a fused multiply-add, and the lanes are added in one
//! order. So neither other rows, nor zeros at the end of both rows, nor the processor change a bit.

use pyo3::prelude::*;

use crate::arguments::value_error;
use crate::memory::Memory;

const LANES: usize = 8;
/// Twelve accumulators and their operands fill the sixteen registers of AVX2.
const TILE_ROWS: usize = 4;
const TILE_COLUMNS: usize = 3;
/// So many left rows stay in the second cache, and so many right elements in the first.
const BLOCK_ROWS: usize = 96;
const BLOCK_ELEMENTS: usize = 4096;
/// Fewer multiplications than this do not pay for starting a thread.
const THREAD_WORK: usize = 1 << 22;

type Lanes = [f32; LANES];

/// An f32, or the bits of a bf16.
trait Element: bytemuck::Pod + Sync {
    fn widen(self) -> f32;
}

impl Element for f32 {
    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }
}

impl Element for u16 {
    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self) << 16)
    }
}

/// A batch of matrices: their memory, and the elements from one matrix and one row to the next.
#[derive(FromPyObject)]
pub struct Matrices(Memory, usize, usize);

/// Rows of `depth` elements, `stride` apart.
#[derive(Clone, Copy)]
struct Rows<'a, T> {
    elements: &'a [T],
    stride: usize,
    depth: usize,
}

impl<'a, T: Element> Rows<'a, T> {
    fn of(matrices: &'a Matrices, item: usize, depth: usize) -> PyResult<Self> {
        let Matrices(memory, between, stride) = matrices;
        memory.check()?;
        let all: &[T] = bytemuck::try_cast_slice(memory).map_err(value_error)?;
        Ok(Self {
            elements: &all[item * between..],
            stride: *stride,
            depth,
        })
    }

    #[inline(always)]
    fn row(&self, index: usize) -> &'a [T] {
        &self.elements[index * self.stride..][..self.depth]
    }
}

#[inline(always)]
fn padded<T: Element>(rest: &[T]) -> [T; LANES] {
    let mut lanes = [T::zeroed(); LANES];
    lanes[..rest.len()].copy_from_slice(rest);
    lanes
}

/// Adds the products of whole sets of lanes.
#[inline(always)]
fn accumulate<T: Element, const R: usize, const C: usize>(
    mut sums: [[Lanes; C]; R],
    left: [&[Lanes]; R],
    right: [&[[T; LANES]]; C],
) -> [[Lanes; C]; R] {
    let sets = left[0].len();
    assert!(left.iter().all(|row| row.len() == sets) && right.iter().all(|row| row.len() == sets));
    for set in 0..sets {
        for row in 0..R {
            for column in 0..C {
                for lane in 0..LANES {
                    let sum = &mut sums[row][column][lane];
                    *sum = left[row][set][lane].mul_add(right[column][set][lane].widen(), *sum);
                }
            }
        }
    }
    sums
}

/// Some rows of one product.
struct Task<'a, T> {
    left: Rows<'a, f32>,
    right: Rows<'a, T>,
    first_row: usize,
    columns: usize,
    output: &'a mut [f32],
}

impl<T: Element> Task<'_, T> {
    #[inline(always)]
    fn tile<const R: usize, const C: usize>(&mut self, row: usize, column: usize) {
        use std::array::from_fn;
        let left: [_; R] = from_fn(|at| self.left.row(self.first_row + row + at).as_chunks());
        let right: [_; C] = from_fn(|at| self.right.row(column + at).as_chunks());
        let zeros = [[[0.0; LANES]; C]; R];
        let mut sums = accumulate(zeros, from_fn(|at| left[at].0), from_fn(|at| right[at].0));
        if !left[0].1.is_empty() {
            let left: [_; R] = from_fn(|at| [padded(left[at].1)]);
            let right: [_; C] = from_fn(|at| [padded(right[at].1)]);
            sums = accumulate(
                sums,
                from_fn(|at| &left[at][..]),
                from_fn(|at| &right[at][..]),
            );
        }
        // Hiding the sums here keeps the compiler from vectorising the loop across them, and not along the lanes.
        for (at, sums) in std::hint::black_box(sums).iter().enumerate() {
            let output = &mut self.output[(row + at) * self.columns + column..][..C];
            for (element, lanes) in output.iter_mut().zip(sums) {
                let half: [f32; 4] = from_fn(|lane| lanes[lane] + lanes[lane + 4]);
                // Zeros at the end would turn −0 into +0, so it is always +0.
                *element = (half[0] + half[2]) + (half[1] + half[3]) + 0.0;
            }
        }
    }

    #[inline(always)]
    fn tiles<const R: usize>(&mut self, row: usize, mut column: usize, end: usize) {
        while column + TILE_COLUMNS <= end {
            self.tile::<R, TILE_COLUMNS>(row, column);
            column += TILE_COLUMNS;
        }
        for column in column..end {
            self.tile::<R, 1>(row, column);
        }
    }

    #[inline(always)]
    fn blocks(&mut self) {
        let rows = self.output.len() / self.columns;
        let width = (BLOCK_ELEMENTS / TILE_COLUMNS / self.left.depth).max(1) * TILE_COLUMNS;
        for start in (0..self.columns).step_by(width) {
            let end = self.columns.min(start + width);
            let whole = rows - rows % TILE_ROWS;
            for row in (0..whole).step_by(TILE_ROWS) {
                self.tiles::<TILE_ROWS>(row, start, end);
            }
            for row in whole..rows {
                self.tiles::<1>(row, start, end);
            }
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma")]
    fn blocks_with_avx2(&mut self) {
        self.blocks();
    }

    fn run(&mut self) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            // SAFETY: this processor has both features that the function is compiled for.
            #[allow(unsafe_code)]
            return unsafe { self.blocks_with_avx2() };
        }
        self.blocks();
    }
}

fn multiply<T: Element>(
    left: &Matrices,
    right: &Matrices,
    output: &mut [f32],
    [rows, columns, depth]: [usize; 3],
    threads: usize,
) -> PyResult<()> {
    let threads = threads.min(output.len() * depth / THREAD_WORK).max(1);
    let height = rows
        .div_ceil(threads)
        .next_multiple_of(TILE_ROWS)
        .min(BLOCK_ROWS);
    let mut tasks = Vec::new();
    for (item, matrix) in output.chunks_mut(rows * columns).enumerate() {
        for (block, output) in matrix.chunks_mut(height * columns).enumerate() {
            tasks.push(Task::<T> {
                left: Rows::of(left, item, depth)?,
                right: Rows::of(right, item, depth)?,
                first_row: block * height,
                columns,
                output,
            });
        }
    }
    let share = tasks.len().div_ceil(threads);
    let (own, others) = tasks.split_at_mut(share);
    std::thread::scope(|scope| {
        for share in others.chunks_mut(share) {
            scope.spawn(|| share.iter_mut().for_each(Task::run));
        }
        own.iter_mut().for_each(Task::run);
    });
    Ok(())
}

/// Fills `output` with `left` times the transpose of `right`, for each matrix of the batch.
/// All are f32, except that `right` may be bf16. `sizes` are the rows, columns and depth.
#[pyfunction]
pub fn product(
    py: Python<'_>,
    left: Matrices,
    right: Matrices,
    is_bf16: bool,
    mut output: Memory,
    sizes: [usize; 3],
    threads: usize,
) -> PyResult<()> {
    output.check()?;
    if sizes.contains(&0) || output.overlaps(&left.0) || output.overlaps(&right.0) {
        return Err(value_error(
            "a product needs sizes above zero, and an output of its own",
        ));
    }
    let output = bytemuck::try_cast_slice_mut(&mut output).map_err(value_error)?;
    let multiply = if is_bf16 {
        multiply::<u16>
    } else {
        multiply::<f32>
    };
    py.detach(|| multiply(&left, &right, output, sizes, threads))
}
