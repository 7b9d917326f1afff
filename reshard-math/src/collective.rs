//! Plans that one collective carries out.

use crate::{Layout, MAX_AXES, Plan, Split};

/// Some axes of a mesh. Positions that differ only along them form one group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct AxisSet([bool; MAX_AXES]);

impl AxisSet {
    /// The axes, ascending.
    pub fn axes(self) -> impl Iterator<Item = usize> + Clone {
        (0..MAX_AXES).filter(move |&axis| self.0[axis])
    }
}

/// One collective that does all of a plan's communication, with local copies before and after.
/// Uneven shards need its variable-size form.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Collective {
    /// Every rank already holds what it needs.
    Local,
    /// An all-gather in each group along these axes.
    AllGather(AxisSet),
    /// An all-to-all in each group along these axes.
    AllToAll(AxisSet),
    /// This rank, one of the targets, gives every target the whole tensor.
    Broadcast(u32),
    /// This rank, one of the targets, gives every target its own shard.
    Scatter(u32),
    /// This rank, one of the sources, collects every source's shard.
    Gather(u32),
}

impl Plan<'_> {
    /// The single collective that does this plan, judged by the splits and not by the lengths.
    /// `None` means point-to-point transfers.
    pub fn collective(&self) -> Option<Collective> {
        let (sources, targets) = (&self.source_ranks, &self.target_ranks);
        if sources.same_as(targets)
            && (sources.count() == 1 || self.source.mesh() == self.target.mesh())
        {
            return self.on_one_mesh();
        }
        if sources.count() == 1 && targets.position(sources.at(0)).is_some() {
            return match self.target.replicas() {
                1 => Some(Collective::Scatter(sources.at(0))),
                all if all == targets.count() => Some(Collective::Broadcast(sources.at(0))),
                _ => None,
            };
        }
        if targets.count() == 1 && sources.position(targets.at(0)).is_some() {
            return match self.source.replicas() {
                1 => Some(Collective::Gather(targets.at(0))),
                all if all == sources.count() => Some(Collective::Local),
                _ => None,
            };
        }
        None
    }

    /// Past the splits that both layouts start with, the source's are undone and the target's made.
    fn on_one_mesh(&self) -> Option<Collective> {
        let (mut undone, mut made) = (AxisSet::default(), AxisSet::default());
        let mut recut = false;
        for dim in 0..self.source.shape().len() {
            let (source, target) = (cutting(self.source, dim), cutting(self.target, dim));
            let shared = source
                .clone()
                .zip(target.clone())
                .take_while(|(a, b)| a == b)
                .count();
            recut |= source.clone().count() > shared && target.clone().count() > shared;
            source
                .skip(shared)
                .for_each(|split| undone.0[split.axis] = true);
            target
                .skip(shared)
                .for_each(|split| made.0[split.axis] = true);
        }
        match (undone.axes().next(), made.axes().next()) {
            (None, _) => Some(Collective::Local),
            (_, None) => Some(Collective::AllGather(undone)),
            _ => (undone == made && !recut).then_some(Collective::AllToAll(undone)),
        }
    }
}

/// The splits of a dimension that move its elements or the cuts within them.
fn cutting(layout: &Layout, dim: usize) -> impl Iterator<Item = &Split> + Clone {
    let is_cut = layout.splits_of(dim).any(|split| layout.shards(split) > 1);
    layout
        .splits_of(dim)
        .filter(move |split| layout.shards(split) > 1 || (is_cut && split.is_padded()))
}
