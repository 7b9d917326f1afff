//! A file that gets its name only once it is whole.

use std::fs::{File, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use tempfile::{Builder, TempPath};

use crate::error::{At, Error, Result};
use crate::files::{parent, sync_folder};

const MODE: u32 = 0o666;

#[derive(Debug)]
pub(super) struct Draft {
    pub file: File,
    /// Where the file system allows, a draft has no name, so that nothing is left however the
    /// process ends. Elsewhere, as on NFS, it has a hidden one, which goes when this is dropped.
    name: Option<TempPath>,
}

fn hidden_names() -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder.prefix(".shardwright-").suffix(".partial");
    builder
}

impl Draft {
    /// A draft of the file `path`.
    pub fn beside(path: &Path) -> Result<Self> {
        if let Ok(file) = unnamed::create(parent(path)) {
            return Ok(Self { file, name: None });
        }
        let named = hidden_names()
            .permissions(Permissions::from_mode(MODE))
            .tempfile_in(parent(path));
        let (file, name) = named.at(path)?.into_parts();
        Ok(Self {
            file,
            name: Some(name),
        })
    }

    pub fn publish(self, path: &Path, replace: bool) -> Result<()> {
        self.file.sync_all().at(path)?;
        // Only a rename replaces a file in one step, and that needs a name to start from.
        let name = match self.name {
            Some(name) => name,
            None => hidden_names()
                .make_in(parent(path), |name| unnamed::link(&self.file, name))
                .at(path)?
                .into_temp_path(),
        };
        let published = if replace {
            name.persist(path)
        } else {
            name.persist_noclobber(path)
        };
        match published.map_err(io::Error::from) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                return Err(Error::Exists { path: path.into() });
            }
            other => other.at(path)?,
        }
        sync_folder(parent(path));
        Ok(())
    }
}

#[cfg(target_os = "linux")]
mod unnamed {
    use std::os::fd::AsRawFd;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, open};

    use super::{File, MODE, Path, io};

    fn alias(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }

    pub fn create(folder: &Path) -> io::Result<File> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let file = File::from(open(folder, flags, Mode::from_raw_mode(MODE))?);
        // Without `/proc` it could never be given a name.
        std::fs::metadata(alias(&file)).map(|_| file)
    }

    pub fn link(file: &File, name: &Path) -> io::Result<()> {
        Ok(linkat(
            CWD,
            alias(file),
            CWD,
            name,
            AtFlags::SYMLINK_FOLLOW,
        )?)
    }
}

#[cfg(not(target_os = "linux"))]
mod unnamed {
    use super::{ErrorKind, File, Path, io};

    pub fn create(_: &Path) -> io::Result<File> {
        Err(ErrorKind::Unsupported.into())
    }

    pub fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(ErrorKind::Unsupported.into())
    }
}
