//! What a constructor of the core accepts, at any size, answers its queries consistently.

#![no_main]

use shardwright_comm_groups as groups;
use shardwright_det_pipeline::LeafRun;
use shardwright_fuzz::{Draw, shown};
use shardwright_reshard_math as math;
use shardwright_topology::{self as topology, Rank};

const AXES: [&str; 7] = [
    "tp",
    "cp",
    "dp",
    "pp",
    "ep",
    "",
    "a name that is longer than any axis has",
];

fn meshes_and_levels(draw: &mut Draw<'_>) -> Option<()> {
    let mut mesh = shown(topology::Mesh::new(
        &draw.list(9, |draw| (draw.one_of(&AXES), draw.count())),
    ))?;
    let names = |draw: &mut Draw<'_>| draw.list(3, |draw| draw.one_of(&AXES));
    if draw.any() {
        mesh = shown(mesh.flatten(&names(draw), draw.one_of(&AXES)))?;
    }
    let rank = Rank(draw.count());
    if draw.any() {
        mesh = shown(mesh.submesh(&names(draw), rank))?;
    }
    assert_eq!(mesh.rank_at(&shown(mesh.coordinates(rank))?), Ok(rank));
    let axes = names(draw);
    let group = shown(mesh.group(&axes, rank))?;
    assert_eq!(group.get(group.position(rank).unwrap()), Some(rank));
    assert_eq!(
        mesh.group_at(&axes, mesh.group_index(&axes, rank).unwrap()),
        Ok(Some(group))
    );

    let levels = shown(topology::Levels::new(
        &draw.list(6, |draw| draw.maybe(Draw::count)),
    ))?;
    shown(levels.crossed_by(&group));
    shown(levels.pipeline_bound(draw.count()));
    shown(levels.split_server(draw.count()));
    shown(levels.crossed(&mesh, &axes));
    Some(())
}

fn hardware(draw: &mut Draw<'_>) -> Option<()> {
    let bandwidth = shown(topology::Bandwidth::from_gb_per_s(draw.any()))?;
    assert!(bandwidth.time_for(topology::Bytes(draw.size())).0 >= 0.0);
    shown(
        shown(topology::Link::new(
            bandwidth,
            topology::Seconds(draw.any()),
        ))?
        .with_efficiency(draw.any()),
    );
    let peak = shown(topology::FlopRate::from_tflops(draw.any()))?;
    shown(topology::Device::new(
        topology::Bytes(draw.size()),
        bandwidth,
        peak,
    ));
    let ranks = draw.list(8, |draw| Rank(draw.count()));
    let shape = shown(topology::Mesh::new(&[
        ("dp", draw.count()),
        ("tp", draw.count()),
    ]))?;
    let (mapped, &rank) = (
        shown(topology::MappedMesh::new(shape, &ranks))?,
        ranks.last()?,
    );
    assert_eq!(mapped.rank_at(&mapped.coordinates(rank).unwrap()), Ok(rank));
    Some(())
}

fn tensor_layout(draw: &mut Draw<'_>, shape: &[u64]) -> Option<math::Layout> {
    let splits = draw.list(3, |draw| {
        let (dim, axis) = (draw.below(4) as usize, draw.below(4) as usize);
        Some(match draw.below(5) {
            0 => math::Split::chunks(dim, axis),
            1 => math::Split::balanced(dim, axis),
            2 => math::Split::strided(dim, axis, draw.size()),
            3 => math::Split::padded(dim, axis, draw.size()),
            _ => shown(math::Split::fused(
                dim,
                axis,
                &draw.list(9, |draw| math::Part::heads(draw.size(), draw.count())),
            ))?,
        })
    });
    let mesh = shown(math::Mesh::new(&draw.list(4, Draw::count)))?;
    shown(math::Layout::new(
        shape,
        mesh,
        &splits.into_iter().collect::<Option<Vec<_>>>()?,
    ))
}

fn tensor_layouts(draw: &mut Draw<'_>) -> Option<()> {
    let shape = draw.list(3, Draw::size);
    let (source, target) = (tensor_layout(draw, &shape)?, tensor_layout(draw, &shape)?);
    let shard = shown(source.shard(draw.count()))?;
    assert!(shard.padding() <= shard.shape().elements());
    shown(math::Ranks::strided(
        source.mesh(),
        draw.count(),
        draw.count(),
    ));
    for transfer in shown(shown(math::Plan::new(&source, &target))?.receives(draw.count()))?.take(4)
    {
        assert!(transfer.elements() > 0 && transfer.from < source.mesh().positions());
        shown(transfer.runs(math::ElementSize::from_bits(draw.count())))?
            .take(4)
            .for_each(drop);
    }
    Some(())
}

fn process_groups(draw: &mut Draw<'_>) -> Option<()> {
    let world = draw.count();
    let lists = draw.list(3, |draw| draw.list(4, |draw| Rank(draw.count() / 2)));
    let lists: Vec<&[Rank]> = lists.iter().map(Vec::as_slice).collect();
    let mut plan = shown(groups::Plan::with_defaults(
        world,
        draw.count(),
        groups::Platform::default(),
    ))?;
    for name in ["a", "b", "c"].into_iter().take(1 + draw.below(3) as usize) {
        let mut family = match draw.below(4) {
            0 => shown(groups::Family::strided(
                world,
                draw.count(),
                draw.count(),
                draw.count(),
            ))?,
            1 => shown(groups::Family::strided_from(
                world,
                draw.count(),
                draw.count(),
                draw.count(),
                lists.first()?,
            ))?,
            2 => shown(groups::Family::explicit(world, &lists))?,
            _ => {
                let [tp, cp, pp, ep] = [(); 4].map(|()| draw.maybe(Draw::count).unwrap_or(1));
                let order = draw
                    .list(6, |draw| draw.one_of(&AXES))
                    .join("-")
                    .parse()
                    .unwrap_or_default();
                let meshes = shown(groups::Meshes::new(
                    world,
                    groups::Parallelism {
                        tp,
                        cp,
                        pp,
                        ep,
                        etp: draw.maybe(Draw::count),
                    },
                    order,
                ))?;
                shown(meshes.family(draw.one_of(&[
                    "tp",
                    "dp-cp",
                    "edp",
                    "ep",
                    "embedding",
                    "pp-pp",
                ])))?
            }
        };
        family = if draw.any() {
            family.ends()
        } else {
            shown(family.shifted(draw.maybe(Draw::count).unwrap_or(0)))?
        };
        shown(plan.add(name, family))?;
    }
    let rank = Rank(draw.count());
    for membership in plan.memberships(rank) {
        assert_eq!(membership.members.get(membership.position), Some(rank));
    }
    let memory = plan.buffer_memory(rank);
    assert!(memory.with_reuse <= memory.without_reuse);
    Some(())
}

fn leaves(draw: &mut Draw<'_>) -> Option<()> {
    let run = shown(LeafRun::new(draw.size()..draw.size(), draw.size()))?;
    assert_eq!(
        run.subtrees()
            .map(|leaves| leaves.end - leaves.start)
            .sum::<u64>(),
        run.leaves().end - run.leaves().start
    );
    assert!(run.fold(draw.size())?.buffer < run.buffers());
    Some(())
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let mut draw = Draw::new(bytes);
    let checks: [fn(&mut Draw<'_>) -> Option<()>; 5] = [
        process_groups,
        meshes_and_levels,
        hardware,
        tensor_layouts,
        leaves,
    ];
    draw.one_of(&checks)(&mut draw);
});
