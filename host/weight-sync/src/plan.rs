//! A sync that all ranks have agreed on, and running it.

use shardwright_placement::TensorInfo;

use crate::error::{Error, Result};
use crate::route::Routes;
use crate::stream::{Stream, rounds_needed};
use crate::transport::{Step, agree, exchange_words};
use crate::{AllToAll, Side};

/// What one rank moves in one sync.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Bytes to other ranks.
    pub sent: u64,
    /// Bytes from other ranks.
    pub received: u64,
    /// Bytes from its own sources to its own targets.
    pub copied: u64,
}

/// One rank's part of a sync between two sides. Make it once, and run it at every step.
///
/// Every rank of the transport makes one and calls it at the same points, even a rank that is on
/// neither side. Buffers are row-major bytes, in the order of [`SyncPlan::sources`] and
/// [`SyncPlan::targets`].
#[derive(Clone)]
pub struct SyncPlan {
    pub(crate) rank: u32,
    pub(crate) routes: Routes,
    rounds: u64,
    /// Kept from run to run, so that their pages are touched only once.
    outgoing: Vec<u8>,
    incoming: Vec<u8>,
}

impl std::fmt::Debug for SyncPlan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("SyncPlan")
            .field("rank", &self.rank)
            .field("rounds", &self.rounds)
            .field("traffic", &self.traffic())
            .finish_non_exhaustive()
    }
}

impl SyncPlan {
    /// Plans how every tensor of `target` comes from the one of the same name in `source`, and
    /// checks with every other rank that both expect the same boxes of each other.
    ///
    /// In one all-to-all, no rank sends more than `bucket_bytes`, or receives more.
    ///
    /// # Errors
    /// If the source lacks a tensor or has it in another type or shape, a side's ranks or naming do
    /// not fit, the bucket has less than a byte for each rank, or the ranks' plans differ.
    pub fn new(
        source: &Side<'_>,
        target: &Side<'_>,
        bucket_bytes: usize,
        transport: &mut (impl AllToAll + ?Sized),
    ) -> Result<Self> {
        let (rank, ranks) = (transport.rank(), transport.ranks());
        let routes = if bucket_bytes < ranks as usize {
            Err(Error::options(format!(
                "a bucket of {bucket_bytes} bytes is too small: {ranks} ranks need at least a byte each"
            )))
        } else {
            Routes::new(source, target, rank, ranks)
        };
        let routes = agree(transport, Step::Planned, routes)?;

        let needed = [&routes.outgoing, &routes.incoming]
            .map(|streams| rounds_needed(streams, bucket_bytes as u64));
        let ours = |stream: &Stream| vec![needed[0].max(needed[1]), stream.fingerprint];
        let ours = Vec::from_iter(routes.outgoing.iter().map(ours));
        let theirs = exchange_words(transport, &ours, &vec![2; ranks as usize])?;
        let mut rounds = 0;
        let mut compared = Ok(());
        for ((rank, &[needed, fingerprint]), expected) in
            (0..).zip(theirs.as_chunks().0).zip(&routes.incoming)
        {
            rounds = rounds.max(needed);
            if fingerprint != expected.fingerprint && compared.is_ok() {
                let about = "what it sends here; all ranks need the same two sides";
                compared = Err(Error::Disagreement { rank, about });
            }
        }
        agree(transport, Step::Compared, compared)?;
        Ok(Self {
            rank,
            routes,
            rounds,
            outgoing: Vec::new(),
            incoming: Vec::new(),
        })
    }

    /// The arrays that this rank reads, sorted by name. Those that the target has no use for are
    /// left out.
    pub fn sources(&self) -> &[TensorInfo] {
        &self.routes.sources
    }

    /// The arrays that this rank fills, sorted by name. Their shapes include padding, which is never
    /// written.
    pub fn targets(&self) -> &[TensorInfo] {
        &self.routes.targets
    }

    /// What this rank moves.
    pub fn traffic(&self) -> Traffic {
        Traffic {
            sent: self.routes.outgoing.iter().map(Stream::len).sum(),
            received: self.routes.incoming.iter().map(Stream::len).sum(),
            copied: self.routes.local.iter().map(|copy| copy.bytes).sum(),
        }
    }

    /// How many all-to-alls carry the weights. It is the same on every rank.
    pub fn rounds(&self) -> u64 {
        self.rounds
    }

    /// Fills every rank's targets.
    ///
    /// # Errors
    /// If any rank's buffers are not those of its plan, in which case no target changes, or the
    /// transport fails.
    pub fn run(
        &mut self,
        sources: &[impl AsRef<[u8]>],
        targets: &mut [impl AsMut<[u8]>],
        transport: &mut (impl AllToAll + ?Sized),
    ) -> Result<()> {
        let checked = self
            .check_transport(transport)
            .and_then(|()| self.check_sources(sources))
            .and_then(|()| self.check_targets(targets.iter_mut().map(|t| t.as_mut().len())));
        agree(transport, Step::Running, checked)?;
        self.copy_local(sources, targets)?;
        let mut outgoing = std::mem::take(&mut self.outgoing);
        let mut incoming = std::mem::take(&mut self.incoming);
        for round in 0..self.rounds {
            let send_counts = self.pack(round, sources, &mut outgoing)?;
            let receive_counts = self.receive_counts(round);
            resize_exactly(&mut incoming, receive_counts.iter().sum());
            transport
                .all_to_all(&outgoing, &send_counts, &mut incoming, &receive_counts)
                .map_err(Error::Transport)?;
            self.unpack(round, &incoming, targets)?;
        }
        self.outgoing = outgoing;
        self.incoming = incoming;
        Ok(())
    }

    /// Copies what this rank both has and needs.
    ///
    /// With [`pack`](Self::pack), [`receive_counts`](Self::receive_counts) and
    /// [`unpack`](Self::unpack) for each of the [`rounds`](Self::rounds), it makes up
    /// [`run`](Self::run), for a caller that overlaps packing with its own all-to-alls.
    ///
    /// # Errors
    /// If the buffers are not those of the plan.
    pub fn copy_local(
        &self,
        sources: &[impl AsRef<[u8]>],
        targets: &mut [impl AsMut<[u8]>],
    ) -> Result<()> {
        self.check_sources(sources)?;
        self.check_targets(targets.iter_mut().map(|target| target.as_mut().len()))?;
        for copy in &self.routes.local {
            let (source, target) = (sources[copy.source].as_ref(), targets[copy.target].as_mut());
            let copied = copy.runs.clone().copy(source, target);
            copied.map_err(|error| Error::tensor(&copy.tensor, error))?;
        }
        Ok(())
    }

    /// Makes `bucket` the input of a round's all-to-all, and returns its bytes for each rank.
    ///
    /// # Errors
    /// If the sources are not those of the plan.
    pub fn pack(
        &self,
        round: u64,
        sources: &[impl AsRef<[u8]>],
        bucket: &mut Vec<u8>,
    ) -> Result<Vec<usize>> {
        self.check_sources(sources)?;
        let counts = self.counts(&self.routes.outgoing, round);
        bucket.clear();
        bucket.reserve_exact(counts.iter().sum());
        for stream in &self.routes.outgoing {
            let ranges = stream.ranges(stream.slice(round, self.rounds));
            ranges.for_each(|(array, range)| {
                bucket.extend_from_slice(&sources[array].as_ref()[range])
            });
        }
        Ok(counts)
    }

    /// The bytes that come from each rank in a round.
    pub fn receive_counts(&self, round: u64) -> Vec<usize> {
        self.counts(&self.routes.incoming, round)
    }

    /// Puts the output of a round's all-to-all in its places.
    ///
    /// # Errors
    /// If the bucket or the targets are not those of the plan.
    pub fn unpack(
        &self,
        round: u64,
        mut bucket: &[u8],
        targets: &mut [impl AsMut<[u8]>],
    ) -> Result<()> {
        self.check_targets(targets.iter_mut().map(|target| target.as_mut().len()))?;
        let expected: usize = self.receive_counts(round).iter().sum();
        if bucket.len() != expected {
            let problem = format!(
                "round {round} brings {expected} bytes, but the bucket has {}",
                bucket.len()
            );
            return Err(Error::Buffers { problem });
        }
        for stream in &self.routes.incoming {
            stream
                .ranges(stream.slice(round, self.rounds))
                .for_each(|(array, range)| {
                    let bytes;
                    (bytes, bucket) = bucket.split_at(range.len());
                    targets[array].as_mut()[range].copy_from_slice(bytes);
                });
        }
        Ok(())
    }

    fn counts(&self, streams: &[Stream], round: u64) -> Vec<usize> {
        let slices = streams
            .iter()
            .map(|stream| stream.slice(round, self.rounds));
        slices
            .map(|slice| (slice.end - slice.start) as usize)
            .collect()
    }

    pub(crate) fn check_transport(&self, transport: &(impl AllToAll + ?Sized)) -> Result<()> {
        let (rank, ranks) = (self.rank, self.routes.outgoing.len());
        if (transport.rank(), transport.ranks() as usize) == (rank, ranks) {
            return Ok(());
        }
        Err(Error::options(format!(
            "the plan is for rank {rank} of {ranks}, but this is rank {} of {}",
            transport.rank(),
            transport.ranks()
        )))
    }

    pub(crate) fn check_sources(&self, sources: &[impl AsRef<[u8]>]) -> Result<()> {
        let lengths = sources.iter().map(|source| source.as_ref().len());
        check_buffers("source", self.sources(), lengths)
    }

    pub(crate) fn check_targets(
        &self,
        lengths: impl ExactSizeIterator<Item = usize>,
    ) -> Result<()> {
        check_buffers("target", self.targets(), lengths)
    }
}

/// Growing by doubling could pass the limit on a bucket.
fn resize_exactly(bucket: &mut Vec<u8>, len: usize) {
    bucket.reserve_exact(len.saturating_sub(bucket.len()));
    bucket.resize(len, 0);
}

fn check_buffers(
    side: &str,
    arrays: &[TensorInfo],
    lengths: impl ExactSizeIterator<Item = usize>,
) -> Result<()> {
    let problem = if lengths.len() != arrays.len() {
        format!(
            "the plan has {} {side}s, but there are {} buffers",
            arrays.len(),
            lengths.len()
        )
    } else if let Some((array, len)) = arrays
        .iter()
        .zip(lengths)
        .find(|(array, len)| array.bytes() != *len as u64)
    {
        format!(
            "{side} {:?} is {} {:?}, or {} bytes, but its buffer has {len}",
            array.name(),
            array.dtype(),
            array.shape(),
            array.bytes()
        )
    } else {
        return Ok(());
    };
    Err(Error::Buffers { problem })
}
