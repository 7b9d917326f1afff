//! Matrix products in which an element depends on its own two rows, and on nothing else.
//!
//! A matrix library chooses its order of additions by the shape of the call. Here term `k` of a dot
//! product always goes into lane `k % 8` by a fused multiply-add, and the lanes are added in pairs.
//! So neither other rows, nor zeros at the end of both rows, nor the processor change a bit.

use std::array::from_fn;

use pyo3::prelude::*;

use crate::arguments::value_error;
use crate::memory::Memory;

const LANES: usize = 8;
/// Twelve accumulators and their operands fill the sixteen registers of AVX2.
const TILE_ROWS: usize = 3;
const TILE_COLUMNS: usize = 4;
/// So many left rows stay in the second cache, and so many right elements in the first.
const BLOCK_ROWS: usize = 96;
const BLOCK_ELEMENTS: usize = 5000;
/// Fewer multiplications than this do not pay for starting a thread.
const THREAD_WORK: usize = 1 << 22;

type Row<'a, T> = &'a [[T; LANES]];
type Tile<const R: usize> = [[f32; TILE_COLUMNS]; R];

/// An f32, or the bits of a bf16.
trait Element: bytemuck::Pod + Sync {
    fn widen(lanes: [Self; LANES]) -> [f32; LANES];
}

impl Element for f32 {
    #[inline(always)]
    fn widen(lanes: [Self; LANES]) -> [f32; LANES] {
        lanes
    }
}

impl Element for u16 {
    #[inline(always)]
    fn widen(lanes: [Self; LANES]) -> [f32; LANES] {
        from_fn(|lane| f32::from_bits(u32::from(lanes[lane]) << 16))
    }
}

/// The definition of the order, and the kernel of processors without AVX2.
fn tile<T: Element, const R: usize>(left: [Row<f32>; R], right: [Row<T>; TILE_COLUMNS]) -> Tile<R> {
    let dot = |left: Row<f32>, right: Row<T>| {
        let terms = left.iter().zip(right);
        let sums = terms.fold([0.0; LANES], |sums: [f32; LANES], (ours, theirs)| {
            let theirs = T::widen(*theirs);
            from_fn(|lane| ours[lane].mul_add(theirs[lane], sums[lane]))
        });
        let half = |at: usize| (sums[at] + sums[at + 1]) + (sums[at + 2] + sums[at + 3]);
        // Zeros at the end would turn −0 into +0, so it is always +0.
        half(0) + half(4) + 0.0
    };
    left.map(|left| right.map(|right| dot(left, right)))
}

#[cfg(target_arch = "x86_64")]
mod avx2 {
    use std::arch::x86_64::*;

    use bytemuck::cast;

    use super::{Element, Row, TILE_COLUMNS, Task, Tile};

    #[inline]
    #[target_feature(enable = "avx2,fma")]
    fn tile<T: Element, const R: usize>(
        left: [Row<f32>; R],
        right: [Row<T>; TILE_COLUMNS],
    ) -> Tile<R> {
        let sets = left[0].len();
        assert!(
            left.iter().all(|row| row.len() == sets) && right.iter().all(|row| row.len() == sets)
        );
        let mut sums = [[_mm256_setzero_ps(); TILE_COLUMNS]; R];
        for set in 0..sets {
            for column in 0..TILE_COLUMNS {
                let theirs = cast(T::widen(right[column][set]));
                for (ours, sums) in left.iter().zip(&mut sums) {
                    sums[column] = _mm256_fmadd_ps(cast(ours[set]), theirs, sums[column]);
                }
            }
        }
        let mut tile = [[0.0; TILE_COLUMNS]; R];
        for (row, [a, b, c, d]) in tile.iter_mut().zip(sums) {
            let halves = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
            let whole = _mm_add_ps(
                _mm256_castps256_ps128(halves),
                _mm256_extractf128_ps::<1>(halves),
            );
            *row = cast(_mm_add_ps(whole, _mm_setzero_ps()));
        }
        tile
    }

    #[target_feature(enable = "avx2,fma")]
    pub(super) fn run<T: Element>(task: &mut Task<T>) {
        task.tiles(
            |left, right| tile(left, right),
            |left, right| tile(left, right),
        );
    }
}

/// A batch of matrices: their memory, and the elements from one matrix and one row to the next.
#[derive(FromPyObject)]
pub struct Matrices(Memory, usize, usize);

/// A right operand, its number of rows, their length, and where they start in the left rows.
#[derive(FromPyObject)]
pub struct Panel(Matrices, usize, usize, usize);

struct Rows<'a, T> {
    elements: &'a [T],
    stride: usize,
}

impl<'a, T: Element> Rows<'a, T> {
    fn of(Matrices(memory, between, stride): &'a Matrices, item: usize, first: usize) -> Self {
        Self {
            elements: &bytemuck::cast_slice(memory)[item * between + first * stride..],
            stride: *stride,
        }
    }

    #[inline(always)]
    fn row(&self, index: usize, start: usize, depth: usize) -> Row<'a, T> {
        self.elements[index * self.stride + start..][..depth]
            .as_chunks()
            .0
    }
}

/// Some rows of one matrix of the batch.
struct Task<'a, T> {
    left: Rows<'a, f32>,
    panels: Vec<(Rows<'a, T>, [usize; 3])>,
    width: usize,
    output: &'a mut [f32],
}

impl<T: Element> Task<'_, T> {
    #[inline(always)]
    fn tiles(
        &mut self,
        tall: impl Fn([Row<f32>; TILE_ROWS], [Row<T>; TILE_COLUMNS]) -> Tile<TILE_ROWS>,
        flat: impl Fn([Row<f32>; 1], [Row<T>; TILE_COLUMNS]) -> Tile<1>,
    ) {
        let rows = self.output.len() / self.width;
        let mut first = 0;
        for &(ref panel, [columns, depth, start]) in &self.panels {
            let block = (BLOCK_ELEMENTS / TILE_COLUMNS / depth).max(1) * TILE_COLUMNS;
            for block_start in (0..columns).step_by(block) {
                for row in (0..rows).step_by(TILE_ROWS) {
                    // A tile that overhangs repeats the last row or column, and stores only what exists.
                    let left = from_fn(|at| self.left.row((rows - 1).min(row + at), start, depth));
                    for column in
                        (block_start..columns.min(block_start + block)).step_by(TILE_COLUMNS)
                    {
                        let right =
                            from_fn(|at| panel.row((columns - 1).min(column + at), 0, depth));
                        let tile = match rows - row {
                            1 => [flat([left[0]], right)[0]; TILE_ROWS],
                            _ => tall(left, right),
                        };
                        for (row, sums) in (row..rows).zip(tile) {
                            let rest =
                                &mut self.output[row * self.width + first..][column..columns];
                            match rest.first_chunk_mut() {
                                Some(whole) => *whole = sums,
                                None => rest.copy_from_slice(&sums[..rest.len()]),
                            }
                        }
                    }
                }
            }
            first += columns;
        }
    }

    fn run(&mut self, is_portable: bool) {
        #[cfg(target_arch = "x86_64")]
        if !is_portable && is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            // SAFETY: this processor has both features that the function is compiled for.
            #[allow(unsafe_code)]
            return unsafe { avx2::run(self) };
        }
        let _ = is_portable;
        self.tiles(tile, tile);
    }
}

fn multiply<T: Element>(
    left: &Matrices,
    panels: &[Panel],
    output: &mut [f32],
    rows: usize,
    threads: usize,
    is_portable: bool,
) {
    let width: usize = panels.iter().map(|panel| panel.1).sum();
    let threads = threads.min(output.len() * panels[0].2 / THREAD_WORK).max(1);
    let height = rows
        .div_ceil(threads)
        .next_multiple_of(TILE_ROWS)
        .min(BLOCK_ROWS);
    let mut tasks = Vec::new();
    for (item, matrix) in output.chunks_mut(rows * width).enumerate() {
        for (block, output) in matrix.chunks_mut(height * width).enumerate() {
            let panels = panels.iter().map(|Panel(right, columns, depth, start)| {
                (Rows::of(right, item, 0), [*columns, *depth, *start])
            });
            tasks.push(Task::<T> {
                left: Rows::of(left, item, block * height),
                panels: panels.collect(),
                width,
                output,
            });
        }
    }
    let run = |share: &mut [Task<T>]| share.iter_mut().for_each(|task| task.run(is_portable));
    let share = tasks.len().div_ceil(threads);
    let (own, others) = tasks.split_at_mut(share);
    std::thread::scope(|scope| {
        for share in others.chunks_mut(share) {
            scope.spawn(|| run(share));
        }
        run(own);
    });
}

/// Fills each matrix of `output` with the `rows` of `left` times the transpose of each panel, side
/// by side. All are f32, except that the panels may be bf16. `is_portable` leaves out AVX2.
#[pyfunction]
#[pyo3(signature = (left, panels, is_bf16, output, rows, threads, is_portable = false))]
pub fn product(
    left: Matrices,
    panels: Vec<Panel>,
    is_bf16: bool,
    mut output: Memory,
    rows: usize,
    threads: usize,
    is_portable: bool,
) -> PyResult<()> {
    for memory in panels.iter().map(|panel| &panel.0.0).chain([&left.0]) {
        memory.check()?;
        if memory.overlaps(&output) {
            return Err(value_error("a product needs an output of its own"));
        }
    }
    output.check()?;
    let is_whole =
        |Panel(_, columns, depth, _): &Panel| *columns > 0 && *depth > 0 && depth % LANES == 0;
    if rows == 0 || panels.is_empty() || !panels.iter().all(is_whole) {
        return Err(value_error("a product needs rows, of whole sets of lanes"));
    }
    let output = bytemuck::try_cast_slice_mut(&mut output).map_err(value_error)?;
    let multiply = if is_bf16 {
        multiply::<u16>
    } else {
        multiply::<f32>
    };
    Python::attach(|py| py.detach(|| multiply(&left, &panels, output, rows, threads, is_portable)));
    Ok(())
}
