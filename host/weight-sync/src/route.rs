//! One rank's part of a sync: which boxes it sends, receives and copies.

use std::hash::Hasher;
use std::sync::Arc;

use shardwright_placement::math::{Layout, Plan, Ranks, Runs, SourceChoice, Transfer, Window};
use shardwright_placement::{PlacedTensor, TensorInfo};
use twox_hash::XxHash64;

use crate::Side;
use crate::error::{Error, Result};
use crate::side::{Arrays, with_dims};
use crate::stream::{Piece, Stream};

/// Whatever goes wrong with one tensor; the caller adds its name.
type Problem = Box<dyn std::error::Error>;

/// A box that this rank needs and already has.
#[derive(Clone, Debug)]
pub(crate) struct LocalCopy {
    pub tensor: Arc<str>,
    pub source: usize,
    pub target: usize,
    pub runs: Runs,
    pub bytes: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct Routes {
    pub sources: Vec<TensorInfo>,
    pub targets: Vec<TensorInfo>,
    /// One for each rank of the job.
    pub outgoing: Vec<Stream>,
    pub incoming: Vec<Stream>,
    pub local: Vec<LocalCopy>,
}

struct Router<'a> {
    rank: u32,
    source_ranks: Ranks<'a>,
    target_ranks: Ranks<'a>,
    sources: Arrays<'a>,
    targets: Arrays<'a>,
    outgoing: Vec<Stream>,
    incoming: Vec<Stream>,
    local: Vec<LocalCopy>,
}

impl Routes {
    pub fn new(source: &Side<'_>, target: &Side<'_>, rank: u32, ranks: u32) -> Result<Self> {
        let source_ranks = source.job_ranks("source", ranks)?;
        let target_ranks = target.job_ranks("target", ranks)?;
        let is_synced = |name: &str| target.placements.tensor(name).is_some();
        let pairs = pairs(source, target)?;
        let mut router = Router {
            rank,
            source_ranks,
            target_ranks,
            sources: source.arrays(source_ranks.position(rank), is_synced)?,
            targets: target.arrays(target_ranks.position(rank), is_synced)?,
            outgoing: vec![Stream::default(); ranks as usize],
            incoming: vec![Stream::default(); ranks as usize],
            local: Vec::new(),
        };
        for [from, to] in pairs {
            let name = to.info().name();
            if router.sources.holds(name) || router.targets.holds(name) {
                router
                    .add(from, to)
                    .map_err(|problem| Error::tensor(name, problem))?;
            }
        }
        Ok(Self {
            sources: router.sources.infos,
            targets: router.targets.infos,
            outgoing: router.outgoing,
            incoming: router.incoming,
            local: router.local,
        })
    }
}

/// Each tensor of the target, after the source's of the same name.
fn pairs<'a>(source: &Side<'a>, target: &Side<'a>) -> Result<Vec<[PlacedTensor<'a>; 2]>> {
    let find = |to: &PlacedTensor<'a>| source.placements.tensor(to.info().name());
    let pair = |to: PlacedTensor<'a>| {
        let wanted = to.info();
        let Some(from) = find(&to) else {
            let missing = target.placements.tensors().filter(|to| find(to).is_none());
            let problem = format!(
                "the source does not have it; it lacks {} of the target's {} tensors",
                missing.count(),
                target.placements.tensors().len()
            );
            return Err(Error::tensor(wanted.name(), problem));
        };
        if from.info() != wanted {
            let [ours, theirs] =
                [from.info(), wanted].map(|t| format!("{} {:?}", t.dtype(), t.shape()));
            let problem = format!("it is {ours} in the source and {theirs} in the target");
            return Err(Error::tensor(wanted.name(), problem));
        }
        Ok([from, to])
    };
    target.placements.tensors().map(pair).collect()
}

impl Router<'_> {
    fn add(
        &mut self,
        from: PlacedTensor<'_>,
        to: PlacedTensor<'_>,
    ) -> std::result::Result<(), Problem> {
        let in_job = |tensor: PlacedTensor<'_>, job: Ranks<'_>| {
            Vec::from_iter(tensor.ranks().into_iter().filter_map(|rank| job.rank(rank)))
        };
        let (info, receivers) = (to.info(), in_job(to, self.target_ranks));
        let mut senders = in_job(from, self.source_ranks);
        rotate_replicas(
            from.layout(),
            &mut senders,
            XxHash64::oneshot(0, info.name().as_bytes()),
        );
        let plan = Plan::new(from.layout(), to.layout())?
            .with_ranks(
                Ranks::listed(from.layout().mesh(), &senders)?,
                Ranks::listed(to.layout().mesh(), &receivers)?,
            )?
            .with_choice(SourceChoice::Spread);

        // A rank that is not on a side has no transfer there.
        let name: Arc<str> = info.name().into();
        for transfer in plan.sends(self.rank).into_iter().flatten() {
            let place = self.sources.locate(&name, &transfer.source)?;
            push(
                &mut self.outgoing[transfer.to as usize],
                &name,
                info,
                &transfer,
                place,
            )?;
        }
        for transfer in plan.receives(self.rank).into_iter().flatten() {
            let place = self.targets.locate(&name, &transfer.target)?;
            if !transfer.is_local() {
                push(
                    &mut self.incoming[transfer.from as usize],
                    &name,
                    info,
                    &transfer,
                    place,
                )?;
                continue;
            }
            let (source, window) = self.sources.locate(&name, &transfer.source)?;
            let element = info.dtype().size();
            let dims = window.shape().len().max(place.1.shape().len());
            self.local.push(LocalCopy {
                tensor: name.clone(),
                source,
                target: place.0,
                runs: Runs::new(
                    element,
                    &with_dims(&window, dims)?,
                    &with_dims(&place.1, dims)?,
                )?,
                bytes: element.bytes_for(transfer.elements())?,
            });
        }
        Ok(())
    }
}

fn push(
    stream: &mut Stream,
    name: &Arc<str>,
    tensor: &TensorInfo,
    transfer: &Transfer,
    (array, window): (usize, Window),
) -> std::result::Result<(), Problem> {
    let element = tensor.dtype().size();
    let start = stream.len();
    let end = start.checked_add(element.bytes_for(transfer.elements())?);
    stream.pieces.push(Piece {
        tensor: name.clone(),
        array,
        runs: Runs::new(element, &window, &Window::whole(*window.region().size()))?,
        bytes: start..end.ok_or("with it, one rank would send another over 2^64 bytes")?,
    });
    let mut hasher = XxHash64::with_seed(stream.fingerprint);
    hasher.write(name.as_bytes());
    hasher.write(tensor.dtype().name().as_bytes());
    let region = &transfer.region;
    for number in [tensor.shape(), region.start(), region.size()].concat() {
        hasher.write(&number.to_le_bytes());
    }
    stream.fingerprint = hasher.finish();
    Ok(())
}

/// Renumbers the replicas along the longest mesh axis that cuts nothing.
///
/// A plan shares one tensor's transfers among replicas, starting with the first. Most tensors have
/// fewer transfers than replicas, so without this the same few ranks would send them all.
fn rotate_replicas(layout: &Layout, ranks: &mut [u32], turns: u64) {
    let sizes = layout.mesh().sizes();
    let replicates = |axis: &usize| layout.splits().iter().all(|split| split.axis() != *axis);
    let Some(axis) = (0..sizes.len())
        .filter(replicates)
        .max_by_key(|&axis| sizes[axis])
    else {
        return;
    };
    let inner = sizes[axis + 1..].iter().product::<u32>() as usize;
    let turns = (turns % u64::from(sizes[axis])) as usize;
    for block in ranks.chunks_mut(sizes[axis] as usize * inner) {
        block.rotate_left(turns * inner);
    }
}
