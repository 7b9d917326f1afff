//! Devices, streams, events and memory.

use std::ffi::{c_char, c_void};
use std::ops::Range;
use std::time::Duration;

use hccl_sys::*;
use shardwright_det_pipeline::{DType, Op, Reduction};

use crate::control::{DEVICE, Locked, Outcome, device, put, refuse, require};
use crate::state::{Access, Block, Clock, Event, State, Stream, merge};
use crate::work::{Work, wait};

const DEVICES: i32 = 128;
/// A device holds blocks up to this size. Larger ones are refused, or hollow.
const MOST_BYTES_IN_A_BLOCK: usize = 1 << 30;
const INVALID: aclError = ACL_ERROR_RT_PARAM_INVALID;

fn synchronize(state: Locked, clock: Clock, timeout_ms: i32) -> Outcome<Locked> {
    let (here, limit) = (
        device()?,
        u64::try_from(timeout_ms).ok().map(Duration::from_millis),
    );
    let is_done = |state: &State| {
        clock
            .iter()
            .all(|(&stream, &number)| state.has_reached(stream, number))
    };
    let mut state = wait(state, limit, ACL_ERROR_RT_STREAM_SYNC_TIMEOUT, is_done)?;
    state.observe(here, &clock);
    Ok(state)
}

fn drain(mut state: Locked, stream: aclrtStream, timeout_ms: i32) -> Outcome<Locked> {
    let clock = state.stream(stream.addr())?.clock.clone();
    let mut state = synchronize(state, clock, timeout_ms)?;
    let has_failed = std::mem::take(&mut state.stream(stream.addr())?.has_failed);
    require(
        !has_failed,
        ACL_ERROR_RT_INTERNAL_ERROR,
        "a task of this stream failed",
    )?;
    Ok(state)
}

pub fn reads_and_writes(source: &Range<usize>, target: &Range<usize>) -> Vec<Access> {
    vec![
        Access {
            bytes: source.clone(),
            writes: false,
        },
        Access {
            bytes: target.clone(),
            writes: true,
        },
    ]
}

impl State {
    fn event(&mut self, handle: aclrtEvent) -> Outcome<&mut Event> {
        self.events
            .get_mut(&handle.addr())
            .ok_or_else(|| refuse(INVALID, "there is no such event"))
    }

    fn new_event(&mut self, is_plain: bool) -> Outcome<aclrtEvent> {
        device()?;
        let handle = self.handle(1);
        self.events.insert(
            handle,
            Event {
                is_plain,
                record: None,
            },
        );
        Ok(handle as aclrtEvent)
    }

    fn free(&mut self, start: usize, device: Option<i32>) -> Outcome {
        let block = self
            .memory
            .get(&start)
            .filter(|block| block.device == device);
        let size = block
            .ok_or_else(|| refuse(INVALID, "no such block was allocated"))?
            .size;
        self.touch(start..start + size, true, "memory was freed")?;
        self.memory.remove(&start);
        Ok(())
    }

    /// The source and target of a copy, and whether both are memory that a stream can reach.
    fn ends(
        &mut self,
        to: usize,
        room: usize,
        from: usize,
        size: usize,
        kind: aclrtMemcpyKind,
    ) -> Outcome<(Range<usize>, Range<usize>, bool)> {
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
        let mut is_reachable = true;
        for (start, on_device) in [from, to].into_iter().zip(on_device) {
            if on_device {
                self.on_device(start, size, 1)?;
            } else {
                let place = self
                    .block(&(start..start + size))
                    .map(|(block, _)| block.device);
                require(
                    place.flatten().is_none(),
                    INVALID,
                    "the host's end of a copy is device memory",
                )?;
                is_reachable &= place.is_some();
            }
        }
        require(
            from.abs_diff(to) >= size,
            INVALID,
            "the two ends of a copy overlap",
        )?;
        Ok((from..from + size, to..to + size, is_reachable))
    }

    unsafe fn copy_now(
        &mut self,
        to: *mut c_void,
        room: usize,
        from: *const c_void,
        size: usize,
        kind: aclrtMemcpyKind,
    ) -> Outcome {
        let (source, target, _) = self.ends(to.addr(), room, from.addr(), size, kind)?;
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
    fn aclFinalize(state) -> aclError {
        require(std::mem::take(&mut state.is_started), ACL_ERROR_REPEAT_FINALIZE, "")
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
    fn aclrtGetDevice(_state, id: *mut i32) -> aclError {
        put(id, device()?)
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
    fn aclrtSynchronizeDevice(state) -> aclError {
        let (here, mut all) = (device()?, Clock::new());
        state.streams.values().filter(|stream| stream.device == here).for_each(|stream| merge(&mut all, &stream.clock));
        synchronize(state, all, -1).map(drop)
    }

    fn aclrtCreateStream(state, stream: *mut aclrtStream) -> aclError {
        let (device, handle) = (device()?, state.handle(1));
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
    fn aclrtSynchronizeStream(state, stream: aclrtStream) -> aclError {
        drain(state, stream, -1).map(drop)
    }
    fn aclrtSynchronizeStreamWithTimeout(state, stream: aclrtStream, timeout_ms: i32) -> aclError {
        drain(state, stream, timeout_ms).map(drop)
    }

    fn aclrtCreateEvent(state, event: *mut aclrtEvent) -> aclError {
        put(event, state.new_event(true)?)
    }
    fn aclrtCreateEventExWithFlag(state, event: *mut aclrtEvent, flag: u32) -> aclError {
        require(flag & ACL_EVENT_SYNC != 0, INVALID, "only events that order streams are imitated")?;
        put(event, state.new_event(false)?)
    }
    fn aclrtDestroyEvent(state, event: aclrtEvent) -> aclError {
        state.event(event)?;
        state.events.remove(&event.addr());
        Ok(())
    }
    fn aclrtRecordEvent(state, event: aclrtEvent, stream: aclrtStream) -> aclError {
        let clock = state.stream(stream.addr())?.clock.clone();
        let event = state.event(event)?;
        require(!event.is_plain || event.record.is_none(), INVALID, "a plain event cannot be recorded again")?;
        event.record = Some((stream.addr(), clock));
        Ok(())
    }
    fn aclrtResetEvent(state, event: aclrtEvent, _stream: aclrtStream) -> aclError {
        require(!state.event(event)?.is_plain, INVALID, "a plain event cannot be reset")
    }
    fn aclrtStreamWaitEvent(state, stream: aclrtStream, event: aclrtEvent) -> aclError {
        let record = state.event(event)?.record.clone();
        let (source, clock) = record.ok_or_else(|| refuse(INVALID, "the event was never recorded"))?;
        let number = (device()? == 0).then(|| state.count("waits of device 0"));
        if state.option("skip all waits") || number.is_some() && number.as_ref() == state.options.get("skip wait") {
            return Ok(());
        }
        merge(&mut state.stream(stream.addr())?.clock, &clock);
        state.enqueue(stream.addr(), Work::Wait { stream: source, number: clock.get(&source).copied().unwrap_or(0) }, vec![])
    }
    fn aclrtSynchronizeEvent(state, event: aclrtEvent) -> aclError {
        let (_, clock) = state.event(event)?.record.clone().unwrap_or_default();
        synchronize(state, clock, -1).map(drop)
    }

    fn aclrtMalloc(state, pointer: *mut *mut c_void, size: usize, _policy: aclrtMemMallocPolicy) -> aclError {
        require(size > 0, ACL_ERROR_INVALID_PARAM, "the size is 0")?;
        let is_hollow = size > MOST_BYTES_IN_A_BLOCK;
        require(!is_hollow || state.option("hollow memory"), ACL_ERROR_RT_MEMORY_ALLOCATION, "the device is out of memory")?;
        let (device, start) = (Some(device()?), state.handle(size));
        put(pointer, start as *mut c_void)?;
        state.memory.insert(start, Block { size, bytes: vec![0xa5; if is_hollow { 0 } else { size }], device });
        Ok(())
    }
    fn aclrtMallocHost(state, pointer: *mut *mut c_void, size: usize) -> aclError {
        require(size > 0, ACL_ERROR_INVALID_PARAM, "the size is 0")?;
        let mut bytes = vec![0xa5u8; size];
        put(pointer, bytes.as_mut_ptr().cast())?;
        state.memory.insert(bytes.as_ptr().addr(), Block { size, bytes, device: None });
        Ok(())
    }
    fn aclrtFree(state, pointer: *mut c_void) -> aclError {
        state.free(pointer.addr(), Some(device()?))
    }
    fn aclrtFreeHost(state, pointer: *mut c_void) -> aclError {
        state.free(pointer.addr(), None)
    }
    fn aclrtMemcpy(state, to: *mut c_void, room: usize, from: *const c_void, size: usize, kind: aclrtMemcpyKind) -> aclError {
        state.copy_now(to, room, from, size, kind)
    }
    fn aclrtMemcpyAsync(
        state, to: *mut c_void, room: usize, from: *const c_void, size: usize, kind: aclrtMemcpyKind, stream: aclrtStream
    ) -> aclError {
        let (source, target, is_reachable) = state.ends(to.addr(), room, from.addr(), size, kind)?;
        if !is_reachable {
            return drain(state, stream, -1)?.copy_now(to, room, from, size, kind);
        }
        let accesses = reads_and_writes(&source, &target);
        state.enqueue(stream.addr(), Work::Copy { source, target: target.start }, accesses)
    }
    fn aclrtMemsetAsync(state, to: *mut c_void, room: usize, value: i32, size: usize, stream: aclrtStream) -> aclError {
        require(size <= room, INVALID, "the target is too small")?;
        let target = state.on_device(to.addr(), size, 1)?;
        let accesses = reads_and_writes(&(0..0), &target);
        state.enqueue(stream.addr(), Work::Fill { target, byte: value as u8 }, accesses)
    }
    fn aclrtReduceAsync(
        state, to: *mut c_void, from: *const c_void, size: u64, kind: aclrtReduceKind, dtype: aclDataType,
        stream: aclrtStream, reserved: *mut c_void
    ) -> aclError {
        let types = [(0, DType::F32), (1, DType::F16), (2, DType::I8), (3, DType::I32), (6, DType::I16), (27, DType::Bf16)];
        let op = [(10, Op::Sum), (11, Op::Max), (12, Op::Min)].into_iter().find(|op| op.0 == kind.0);
        let known = types.into_iter().find(|known| known.0 == dtype.0).zip(op).map(|(dtype, op)| (dtype.1, op.1));
        let Some((dtype, op)) = known.filter(|&(dtype, op)| state.chip().can_combine(dtype, op)) else {
            return Err(refuse(ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "the device has no such reduction"));
        };
        let (size, width) = (size as usize, dtype.size() as usize);
        require(reserved.is_null() && size > 0 && size.is_multiple_of(width), INVALID, "the count is in bytes")?;
        require(size <= 4 << 30, INVALID, "one call adds at most 4 GiB")?;
        require(from.addr().abs_diff(to.addr()) >= size, INVALID, "the operands overlap")?;
        let (source, target) = (state.on_device(from.addr(), size, width)?, state.on_device(to.addr(), size, width)?);
        let (accesses, reduction) = (reads_and_writes(&source, &target), Reduction::new(dtype, op).unwrap());
        state.enqueue(stream.addr(), Work::Reduce { source, target, reduction }, accesses)
    }
}
