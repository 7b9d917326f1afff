//! Where an output goes: whether it may, and how a finished folder gets there.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::Access;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::access;
use crate::error::{At, Error, Result, shown};
use crate::{StateDict, files};

/// In a holder: the folder that becomes the destination.
pub(super) const OUTPUT: &str = "output";
/// In a holder: what was at the destination, while the two change places.
pub(super) const REPLACED: &str = "replaced";
/// Part of the name of every hidden folder that holds unfinished work.
const MARK: &str = ".shardwright-";
/// A hidden folder's name has this much of the destination's, and so stays within any limit.
const MAX_NAME_CHARS: usize = 40;
/// As much of a hash as goes into a name.
const DIGEST_BYTES: usize = 10;

/// Refuses to replace what a destination holds with files of these names, unless that loses nothing else.
pub type MayReplace = fn(&Destination, &[&str]) -> Result<()>;

/// The folder that an output becomes.
#[derive(Debug)]
pub struct Destination {
    /// As the user spelled it.
    given: PathBuf,
    /// Absolute and without links.
    path: PathBuf,
    /// `None` if nothing may be replaced.
    may_replace: Option<MayReplace>,
    /// The folder exists and cannot be renamed over, so the output is built inside it.
    is_fixed: bool,
    /// The permission bits of those who can read the source.
    readers: u32,
}

impl Destination {
    /// Refuses a destination that overlaps the source, or holds `other_input`.
    pub fn new(
        source: &StateDict,
        other_input: Option<&Path>,
        given: &Path,
        may_replace: Option<MayReplace>,
    ) -> Result<Self> {
        let path = resolve(given).at(given)?;
        let real = |path: &Path| fs::canonicalize(path).at(path);
        let mut overlaps = path.starts_with(real(source.path())?);
        let inputs = source.sources.paths().chain([source.path()]);
        for input in inputs.chain(other_input) {
            overlaps |=
                real(input)?.starts_with(&path) || real(files::parent(input))?.starts_with(&path);
        }
        if overlaps {
            let (given, source) = (shown(given), shown(source.path()));
            return Err(Error::options(format!(
                "the destination {given} overlaps the source {source}, which is never changed"
            )));
        }
        let data = source.sources.paths();
        Ok(Self {
            readers: access::readers(data.flat_map(|file| [file, files::parent(file)])),
            given: given.into(),
            is_fixed: is_fixed(&path),
            path,
            may_replace,
        })
    }

    /// Absolute and without links.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Refuses to write the files `names` here if the place is taken or cannot be written.
    pub(super) fn check(&self, names: &[&str]) -> Result<()> {
        let is_taken = match fs::symlink_metadata(&self.path) {
            Ok(found) => !found.is_dir() || !self.contents().at(&self.given)?.is_empty(),
            Err(_) => false,
        };
        if is_taken {
            self.may_replace.ok_or_else(|| Error::exists(&self.given))?(self, names)?;
            check_writable(&self.path).at(&self.given)?;
        }
        let mut ancestors = self.workplace().ancestors();
        let nearest = ancestors.find(|folder| folder.symlink_metadata().is_ok());
        nearest.map_or(Ok(()), |folder| check_writable(folder).at(folder))
    }

    /// As the user spelled it.
    pub fn given(&self) -> &Path {
        &self.given
    }

    /// The names in the folder, without those that a folder to be filled in place keeps.
    pub fn contents(&self) -> io::Result<Vec<OsString>> {
        let own = self.hidden_prefix("");
        let stays = |name: &OsStr| name == "lost+found" || name.to_string_lossy().starts_with(&own);
        let mut names = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            names.push(entry?.file_name());
        }
        names.retain(|name| !(self.is_fixed && stays(name)));
        names.sort_unstable();
        Ok(names)
    }

    /// The folder that holds unfinished work, on the destination's own file system.
    fn workplace(&self) -> &Path {
        if self.is_fixed {
            &self.path
        } else {
            files::parent(&self.path)
        }
    }

    pub(super) fn create_workplace(&self) -> Result<&Path> {
        let folder = self.workplace();
        fs::create_dir_all(folder).at(folder).map(|()| folder)
    }

    /// How the names of this destination's hidden folders of one kind start.
    pub(super) fn hidden_prefix(&self, kind: &str) -> String {
        // A mount point may have another name on each machine, and its contents are all its own.
        let name = self.path.file_name().filter(|_| !self.is_fixed);
        let name = name.unwrap_or_default().to_string_lossy();
        let short: String = name.chars().take(MAX_NAME_CHARS).collect();
        let dot = if short.is_empty() { "" } else { "." };
        if short == name {
            format!("{dot}{short}{MARK}{kind}")
        } else {
            format!("{dot}{short}{}{MARK}{kind}", digest(&name))
        }
    }

    pub(super) fn hidden_folders(&self, kind: &str) -> Vec<PathBuf> {
        let prefix = self.hidden_prefix(kind);
        let names = files::list(self.workplace()).unwrap_or_default();
        let hidden = names.iter().filter(|name| name.starts_with(&prefix));
        hidden.map(|name| self.workplace().join(name)).collect()
    }

    /// Puts the holder's output, which has the files `names`, in place. What it replaces is left
    /// in the holder.
    pub(super) fn publish(&self, holder: &mut TempDir, names: &[&str]) -> Result<()> {
        // Files move in one by one, so two runs must take turns or they would mix theirs.
        let turn = self.is_fixed.then(|| File::open(&self.path));
        let turn = turn.transpose().at(&self.given)?;
        let _ = turn.as_ref().map(File::lock);
        // The folder may have gained files while the output was being written.
        self.check(names)?;
        let output = holder.path().join(OUTPUT);
        let replaced = holder.path().join(REPLACED);
        self.set_access(&output, names).at(&self.given)?;
        let moved = if self.is_fixed {
            self.fill(&output, &replaced, names)
        } else {
            // A rename replaces an empty folder and nothing else.
            match fs::rename(&output, &self.path) {
                Err(error) if is_not_empty(&error) && self.may_replace.is_some() => {
                    self.swap(&output, &replaced)
                }
                Err(error) if is_not_empty(&error) => return Err(Error::exists(&self.given)),
                other => other,
            }
        };
        if let Err(error) = &moved
            && replaced.exists()
        {
            holder.disable_cleanup(true);
            let problem = format!("{error}; what it held is now in {}", shown(&replaced));
            return Err(Error::invalid(&self.given, problem));
        }
        files::sync_folder(self.workplace());
        moved.at(&self.given)
    }

    /// A folder that is there keeps its owner, group and mode. All that is new is closed to those
    /// who cannot read the source, or the files that it replaces.
    fn set_access(&self, output: &Path, names: &[&str]) -> io::Result<()> {
        let before = self.path.metadata().ok();
        let old = before.iter().flat_map(|_| self.contents()).flatten();
        let old = Vec::from_iter(old.map(|name| self.path.join(name)));
        let allowed = self.readers & access::readers(old.iter().map(PathBuf::as_path));
        let entries = names.iter().flat_map(|name| Path::new(name).ancestors());
        for entry in HashSet::<&Path>::from_iter(entries) {
            access::restrict(&output.join(entry), allowed, before.as_ref())?;
        }
        match before {
            Some(before) if !self.is_fixed => access::imitate(output, &before),
            _ => Ok(()),
        }
    }

    fn swap(&self, output: &Path, replaced: &Path) -> io::Result<()> {
        #[cfg(any(target_os = "linux", target_os = "macos"))]
        {
            use rustix::fs::{CWD, RenameFlags, renameat_with};
            if renameat_with(CWD, output, CWD, &self.path, RenameFlags::EXCHANGE).is_ok() {
                return Ok(());
            }
        }
        // Some file systems, such as NFS, cannot exchange two names at once.
        rename_all(&[
            (self.path.clone(), replaced.into()),
            (output.into(), self.path.clone()),
        ])
    }

    /// Moves the old entries out and the new ones in, in the order of `names`.
    fn fill(&self, output: &Path, replaced: &Path, names: &[&str]) -> io::Result<()> {
        let mut moves = Vec::new();
        for name in self.contents()? {
            moves.push((self.path.join(&name), replaced.join(&name)));
        }
        if !moves.is_empty() {
            fs::create_dir(replaced)?;
        }
        let mut seen = HashSet::new();
        for top in names.iter().filter_map(|name| name.split('/').next()) {
            if seen.insert(top) {
                moves.push((output.join(top), self.path.join(top)));
            }
        }
        let moved = rename_all(&moves);
        if moved.is_err() {
            let _ = fs::remove_dir(replaced);
        }
        moved
    }
}

/// Makes every move, or tries to undo those that it made.
fn rename_all(moves: &[(PathBuf, PathBuf)]) -> io::Result<()> {
    for (done, (from, to)) in moves.iter().enumerate() {
        if let Err(error) = fs::rename(from, to) {
            let mut made = moves[..done].iter().rev();
            let _ = made.try_for_each(|(from, to)| fs::rename(to, from));
            return Err(error);
        }
    }
    Ok(())
}

pub(super) fn is_not_empty(error: &io::Error) -> bool {
    [ErrorKind::DirectoryNotEmpty, ErrorKind::AlreadyExists].contains(&error.kind())
}

fn check_writable(folder: &Path) -> io::Result<()> {
    if !folder.metadata()?.is_dir() {
        return Err(ErrorKind::NotADirectory.into());
    }
    rustix::fs::access(folder, Access::WRITE_OK | Access::EXEC_OK).map_err(io::Error::from)
}

/// Whether `path` is a folder that has to stay: a mount point, one that this user may not rename or
/// could not make again, or the current folder, whose replacement the user's shell would not see.
fn is_fixed(path: &Path) -> bool {
    let parent = files::parent(path);
    let (Ok(own), Ok(above)) = (path.metadata(), parent.metadata()) else {
        return false;
    };
    own.is_dir()
        && (own.dev() != above.dev()
            || is_bind_mount(path)
            || check_writable(parent).is_err()
            || !access::can_imitate(path, &own)
            || std::env::current_dir().is_ok_and(|current| current == path))
}

/// A container's volume may be on the same device as the folder above it.
#[cfg(target_os = "linux")]
fn is_bind_mount(path: &Path) -> bool {
    use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};
    statx(CWD, path, AtFlags::empty(), StatxFlags::empty())
        .is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}

#[cfg(not(target_os = "linux"))]
fn is_bind_mount(_: &Path) -> bool {
    false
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

pub(super) fn digest(text: &str) -> String {
    let hash = Sha256::digest(text);
    let hex = |byte| format!("{byte:02x}");
    hash[..DIGEST_BYTES].iter().map(hex).collect()
}
