//! The norm of a sharded tensor, which gradient clipping needs.

use bytemuck::{cast_slice, cast_slice_mut};
use shardwright_det_pipeline::schedule::Operands;
use shardwright_det_pipeline::{Collective, LeafRun, Op, Partition};

use crate::execute::Request;
use crate::protocol::{Description, Kind};
use crate::{Communicator, Element, Error};

impl Communicator {
    /// The sum of the squares of a tensor's elements, where `shard` is this rank's run of `counts`.
    ///
    /// Each square, in f64, is one leaf of the canonical tree. So the bits depend on the tensor
    /// alone, and not on how it is cut.
    ///
    #[doc = example!(on 2 ranks)]
    /// let shard = [[3.0f32], [4.0]][world.rank() as usize];
    /// assert_eq!(world.sum_of_squares(&shard, Partition::even(2, 2)?)?.sqrt(), 5.0);
    #[doc = example!(end)]
    ///
    /// # Errors
    /// As for any call. Also, the tensor has more than `u32::MAX` elements.
    pub fn sum_of_squares<T: Element + Into<f64>>(
        &mut self,
        shard: &[T],
        counts: Partition<'_>,
    ) -> Result<f64, Error> {
        let own = counts.range(self.rank());
        let mut partial_sums = [0.0; 2 * Operands::MAX_DEPTH];
        // With no element there is no leaf, so every rank brings one zero.
        let mut held = usize::from(counts.total() == 0);
        let mut add_own_squares = || {
            Error::check_length("shard", shard.len(), counts.count(self.rank()))?;
            let one = Partition::whole(1);
            let mut request = Request::new(
                Collective::AllReduce,
                one,
                f64::DTYPE.into(),
                Op::Sum.into(),
            )?;
            if counts.total() > 0 {
                for leaves in LeafRun::new(own.clone(), counts.total())?.subtrees() {
                    let elements =
                        (leaves.start - own.start) as usize..(leaves.end - own.start) as usize;
                    partial_sums[held] = squares(&shard[elements]);
                    held += 1;
                }
                request = request.with_leaves(counts);
            }
            let call = Description::new(Kind::SumOfSquares, T::DTYPE.into(), counts.total());
            Ok(request.within(call, Some(counts)))
        };
        let request = add_own_squares();
        let input = Some(cast_slice(&partial_sums[..held]));
        let mut sum = [0.0];
        self.executor
            .run(request, input, cast_slice_mut(&mut sum))?;
        Ok(sum[0])
    }
}

/// The canonical tree over the squares of one or more elements.
fn squares<T: Copy + Into<f64>>(elements: &[T]) -> f64 {
    let square = |x: T| x.into() * x.into();
    if let Ok(&block) = <&[T; 16]>::try_from(elements) {
        // Written as levels, this much is one stretch of vector code.
        let level = block.map(square);
        let level: [f64; 4] = std::array::from_fn(|i| {
            (level[4 * i] + level[4 * i + 1]) + (level[4 * i + 2] + level[4 * i + 3])
        });
        return (level[0] + level[1]) + (level[2] + level[3]);
    }
    match elements {
        &[only] => square(only),
        _ => {
            let (left, right) = elements.split_at(elements.len().next_power_of_two() / 2);
            squares(left) + squares(right)
        }
    }
}
