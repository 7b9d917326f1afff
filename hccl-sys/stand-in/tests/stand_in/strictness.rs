//! The stand-in catches the misuse that the other tests rely on it to catch.

use std::ptr::null_mut;

use hccl_sys::*;

use crate::harness::StandIn;

#[test]
fn two_ranks_that_both_send_first_deadlock() {
    let stand_in = StandIn::new();
    let errors = stand_in.ranks(2, |device, mut world| {
        let (stream, peer) = (device.stream()?, 1 - world.rank());
        world.send(&device.upload(&[1])?, peer, &stream)?;
        world.receive(&mut device.allocate(1)?, peer, &stream)?;
        Ok(stream.synchronize().unwrap_err().to_string())
    });
    assert!(
        errors[1].ends_with("rank 1 waits to send to rank 0"),
        "{errors:?}"
    );
    stand_in.clean();
}

#[test]
fn documented_limits_are_enforced() {
    let stand_in = StandIn::new();
    stand_in.ranks(2, |device, world| {
        let (library, buffer, stream) = (device.library(), device.allocate(64)?, device.stream()?);
        let (buf, comm, stream, peer) = (
            buffer.as_raw(),
            world.as_raw(),
            stream.as_raw(),
            1 - world.rank(),
        );
        let (float, mut host) = (HCCL_DATA_TYPE_FP32, [0f32; 4]);
        let send = |to| HcclSendRecvItem {
            sendRecvType: HCCL_SEND,
            buf,
            count: 1,
            dataType: float,
            remoteRank: to,
        };
        // SAFETY: the stand-in checks device addresses and handles, and the host's pointers are valid.
        unsafe {
            let sum = |from, count, dtype, stream| {
                library.HcclAllReduce(from, buf, count, dtype, HCCL_REDUCE_SUM, comm, stream)
            };
            assert_eq!(sum(null_mut(), 0, float, null_mut())?, HCCL_SUCCESS);
            assert_eq!(
                [
                    sum(null_mut(), 1, float, stream)?,
                    sum(buf, 1, float, null_mut())?
                ],
                [HCCL_E_PTR; 2]
            );
            assert_eq!(
                sum(buf, 1, HCCL_DATA_TYPE_FP64, stream)?,
                HCCL_E_NOT_SUPPORT
            );
            for (from, count) in [
                (buf, 1 << 35),
                (buf, 17),
                (buf.wrapping_byte_add(2), 1),
                (host.as_mut_ptr().cast(), 1),
            ] {
                assert_eq!(sum(from, count, float, stream)?, HCCL_E_PARA);
            }
            assert_eq!(
                library.HcclSend(buf, 1, float, world.rank(), comm, stream)?,
                HCCL_E_NOT_SUPPORT
            );
            for mut items in [vec![send(peer); 2], vec![send(2)], vec![send(world.rank())]] {
                assert_eq!(
                    library.HcclBatchSendRecv(
                        items.as_mut_ptr(),
                        items.len() as u32,
                        comm,
                        stream
                    )?,
                    HCCL_E_PARA
                );
            }
            assert_ne!(
                library.aclrtMalloc(&mut null_mut(), 0, ACL_MEM_MALLOC_HUGE_FIRST)?,
                ACL_SUCCESS
            );
            assert_ne!(library.aclrtFree(null_mut())?, ACL_SUCCESS);
        }
        Ok(())
    });
    stand_in.clean();
}

#[test]
fn early_frees_concurrent_operations_and_leaks_are_reported() {
    let stand_in = StandIn::new();
    stand_in.ranks(1, |device, world| {
        let (library, streams, buffer) = (
            device.library(),
            [device.stream()?, device.stream()?],
            device.allocate(8)?,
        );
        // SAFETY: the stand-in checks device addresses and handles.
        unsafe {
            library.aclrtMemsetAsync(buffer.as_raw(), 8, 0, 8, streams[0].as_raw())?;
            drop(buffer);
            library.HcclBarrier(world.as_raw(), streams[0].as_raw())?;
            library.HcclBarrier(world.as_raw(), streams[1].as_raw())?;
            library.aclrtMalloc(&mut null_mut(), 8, ACL_MEM_MALLOC_HUGE_FIRST)?;
        }
        Ok(())
    });
    let report = stand_in.report();
    assert!(
        matches!(&report.violations[..], [a, b] if a.contains("memory was freed") && b.contains("work was queued")),
        "{:?}",
        report.violations
    );
    assert_eq!(report.live, 1);
}

#[test]
fn a_first_batch_fails_when_its_peer_is_late() {
    let (stand_in, root) = (StandIn::new(), std::sync::OnceLock::new());
    let statuses = stand_in.threads(2, |rank| {
        let (library, device) = (
            &stand_in.library,
            schedule::Device::open(&stand_in.library, rank).unwrap(),
        );
        let root = root.get_or_init(|| device.root_info().unwrap());
        let (buffer, stream, mut comm) = (
            device.allocate(1).unwrap(),
            device.stream().unwrap(),
            null_mut(),
        );
        // SAFETY: the stand-in checks device addresses and handles, and the host's pointers are valid.
        unsafe {
            library
                .HcclCommInitRootInfo(2, root, rank, &mut comm)
                .unwrap();
            if rank == 1 {
                stand_in.set(c"be late", 1);
                return None;
            }
            let mut item = HcclSendRecvItem {
                sendRecvType: HCCL_SEND,
                buf: buffer.as_raw(),
                count: 1,
                dataType: HCCL_DATA_TYPE_INT8,
                remoteRank: 1,
            };
            library
                .HcclBatchSendRecv(&mut item, 1, comm, stream.as_raw())
                .ok()
        }
    });
    assert_eq!(statuses[0], Some(HCCL_E_TIMEOUT));
}

#[test]
fn one_addition_takes_at_most_4_gib() {
    let stand_in = StandIn::new();
    stand_in.set(c"hollow memory", 1);
    stand_in.ranks(1, |device, _| {
        let (to, from, stream) = (
            device.allocate(5 << 30)?,
            device.allocate(5 << 30)?,
            device.stream()?,
        );
        let sum = ACL_RT_MEMCPY_SDMA_AUTOMATIC_SUM;
        // SAFETY: the stand-in checks device addresses and handles.
        let add = |bytes| unsafe {
            device.library().aclrtReduceAsync(
                to.as_raw(),
                from.as_raw(),
                bytes,
                sum,
                ACL_FLOAT,
                stream.as_raw(),
                null_mut(),
            )
        };
        assert_eq!(
            [add(4 << 30)?, add((4 << 30) + 4)?],
            [ACL_SUCCESS, ACL_ERROR_RT_PARAM_INVALID]
        );
        stream.synchronize()
    });
    stand_in.clean();
}
