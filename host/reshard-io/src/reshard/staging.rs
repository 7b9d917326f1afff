//! An output folder that appears whole or not at all: it is filled under a hidden name beside its
//! destination, and then renamed.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::{Component, Path, PathBuf};

use tempfile::TempDir;

use crate::error::{At, Error, Result, shown};
use crate::{Checkpoint, files, formats};

/// Returns the destination without links, if it may be written.
pub(super) fn check_destination(
    source: &Checkpoint,
    given: &Path,
    replace: bool,
) -> Result<PathBuf> {
    let destination = resolve(given).at(given)?;
    let real = |path: &Path| fs::canonicalize(path).at(path);
    let mut overlaps = destination.starts_with(real(source.path())?);
    for path in source
        .sources
        .paths()
        .chain([source.path()])
        .chain(source.config())
    {
        overlaps |= real(path)?.starts_with(&destination)
            || real(files::parent(path))?.starts_with(&destination);
    }
    if overlaps {
        let (given, source) = (shown(given), shown(source.path()));
        return Err(Error::options(format!(
            "the destination {given} overlaps the source {source}, which is never changed"
        )));
    }
    if !destination.exists() {
        return Ok(destination);
    }
    let names = if destination.is_dir() {
        Some(files::list(&destination)?)
    } else {
        None
    };
    match names {
        Some(names) if names.is_empty() => Ok(destination),
        _ if !replace => Err(Error::Exists { path: given.into() }),
        Some(names) if names.iter().any(|name| formats::is_checkpoint_file(name)) => {
            Ok(destination)
        }
        _ => Err(Error::invalid(
            given,
            "it is not a checkpoint folder, so it will not be replaced",
        )),
    }
}

/// Like `canonicalize`, for a path whose end need not exist.
fn resolve(path: &Path) -> io::Result<PathBuf> {
    let mut resolved = PathBuf::new();
    for component in std::path::absolute(path)?.components() {
        if component == Component::ParentDir {
            resolved.pop();
        } else {
            resolved.push(component);
            resolved = fs::canonicalize(&resolved).unwrap_or(resolved);
        }
    }
    Ok(resolved)
}

pub(super) fn write_file(path: &Path, mut content: impl Read) -> Result<()> {
    let mut file = File::create_new(path).at(path)?;
    io::copy(&mut content, &mut file)
        .and_then(|_| file.sync_all())
        .at(path)
}

pub(super) struct Staging<'a> {
    destination: &'a Path,
    /// Holds the output in a folder of its own, and after a replacement what was there before.
    holder: TempDir,
    output: PathBuf,
    /// Released when the process ends, however it ends, which marks the holder as abandoned.
    _lock: File,
}

impl<'a> Staging<'a> {
    pub fn new(destination: &'a Path) -> Result<Self> {
        let parent = files::parent(destination);
        fs::create_dir_all(parent).at(parent)?;
        let name: String = destination
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .chars()
            .take(48)
            .collect();
        let prefix = format!(".{name}.shardwright-partial-");
        remove_abandoned(parent, &prefix);
        let holder = tempfile::Builder::new()
            .prefix(&prefix)
            .tempdir_in(parent)
            .at(destination)?;
        let lock = File::open(holder.path()).at(destination)?;
        // Where locks do not work, no other run can take one either, so none removes this.
        let _ = lock.try_lock();
        let output = holder.path().join(OUTPUT);
        fs::create_dir(&output).at(destination)?;
        Ok(Self {
            destination,
            holder,
            output,
            _lock: lock,
        })
    }

    pub fn path(&self) -> &Path {
        &self.output
    }

    pub fn publish(self, replace: bool) -> Result<()> {
        files::sync_folder(&self.output);
        // A rename replaces an empty folder and nothing else.
        match fs::rename(&self.output, self.destination) {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::DirectoryNotEmpty | ErrorKind::AlreadyExists
                ) =>
            {
                if !replace {
                    return Err(Error::Exists {
                        path: self.destination.into(),
                    });
                }
                self.swap().at(self.destination)?;
            }
            other => other.at(self.destination)?,
        }
        files::sync_folder(files::parent(self.destination));
        Ok(())
    }

    fn swap(&self) -> io::Result<()> {
        #[cfg(any(target_os = "linux", target_os = "macos"))]
        {
            use rustix::fs::{CWD, RenameFlags, renameat_with};
            if renameat_with(
                CWD,
                &self.output,
                CWD,
                self.destination,
                RenameFlags::EXCHANGE,
            )
            .is_ok()
            {
                return Ok(());
            }
        }
        // Some file systems, such as NFS, cannot exchange two names at once.
        let old = self.holder.path().join(REPLACED);
        fs::rename(self.destination, &old)?;
        fs::rename(&self.output, self.destination)
            .or_else(|error| fs::rename(&old, self.destination).and(Err(error)))
    }
}

const OUTPUT: &str = "output";
const REPLACED: &str = "replaced";

/// Frees the space that a killed run took. One killed in mid-swap holds the old checkpoint, and stays.
fn remove_abandoned(parent: &Path, prefix: &str) {
    for name in files::list(parent)
        .unwrap_or_default()
        .iter()
        .filter(|name| name.starts_with(prefix))
    {
        let holder = parent.join(name);
        if holder.join(OUTPUT).exists()
            && !holder.join(REPLACED).exists()
            && File::open(&holder).is_ok_and(|folder| folder.try_lock().is_ok())
        {
            let _ = fs::remove_dir_all(&holder);
        }
    }
}
