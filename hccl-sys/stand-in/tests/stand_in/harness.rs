//! A private copy of the stand-in for each test, and ranks as threads.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_char};
use std::sync::OnceLock;

use hccl_sys::Library;
use hccl_sys::schedule::{Buffers, Communicator, Config, Device, Error, HostKernels};
use shardwright_det_pipeline::Lowered;
use tempfile::TempDir;

pub struct StandIn {
    pub library: Library,
    pub folder: TempDir,
    controls: libloading::Library,
}

pub struct Report {
    pub violations: Vec<String>,
    pub live: u64,
    pub counts: BTreeMap<String, u64>,
}

impl Report {
    pub fn count(&self, what: &str) -> u64 {
        self.counts.get(what).copied().unwrap_or(0)
    }
}

impl StandIn {
    pub fn new() -> Self {
        Self::with(&["libhcomm.so", "libacl_rt.so"], None)
    }

    /// Installs it as `libhccl.so` and under `other_names`, without the symbol `lacking`.
    pub fn with(other_names: &[&str], lacking: Option<&str>) -> Self {
        let mut bytes = std::fs::read(
            std::env::current_exe()
                .unwrap()
                .with_file_name("libhccl_stand_in.so"),
        )
        .unwrap();
        if let Some(symbol) = lacking {
            let at = bytes
                .windows(symbol.len())
                .position(|name| name == symbol.as_bytes())
                .unwrap();
            bytes[at] = b'x';
        }
        let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let file = folder.path().join("libhccl.so");
        std::fs::write(&file, bytes).unwrap();
        other_names
            .iter()
            .for_each(|name| std::os::unix::fs::symlink(&file, folder.path().join(name)).unwrap());
        // SAFETY: the stand-in keeps CANN's interface.
        let (library, controls) = unsafe {
            (
                Library::open_in(folder.path()).unwrap(),
                libloading::Library::new(file).unwrap(),
            )
        };
        Self {
            library,
            folder,
            controls,
        }
    }

    pub fn set(&self, key: &CStr, value: u64) {
        // SAFETY: that is its signature.
        unsafe {
            self.controls
                .get::<unsafe extern "C" fn(*const c_char, u64)>(b"StandInSet")
                .unwrap()(key.as_ptr(), value)
        }
    }

    pub fn report(&self) -> Report {
        // SAFETY: that is its signature, and it gives a C string.
        let text = unsafe {
            CStr::from_ptr(self
                .controls
                .get::<extern "C" fn() -> *const c_char>(b"StandInReport")
                .unwrap()())
        };
        let report: serde_json::Value = serde_json::from_slice(text.to_bytes()).unwrap();
        Report {
            violations: serde_json::from_value(report["violations"].clone()).unwrap(),
            live: report["live"].as_u64().unwrap(),
            counts: serde_json::from_value(report["counts"].clone()).unwrap(),
        }
    }

    /// The report, which must show no misuse and no leak.
    #[track_caller]
    pub fn clean(&self) -> Report {
        let report = self.report();
        assert_eq!((&report.violations[..], report.live), (&[][..], 0));
        report
    }

    pub fn threads<T: Send>(&self, count: u32, body: impl Fn(u32) -> T + Sync) -> Vec<T> {
        struct Leave<'s>(&'s StandIn);
        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                self.0.set(c"leave", 0);
            }
        }
        self.set(c"threads", count.into());
        std::thread::scope(|scope| {
            let (body, start) = (&body, |rank| (Leave(self), rank));
            let threads: Vec<_> = (0..count)
                .map(start)
                .map(|(leave, rank)| scope.spawn(move || (body(rank), drop(leave)).0))
                .collect();
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap())
                .collect()
        })
    }

    /// Runs `body` on each rank of a new communicator.
    pub fn ranks<T: Send>(
        &self,
        count: u32,
        body: impl Fn(&Device, Communicator) -> Result<T, Error> + Sync,
    ) -> Vec<T> {
        let root = OnceLock::new();
        self.threads(count, |rank| {
            let device = Device::open(&self.library, rank).unwrap();
            let root = root.get_or_init(|| device.root_info().unwrap());
            body(
                &device,
                Communicator::from_root_info(&device, root, rank, count, &Config::default())
                    .unwrap(),
            )
            .unwrap()
        })
    }
}

/// Runs a schedule from this rank's inputs, back to back, or from its whole buffer when the job is in place.
pub fn execute(
    device: &Device,
    world: &mut Communicator,
    schedule: &Lowered<'_>,
    data: &[u8],
    kernels: Option<HostKernels>,
) -> Result<Vec<u8>, Error> {
    let sizes = schedule.rank(world.rank()).unwrap().buffer_sizes();
    let parts = (0..usize::from(sizes.inputs))
        .map(|part| &data[part * sizes.input_bytes as usize..][..sizes.input_bytes as usize]);
    let inputs = parts
        .map(|part| device.upload(part))
        .collect::<Result<Vec<_>, _>>()?;
    let is_in_place = inputs.is_empty() && data.len() as u64 == sizes.output_bytes;
    let mut output = if is_in_place {
        device.upload(data)
    } else {
        device.allocate(sizes.output_bytes)
    }?;
    let (mut scratch, stream) = (device.allocate(sizes.scratch_bytes)?, device.stream()?);
    let buffers = Buffers {
        inputs: &inputs.iter().collect::<Vec<_>>(),
        output: &mut output,
        scratch: &mut scratch,
    };
    match kernels {
        Some(mut kernels) => world.execute_with(schedule, buffers, &stream, &mut kernels),
        None => world.execute(schedule, buffers, &stream),
    }?;
    // The work has not run yet, so the stream must keep these alive.
    drop((inputs, scratch));
    output.to_vec()
}

/// Finite values of mixed size, so that the order of additions shows.
pub fn values(leaf: u32, len: u64) -> Vec<f32> {
    let value = |index: u64| {
        let x = (u64::from(leaf) << 32 | index)
            .wrapping_add(1)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let x = (x ^ x >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (x >> 32) as i32 as f32 / (1u64 << (24 + (x >> 8) % 12)) as f32
    };
    (0..len).map(value).collect()
}

pub fn bytes<T: bytemuck::Pod>(values: &[T]) -> Vec<u8> {
    bytemuck::cast_slice(values).to_vec()
}
