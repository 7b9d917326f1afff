//! Opens the libraries at run time.

use std::ffi::{c_char, c_void};
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::abi::*;

/// Why a library or a function is not there.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LoadError {
    /// No folder has a library that opens.
    #[non_exhaustive]
    Library {
        /// Each file tried, with what the system's loader said.
        tried: Vec<(PathBuf, String)>,
    },
    /// The libraries lack a function. The others still work.
    #[non_exhaustive]
    Symbol {
        /// The function.
        name: &'static str,
        /// The libraries searched.
        files: Vec<PathBuf>,
    },
}

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Library { tried } => {
                f.write_str("could not open CANN's libraries; ")?;
                f.write_str("set ASCEND_HOME_PATH to the folder that holds lib64. Tried:")?;
                tried
                    .iter()
                    .try_for_each(|(file, cause)| write!(f, "\n  {} ({cause})", file.display()))
            }
            Self::Symbol { name, files } => {
                let files: Vec<_> = files
                    .iter()
                    .map(|file| file.display().to_string())
                    .collect();
                write!(
                    f,
                    "{name} is not in {}; it may need a newer CANN",
                    files.join(", ")
                )
            }
        }
    }
}

impl std::error::Error for LoadError {}

/// HCCL and the ACL runtime, opened at run time, with one method for each C function. Clones share it.
///
/// The libraries stay loaded until the process ends, because they start threads of their own.
#[derive(Clone)]
pub struct Library(Arc<Loaded>);

struct Loaded {
    files: Vec<PathBuf>,
    functions: Functions,
}

type Opened = Vec<(PathBuf, &'static libloading::Library)>;

impl Library {
    /// Looks in `$ASCEND_HOME_PATH/lib64`, where the system's loader looks, and in CANN's default folders.
    ///
    /// # Errors
    /// If none has the libraries. The error lists every file tried.
    ///
    /// # Safety
    /// Opening a library runs its code, and each function must have the signature declared here. So the files found
    /// must be CANN's, or keep its interface.
    pub unsafe fn open() -> Result<Self, LoadError> {
        let home = std::env::var_os("ASCEND_HOME_PATH").filter(|home| !home.is_empty());
        let usual = [
            "",
            "/usr/local/Ascend/cann/lib64",
            "/usr/local/Ascend/ascend-toolkit/latest/lib64",
        ];
        let folders = home
            .map(|home| Path::new(&home).join("lib64"))
            .into_iter()
            .chain(usual.map(PathBuf::from));
        // SAFETY: the caller's promise.
        unsafe { Self::search(folders) }
    }

    /// Looks in one folder only.
    ///
    /// # Errors
    /// If it lacks the libraries.
    ///
    /// # Safety
    /// As for [`open`](Self::open).
    pub unsafe fn open_in(folder: impl AsRef<Path>) -> Result<Self, LoadError> {
        // SAFETY: the caller's promise.
        unsafe { Self::search([Path::new(".").join(folder)]) }
    }

    /// All files come from one folder, so that two installations are never mixed.
    unsafe fn search(folders: impl IntoIterator<Item = PathBuf>) -> Result<Self, LoadError> {
        let mut tried = Vec::new();
        for folder in folders {
            let mut opened = Opened::new();
            let mut open = |name: &str| {
                let file = folder.join(name);
                // SAFETY: the caller's promise.
                match unsafe { libloading::Library::new(&file) } {
                    Ok(library) => opened.push((file, Box::leak(Box::new(library)))),
                    Err(cause) => {
                        // The loader repeats the file's name.
                        let name = format!("{}: ", file.display());
                        tried.push((file, cause.to_string().replacen(&name, "", 1)));
                        return false;
                    }
                }
                true
            };
            // Older releases have `libascendcl.so` for `libacl_rt.so`, and no `libhcomm.so`.
            let has_runtime = open("libacl_rt.so") | open("libascendcl.so");
            open("libhcomm.so");
            if open("libhccl.so") && has_runtime {
                // SAFETY: the caller's promise.
                let functions = unsafe { Functions::find(&opened) };
                let files = opened.into_iter().map(|(file, _)| file).collect();
                return Ok(Self(Arc::new(Loaded { files, functions })));
            }
        }
        Err(LoadError::Library { tried })
    }

    /// The files that were opened.
    pub fn files(&self) -> &[PathBuf] {
        &self.0.files
    }

    fn missing(&self, name: &'static str) -> LoadError {
        LoadError::Symbol {
            name,
            files: self.0.files.clone(),
        }
    }
}

impl fmt::Debug for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Library").field(&self.files()).finish()
    }
}

macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case, reason = "these are the C names")]
        struct Functions {$($name: Option<unsafe extern "C" fn($($type),*) -> $result>,)*}

        impl Functions {
            unsafe fn find(opened: &Opened) -> Self {
                Self {$($name: opened.iter().find_map(|(_, library)| {
                    // SAFETY: the caller vouches for the signature, and the library is never closed.
                    unsafe { library.get(concat!(stringify!($name), "\0").as_bytes()) }.ok().map(|symbol| *symbol)
                }),)*}
            }
        }

        #[allow(non_snake_case, clippy::too_many_arguments, reason = "these are the C functions")]
        impl Library {
            /// Whether the libraries have the function with this C name.
            pub fn has(&self, function: &str) -> bool {
                match function {
                    $(stringify!($name) => self.0.functions.$name.is_some(),)*
                    _ => false,
                }
            }

            $(
                /// Calls the C function of this name.
                ///
                /// # Errors
                /// If the libraries lack it.
                ///
                /// # Safety
                /// As in C.
                pub unsafe fn $name(&self, $($argument: $type),*) -> Result<$result, LoadError> {
                    let function = self.0.functions.$name.ok_or_else(|| self.missing(stringify!($name)))?;
                    // SAFETY: the caller's promise.
                    Ok(unsafe { function($($argument),*) })
                }
            )*
        }
    };
}

include!("abi/functions.rs");
