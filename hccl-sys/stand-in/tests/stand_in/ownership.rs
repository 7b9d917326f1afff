//! Buffers, streams, communicators and groups.

use hccl_sys::schedule::{Buffers, Communicator, Config, Determinism, Device, Error};
use shardwright_comm_groups::{ExpansionMode, Family, Mesh, Options, Plan, RealizeError};
use shardwright_det_pipeline::{DType, Job, Op, Reduction, Shape};

use crate::harness::{StandIn, bytes};

#[test]
fn work_outlives_its_handles_and_streams_take_turns() {
    let stand_in = StandIn::new();
    let schedule = Job::all_reduce(Shape::new(1, 3).unwrap(), Reduction::sum(DType::I32), 3)
        .lower()
        .unwrap();
    stand_in.ranks(3, |device, mut world| {
        let streams = [device.stream()?, device.stream()?];
        let (input, mut sums) = (
            device.upload(&bytes(&[world.rank() as i32, 1, 2]))?,
            device.allocate(12)?,
        );
        let (mut again, mut scratch) = (
            device.allocate(12)?,
            device.allocate(schedule.scratch_bytes())?,
        );
        let (mut share, mut shares) = (device.allocate(4)?, device.allocate(12)?);
        world.all_reduce_vendor_order(&input, &mut sums, DType::I32, Op::Sum, &streams[0])?;
        world.execute(
            &schedule,
            Buffers {
                inputs: &[&sums],
                output: &mut again,
                scratch: &mut scratch,
            },
            &streams[1],
        )?;
        world.reduce_scatter_vendor_order(&again, &mut share, DType::I32, Op::Max, &streams[0])?;
        world.all_gather(&share, &mut shares, &streams[1])?;
        world.broadcast(&mut share, 2, &streams[0])?;
        world.check()?;
        drop((world, input, sums, again, scratch));
        assert_eq!(
            (shares.to_vec()?, share.to_vec()?),
            (bytes(&[9, 9, 18]), bytes(&[18]))
        );
        Ok(())
    });
    stand_in.clean();
}

#[test]
fn bad_arguments_leave_the_stream_usable() {
    let stand_in = StandIn::new();
    let job = |ranks| {
        Job::all_reduce(Shape::new(1, ranks).unwrap(), Reduction::sum(DType::F32), 2)
            .lower()
            .unwrap()
    };
    stand_in.ranks(2, |device, mut world| {
        let stream = device.stream()?;
        let (input, mut output, mut empty) = (
            device.allocate(8)?,
            device.allocate(8)?,
            device.allocate(0)?,
        );
        let mut run = |ranks, inputs| {
            world.execute(
                &job(ranks),
                Buffers {
                    inputs,
                    output: &mut output,
                    scratch: &mut empty,
                },
                &stream,
            )
        };
        let inputs = [&input];
        for (result, cause) in [
            (run(3, &inputs), "is for 3 ranks"),
            (run(2, &[]), "0 inputs are given"),
            (run(2, &inputs), "the scratch buffer has 0 bytes"),
            (
                world.all_reduce_vendor_order(&input, &mut output, DType::F64, Op::Sum, &stream),
                "no sum of f64",
            ),
            (
                world.all_gather(&input, &mut output, &stream),
                "8 bytes where 16",
            ),
            (world.send(&input, world.rank(), &stream), "no peer"),
            (world.broadcast(&mut output, 2, &stream), "no peer"),
            (
                Device::open(device.library(), 5).map(drop),
                "a thread for each device",
            ),
        ] {
            let error = result.unwrap_err();
            assert!(
                matches!(error, Error::Invalid { .. }) && error.to_string().contains(cause),
                "{error}"
            );
        }
        world.barrier(&stream)?;
        stream.synchronize()
    });
    stand_in.clean();
}

#[test]
fn a_plan_becomes_four_communicators_a_rank() {
    let (stand_in, mut plan, all) = (
        StandIn::new(),
        Plan::new(8).unwrap(),
        Family::strided(8, 1, 8, 1).unwrap(),
    );
    let exclusive = Options::default().exclusive();
    plan.add("tp", all).unwrap();
    plan.add_with(
        "mc2",
        all,
        exclusive
            .with_buffer_mib(512)
            .with_mode(ExpansionMode::Aiv)
            .keep_name(),
    )
    .unwrap();
    plan.add_with("eplb", all, exclusive).unwrap();
    plan.add("pair", Family::strided(8, 4, 2, 4).unwrap())
        .unwrap();
    plan.add_control_groups(2, 1).unwrap();
    stand_in.ranks(8, |device, world| {
        let (rank, mut groups) = (world.rank() as u8, plan.realize(world).unwrap());
        assert_eq!(groups.get("tp").unwrap().as_raw(), groups.world().as_raw());
        assert!(
            groups
                .backend_name("mc2")
                .unwrap()
                .unwrap()
                .starts_with("mc2_0_")
                && groups.get("tp_cpu_group").is_err()
        );
        let mut both = device.allocate(2)?;
        groups.get("pair").unwrap().all_gather(
            &device.upload(&[rank])?,
            &mut both,
            &device.stream()?,
        )?;
        assert_eq!(both.to_vec()?, [rank % 4, rank % 4 + 4]);
        Ok(())
    });
    let report = stand_in.clean();
    assert_eq!(
        (
            report.count("HcclCommDestroy"),
            report.count("buffer 512 mode 3 determinism 4294967295")
        ),
        (32, 8)
    );
}

#[test]
fn names_that_share_a_communicator_get_one_each_when_they_are_owned() {
    let stand_in = StandIn::new();
    let plan = Plan::for_mesh(&Mesh::new(&[("dp", 2), ("tp", 2)]).unwrap()).unwrap();
    stand_in.ranks(4, |device, world| {
        let rank = world.rank() as u8;
        let groups = plan.realize(world).unwrap();
        let groups = groups.into_groups(["tp", "tp"]).unwrap();
        assert_ne!(groups[0].as_raw(), groups[1].as_raw());
        for mut group in groups {
            let mut both = device.allocate(2)?;
            group.all_gather(&device.upload(&[rank])?, &mut both, &device.stream()?)?;
            assert_eq!(both.to_vec()?, [rank & !1, rank | 1]);
        }
        Ok(())
    });
    stand_in.clean();
}

#[test]
fn ranks_with_different_plans_all_hear_of_it() {
    let stand_in = StandIn::new();
    stand_in.ranks(4, |_, world| {
        let axes = if world.rank() == 2 {
            [("tp", 2), ("dp", 2)]
        } else {
            [("dp", 2), ("tp", 2)]
        };
        let error = Plan::for_mesh(&Mesh::new(&axes).unwrap())
            .unwrap()
            .realize(world)
            .unwrap_err();
        assert!(matches!(error, RealizeError::PlansDiffer { .. }), "{error}");
        Ok(())
    });
    assert_eq!(stand_in.clean().count("HcclCreateSubCommConfig"), 0);
}

#[test]
fn a_rank_table_gives_a_communicator_unless_servers_interleave() {
    let stand_in = StandIn::new();
    let path = stand_in.folder.path().join("table.json");
    for (servers, is_sound) in [([[2, 3], [0, 1]], true), ([[0, 2], [1, 3]], false)] {
        let device = |rank: u32| serde_json::json!({"device_id": "0", "rank_id": rank.to_string()});
        let list = servers.map(|ranks| serde_json::json!({"device": ranks.map(device)}));
        let table = serde_json::json!({
            "status": "completed", "version": "1.0", "server_count": "2", "server_list": list
        });
        std::fs::write(&path, table.to_string()).unwrap();
        // This also shows that an older library gets settings that it understands.
        stand_in.set(c"old config", 1);
        stand_in.threads(4, |rank| {
            let world = Communicator::from_rank_table(
                &Device::open(&stand_in.library, rank).unwrap(),
                &path,
                rank,
                &Config::default(),
            );
            assert_eq!(
                world.ok().map(|world| (world.rank(), world.ranks())),
                is_sound.then_some((rank, 4))
            );
        });
        stand_in.clean();
    }
}

#[test]
fn a_device_has_one_communicator_from_a_rank_table_at_a_time() {
    let stand_in = StandIn::new();
    let path = stand_in.folder.path().join("table.json");
    let list = serde_json::json!([{"device": [{"device_id": "0", "rank_id": "0"}]}]);
    let table = serde_json::json!({"status": "completed", "version": "1.0", "server_count": "1", "server_list": list});
    std::fs::write(&path, table.to_string()).unwrap();
    let device = Device::open(&stand_in.library, 0).unwrap();
    let join =
        |name| Communicator::from_rank_table(&device, &path, 0, &Config::default().with_name(name));
    let first = join("first").unwrap();
    assert!(join("second").unwrap_err().to_string().contains("already"));
    drop(first);
    join("third").unwrap();
}

#[test]
fn the_level_of_determinism_reaches_the_library() {
    let stand_in = StandIn::new();
    stand_in.ranks(1, |device, _| {
        let config = Config::default()
            .with_buffer_mib(7)
            .with_determinism(Determinism::Strict);
        Communicator::from_root_info(device, &device.root_info()?, 0, 1, &config).map(drop)
    });
    assert_eq!(stand_in.clean().count("buffer 7 mode 0 determinism 2"), 1);
}
