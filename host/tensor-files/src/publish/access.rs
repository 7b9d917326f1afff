//! Who may read an output: nobody who could not read its source, or what it replaces.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::Path;

use rustix::process::{getegid, geteuid, getgroups};

const OWNER: u32 = 0o700;
const GROUP: u32 = 0o070;
const OTHERS: u32 = 0o007;
const READ: u32 = 0o444;
const SEARCH: u32 = 0o111;
const SETGID: u32 = 0o2000;
/// All of a mode but the type of file.
const PERMISSIONS: u32 = 0o7777;

/// For the hidden folders that hold unfinished work.
pub(super) fn private() -> Permissions {
    Permissions::from_mode(OWNER)
}

/// The permission bits of the owner, and of those classes of users that can read all of `paths`.
pub(super) fn readers<'a>(paths: impl IntoIterator<Item = &'a Path>) -> u32 {
    let mut allowed = OWNER | GROUP | OTHERS;
    for found in paths.into_iter().filter_map(|path| path.metadata().ok()) {
        let needed = if found.is_dir() { SEARCH } else { READ };
        for class in [GROUP, OTHERS] {
            if found.mode() & class & needed == 0 {
                allowed &= !class;
            }
        }
    }
    allowed
}

/// Takes from a new file or folder the bits that are not `allowed`. If `home` hands its group down
/// to what is made in it, this gets that group too.
pub(super) fn restrict(path: &Path, allowed: u32, home: Option<&fs::Metadata>) -> io::Result<()> {
    let own = path.metadata()?;
    let mut mode = own.mode() & (allowed | SETGID);
    if let Some(home) = home.filter(|home| home.mode() & SETGID != 0) {
        if own.gid() != home.gid() {
            chown(path, None, Some(home.gid()))?;
        }
        if own.is_dir() {
            mode |= SETGID;
        }
    }
    set_mode(path, mode)
}

/// Gives `folder` the owner, group and mode of the one that it will replace.
pub(super) fn imitate(folder: &Path, replaced: &fs::Metadata) -> io::Result<()> {
    let own = folder.metadata()?;
    if (own.uid(), own.gid()) != (replaced.uid(), replaced.gid()) {
        chown(folder, Some(replaced.uid()), Some(replaced.gid()))?;
    }
    set_mode(folder, replaced.mode())
}

/// File systems without modes give every file the same one, and refuse to be told it.
fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    let mode = mode & PERMISSIONS;
    if path.metadata()?.mode() & PERMISSIONS == mode {
        return Ok(());
    }
    fs::set_permissions(path, Permissions::from_mode(mode))
}

/// Whether [`imitate`] can give a new folder all that decides who may use this one.
pub(super) fn can_imitate(path: &Path, folder: &fs::Metadata) -> bool {
    let mut groups = getgroups().into_iter().flatten().chain([getegid()]);
    let is_member = groups.any(|group| group.as_raw() == folder.gid());
    let may_own = geteuid().is_root() || (geteuid().as_raw() == folder.uid() && is_member);
    // An access list is the folder's own, or would be inherited from its parent.
    let has_list = |path: &Path, name| rustix::fs::getxattr(path, name, &mut [0u8; 0]).is_ok();
    may_own
        && !has_list(path, "system.posix_acl_access")
        && !has_list(path, "system.posix_acl_default")
        && !has_list(crate::files::parent(path), "system.posix_acl_default")
}
