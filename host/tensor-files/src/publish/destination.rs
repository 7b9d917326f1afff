//! Where an output goes, and whether it may.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::Access;
use sha2::{Digest, Sha256};

use super::access::{self, Readers};
use super::holder::{self, Holder};
use super::{disk, pool};
use crate::error::{At, Error, Result, shown};
use crate::{StateDict, files};

/// The kinds of hidden folder: a lone process's holder, and the pool of several.
const PARTIAL: &str = "partial-";
pub(super) const POOL: &str = "shared-";
/// Part of the name of every hidden folder that holds unfinished work.
const MARK: &str = ".shardwright-";
/// A hidden folder's name has this much of the destination's, and so stays within any limit.
const MAX_NAME_CHARS: usize = 40;
/// As much of a hash as goes into a name.
const DIGEST_BYTES: usize = 10;

/// Refuses to replace what a destination holds with files of these names, unless that loses nothing but a
/// checkpoint. Returns the files that must stay.
pub type MayReplace = fn(&Destination, &[&Path]) -> Result<Vec<PathBuf>>;

/// The folder that an output becomes.
#[derive(Debug)]
pub struct Destination {
    /// As the user spelled it.
    given: PathBuf,
    /// Absolute and without links.
    path: PathBuf,
    /// `None` if nothing may be replaced.
    pub(super) may_replace: Option<MayReplace>,
    /// The folder exists and cannot be renamed over, so the output is built inside it.
    pub(super) is_fixed: bool,
    /// Those who can read the source.
    pub(super) readers: Readers,
}

impl Destination {
    /// Refuses a destination that overlaps the source, or holds one of the `other_inputs`.
    pub fn new<'a>(
        source: &'a StateDict,
        other_inputs: impl IntoIterator<Item = &'a Path>,
        given: &Path,
        may_replace: Option<MayReplace>,
    ) -> Result<Self> {
        let path = resolve(given).at(given)?;
        let real = |path: &Path| fs::canonicalize(path).at(path);
        let holds = |input: &Path| {
            let is_inside = |place| real(place).is_ok_and(|place| place.starts_with(&path));
            is_inside(input) || is_inside(files::parent(input))
        };
        let mut own = source.sources.paths().chain([source.path()]);
        if path.starts_with(real(source.path())?) || own.any(holds) {
            let (given, source) = (shown(given), shown(source.path()));
            return Err(Error::options(format!(
                "the destination {given} overlaps the source {source}, which is never changed"
            )));
        }
        if let Some(input) = other_inputs.into_iter().find(|input| holds(input)) {
            let (given, input) = (shown(given), shown(input));
            return Err(Error::options(format!(
                "the destination {given} holds the input {input}, which is never changed"
            )));
        }
        let data = source
            .sources
            .paths()
            .flat_map(|file| [file, files::parent(file)]);
        Ok(Self {
            readers: Readers::Everyone.of(data.chain([source.path()])),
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

    /// Refuses to write the files `names` here if the place is taken or cannot be written. Returns the files
    /// that must stay.
    pub(super) fn check(&self, names: &[&Path]) -> Result<Vec<PathBuf>> {
        let is_taken = match disk::look(|| fs::symlink_metadata(&self.path)) {
            Ok(found) => !found.is_dir() || !self.contents().at(&self.given)?.is_empty(),
            Err(_) => false,
        };
        let mut kept = Vec::new();
        if is_taken {
            kept = self.may_replace.ok_or_else(|| Error::exists(&self.given))?(self, names)?;
            check_writable(&self.path).at(&self.given)?;
        }
        let mut ancestors = self.workplace().ancestors();
        let nearest = ancestors.find(|folder| folder.symlink_metadata().is_ok());
        nearest.map_or(Ok(()), |folder| check_writable(folder).at(folder))?;
        Ok(kept)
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
    pub(super) fn workplace(&self) -> &Path {
        if self.is_fixed {
            &self.path
        } else {
            files::parent(&self.path)
        }
    }

    /// Makes the workplace, and frees the space that killed runs took there, except in the pool `own`.
    pub(super) fn prepare(&self, own: Option<&Path>) -> Result<()> {
        fs::create_dir_all(self.workplace()).at(self.workplace())?;
        for folder in self.hidden_folders(PARTIAL) {
            holder::remove_if_abandoned(&folder);
        }
        for folder in self.hidden_folders(POOL) {
            if own != Some(&folder) && pool::is_idle(&folder) {
                pool::remove(&folder, is_at_work);
            }
        }
        Ok(())
    }

    /// Removes what killed launches left, once there is an output for which nobody will go on from there.
    pub(super) fn remove_other_pools(&self) {
        for folder in self.hidden_folders(POOL) {
            pool::remove(&folder, is_at_work);
        }
    }

    pub(super) fn new_holder(&self) -> Result<Holder> {
        Holder::new(self.workplace(), &self.hidden_prefix(PARTIAL)).at(&self.path)
    }

    pub(super) fn hidden_folder(&self, name: &str) -> PathBuf {
        self.workplace().join(self.hidden_prefix(name))
    }

    /// How the names of this destination's hidden folders of one kind start.
    fn hidden_prefix(&self, kind: &str) -> String {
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

    fn hidden_folders(&self, kind: &str) -> Vec<PathBuf> {
        let prefix = self.hidden_prefix(kind);
        let mut folders = disk::entries(self.workplace());
        folders.retain(|path| files::name_of(path).starts_with(&prefix) && !path.is_symlink());
        folders
    }
}

fn is_at_work(holder: &Path) -> bool {
    disk::is_locked(holder) == Some(true)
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
