//! Checking targets against their sources without moving either.

use std::hash::Hasher;

use twox_hash::XxHash64;

use crate::error::{Error, Result};
use crate::stream::{Piece, Stream};
use crate::transport::{Step, agree, exchange_words};
use crate::{AllToAll, SyncPlan};

impl SyncPlan {
    /// Checks that every rank's targets hold what the sources hold now.
    ///
    /// Each sender hashes the boxes that it sends, and each receiver hashes them again where they
    /// lie in its targets. So this finds a byte that was damaged on the way or afterwards, and a
    /// source that has changed since the sync. Only 8 bytes travel for each box. The hash is XXH64,
    /// which finds accidents and is no defence against forgery.
    ///
    /// # Errors
    /// [`Error::Digest`] on each rank that has a wrong target, and [`Error::Peer`] on the others; or
    /// as [`SyncPlan::run`].
    pub fn verify(
        &self,
        sources: &[impl AsRef<[u8]>],
        targets: &[impl AsRef<[u8]>],
        transport: &mut (impl AllToAll + ?Sized),
    ) -> Result<()> {
        let checked = self
            .check_transport(transport)
            .and_then(|()| self.check_sources(sources))
            .and_then(|()| self.check_targets(targets.iter().map(|t| t.as_ref().len())));
        agree(transport, Step::Verifying, checked)?;

        let routes = &self.routes;
        let digests = |stream: &Stream| {
            stream
                .pieces
                .iter()
                .map(|piece| digest(piece, sources))
                .collect()
        };
        let ours = Vec::from_iter(routes.outgoing.iter().map(digests));
        let counts = Vec::from_iter(routes.incoming.iter().map(|stream| stream.pieces.len()));
        let theirs = exchange_words(transport, &ours, &counts)?;

        let received = (0..)
            .zip(&routes.incoming)
            .flat_map(|(sender, stream)| stream.pieces.iter().map(move |piece| (sender, piece)));
        let wrong_pieces = received
            .zip(theirs)
            .filter(|&((_, piece), theirs)| digest(piece, targets) != theirs)
            .map(|((sender, piece), _)| (sender, &piece.tensor, piece.array));
        let wrong_copies = routes.local.iter().filter(|copy| {
            let (source, target) = (sources[copy.source].as_ref(), targets[copy.target].as_ref());
            copy.runs.clone().any(|run| {
                let len = run.len as usize;
                source[run.source as usize..][..len] != target[run.target as usize..][..len]
            })
        });
        let wrong_copies = wrong_copies.map(|copy| (self.rank, &copy.tensor, copy.target));
        let outcome = match wrong_pieces.chain(wrong_copies).next() {
            None => Ok(()),
            Some((sender, tensor, array)) => Err(Error::Digest {
                target: self.targets()[array].name().to_owned(),
                tensor: tensor.to_string(),
                sender,
            }),
        };
        agree(transport, Step::Verified, outcome)
    }
}

fn digest(piece: &Piece, arrays: &[impl AsRef<[u8]>]) -> u64 {
    let array = arrays[piece.array].as_ref();
    let mut hasher = XxHash64::with_seed(0);
    piece
        .ranges(0..u64::MAX)
        .for_each(|range| hasher.write(&array[range]));
    hasher.finish()
}
