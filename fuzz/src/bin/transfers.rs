//! A plan writes each element of each target once, from a sender that agrees and that holds it.
#![no_main]

use shardwright_fuzz::{Draw, shown};
use shardwright_reshard_math::{
    ElementSize, Layout, Mesh, Part, Plan, Ranks, Shard, SourceChoice, Split,
};

const PADDING: u32 = u32::MAX;

/// A layout, and for each position the indices that it holds of each dimension, found by cutting
/// plain lists.
fn layout(draw: &mut Draw<'_>, shape: &[u64]) -> Option<(Layout, Vec<Vec<Vec<u32>>>)> {
    let mesh = shown(Mesh::new(&draw.list(3, |draw| 1 + draw.below(4))))?;
    let whole: Vec<Vec<u32>> = shape.iter().map(|&len| (0..len as u32).collect()).collect();
    let (mut splits, mut held) = (Vec::new(), vec![whole]);
    for (axis, &size) in mesh.sizes().iter().enumerate() {
        let dim = draw.below(shape.len() as u32 + 1) as usize;
        let kind = draw.below(5);
        let parameter = 1 + draw.below(3) as usize;
        if let Some(&len) = shape.get(dim) {
            splits.push(match kind {
                0 => Split::chunks(dim, axis),
                1 => Split::balanced(dim, axis),
                2 => Split::padded(dim, axis, parameter as u64),
                3 => Split::strided(dim, axis, parameter as u64),
                _ => shown(Split::fused(
                    dim,
                    axis,
                    &[Part::even(len / 3), Part::even(len - len / 3)],
                ))?,
            });
        }
        let size = size as usize;
        let chunk = |list: &[u32], parts: usize, index: usize| {
            list.chunks(list.len().div_ceil(parts).max(1))
                .nth(index)
                .unwrap_or_default()
                .to_vec()
        };
        let cut = |list: &[u32], index: usize| match kind {
            0 => chunk(list, size, index),
            1 => {
                let start =
                    |index: usize| index * (list.len() / size) + index.min(list.len() % size);
                list[start(index)..start(index + 1)].to_vec()
            }
            2 => {
                let padded = (1..)
                    .map(|times| times * parameter)
                    .find(|multiple| multiple % size == 0)
                    .unwrap();
                let mut list = list.to_vec();
                list.resize(list.len().next_multiple_of(padded), PADDING);
                chunk(&list, size, index)
            }
            3 => (0..parameter)
                .flat_map(|group| chunk(&chunk(list, parameter, group), size, index))
                .collect(),
            _ => [&list[..list.len() / 3], &list[list.len() / 3..]]
                .iter()
                .flat_map(|part| chunk(part, size, index))
                .collect(),
        };
        let refine = |(dims, index): (&Vec<Vec<u32>>, usize)| {
            dims.iter()
                .enumerate()
                .map(|(each, list)| {
                    if each == dim {
                        cut(list, index)
                    } else {
                        list.clone()
                    }
                })
                .collect()
        };
        held = held
            .iter()
            .flat_map(|dims| (0..size).map(move |index| (dims, index)))
            .map(refine)
            .collect();
    }
    Some((shown(Layout::new(shape, mesh, &splits))?, held))
}

/// Each element's index in the whole tensor.
fn labels(shape: &[u64], dims: &[Vec<u32>], shard: Shard<'_>) -> Vec<u8> {
    assert!(
        shard
            .shape()
            .iter()
            .copied()
            .eq(dims.iter().map(|list| list.len() as u64))
    );
    let labels = shape.iter().zip(dims).fold(vec![0], |outer, (&len, list)| {
        let label = move |outer: u32, inner: u32| {
            if outer == PADDING || inner == PADDING {
                PADDING
            } else {
                outer * len as u32 + inner
            }
        };
        outer
            .iter()
            .flat_map(|&outer| list.iter().map(move |&inner| label(outer, inner)))
            .collect()
    });
    labels.into_iter().flat_map(u32::to_le_bytes).collect()
}

fn check(draw: &mut Draw<'_>) -> Option<()> {
    let shape = draw.list(3, |draw| draw.below(13).into());
    let ((source, before), (target, after)) = (layout(draw, &shape)?, layout(draw, &shape)?);
    let [senders, receivers] = [&source, &target]
        .map(|layout| Ranks::strided(layout.mesh(), draw.below(4), 1 + draw.below(2)).unwrap());
    let plan = Plan::new(&source, &target)
        .unwrap()
        .with_ranks(senders, receivers)
        .unwrap();
    let plan = plan.with_choice(draw.one_of(&[SourceChoice::FirstReplica, SourceChoice::Spread]));
    let mut sent: Vec<_> = (0..source.mesh().positions())
        .flat_map(|position| plan.sends(senders.rank(position).unwrap()).unwrap())
        .collect();
    for (position, dims) in (0..).zip(&after) {
        let rank = receivers.rank(position).unwrap();
        let expected = labels(&shape, dims, target.shard(position).unwrap());
        let (mut found, mut written) = (vec![0xff; expected.len()], 0);
        for transfer in plan.receives(rank).unwrap() {
            let holder = senders.position(transfer.from).unwrap();
            let held = labels(
                &shape,
                &before[holder as usize],
                source.shard(holder).unwrap(),
            );
            transfer
                .runs(ElementSize::from_bytes(4))
                .unwrap()
                .copy(&held, &mut found)
                .unwrap();
            written += transfer.elements() as usize;
            if !transfer.is_local() {
                let next = sent
                    .iter()
                    .position(|other| (other.from, other.to) == (transfer.from, rank));
                assert_eq!(sent.remove(next.unwrap()), transfer);
            }
        }
        assert_eq!(found, expected);
        assert_eq!(
            written,
            expected
                .chunks(4)
                .filter(|label| *label != [0xff; 4])
                .count()
        );
    }
    assert!(sent.is_empty());
    Some(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    check(&mut Draw::new(bytes));
});
