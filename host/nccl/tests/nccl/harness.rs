//! Building and loading the stand-in, and ranks as threads.

use std::ffi::{CStr, c_char, c_long};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use libloading::Library;
use shardwright_nccl::cudarc::driver::{CudaContext, CudaStream};
use shardwright_nccl::{Communicator, DType, Error, Reduction, UniqueId};

pub const PATIENT: Duration = Duration::from_secs(60);
pub const SUM: Reduction = Reduction::sum(DType::F32);

/// The stand-in, and two empty libraries that lead to it. The loader finds each by its name once it is open, so the
/// tests never reach a real device.
pub static STAND_IN: LazyLock<[Library; 3]> = LazyLock::new(|| {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let build = |name: &str, arguments: &[&str]| {
        let path = folder.path().join(name);
        let mut compiler = Command::new("c++");
        compiler.args(["-std=c++17", "-shared", "-fPIC", "-Wl,--no-as-needed"]);
        compiler.arg(format!("-Wl,-soname,{name}")).args(arguments);
        let status = compiler.arg("-o").arg(&path).status();
        assert!(status.expect("these tests need a C++ compiler").success());
        // SAFETY: this is our own library, whose initialisers only make empty tables.
        unsafe { Library::new(path) }.unwrap()
    };
    let sources = ["tests/stand_in/driver.cpp", "tests/stand_in/nccl.cpp"];
    let nccl = build("libnccl.so.2", &sources);
    let path = folder.path().join("libnccl.so.2");
    let [cuda, nvrtc] =
        ["libcuda.so", "libnvrtc.so"].map(|name| build(name, &[path.to_str().unwrap()]));
    [nccl, cuda, nvrtc]
});

/// # Safety
/// The stand-in's function of that name has the type `F`.
pub unsafe fn function<F: Copy>(name: &str) -> F {
    // SAFETY: the caller gives its type, and the library is never closed.
    *unsafe { STAND_IN[0].get(name.as_bytes()) }.unwrap()
}

/// How often this thread has called a function.
pub fn calls(name: &CStr) -> c_long {
    // SAFETY: that is its type, and it reads a C string.
    unsafe {
        function::<unsafe extern "C" fn(*const c_char) -> c_long>("StandInCalls")(name.as_ptr())
    }
}

/// Makes a later call of this thread fail, or none if `count` is negative. Gives whether an earlier one has.
pub fn fail_after(count: c_long) -> bool {
    // SAFETY: that is its type.
    unsafe { function::<extern "C" fn(c_long) -> c_long>("StandInFailAfter")(count) < 0 }
}

/// A device that no other test has. The check takes the first four.
pub fn new_device() -> Arc<CudaContext> {
    static NEXT: AtomicUsize = AtomicUsize::new(4);
    LazyLock::force(&STAND_IN);
    shardwright_nccl::device(NEXT.fetch_add(1, Relaxed)).unwrap()
}

/// Runs `body` on a thread for each of so many ranks, with a device and the id of a communicator.
pub fn on_devices<T: Send>(
    ranks: u32,
    body: impl Fn(u32, Arc<CudaContext>, UniqueId) -> T + Sync,
) -> Vec<T> {
    LazyLock::force(&STAND_IN);
    let (body, id) = (&body, UniqueId::new().unwrap());
    std::thread::scope(|scope| {
        let start = |rank| scope.spawn(move || body(rank, new_device(), id));
        let threads = Vec::from_iter((0..ranks).map(start));
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .collect()
    })
}

pub fn on_ranks<T: Send>(
    ranks: u32,
    body: impl Fn(Communicator, Arc<CudaStream>) -> T + Sync,
) -> Vec<T> {
    on_devices(ranks, |rank, context, id| {
        let world = Communicator::join(&context, id, rank, ranks, PATIENT).unwrap();
        body(world, context.new_stream().unwrap())
    })
}

/// Sums one number from each rank, and waits so long for it.
pub fn sum(
    world: &Communicator,
    value: u32,
    stream: &Arc<CudaStream>,
    timeout: Duration,
) -> Result<u32, Error> {
    let input = stream.clone_htod(&[value as f32])?;
    let mut output = stream.alloc_zeros::<f32>(1)?;
    world.all_reduce(&input.as_view(), &mut output.as_view_mut(), SUM, stream)?;
    // The work has not run yet, so its memory must outlast this.
    drop(input);
    world.wait(stream, Some(timeout))?;
    Ok(stream.clone_dtoh(&output)?[0] as u32)
}
