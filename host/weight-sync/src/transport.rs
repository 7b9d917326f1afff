//! The one collective that a sync needs, and how ranks stay in step over it.

use crate::error::{Error, Result, TransportError};

/// An all-to-all of bytes with unequal counts, among all the ranks of both sides.
///
/// It is MPI's `MPI_Alltoallv`, HCCL's `HcclAlltoAllV` and PyTorch's `all_to_all_single`. With the
/// `det-runtime` feature, a `Communicator` is one.
pub trait AllToAll {
    /// This rank.
    fn rank(&self) -> u32;

    /// How many ranks there are.
    fn ranks(&self) -> u32;

    /// Sends each rank, in order, its `send_counts` bytes of `input`, and fills `output` with
    /// `receive_counts` bytes from each. Any count may be 0, and so may all.
    ///
    /// # Errors
    /// If the bytes cannot be delivered.
    fn all_to_all(
        &mut self,
        input: &[u8],
        send_counts: &[usize],
        output: &mut [u8],
        receive_counts: &[usize],
    ) -> std::result::Result<(), TransportError>;
}

#[cfg(feature = "det-runtime")]
impl AllToAll for shardwright_det_runtime::Communicator {
    fn rank(&self) -> u32 {
        Self::rank(self)
    }

    fn ranks(&self) -> u32 {
        Self::ranks(self)
    }

    fn all_to_all(
        &mut self,
        input: &[u8],
        send_counts: &[usize],
        output: &mut [u8],
        receive_counts: &[usize],
    ) -> std::result::Result<(), TransportError> {
        Ok(self.all_to_all_v(input, send_counts, output, receive_counts)?)
    }
}

/// Sends each rank some words, and returns as many as `receive_counts` says from each.
pub(crate) fn exchange_words(
    transport: &mut (impl AllToAll + ?Sized),
    words: &[Vec<u64>],
    receive_counts: &[usize],
) -> Result<Vec<u64>> {
    let input = Vec::from_iter(words.iter().flatten().flat_map(|word| word.to_le_bytes()));
    let send_counts = Vec::from_iter(words.iter().map(|words| 8 * words.len()));
    let receive_counts = Vec::from_iter(receive_counts.iter().map(|count| 8 * count));
    let mut output = vec![0; receive_counts.iter().sum()];
    transport
        .all_to_all(&input, &send_counts, &mut output, &receive_counts)
        .map_err(Error::Transport)?;
    let words = output.as_chunks().0.iter().copied();
    Ok(words.map(u64::from_le_bytes).collect())
}

/// The points at which ranks tell each other whether they can go on.
#[derive(Clone, Copy)]
pub(crate) enum Step {
    Planned = 1,
    Compared,
    Running,
    Verifying,
    Verified,
}

/// Returns this rank's `outcome` if every rank has succeeded at the same step, and otherwise an
/// error on all of them.
pub(crate) fn agree<T>(
    transport: &mut (impl AllToAll + ?Sized),
    step: Step,
    outcome: Result<T>,
) -> Result<T> {
    const FAILED: u8 = 0;
    let ours = if outcome.is_ok() { step as u8 } else { FAILED };
    let ranks = transport.ranks() as usize;
    let (counts, mut theirs) = (vec![1; ranks], vec![FAILED; ranks]);
    let sent = transport.all_to_all(&vec![ours; ranks], &counts, &mut theirs, &counts);
    let value = outcome?;
    sent.map_err(Error::Transport)?;
    match (0..).zip(theirs).find(|&(_, theirs)| theirs != ours) {
        None => Ok(value),
        Some((rank, FAILED)) => Err(Error::Peer { rank }),
        Some((rank, _)) => Err(Error::Disagreement {
            rank,
            about: "which call this is",
        }),
    }
}
