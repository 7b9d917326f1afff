//! The collectives that move bits unchanged.

use super::Operation;
use crate::{Communicator, Element, Error, Partition};

impl Communicator {
    /// Fills `buffer` with every rank's run of `counts`; this rank's is there already.
    ///
    #[doc = example!(on 3 ranks)]
    /// let mut ranks = [world.rank(); 3];
    /// world.all_gather(&mut ranks, Partition::even(3, 3)?)?;
    /// assert_eq!(ranks, [0, 1, 2]);
    #[doc = example!(end)]
    pub fn all_gather<T: Element>(
        &mut self,
        buffer: &mut [T],
        counts: Partition<'_>,
    ) -> Result<(), Error> {
        self.run_typed(Operation::AllGather { counts }, None, buffer)
    }

    /// Joins every rank's `input`, of the length that `counts` gives it, in `output`.
    pub fn all_gather_into<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        counts: Partition<'_>,
    ) -> Result<(), Error> {
        self.run_typed(Operation::AllGather { counts }, Some(input), output)
    }

    /// Replaces `buffer` by that of `root`.
    ///
    #[doc = example!(on 3 ranks)]
    /// let mut seed = [if world.rank() == 0 { 42u64 } else { 0 }];
    /// world.broadcast(&mut seed, 0)?;
    /// assert_eq!(seed, [42]);
    #[doc = example!(end)]
    pub fn broadcast<T: Element>(&mut self, buffer: &mut [T], root: u32) -> Result<(), Error> {
        self.run_typed(Operation::Broadcast { root }, None, buffer)
    }

    /// Joins every rank's `input`, of the length that `counts` gives it, in the `output` of `root`.
    /// The outputs of other ranks are ignored.
    ///
    #[doc = example!(on 3 ranks)]
    /// let mut ranks = vec![0; if world.rank() == 0 { 3 } else { 0 }];
    /// world.gather(&[world.rank()], &mut ranks, Partition::even(3, 3)?, 0)?;
    /// assert!(world.rank() != 0 || ranks == [0, 1, 2]);
    #[doc = example!(end)]
    pub fn gather<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        counts: Partition<'_>,
        root: u32,
    ) -> Result<(), Error> {
        self.run_typed(Operation::Gather { counts, root }, Some(input), output)
    }

    /// Writes this rank's run of `counts`, of the `input` of `root`, to `output`. The inputs of
    /// other ranks are ignored.
    ///
    #[doc = example!(on 3 ranks)]
    /// let mut own = [0];
    /// world.scatter(&[0, 10, 20], &mut own, Partition::even(3, 3)?, 0)?;
    /// assert_eq!(own, [10 * world.rank()]);
    #[doc = example!(end)]
    pub fn scatter<T: Element>(
        &mut self,
        input: &[T],
        output: &mut [T],
        counts: Partition<'_>,
        root: u32,
    ) -> Result<(), Error> {
        self.run_typed(Operation::Scatter { counts, root }, Some(input), output)
    }

    /// Cuts `input` into one equal run for each rank, and sends each its own. `output` gets the run
    /// of rank 0, then that of rank 1, and so on.
    ///
    #[doc = example!(on 2 ranks)]
    /// let (input, mut output) = ([[0, 1], [10, 11]][world.rank() as usize], [0; 2]);
    /// world.all_to_all(&input, &mut output)?;
    /// assert_eq!(output, [[0, 10], [1, 11]][world.rank() as usize]);
    #[doc = example!(end)]
    pub fn all_to_all<T: Element>(&mut self, input: &[T], output: &mut [T]) -> Result<(), Error> {
        self.run_typed(Operation::AllToAll, Some(input), output)
    }

    /// An all-to-all that sends the next `send_counts[r]` elements of `input` to rank `r`, and puts
    /// the `receive_counts[r]` from rank `r` next in `output`. Any count may be zero.
    ///
    /// The ranks first compare their counts, and all get a [`Mismatch`](Error::Mismatch) if one
    /// sends what another does not expect. That takes memory for the square of the number of ranks.
    ///
    #[doc = example!(on 3 ranks)]
    /// // Tokens go to their experts, and the expert on rank 1 gets none.
    /// let rank = world.rank() as usize;
    /// let tokens = [&[10, 11, 12][..], &[20, 21, 22], &[30]][rank];
    /// let send_counts = [[2, 0, 1], [0, 0, 3], [1, 0, 0]][rank];
    /// let mut receive_counts = [0u64; 3];
    /// world.all_to_all(&send_counts.map(|count| count as u64), &mut receive_counts)?;
    ///
    /// let receive_counts = receive_counts.map(|count| count as usize);
    /// let mut arrived = vec![0; receive_counts.iter().sum()];
    /// world.all_to_all_v(tokens, &send_counts, &mut arrived, &receive_counts)?;
    /// assert_eq!(arrived, [&[10, 11, 30][..], &[], &[12, 20, 21, 22]][rank]);
    #[doc = example!(end)]
    pub fn all_to_all_v<T: Element>(
        &mut self,
        input: &[T],
        send_counts: &[usize],
        output: &mut [T],
        receive_counts: &[usize],
    ) -> Result<(), Error> {
        let operation = Operation::AllToAllV {
            send_counts,
            receive_counts,
        };
        self.run_typed(operation, Some(input), output)
    }
}
