#![doc = include_str!("../README.md")]

use std::fs::{File, Metadata};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::{Builder, TempPath};

/// Replaces `path`, or the file that it links to, once all of it is written. A device or a pipe is
/// written to, and not replaced.
///
/// # Errors
/// If `write` or the operating system fails. A file that was there is then unchanged.
pub fn write_whole(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let fill = |file: &File| {
        let mut buffered = BufWriter::new(file);
        write(&mut buffered).and_then(|()| buffered.flush())
    };
    let target = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    if target.exists() && !target.is_file() {
        return fill(&File::create(&target)?);
    }
    let draft = Draft::new(&target)?;
    fill(draft.file())?;
    draft.publish(true)
}

/// A file that gets its name only once it is whole. Dropping it leaves nothing.
#[derive(Debug)]
pub struct Draft {
    path: PathBuf,
    file: File,
    /// Where the file system allows, a draft has no name, so that nothing is left however the
    /// process ends. Elsewhere, as on NFS, it has a hidden one.
    name: Option<TempPath>,
}

impl Draft {
    /// Starts the file `path`.
    ///
    /// # Errors
    /// If its folder cannot be written.
    pub fn new(path: &Path) -> io::Result<Self> {
        let (file, name) = match unnamed::create(folder_of(path)) {
            Ok(file) => (file, None),
            Err(_) => {
                let named =
                    hidden_names().make_in(folder_of(path), |name| File::create_new(name))?;
                let (file, name) = named.into_parts();
                (file, Some(name))
            }
        };
        if let Some(replaced) = path.metadata().ok().filter(Metadata::is_file) {
            imitate(&file, &replaced)?;
        }
        Ok(Self {
            path: path.into(),
            file,
            name,
        })
    }

    /// What to write to.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Flushes it to disk and gives it its name.
    ///
    /// # Errors
    /// [`io::ErrorKind::AlreadyExists`] if the name is taken and `replace` is false.
    pub fn publish(self, replace: bool) -> io::Result<()> {
        self.file.sync_all()?;
        // Only a rename replaces a file in one step, and that needs a name to start from.
        let name = match self.name {
            Some(name) => name,
            None => hidden_names()
                .make_in(folder_of(&self.path), |name| {
                    unnamed::link(&self.file, name)
                })?
                .into_temp_path(),
        };
        if replace {
            name.persist(&self.path)?;
        } else {
            name.persist_noclobber(&self.path)?;
        }
        sync_folder(folder_of(&self.path));
        Ok(())
    }
}

/// Gives a draft the owner, group and mode of the file that it will replace, as far as this user may.
fn imitate(draft: &File, replaced: &Metadata) -> io::Result<()> {
    #[cfg_attr(not(unix), allow(unused_mut))]
    let mut permissions = replaced.permissions();
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
        const GROUP: u32 = 0o070;
        let _ = fchown(draft, None, Some(replaced.gid()));
        let _ = fchown(draft, Some(replaced.uid()), None);
        // Another group gets only what everyone had.
        if draft.metadata()?.gid() != replaced.gid() {
            permissions.set_mode(replaced.mode() & (!GROUP | replaced.mode() << 3));
        }
    }
    if permissions == draft.metadata()?.permissions() {
        return Ok(());
    }
    draft.set_permissions(permissions)
}

/// The folder that holds `path`, which is `.` for a bare name.
pub fn folder_of(path: &Path) -> &Path {
    let parent = path
        .parent()
        .filter(|parent| !parent.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

/// Makes a rename durable where the file system can; some cannot sync a folder.
pub fn sync_folder(folder: &Path) {
    let _ = File::open(folder).and_then(|folder| folder.sync_all());
}

fn hidden_names() -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder.prefix(".shardwright-").suffix(".partial");
    builder
}

#[cfg(target_os = "linux")]
mod unnamed {
    use std::os::fd::AsRawFd;

    use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat, open};

    use super::{File, Path, io};

    fn alias(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }

    pub fn create(folder: &Path) -> io::Result<File> {
        let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
        let file = File::from(open(folder, flags, Mode::from_raw_mode(0o666))?);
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
    use super::{File, Path, io};

    pub fn create(_: &Path) -> io::Result<File> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
