//! The one kernel, which adds a tree: compiling it for a device, and launching it.

use std::ffi::{CStr, CString};
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::CUstream;
use cudarc::driver::{CudaContext, CudaFunction, result as driver};
use cudarc::nvrtc::result::{self as nvrtc, NvrtcError};
use cudarc::nvrtc::{Ptx, sys};
use shardwright_det_pipeline::{DType, Op, Reduction};

use crate::library::require_nvrtc;
use crate::{Error, lock};

const SOURCE: &str = include_str!("kernel.cu");
/// Rounding as IEEE 754 has it. All but the last are NVRTC's defaults.
const EXACT: [&str; 3] = ["--ftz=false", "--prec-div=true", "--fmad=false"];
pub const MOST_OPERANDS: usize = 64;
const THREADS_IN_A_BLOCK: u32 = 256;
/// Enough to fill any device. Beyond that, a thread takes several elements.
const MOST_BLOCKS: u64 = 2048;

/// The kernel's argument, with the layout of `Tree` in `kernel.cu`.
#[repr(C)]
pub struct Tree {
    sources: [u64; MOST_OPERANDS],
    target: u64,
    len: u64,
    leaves: u64,
    operands: u32,
    source_type: u8,
    partial_type: u8,
    target_type: u8,
    op: u8,
    merges: [u8; MOST_OPERANDS],
}

/// The number of a type in `kernel.cu`.
pub fn type_code(dtype: DType) -> Result<u8, Error> {
    use DType::{Bf16, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64};
    let known = [F64, F32, F16, Bf16, I8, I16, I32, I64, U8, U16, U32, U64];
    let found = (0..).zip(known).find(|&(_, other)| other == dtype);
    let (code, _) = found.ok_or_else(|| Error::Invalid(format!("no kernel adds {dtype}")))?;
    Ok(code)
}

impl Tree {
    /// A tree with no operand yet, that writes a partial sum of `len` elements to `target`.
    pub fn new(reduction: Reduction, target: u64, len: u64) -> Result<Self, Error> {
        let partial_type = type_code(reduction.partial_dtype())?;
        Ok(Self {
            sources: [0; MOST_OPERANDS],
            target,
            len,
            leaves: 0,
            operands: 0,
            source_type: partial_type,
            partial_type,
            target_type: partial_type,
            op: match reduction.op() {
                Op::Sum => 0,
                Op::Mean => 1,
                Op::Min => 2,
                Op::Max => 3,
            },
            merges: [0; MOST_OPERANDS],
        })
    }

    /// Makes it write the result of so many `leaves`, as `dtype`.
    pub fn finish(&mut self, dtype: DType, leaves: u64) -> Result<(), Error> {
        self.target_type = type_code(dtype)?;
        self.leaves = leaves;
        Ok(())
    }

    /// Adds one of at most [`MOST_OPERANDS`], which all have one type.
    pub fn push(&mut self, address: u64, dtype: DType, merges: u8) -> Result<(), Error> {
        self.source_type = type_code(dtype)?;
        self.sources[self.operands as usize] = address;
        self.merges[self.operands as usize] = merges;
        self.operands += 1;
        Ok(())
    }
}

#[derive(Clone, Debug)]
pub struct Kernel(CudaFunction);

impl Kernel {
    /// It is compiled once for each context, and never unloaded, since a launch may still be queued.
    pub fn of(context: &Arc<CudaContext>) -> Result<Self, Error> {
        static LOADED: Mutex<Vec<(Arc<CudaContext>, Kernel)>> = Mutex::new(Vec::new());
        if let Some((_, kernel)) = lock(&LOADED).iter().find(|(other, _)| other == context) {
            return Ok(kernel.clone());
        }
        let (major, minor) = context.compute_capability()?;
        // A driver refuses the PTX of a newer NVRTC, and an older NVRTC has no machine code for a newer device.
        let image = compile(Some(10 * major + minor)).or_else(|_| compile(None))?;
        let module = context.load_module(Ptx::from_binary(image))?;
        let kernel = Self(module.load_function("shardwright_tree")?);
        lock(&LOADED).push((context.clone(), kernel.clone()));
        Ok(kernel)
    }

    /// # Safety
    /// The kernel's context is current, and `stream` is one of its. The operands make one tree. They and the target
    /// are aligned device memory of the tree's length, which nothing else writes or frees until it has run.
    pub unsafe fn launch(&self, mut tree: Tree, stream: CUstream) -> Result<(), Error> {
        let blocks = tree.len.div_ceil(THREADS_IN_A_BLOCK.into());
        let grid = (blocks.clamp(1, MOST_BLOCKS) as u32, 1, 1);
        let block = (THREADS_IN_A_BLOCK, 1, 1);
        let arguments = &mut [(&raw mut tree).cast()];
        // SAFETY: the one argument has the kernel's layout and is copied by the call. The caller vouches for the rest.
        Ok(unsafe {
            driver::launch_kernel(self.0.cu_function(), grid, block, 0, stream, arguments)
        }?)
    }
}

/// Machine code for an `architecture`, such as 90, or else PTX with its closing zero.
fn compile(architecture: Option<i32>) -> Result<Vec<u8>, Error> {
    require_nvrtc()?;
    let failed = |error: NvrtcError| Error::Compile {
        log: error.to_string(),
    };
    let source = CString::new(SOURCE).expect("the source is text");
    let program = nvrtc::create_program(&source, Some(c"kernel.cu")).map_err(failed)?;
    let mut options = Vec::from(EXACT.map(String::from));
    options.extend(architecture.map(|number| format!("--gpu-architecture=sm_{number}")));
    // SAFETY: the program was just made, and its source is still there.
    let compiled = unsafe { nvrtc::compile_program(program, &options) };
    let bytes = |text: Vec<std::ffi::c_char>| Vec::from_iter(text.iter().map(|&one| one as u8));
    let image = match (compiled, architecture) {
        // SAFETY: the program is live, and was compiled for a real architecture.
        (Ok(()), Some(_)) => unsafe { machine_code(program) }.map_err(failed),
        // SAFETY: the program is live and compiled.
        (Ok(()), None) => unsafe { nvrtc::get_ptx(program) }
            .map(bytes)
            .map_err(failed),
        (Err(error), _) => {
            // SAFETY: the program is live.
            let log = bytes(unsafe { nvrtc::get_program_log(program) }.unwrap_or_default());
            let log = CStr::from_bytes_until_nul(&log).unwrap_or_default();
            Err(Error::Compile {
                log: format!("{error} {}", log.to_string_lossy()),
            })
        }
    };
    // SAFETY: the program is live, and is not used again.
    unsafe { nvrtc::destroy_program(program) }.map_err(failed)?;
    image
}

/// # Safety
/// The program is live.
unsafe fn machine_code(program: sys::nvrtcProgram) -> Result<Vec<u8>, NvrtcError> {
    let mut size = 0;
    // SAFETY: the program is live, and it writes one size.
    unsafe { sys::nvrtcGetCUBINSize(program, &mut size) }.result()?;
    let mut image = vec![0u8; size];
    // SAFETY: the image has the size that NVRTC asked for.
    unsafe { sys::nvrtcGetCUBIN(program, image.as_mut_ptr().cast()) }.result()?;
    Ok(image)
}

#[test]
#[ignore = "needs NVRTC: `cargo xtask interop nccl_libraries`"]
fn the_real_nvrtc_compiles_it_to_instructions_that_round_exactly() {
    for architecture in [75, 80, 89, 90, 100, 120] {
        assert!(compile(Some(architecture)).unwrap().starts_with(b"\x7fELF"));
    }
    assert!(matches!(compile(Some(999)), Err(Error::Compile { .. })));
    let ptx = String::from_utf8(compile(None).unwrap()).unwrap();
    let argument = format!("shardwright_tree_param_0[{}]", size_of::<Tree>());
    for wanted in [
        "add.rn.f32",
        "add.rn.f64",
        "div.rn.f64",
        "cvt.rn.f32.f64",
        &argument,
    ] {
        assert!(ptx.contains(wanted), "{wanted}");
    }
    for inexact in [".ftz", ".approx", "fma.", "div.full"] {
        assert!(!ptx.contains(inexact), "{inexact}");
    }
}
