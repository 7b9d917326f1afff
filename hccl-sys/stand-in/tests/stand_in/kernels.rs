//! A caller's own kernels, on a caller's own memory.

use std::ptr::null_mut;

use hccl_sys::schedule::{Buffers, Error, Kernel, Kernels, Launch};
use hccl_sys::{ACL_FLOAT, ACL_RT_MEMCPY_SDMA_AUTOMATIC_SUM as SUM, Library};
use shardwright_det_pipeline::{DType, Job, Op, Reduction, Shape};
use shardwright_det_runtime::oracle;

use crate::harness::{StandIn, bytes, values};

/// Queues its additions as a device kernel would, until it has none `left`.
struct Adder<'l> {
    library: &'l Library,
    left: u32,
}

impl Kernels for Adder<'_> {
    fn takes(&self, kernel: Kernel, _: Reduction, _: bool) -> bool {
        kernel == Kernel::Combine
    }

    fn launch(&mut self, launch: &Launch<'_>) -> Result<(), Error> {
        self.left = self
            .left
            .checked_sub(1)
            .ok_or_else(|| Error::Kernel("out of luck".into()))?;
        let size = launch.elements() * launch.reduction().partial_dtype().size();
        // SAFETY: the executor vouches for the memory and the stream.
        let status = unsafe {
            self.library.aclrtReduceAsync(
                launch.target(),
                launch.source(),
                size,
                SUM,
                ACL_FLOAT,
                launch.stream(),
                null_mut(),
            )
        }?;
        assert_eq!(
            (status, launch.kernel(), launch.leaves()),
            (0, Kernel::Combine, 5)
        );
        Ok(())
    }
}

#[test]
fn kernels_run_on_the_stream_given_and_may_fail() {
    let stand_in = StandIn::new();
    let schedule = Job::all_reduce(Shape::new(1, 5).unwrap(), Reduction::sum(DType::F32), 30)
        .with_in_place(true)
        .lower()
        .unwrap();
    let leaves: Vec<_> = (0..5).map(|rank| values(rank, 30)).collect();
    let expected = bytes(&oracle::reduce(&leaves, Op::Sum, 5).unwrap());
    stand_in.ranks(5, |device, mut world| {
        let tensor = device.upload(&bytes(&leaves[world.rank() as usize]))?;
        // SAFETY: the tensor outlives the view and the stream, and is read only when the stream is idle.
        let mut view = unsafe { device.borrow_raw(tensor.as_raw(), 120) };
        let (mut scratch, stream) = (device.allocate(schedule.scratch_bytes())?, device.stream()?);
        let mut run = |left| {
            let buffers = Buffers {
                inputs: &[],
                output: &mut view,
                scratch: &mut scratch,
            };
            let mut adder = Adder {
                library: device.library(),
                left,
            };
            world.execute_with(&schedule, buffers, &stream, &mut adder)
        };
        run(u32::MAX)?;
        stream.synchronize()?;
        assert_eq!(tensor.to_vec()?, expected);
        assert_eq!(
            run(1).unwrap_err().to_string(),
            "a kernel failed: out of luck"
        );
        assert!(matches!(stream.synchronize(), Err(Error::StreamFailed)));
        Ok(())
    });
    stand_in.clean();
}
