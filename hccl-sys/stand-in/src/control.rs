//! The way into every call, and what tests use to steer and inspect.

use std::cell::{Cell, RefCell};
use std::ffi::{CStr, CString, c_char};
use std::sync::{LazyLock, Mutex};
use std::time::Duration;

use hccl_sys::*;

use crate::state::{CHANGED, Locked, State};
use crate::status::{Outcome, Refusal, Status, refuse};

static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);

thread_local! {

    /// How many calls this thread makes before one fails.
    static FAIL_AFTER: Cell<Option<u64>> = const { Cell::new(None) };
    static TEXT: RefCell<CString> = RefCell::default();
}

fn lock() -> Locked {
    STATE.lock().unwrap()
}

fn keep(text: String) -> *const c_char {
    TEXT.set(CString::new(text).unwrap_or_default());
    aclGetRecentErrMsg()
}

pub fn enter<S: Status>(name: &str, body: impl FnOnce(Locked) -> Outcome) -> S {
    let left = FAIL_AFTER.replace(FAIL_AFTER.get().and_then(|left| left.checked_sub(1)));
    let mut state = lock();
    let outcome = if left == Some(0) {
        state.count(&format!("failed {name}"));
        Err(refuse(S::INTERNAL, "an injected failure"))
    } else {
        state.count(name);
        body(state)
    };
    let Err(Refusal(code, why)) = outcome else {
        return S::of(0);
    };
    keep(why);
    S::of(code)
}

#[unsafe(no_mangle)]
extern "C" fn aclGetRecentErrMsg() -> *const c_char {
    TEXT.with_borrow(|text| text.as_ptr())
}

#[unsafe(no_mangle)]
extern "C" fn aclrtGetSocName() -> *const c_char {
    lock().chip().name().as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn HcclGetErrorString(code: HcclResult) -> *const c_char {
    keep(code.name().unwrap_or("unknown").into())
}

#[unsafe(no_mangle)]
extern "C" fn HcclGetCommConfigCapability() -> u32 {
    if lock().option("old config") { 4 } else { 12 }
}

/// Steers the stand-in until the next report.
///
/// | Key | Effect |
/// |---|---|
/// | `seed` | seeds the order in which work runs |
/// | `threads` | how many will call, which lets a hopeless wait time out at once |
/// | `leave` | one of them is done |
/// | `be late` | this thread stays away for longer than links wait, but not than streams do |
/// | `fail after` | this thread makes so many calls, and the next fails |
/// | `fail addition`, `skip wait` | which addition of device 0 fails, or which of its event waits is ignored |
/// | `first generation`, `310P`, `old config` | another chip than an A2; an older HCCL |
/// | `lockstep`, `saturation` | operator retry, or saturation mode, is on |
/// | `hollow memory` | blocks above 1 GiB are granted, and hold nothing |
/// | `skip all waits`, `wrong sums`, `hidden saturation` | faults that the tests must notice |
#[unsafe(no_mangle)]
unsafe extern "C" fn StandInSet(key: *const c_char, value: u64) {
    let mut state = lock();
    // SAFETY: the caller passes a C string.
    match &*unsafe { CStr::from_ptr(key) }.to_string_lossy() {
        "seed" => state.random = value,
        "threads" => state.threads = Some(value),
        "leave" => {
            state.threads = state.threads.map(|threads| threads - 1);
            state.changed();
        }
        "be late" => {
            while state.threads != Some(state.stuck + 1) {
                state = CHANGED
                    .wait_timeout(state, Duration::from_millis(1))
                    .unwrap()
                    .0;
            }
            state.absences += 1;
            state.changed();
        }
        "fail after" => FAIL_AFTER.set(Some(value)),
        other => drop(state.options.insert(other.into(), value)),
    }
}

/// JSON with the `violations`, the number of objects still `live` and the `counts` of calls, all since the last report.
#[unsafe(no_mangle)]
extern "C" fn StandInReport() -> *const c_char {
    let mut state = lock();
    let live = state.memory.len()
        + state.streams.len()
        + state.events.len()
        + state.comms.len()
        + state.bound;
    let violations = std::mem::take(&mut state.violations);
    let counts = std::mem::take(&mut state.counts);
    state.options.clear();
    state.meetings.clear();
    state.link_ends.clear();
    state.host_clocks.clear();
    keep(serde_json::json!({"violations": violations, "live": live, "counts": counts}).to_string())
}
