//! A framework lends its stream and its communicator.

use std::ptr::null_mut;
use std::sync::OnceLock;

use hccl_sys::schedule::{Communicator, Device};
use hccl_sys::{ACL_SUCCESS, HCCL_SUCCESS};
use shardwright_det_pipeline::{DType, Op, Reduction, Shape};
use shardwright_det_runtime::oracle;

use crate::harness::{StandIn, bytes, values};

#[test]
fn a_sum_runs_on_borrowed_handles_and_leaves_them_to_their_owner() {
    let (stand_in, root) = (StandIn::new(), OnceLock::new());
    let leaves: Vec<_> = (0..4).map(|rank| values(rank, 50)).collect();
    let expected = bytes(&oracle::reduce(&leaves, Op::Sum, 1).unwrap());
    stand_in.threads(4, |rank| {
        let (library, device) = (
            &stand_in.library,
            Device::open(&stand_in.library, rank).unwrap(),
        );
        let root = root.get_or_init(|| device.root_info().unwrap());
        let mut buffer = device.upload(&bytes(&leaves[rank as usize])).unwrap();
        let (mut comm, mut stream) = (null_mut(), null_mut());
        // SAFETY: both handles are made first, and destroyed after their borrowers are gone.
        unsafe {
            library
                .HcclCommInitRootInfo(4, root, rank, &mut comm)
                .unwrap();
            library.aclrtCreateStream(&mut stream).unwrap();
            let (mut world, lent) = (
                Communicator::borrow_raw(&device, comm).unwrap(),
                device.borrow_stream(stream).unwrap(),
            );
            assert_eq!((lent.as_raw(), world.rank()), (stream, rank));
            world
                .all_reduce_canonical(
                    &mut buffer,
                    Shape::new(2, 2).unwrap(),
                    Reduction::sum(DType::F32),
                    &lent,
                )
                .unwrap();
            drop((world, lent));
            assert_eq!(library.aclrtDestroyStream(stream).unwrap(), ACL_SUCCESS);
            assert_eq!(library.HcclCommDestroy(comm).unwrap(), HCCL_SUCCESS);
        }
        assert_eq!(buffer.to_vec().unwrap(), expected);
    });
    stand_in.clean();
}
