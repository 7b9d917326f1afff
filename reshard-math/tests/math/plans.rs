//! Sharing among replicas, collectives, scale and assembly.

use shardwright_reshard_math::{
    Collective, ElementSize, Layout, Mesh, Plan, Ranks, SourceChoice, Split,
};

use crate::layout;

fn apart<'a>(source: &'a Layout, target: &'a Layout) -> Plan<'a> {
    let senders = Ranks::starting_at(source.mesh(), 0).unwrap();
    let receivers = Ranks::starting_at(target.mesh(), source.mesh().positions()).unwrap();
    Plan::new(source, target)
        .unwrap()
        .with_ranks(senders, receivers)
        .unwrap()
        .with_choice(SourceChoice::Spread)
}

#[test]
fn replicas_send_even_shares() {
    let source = layout(&[48, 48], &[6, 2], &[Split::chunks(1, 1)]);
    let targets = [
        layout(&[48, 48], &[6, 2], &[Split::chunks(1, 1)]),
        layout(&[48, 48], &[12], &[Split::chunks(0, 0)]),
        layout(
            &[48, 48],
            &[3, 4],
            &[Split::chunks(0, 0), Split::chunks(1, 1)],
        ),
        layout(&[48, 48], &[4, 3], &[Split::chunks(1, 0)]),
    ];
    for target in &targets {
        let totals = apart(&source, target)
            .totals(ElementSize::from_bytes(2))
            .unwrap();
        assert_eq!(
            totals.busiest_sender.unwrap().bytes * 12,
            totals.moved_bytes,
            "{target:?}"
        );
    }
}

/// A search over ranks, or over a replica's whole shard, would not finish.
#[test]
fn two_billion_ranks_of_a_huge_tensor() {
    let source = layout(&[u64::MAX], &[1 << 30, 2], &[Split::chunks(0, 1)]);
    let target = layout(&[u64::MAX], &[1 << 31], &[Split::chunks(0, 0)]);
    let plan = apart(&source, &target);
    for rank in [0, 123_456_789, (1 << 31) - 1] {
        let sends: Vec<_> = plan.sends(rank).unwrap().collect();
        assert_eq!(sends.len(), 1);
        assert!(plan.receives(sends[0].to).unwrap().eq(sends));
    }
}

#[test]
fn names_the_collective() {
    let on_grid = |splits: &[Split]| layout(&[8, 8], &[2, 2], splits);
    let named = |source: &Layout, target: &Layout| match Plan::new(source, target)
        .unwrap()
        .collective()
    {
        Some(Collective::AllGather(set)) => {
            format!("AllGather{:?}", set.axes().collect::<Vec<_>>())
        }
        Some(Collective::AllToAll(set)) => format!("AllToAll{:?}", set.axes().collect::<Vec<_>>()),
        other => format!("{other:?}"),
    };
    let (whole, copies) = (Layout::whole(&[8, 8]).unwrap(), on_grid(&[]));
    let (rows, columns) = (
        on_grid(&[Split::chunks(0, 1)]),
        on_grid(&[Split::chunks(1, 1)]),
    );
    let nested = on_grid(&[Split::chunks(0, 1), Split::chunks(0, 0)]);
    assert_eq!(named(&rows, &nested), "Some(Local)");
    assert_eq!(named(&nested, &rows), "AllGather[0]");
    assert_eq!(named(&nested, &copies), "AllGather[0, 1]");
    assert_eq!(named(&rows, &columns), "AllToAll[1]");
    assert_eq!(named(&whole, &copies), "Some(Broadcast(0))");
    assert_eq!(named(&whole, &nested), "Some(Scatter(0))");
    assert_eq!(named(&nested, &whole), "Some(Gather(0))");
    assert_eq!(named(&copies, &whole), "Some(Local)");
    assert_eq!(named(&nested, &on_grid(&[Split::chunks(0, 0)])), "None");
    assert_eq!(apart(&rows, &rows).collective(), None);
}

#[cfg(feature = "alloc")]
#[test]
fn assembly_accounts_for_every_piece() {
    use shardwright_reshard_math::AssemblyError;

    let (source, target) = (
        layout(&[3], &[2], &[Split::chunks(0, 0)]),
        layout(&[3], &[1], &[Split::padded(0, 0, 4)]),
    );
    let plan = Plan::new(&source, &target).unwrap();
    let pieces = plan.pieces(0).unwrap();
    let (first, second) = (
        (pieces[0].region, &[1, 2][..]),
        (pieces[1].region, &[3][..]),
    );
    let assemble = |pieces: &[_]| {
        let mut shard = [9; 4];
        plan.assemble(0, ElementSize::from_bytes(1), pieces, &mut shard)
            .map(|()| shard)
    };
    assert_eq!(assemble(&[second, first]), Ok([1, 2, 3, 0]));
    assert_eq!(assemble(&[first]), Err(AssemblyError::Missing(1)));
    assert_eq!(
        AssemblyError::Missing(1).to_string(),
        "a piece from rank 1 is missing"
    );
    assert_eq!(
        assemble(&[first, second, first]),
        Err(AssemblyError::Unrequested(2))
    );
    assert!(matches!(
        assemble(&[first, (second.0, first.1)]),
        Err(AssemblyError::Copy(_))
    ));
}

#[test]
fn runs_know_how_many_are_left() {
    let (whole, columns) = (
        Layout::whole(&[3, 4]).unwrap(),
        Layout::new(&[3, 4], Mesh::new(&[2]).unwrap(), &[Split::chunks(1, 0)]).unwrap(),
    );
    let transfer = Plan::new(&whole, &columns)
        .unwrap()
        .receives(1)
        .unwrap()
        .next()
        .unwrap();
    let mut runs = transfer.runs(ElementSize::from_bytes(1)).unwrap();
    for left in (0..=3).rev() {
        assert_eq!(runs.size_hint(), (left, Some(left)));
        assert_eq!(runs.next().is_some(), left > 0);
    }
}

#[test]
fn skipping_runs_lands_where_stepping_does() {
    use shardwright_reshard_math::{Dims, ElementSize, Region, Runs, Window};
    let window = |shape: [u64; 4], start: [u64; 4]| {
        let region = Region::new(&start, &[3, 1, 4, 2]).unwrap();
        Window::new(Dims::new(&shape).unwrap(), region).unwrap()
    };
    let (source, target) = (
        window([4, 2, 5, 3], [1, 1, 0, 1]),
        window([3, 1, 6, 2], [0, 0, 2, 0]),
    );
    let runs = Runs::new(ElementSize::from_bytes(2), &source, &target).unwrap();
    let all: Vec<_> = runs.clone().collect();
    assert_eq!(all.len(), 12);
    for (first, second) in (0..14).flat_map(|first| (0..14).map(move |second| (first, second))) {
        let mut runs = runs.clone();
        assert_eq!(runs.nth(first), all.get(first).copied());
        assert_eq!(runs.nth(second), all.get(first + 1 + second).copied());
    }
}
