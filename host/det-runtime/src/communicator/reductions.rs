//! The collectives that add.

use bytemuck::{cast_slice, cast_slice_mut};
use shardwright_det_pipeline::Collective;

use super::Operation;
use crate::execute::Request;
use crate::{Accumulator, Communicator, Element, Error, Partition, Reduce};

impl Communicator {
    /// Replaces `buffer` by its reduction over all ranks.
    ///
    #[doc = example!(on 3 ranks)]
    /// let mut loss = [world.rank() as f32, 10.0];
    /// world.all_reduce(&mut loss, Op::Mean)?;
    /// assert_eq!(loss, [1.0, 10.0]);
    #[doc = example!(end)]
    #[inline]
    pub fn all_reduce<T: Element>(
        &mut self,
        buffer: &mut [T],
        how: impl Into<Reduce>,
    ) -> Result<(), Error> {
        self.executor
            .all_reduce(T::DTYPE.into(), how.into(), None, cast_slice_mut(buffer))
    }

    /// Writes the reduction of every rank's `input` to `output`.
    #[inline]
    pub fn all_reduce_into<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        how: impl Into<Reduce>,
    ) -> Result<(), Error> {
        let (input, output) = (Some(cast_slice(input)), cast_slice_mut(output));
        self.executor
            .all_reduce(T::DTYPE.into(), how.into(), input, output)
    }

    /// Reduces this rank's run of `counts` in `buffer`, and leaves the rest as it is.
    ///
    #[doc = example!(on 2 ranks)]
    /// let mut buffer = [1, 2, 3];
    /// world.reduce_scatter(&mut buffer, Partition::even(3, 2)?, Op::Sum)?;
    /// assert_eq!(buffer, [[2, 4, 3], [1, 2, 6]][world.rank() as usize]);
    #[doc = example!(end)]
    pub fn reduce_scatter<T: Element>(
        &mut self,
        buffer: &mut [T],
        counts: Partition<'_>,
        how: impl Into<Reduce>,
    ) -> Result<(), Error> {
        let how = how.into();
        self.run_typed(Operation::ReduceScatter { counts, how }, None, buffer)
    }

    /// Writes this rank's run of `counts`, of the reduction of every rank's `input`, to `output`.
    pub fn reduce_scatter_into<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        counts: Partition<'_>,
        how: impl Into<Reduce>,
    ) -> Result<(), Error> {
        let how = how.into();
        self.run_typed(
            Operation::ReduceScatter { counts, how },
            Some(input),
            output,
        )
    }

    /// Replaces the `buffer` of `root` by the reduction over all ranks. The others keep theirs.
    ///
    #[doc = example!(on 3 ranks)]
    /// let mut tokens = [100];
    /// world.reduce(&mut tokens, 0, Op::Sum)?;
    /// assert_eq!(tokens, [if world.rank() == 0 { 300 } else { 100 }]);
    #[doc = example!(end)]
    pub fn reduce<T: Element>(
        &mut self,
        buffer: &mut [T],
        root: u32,
        how: impl Into<Reduce>,
    ) -> Result<(), Error> {
        let how = how.into();
        self.run_typed(Operation::Reduce { root, how }, None, buffer)
    }

    /// An accumulator for this rank's run of `leaves`, each of `len` elements. Use
    /// [`Partition::even`] unless some ranks are faster.
    ///
    /// # Errors
    /// There is no leaf, the type has no such reduction, or there is too little memory.
    pub fn accumulator<T: Element>(
        &self,
        leaves: Partition<'_>,
        len: usize,
        how: impl Into<Reduce>,
    ) -> Result<Accumulator<T>, Error> {
        let simd = self.group().options().simd;
        Accumulator::new(leaves, self.rank(), len, how.into(), simd)
    }

    /// Writes the reduction of the leaves of all ranks to `output`, and clears the accumulator.
    ///
    #[doc = example!(on 3 ranks)]
    /// let mut gradients = world.accumulator(Partition::even(8, 3)?, 1, Op::Mean)?;
    /// for micro_batch in gradients.leaves() {
    ///     gradients.push(&[micro_batch as f32])?;
    /// }
    /// let mut mean = [0.0];
    /// world.all_reduce_leaves(&mut gradients, &mut mean)?;
    /// assert_eq!(mean, [3.5]);
    #[doc = example!(end)]
    pub fn all_reduce_leaves<T: Element>(
        &mut self,
        leaves: &mut Accumulator<T>,
        output: &mut [T],
    ) -> Result<(), Error> {
        let whole = Partition::whole(leaves.elements as u64);
        self.reduce_leaves(Collective::AllReduce, whole, leaves, output)
    }

    /// Has `compute` make each of this rank's run of `leaves`, and writes the reduction of all leaves to `output`. It
    /// allocates an [`Accumulator`]; to avoid that, keep one and [restart](Accumulator::restart) it.
    ///
    #[doc = example!(on 3 ranks)]
    /// let mut sum = [0.0];
    /// world.all_reduce_with(Partition::even(8, 3)?, &mut sum, Op::Sum, |piece| Ok::<_, Error>([piece as f32]))?;
    /// assert_eq!(sum, [28.0]);
    #[doc = example!(end)]
    ///
    /// # Errors
    /// Also, that of `compute`. The other ranks then get [`Error::Refused`], and do not wait.
    pub fn all_reduce_with<T: Element, Leaf: AsRef<[T]>, E: From<Error>>(
        &mut self,
        leaves: Partition<'_>,
        output: &mut [T],
        how: impl Into<Reduce>,
        mut compute: impl FnMut(u32) -> Result<Leaf, E>,
    ) -> Result<(), E> {
        let add_own = || {
            let mut sum = self.accumulator(leaves, output.len(), how)?;
            for leaf in sum.leaves() {
                // An accumulator has at most `u32::MAX` leaves.
                sum.push(compute(leaf as u32)?.as_ref())?;
            }
            Ok::<_, E>(sum)
        };
        let mut sum = add_own().inspect_err(|_| self.refuse())?;
        Ok(self.all_reduce_leaves(&mut sum, output)?)
    }

    /// Writes this rank's run of `counts`, of the reduction of the leaves of all ranks, to
    /// `output`, and clears the accumulator.
    pub fn reduce_scatter_leaves<T: Element>(
        &mut self,
        leaves: &mut Accumulator<T>,
        output: &mut [T],
        counts: Partition<'_>,
    ) -> Result<(), Error> {
        Error::check_length("leaf", leaves.elements, counts.total())
            .map_err(|why| self.executor.endpoint.refuse(why))?;
        self.reduce_leaves(Collective::ReduceScatter, counts, leaves, output)
    }

    fn reduce_leaves<T: Element>(
        &mut self,
        collective: Collective,
        counts: Partition<'_>,
        leaves: &mut Accumulator<T>,
        output: &mut [T],
    ) -> Result<(), Error> {
        let request = leaves.all_runs().and_then(|all_runs| {
            if all_runs.range(self.rank()) != leaves.leaves() {
                return Err(Error::Setup(
                    "the accumulator was made for another rank".into(),
                ));
            }
            leaves.partial_sums()?;
            Ok(
                Request::new(collective, counts, T::DTYPE.into(), leaves.how)?
                    .with_leaves(all_runs),
            )
        });
        let input = leaves.partial_sums().unwrap_or_default();
        self.executor
            .run(request, Some(input), cast_slice_mut(output))?;
        leaves.clear();
        Ok(())
    }
}
