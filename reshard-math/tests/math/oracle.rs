//! Random plans against an oracle that deals out explicit lists of indices.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use shardwright_reshard_math::{
    Collective, ElementSize, Layout, Part, Plan, Ranks, SourceChoice, Split, Transfer,
};

const ELEMENT: ElementSize = ElementSize::from_bytes(4);

/// An index of the whole tensor, or padding.
type Index = Option<u64>;

#[derive(Clone, Debug)]
enum Cut {
    Chunks,
    Balanced,
    Strided(usize),
    Padded(usize),
    /// The length of each part, and its heads.
    Fused(Vec<(usize, usize)>),
}

fn chunk(held: &[Index], n: usize, i: usize) -> &[Index] {
    held.chunks(held.len().div_ceil(n).max(1))
        .nth(i)
        .unwrap_or(&[])
}

impl Cut {
    fn keep(&self, mut held: Vec<Index>, n: usize, i: usize) -> Vec<Index> {
        match self {
            Self::Chunks => chunk(&held, n, i).to_vec(),
            Self::Balanced => {
                let mut owners: Vec<_> = (0..held.len()).map(|card| card % n).collect();
                owners.sort_unstable();
                held.into_iter()
                    .zip(owners)
                    .filter(|&(_, owner)| owner == i)
                    .map(|(index, _)| index)
                    .collect()
            }
            Self::Strided(k) => (0..*k)
                .flat_map(|group| chunk(chunk(&held, *k, group), n, i))
                .copied()
                .collect(),
            Self::Padded(multiple) => {
                while !held.len().is_multiple_of(*multiple) || !held.len().is_multiple_of(n) {
                    held.push(None);
                }
                chunk(&held, n, i).to_vec()
            }
            Self::Fused(parts) => {
                let mut kept = Vec::new();
                for &(len, heads) in parts {
                    let part: Vec<_> = held.drain(..len).collect();
                    kept.extend(if heads >= n {
                        chunk(&part, n, i)
                    } else {
                        chunk(&part, heads, i * heads / n)
                    });
                }
                kept
            }
        }
    }

    fn split(&self, dim: usize, axis: usize) -> Split {
        match self {
            Self::Chunks => Split::chunks(dim, axis),
            Self::Balanced => Split::balanced(dim, axis),
            Self::Strided(k) => Split::strided(dim, axis, *k as u64),
            Self::Padded(multiple) => Split::padded(dim, axis, *multiple as u64),
            Self::Fused(parts) => {
                let parts: Vec<_> = parts
                    .iter()
                    .map(|&(len, heads)| Part::heads(len as u64, heads as u32))
                    .collect();
                Split::fused(dim, axis, &parts).unwrap()
            }
        }
    }
}

#[derive(Clone, Debug)]
struct Side {
    shape: Vec<u64>,
    mesh: Vec<u32>,
    cuts: Vec<(usize, usize, Cut)>,
    ranks: Vec<u32>,
}

impl Side {
    fn layout(&self) -> Layout {
        let splits: Vec<_> = self
            .cuts
            .iter()
            .map(|(dim, axis, cut)| cut.split(*dim, *axis))
            .collect();
        crate::layout(&self.shape, &self.mesh, &splits)
    }

    fn coord(&self, position: usize, axis: usize) -> usize {
        position / self.mesh[axis + 1..].iter().product::<u32>() as usize % self.mesh[axis] as usize
    }

    fn position(&self, rank: u32) -> Option<usize> {
        self.ranks.iter().position(|&r| r == rank)
    }

    /// The row-major number in the whole tensor of each element that a position holds.
    fn elements(&self, position: usize) -> Vec<Index> {
        let mut dims: Vec<Vec<Index>> = self
            .shape
            .iter()
            .map(|&len| (0..len).map(Some).collect())
            .collect();
        for (dim, axis, cut) in &self.cuts {
            dims[*dim] = cut.keep(
                dims[*dim].clone(),
                self.mesh[*axis] as usize,
                self.coord(position, *axis),
            );
        }
        dims.iter()
            .zip(&self.shape)
            .fold(vec![Some(0)], |outer, (held, len)| {
                outer
                    .iter()
                    .flat_map(|&outer| held.iter().map(move |&index| Some(outer? * len + index?)))
                    .collect()
            })
    }
}

fn bytes(elements: &[Index]) -> Vec<u8> {
    elements
        .iter()
        .flat_map(|index| index.map_or(0, |index| index as u32 + 1).to_le_bytes())
        .collect()
}

fn side(shape: Vec<u64>, mesh: Vec<u32>) -> impl Strategy<Value = Side> {
    let positions = mesh.iter().product::<u32>();
    let order = Just((0..mesh.len()).collect::<Vec<_>>()).prop_shuffle();
    let choices = prop::collection::vec((0..=shape.len(), 0..6, 1..5usize), mesh.len());
    let ranks = prop_oneof![
        2 => Just((0..positions).collect::<Vec<_>>()),
        1 => Just((100..100 + positions).collect::<Vec<_>>()),
        1 => Just((0..positions + 2).collect::<Vec<_>>()).prop_shuffle(),
    ];
    (order, choices, ranks).prop_map(move |(order, choices, mut ranks)| {
        ranks.truncate(positions as usize);
        let mut cuts: Vec<(usize, usize, Cut)> = Vec::new();
        for (axis, (dim, kind, k)) in order
            .into_iter()
            .zip(choices)
            .filter(|(_, (dim, ..))| *dim < shape.len())
        {
            let outermost = cuts.iter().all(|cut| cut.0 != dim);
            let (len, n) = (shape[dim] as usize, mesh[axis] as usize);
            let cut = match kind {
                0 => Cut::Balanced,
                1 => Cut::Strided(k),
                2 if outermost => Cut::Padded(k),
                3 | 4 if outermost => {
                    let (queries, heads) =
                        (len / n / 2 * n, if n.is_multiple_of(k) { k } else { 2 * n });
                    let keys = (len - queries) / heads * heads;
                    Cut::Fused(vec![(queries, n), (keys, heads), (len - queries - keys, 1)])
                }
                _ => Cut::Chunks,
            };
            cuts.push((dim, axis, cut));
        }
        Side {
            shape: shape.clone(),
            mesh: mesh.clone(),
            cuts,
            ranks,
        }
    })
}

fn two_sides() -> impl Strategy<Value = (Side, Side)> {
    let mesh = || prop::collection::vec(1..5u32, 0..4);
    let shape = prop_oneof![
        prop::collection::vec(0..7u64, 0..4),
        prop::collection::vec(1..19u64, 1..3)
    ];
    (shape, mesh(), prop::option::of(mesh())).prop_flat_map(|(shape, source, target)| {
        (
            side(shape.clone(), source.clone()),
            side(shape, target.unwrap_or(source)),
        )
    })
}

/// Runs one rank's receives on numbered elements, and checks each against the oracle.
fn check_receiver(
    plan: &Plan<'_>,
    choice: SourceChoice,
    source: &Side,
    held: &[Vec<Index>],
    rank: u32,
    wanted: &[Index],
) {
    let (mut direct, mut by_message) = (vec![0; wanted.len() * 4], vec![0; wanted.len() * 4]);
    let mut writes = vec![0; wanted.len()];
    for transfer in plan.receives(rank).unwrap() {
        let sender = source.position(transfer.from).unwrap();
        let runs = transfer.runs(ELEMENT).unwrap();
        for (a, b) in runs.clone().zip(runs.clone().skip(1)) {
            assert!(
                a.source + a.len != b.source || a.target + a.len != b.target,
                "runs could merge"
            );
        }
        for at in runs
            .clone()
            .flat_map(|run| run.target / 4..(run.target + run.len) / 4)
        {
            writes[at as usize] += 1;
            let holds = |position: &usize| held[*position].contains(&wanted[at as usize]);
            let expected = match choice {
                SourceChoice::FirstReplica => (0..held.len()).find(holds),
                _ => source.position(rank).filter(holds),
            };
            assert!(
                expected.is_none_or(|expected| expected == sender),
                "wrong sender in {transfer:?}"
            );
        }
        runs.copy(&bytes(&held[sender]), &mut direct).unwrap();
        let mut message = vec![0; transfer.elements() as usize * 4];
        transfer
            .pack(ELEMENT, &bytes(&held[sender]), &mut message)
            .unwrap();
        transfer.unpack(ELEMENT, &message, &mut by_message).unwrap();
        let first = transfer
            .region
            .start()
            .iter()
            .zip(&source.shape)
            .fold(0, |outer, (index, len)| outer * len + index);
        assert_eq!(message[..4], bytes(&[Some(first)]));
    }
    assert!(
        writes
            .into_iter()
            .eq(wanted.iter().map(|index| i32::from(index.is_some())))
    );
    assert_eq!(direct, bytes(wanted));
    assert_eq!(by_message, direct);
    let padding = wanted.iter().filter(|index| index.is_none()).count();
    assert_eq!(plan.target_shard(rank).unwrap().padding(), padding as u64);
}

/// The group that a collective names must hold all that each of its members needs.
fn check_collective(collective: Collective, source: &Side, target: &Side, held: &[Vec<Index>]) {
    for (position, &rank) in target.ranks.iter().enumerate() {
        let in_group = |peer: &usize| match collective {
            Collective::Local => source.ranks[*peer] == rank,
            Collective::AllGather(axes) | Collective::AllToAll(axes) => {
                (0..source.mesh.len()).all(|axis| {
                    axes.axes().any(|a| a == axis)
                        || source.coord(*peer, axis) == target.coord(position, axis)
                })
            }
            Collective::Broadcast(root) | Collective::Scatter(root) => source.ranks[*peer] == root,
            _ => collective == Collective::Gather(rank),
        };
        let available: std::collections::BTreeSet<_> = (0..held.len())
            .filter(in_group)
            .flat_map(|peer| held[peer].iter().flatten().copied())
            .collect();
        let wanted = target.elements(position).into_iter().flatten().collect();
        assert!(available.is_superset(&wanted), "{collective:?}");
        assert!(!matches!(collective, Collective::AllGather(_)) || available == wanted);
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 600, rng_seed: RngSeed::Fixed(6), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn each_element_is_written_once_and_both_ends_agree((source, target) in two_sides(), spread: bool) {
        let choice = if spread { SourceChoice::Spread } else { SourceChoice::FirstReplica };
        let (from, to) = (source.layout(), target.layout());
        let plan = Plan::new(&from, &to)?
            .with_ranks(Ranks::listed(from.mesh(), &source.ranks)?, Ranks::listed(to.mesh(), &target.ranks)?)?
            .with_choice(choice);
        let held: Vec<_> = (0..source.ranks.len()).map(|position| source.elements(position)).collect();
        for (position, &rank) in target.ranks.iter().enumerate() {
            check_receiver(&plan, choice, &source, &held, rank, &target.elements(position));
        }

        let (local, mut received): (Vec<_>, Vec<_>) =
            target.ranks.iter().flat_map(|&rank| plan.receives(rank).unwrap()).partition(Transfer::is_local);
        let mut sent: Vec<_> = source.ranks.iter().flat_map(|&rank| plan.sends(rank).unwrap()).collect();
        // Stable sorts, so the order within each pair of ranks is compared too.
        received.sort_by_key(|transfer| (transfer.from, transfer.to));
        sent.sort_by_key(|transfer| (transfer.from, transfer.to));
        prop_assert_eq!(&sent, &received);

        let sum = |all: &[Transfer], counts: &dyn Fn(&Transfer) -> bool| {
            all.iter().filter(|t| counts(t)).map(|t| t.elements() * 4).sum::<u64>()
        };
        let totals = plan.totals(ELEMENT)?;
        prop_assert_eq!(totals.transfers, sent.len() as u64);
        prop_assert_eq!((totals.moved_bytes, totals.local_bytes), (sum(&sent, &|_| true), sum(&local, &|_| true)));
        let most_sent = source.ranks.iter().map(|&rank| sum(&sent, &|t| t.from == rank)).max();
        let most_received = target.ranks.iter().map(|&rank| sum(&sent, &|t| t.to == rank)).max();
        prop_assert_eq!(totals.busiest_sender.map(|load| load.bytes), most_sent.filter(|&bytes| bytes > 0));
        prop_assert_eq!(totals.busiest_receiver.map(|load| load.bytes), most_received.filter(|&bytes| bytes > 0));

        if let Some(collective) = plan.collective() {
            check_collective(collective, &source, &target, &held);
        }
    }
}
