//! The bytes that go from one rank to another, as one stream that every round takes a slice of.

use std::ops::Range;
use std::sync::Arc;

use shardwright_placement::math::Runs;

/// One box of a tensor, row-major in its stream.
#[derive(Clone, Debug)]
pub(crate) struct Piece {
    pub tensor: Arc<str>,
    /// The array on this rank that it is read from or written to.
    pub array: usize,
    /// From that array to the piece's own bytes. All are of one length.
    pub runs: Runs,
    /// Its place in the stream.
    pub bytes: Range<u64>,
}

impl Piece {
    /// The ranges of the array that hold some of the piece's bytes, in order.
    pub fn ranges(&self, within: Range<u64>) -> impl Iterator<Item = Range<usize>> {
        let run_len = self.runs.clone().next().map_or(1, |run| run.len.max(1));
        let runs = self.runs.clone().skip((within.start / run_len) as usize);
        runs.take_while(move |run| run.target < within.end)
            .map(move |run| {
                let skipped = within.start.saturating_sub(run.target);
                let end = run.len.min(within.end - run.target);
                (run.source + skipped) as usize..(run.source + end) as usize
            })
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Stream {
    pub pieces: Vec<Piece>,
    /// A hash of what its pieces are, which both ends must agree on.
    pub fingerprint: u64,
}

impl Stream {
    pub fn len(&self) -> u64 {
        self.pieces.last().map_or(0, |piece| piece.bytes.end)
    }

    /// The slice that a round takes. Every stream is cut into the same number of near-equal slices,
    /// so its two ends cut it alike without knowing anyone else's, and every round keeps all links
    /// busy.
    pub fn slice(&self, round: u64, rounds: u64) -> Range<u64> {
        let edge = |round: u64| {
            let scaled = u128::from(self.len()) * u128::from(round.min(rounds));
            (scaled / u128::from(rounds.max(1))) as u64
        };
        edge(round)..edge(round.saturating_add(1))
    }

    /// The array and the range in it of each stretch of a slice, in order.
    pub fn ranges(&self, slice: Range<u64>) -> impl Iterator<Item = (usize, Range<usize>)> {
        let Range { start, end } = slice;
        let first = self
            .pieces
            .partition_point(|piece| piece.bytes.end <= start);
        let pieces = self.pieces[first..].iter();
        pieces
            .take_while(move |piece| piece.bytes.start < end)
            .flat_map(move |piece| {
                let offset = piece.bytes.start;
                let within = start.saturating_sub(offset)..end - offset;
                piece.ranges(within).map(|range| (piece.array, range))
            })
    }
}

/// The fewest rounds in which slices of these streams always fit a bucket, which has at least a byte
/// for each. Rounding adds less than a byte to each slice.
pub(crate) fn rounds_needed(streams: &[Stream], bucket_bytes: u64) -> u64 {
    let total: u64 = streams.iter().map(Stream::len).sum();
    let busy = streams.iter().filter(|stream| stream.len() > 0).count() as u64;
    match total {
        0 => 0,
        _ if total <= bucket_bytes => 1,
        _ => total.div_ceil(bucket_bytes - (busy - 1)),
    }
}
