//! Devices, streams, events and memory.

use std::ffi::{c_char, c_void};
use std::ops::Range;
use std::time::Duration;

use hccl_sys::*;
use shardwright_det_pipeline::{DType, Op, Reduction};

use crate::progress::wait;
use crate::state::{Block, Locked, Record, State, Stream, merge};
use crate::status::{DEVICE, Outcome, device, put, refuse, require};
use crate::work::{Access, Work};

const DEVICES: i32 = 128;
/// A device holds blocks up to this size. Larger ones are refused, or hollow.
const MOST_BYTES_IN_A_BLOCK: usize = 1 << 30;
const INVALID: aclError = ACL_ERROR_RT_PARAM_INVALID;

/// Waits for all that is queued on a stream, and reports whether a task of it failed.
fn drain(mut state: Locked, stream: aclrtStream, timeout_ms: i32) -> Outcome<Locked> {
    let clock = state.stream(stream.addr())?.clock.clone();
    let limit = u64::try_from(timeout_ms).ok().map(Duration::from_millis);
    let is_done = |state: &State| {
        clock
            .iter()
            .all(|(&stream, &number)| state.has_reached(stream, number))
    };
    let mut state = wait(state, limit, ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, is_done)?;
    state.observe(device()?, &clock);
    let has_failed = std::mem::take(&mut state.stream(stream.addr())?.has_failed);
    require(
        !has_failed,
        ACL_ERROR_RT_INTERNAL_ERROR,
        "a task of this stream failed",
    )?;
    Ok(state)
}

fn reduction(dtype: aclDataType, kind: aclrtReduceKind) -> Option<Reduction> {
    let dtype = match dtype {
        ACL_FLOAT => DType::F32,
        ACL_FLOAT16 => DType::F16,
        ACL_BF16 => DType::Bf16,
        ACL_INT8 => DType::I8,
        ACL_INT16 => DType::I16,
        ACL_INT32 => DType::I32,
        _ => return None,
    };
    let op = match kind {
        ACL_RT_MEMCPY_SDMA_AUTOMATIC_SUM => Op::Sum,
        ACL_RT_MEMCPY_SDMA_AUTOMATIC_MAX => Op::Max,
        ACL_RT_MEMCPY_SDMA_AUTOMATIC_MIN => Op::Min,
        _ => return None,
    };
    Reduction::new(dtype, op).ok()
}

impl State {
    fn event(&mut self, handle: aclrtEvent) -> Outcome<&mut Option<Record>> {
        self.events
            .get_mut(&handle.addr())
            .ok_or_else(|| refuse(INVALID, "there is no such event"))
    }

    /// The source and target of a copy.
    fn ends(
        &mut self,
        to: usize,
        room: usize,
        from: usize,
        size: usize,
        kind: aclrtMemcpyKind,
    ) -> Outcome<(Range<usize>, Range<usize>)> {
        require(
            to != 0 && from != 0 && size <= room,
            INVALID,
            "a buffer is null, or the target too small",
        )?;
        let on_device = match kind {
            ACL_MEMCPY_HOST_TO_DEVICE => [false, true],
            ACL_MEMCPY_DEVICE_TO_HOST => [true, false],
            ACL_MEMCPY_DEVICE_TO_DEVICE => [true, true],
            _ => {
                return Err(refuse(
                    ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
                    "this kind of copy is refused",
                ));
            }
        };

        for (start, on_device) in [from, to].into_iter().zip(on_device) {
            if on_device {
                self.on_device(start, size, 1)?;
            } else {
                let is_host = self.block(&(start..start + size)).is_none();
                require(
                    is_host,
                    INVALID,
                    "the host's end of a copy is device memory",
                )?;
            }
        }
        require(
            from.abs_diff(to) >= size,
            INVALID,
            "the two ends of a copy overlap",
        )?;
        Ok((from..from + size, to..to + size))
    }

    unsafe fn copy_now(
        &mut self,
        to: *mut c_void,
        room: usize,
        from: *const c_void,
        size: usize,
        kind: aclrtMemcpyKind,
    ) -> Outcome {
        let (source, target) = self.ends(to.addr(), room, from.addr(), size, kind)?;
        self.touch(source.clone(), false, "memory was read")?;
        self.touch(target.clone(), true, "memory was written")?;
        // SAFETY: the C caller promises `size` bytes at the host's end.
        unsafe {
            match kind {
                ACL_MEMCPY_HOST_TO_DEVICE => {
                    self.write(target.start, std::slice::from_raw_parts(from.cast(), size))
                }
                ACL_MEMCPY_DEVICE_TO_HOST => {
                    to.cast::<u8>().copy_from(self.read(&source).as_ptr(), size)
                }
                _ => {
                    let bytes = self.read(&source);
                    self.write(target.start, &bytes);
                }
            }
        }
        Ok(())
    }
}

export! {
    fn aclInit(state, _config: *const c_char) -> aclError {
        require(!std::mem::replace(&mut state.is_started, true), ACL_ERROR_REPEAT_INITIALIZE, "")
    }
    fn aclrtGetDeviceCount(_state, count: *mut u32) -> aclError {
        put(count, DEVICES as u32)
    }
    fn aclrtSetDevice(state, id: i32) -> aclError {
        require(state.is_started, ACL_ERROR_UNINITIALIZE, "aclInit comes first")?;
        require((0..DEVICES).contains(&id), ACL_ERROR_RT_INVALID_DEVICEID, "there is no such device")?;
        state.bound += usize::from(DEVICE.replace(Some(id)).is_none());
        Ok(())
    }
    fn aclrtGetDeviceSatMode(state, mode: *mut aclrtFloatOverflowMode) -> aclError {
        device()?;
        put(mode, if state.saturates() { ACL_RT_OVERFLOW_MODE_SATURATION } else { ACL_RT_OVERFLOW_MODE_INFNAN })
    }
    fn aclrtResetDevice(state, id: i32) -> aclError {
        require(device()? == id, ACL_ERROR_RT_INVALID_DEVICEID, "this thread has another device")?;
        DEVICE.set(None);
        state.bound -= 1;
        Ok(())
    }

    fn aclrtCreateStream(state, stream: *mut aclrtStream) -> aclError {
        let device = device()?;
        let handle = state.handle(1);
        put(stream, handle as aclrtStream)?;
        state.streams.insert(handle, Stream { device, ..Stream::default() });
        Ok(())
    }
    fn aclrtDestroyStream(state, stream: aclrtStream) -> aclError {
        let found = state.stream(stream.addr())?;
        if !found.queue.is_empty() || !found.accesses.is_empty() {
            state.violations.push("a stream was destroyed before it was synchronised".into());
        }
        state.streams.remove(&stream.addr());
        Ok(())
    }
    fn aclrtDestroyStreamForce(state, stream: aclrtStream) -> aclError {
        state.stream(stream.addr())?;
        let destroyed = state.streams.remove(&stream.addr()).unwrap();
        state.orphan_receives(destroyed);
        Ok(())
    }
    fn aclrtSynchronizeStreamWithTimeout(state, stream: aclrtStream, timeout_ms: i32) -> aclError {
        drain(state, stream, timeout_ms).map(drop)
    }

    fn aclrtCreateEventExWithFlag(state, event: *mut aclrtEvent, flag: u32) -> aclError {
        require(flag & ACL_EVENT_SYNC != 0, INVALID, "only events that order streams are imitated")?;
        device()?;
        let handle = state.handle(1);
        state.events.insert(handle, None);
        put(event, handle as aclrtEvent)
    }
    fn aclrtDestroyEvent(state, event: aclrtEvent) -> aclError {
        state.event(event)?;
        state.events.remove(&event.addr());
        Ok(())
    }
    fn aclrtRecordEvent(state, event: aclrtEvent, stream: aclrtStream) -> aclError {
        let clock = state.stream(stream.addr())?.clock.clone();
        *state.event(event)? = Some(Record { stream: stream.addr(), clock });
        Ok(())
    }
    fn aclrtStreamWaitEvent(state, stream: aclrtStream, event: aclrtEvent) -> aclError {
        let record = state.event(event)?.clone();
        let Record { stream: source, clock } = record.ok_or_else(|| refuse(INVALID, "the event was never recorded"))?;
        let number = (device()? == 0).then(|| state.count("waits of device 0"));
        if state.option("skip all waits") || number.is_some() && number.as_ref() == state.options.get("skip wait") {
            return Ok(());
        }
        merge(&mut state.stream(stream.addr())?.clock, &clock);
        let number = clock.get(&source).copied().unwrap_or(0);
        state.enqueue(stream.addr(), Work::Wait { stream: source, number }, vec![])
    }

    fn aclrtMalloc(state, pointer: *mut *mut c_void, size: usize, _policy: aclrtMemMallocPolicy) -> aclError {
        require(size > 0, ACL_ERROR_INVALID_PARAM, "the size is 0")?;
        let is_hollow = size > MOST_BYTES_IN_A_BLOCK;
        let has_room = !is_hollow || state.option("hollow memory");
        require(has_room, ACL_ERROR_RT_MEMORY_ALLOCATION, "the device is out of memory")?;
        let device = device()?;
        let start = state.handle(size);
        put(pointer, start as *mut c_void)?;
        state.memory.insert(start, Block { size, bytes: vec![0xa5; if is_hollow { 0 } else { size }], device });
        Ok(())
    }
    fn aclrtFree(state, pointer: *mut c_void) -> aclError {
        let start = pointer.addr();
        let here = device()?;
        let block = state.memory.get(&start).filter(|block| block.device == here);
        let size = block.ok_or_else(|| refuse(INVALID, "no such block was allocated"))?.size;
        state.touch(start..start + size, true, "memory was freed")?;
        state.memory.remove(&start);
        Ok(())
    }
    fn aclrtMemcpy(
        state, to: *mut c_void, room: usize, from: *const c_void, size: usize, kind: aclrtMemcpyKind
    ) -> aclError {
        state.copy_now(to, room, from, size, kind)
    }
    fn aclrtMemcpyAsync(
        state, to: *mut c_void, room: usize, from: *const c_void, size: usize, kind: aclrtMemcpyKind,
        stream: aclrtStream
    ) -> aclError {
        require(kind == ACL_MEMCPY_DEVICE_TO_DEVICE, INVALID, "a stream only reaches device memory")?;
        let (source, target) = state.ends(to.addr(), room, from.addr(), size, kind)?;
        let accesses = Access::of_copy(&source, &target);
        state.enqueue(stream.addr(), Work::Copy { source, target: target.start }, accesses)
    }
    fn aclrtMemsetAsync(state, to: *mut c_void, room: usize, value: i32, size: usize, stream: aclrtStream) -> aclError {
        require(size <= room, INVALID, "the target is too small")?;
        let target = state.on_device(to.addr(), size, 1)?;
        let accesses = vec![Access::writing(&target)];
        state.enqueue(stream.addr(), Work::Fill { target, byte: value as u8 }, accesses)
    }
    fn aclrtReduceAsync(
        state, to: *mut c_void, from: *const c_void, size: u64, kind: aclrtReduceKind, dtype: aclDataType,
        stream: aclrtStream, reserved: *mut c_void
    ) -> aclError {
        let reduction = reduction(dtype, kind).filter(|how| state.chip().can_combine(how.dtype(), how.op()));
        let lacking = || refuse(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "the device has no such reduction");
        let reduction = reduction.ok_or_else(lacking)?;
        let (size, width) = (size as usize, reduction.dtype().size() as usize);
        require(reserved.is_null() && size > 0 && size.is_multiple_of(width), INVALID, "the count is in bytes")?;
        require(size <= 4 << 30, INVALID, "one call adds at most 4 GiB")?;
        require(from.addr().abs_diff(to.addr()) >= size, INVALID, "the operands overlap")?;
        let source = state.on_device(from.addr(), size, width)?;
        let target = state.on_device(to.addr(), size, width)?;
        let accesses = Access::of_copy(&source, &target);
        state.enqueue(stream.addr(), Work::Reduce { source, target, reduction }, accesses)
    }
}
