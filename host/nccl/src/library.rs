//! Finding the libraries, and the functions of NCCL.
//!
//! cudarc's own bindings of NCCL do not look for `libnccl.so.2`, panic if they find nothing, and take statuses as an
//! enum, to which NCCL adds. So these few functions are declared here.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::{Arc, OnceLock};

use cudarc::driver::CudaContext;
use cudarc::driver::sys::{CUDA_VERSION, CUstream};
use libloading::Library;

use crate::{Error, UniqueId};

/// An `ncclComm_t`.
pub type Handle = *mut c_void;

const SUCCESS: c_int = 0;
const IN_PROGRESS: c_int = 7;
pub const UINT8: c_int = 1;
pub const FLOAT32: c_int = 7;
pub const SUM: c_int = 0;
/// The colour of a rank that joins no group of a split.
pub const NO_COLOR: c_int = -1;

/// `ncclConfig_t` as of NCCL 2.18. Later versions go by its size, and give their other fields the defaults.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: c_uint,
    version: c_uint,
    blocking: c_int,
    cga_cluster_size: c_int,
    min_ctas: c_int,
    max_ctas: c_int,
    net_name: *const c_char,
    split_share: c_int,
}

impl Config {
    /// Only a communicator whose calls return at once can be given a timeout, and be aborted safely.
    pub fn non_blocking() -> Self {
        const UNDEFINED: c_int = c_int::MIN;
        Self {
            size: size_of::<Self>(),
            magic: 0xcafe_beef,
            version: 21_800,
            blocking: 0,
            cga_cluster_size: UNDEFINED,
            min_ctas: UNDEFINED,
            max_ctas: UNDEFINED,
            net_name: std::ptr::null(),
            split_share: UNDEFINED,
        }
    }
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case, reason = "these are the names of C")]
        pub struct Nccl {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
            _library: Library,
        }

        impl Nccl {
            fn of(library: Library) -> Result<Self, libloading::Error> {
                Ok(Self {
                    // SAFETY: `nccl.h` declares the function so, and the library stays open beside it.
                    $($name: *unsafe { library.get(stringify!($name).as_bytes()) }?,)*
                    _library: library,
                })
            }
        }
    };
}

functions! {
    ncclGetVersion(*mut c_int) -> c_int;
    ncclGetUniqueId(*mut UniqueId) -> c_int;
    ncclGetErrorString(c_int) -> *const c_char;
    ncclCommInitRankConfig(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> c_int;
    ncclCommSplit(Handle, c_int, c_int, *mut Handle, *mut Config) -> c_int;
    ncclCommCount(Handle, *mut c_int) -> c_int;
    ncclCommUserRank(Handle, *mut c_int) -> c_int;
    ncclCommGetAsyncError(Handle, *mut c_int) -> c_int;
    ncclCommFinalize(Handle) -> c_int;
    ncclCommDestroy(Handle) -> c_int;
    ncclCommAbort(Handle) -> c_int;
    ncclGroupStart() -> c_int;
    ncclGroupEnd() -> c_int;
    ncclSend(u64, usize, c_int, c_int, Handle, CUstream) -> c_int;
    ncclRecv(u64, usize, c_int, c_int, Handle, CUstream) -> c_int;
    ncclAllGather(u64, u64, usize, c_int, Handle, CUstream) -> c_int;
    ncclAllReduce(u64, u64, usize, c_int, c_int, Handle, CUstream) -> c_int;
}

impl Nccl {
    /// The library of this process. If the program has loaded one already, that is the one that its name finds.
    pub fn get() -> Result<&'static Self, Error> {
        static LOADED: OnceLock<Nccl> = OnceLock::new();
        const WHAT: &str = "NCCL 2.18 or later";
        if let Some(nccl) = LOADED.get() {
            return Ok(nccl);
        }
        let loaded = Self::of(open(WHAT, "libnccl.so.2", &["libnccl.so"])?);
        let loaded = loaded.map_err(|source| Error::Load {
            library: WHAT,
            source,
        })?;
        Ok(LOADED.get_or_init(|| loaded))
    }

    /// Whether the work of a `function` is done, or still in progress, going by its status.
    pub fn check(&self, function: &'static str, code: c_int) -> Result<bool, Error> {
        if code == SUCCESS || code == IN_PROGRESS {
            return Ok(code == SUCCESS);
        }
        // SAFETY: it takes any number, and gives a constant C string.
        let text = unsafe { CStr::from_ptr((self.ncclGetErrorString)(code)) };
        Err(Error::Nccl {
            function,
            code,
            detail: text.to_string_lossy().into_owned(),
        })
    }
}

/// Calls a function of NCCL, and gives what [`Nccl::check`] does.
macro_rules! call {
    ($nccl:expr, $name:ident($($argument:expr),*)) => {
        $nccl.check(stringify!($name), ($nccl.$name)($($argument),*))
    };
}
pub(crate) use call;

/// The first library that opens. The error is that of the `usual` name.
fn open(library: &'static str, usual: &str, others: &[&str]) -> Result<Library, Error> {
    // SAFETY: these are the names of NVIDIA's libraries, whose initialisers may run at any time.
    let open = |name: &str| unsafe { Library::new(name) };
    let other = || others.iter().find_map(|name| open(name).ok());
    open(usual).or_else(|source| other().ok_or(Error::Load { library, source }))
}

/// cudarc panics if it finds no driver, so this looks first, under the names that it tries.
fn require_driver() -> Result<(), Error> {
    open("the CUDA driver", "libcuda.so.1", &["libcuda.so"]).map(std::mem::forget)
}

/// The same for NVRTC.
pub fn require_nvrtc() -> Result<(), Error> {
    let usual = format!("libnvrtc.so.{}", CUDA_VERSION / 1000);
    open("NVRTC", &usual, &["libnvrtc.so", "libnvrtc.so.12"]).map(std::mem::forget)
}

/// The context of a device, as `CudaContext::new` gives it, but with an error where that panics.
///
/// # Errors
/// There is no driver, or no such device.
pub fn device(ordinal: usize) -> Result<Arc<CudaContext>, Error> {
    require_driver()?;
    Ok(CudaContext::new(ordinal)?)
}

/// How many devices this process sees.
///
/// # Errors
/// There is no driver, or it finds no device.
pub fn device_count() -> Result<usize, Error> {
    require_driver()?;
    Ok(CudaContext::device_count()?.try_into().unwrap_or(0))
}

/// NCCL's version, such as 22703 for 2.27.3.
///
/// # Errors
/// The library cannot be loaded.
pub fn nccl_version() -> Result<i32, Error> {
    let nccl = Nccl::get()?;
    let mut version = 0;
    // SAFETY: it writes one number.
    unsafe { call!(nccl, ncclGetVersion(&mut version)) }?;
    Ok(version)
}

#[test]
#[ignore = "needs NCCL: `cargo xtask interop nccl_libraries`"]
fn the_real_library_has_every_function() {
    assert!(nccl_version().unwrap() >= 21_800);
    let error = Nccl::get().unwrap().check("a call", 4).unwrap_err();
    assert!(error.to_string().contains("invalid argument"), "{error}");
}

#[test]
#[cfg(unix)]
fn a_missing_library_is_an_error_that_names_its_file() {
    let error = open("a library", "libshardwright-absent.so", &[]).unwrap_err();
    assert!(
        error.to_string().contains("libshardwright-absent.so"),
        "{error}"
    );
}
