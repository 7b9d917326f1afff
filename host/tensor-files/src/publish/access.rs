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

/// Which users besides the owner may read something.
#[derive(Clone, Copy, Debug)]
pub(super) enum Readers {
    Everyone,
    Group(u32),
    Nobody,
}

impl Readers {
    /// Those among them who can also read all of `paths`.
    pub fn of<'a>(self, paths: impl IntoIterator<Item = &'a Path>) -> Self {
        let found = paths.into_iter().filter_map(|path| path.metadata().ok());
        found.fold(self, |readers, found| {
            let needed = if found.is_dir() { SEARCH } else { READ };
            let may = |class: u32| found.mode() & class & needed != 0;
            match readers {
                _ if !may(GROUP) => Self::Nobody,
                _ if may(OTHERS) => readers,
                Self::Everyone => Self::Group(found.gid()),
                Self::Group(group) if group == found.gid() => readers,
                _ => Self::Nobody,
            }
        })
    }
}

/// Closes a new file or folder to all but `readers`. If `home` hands its group down to what is made in it,
/// this gets that group too.
pub(super) fn restrict(
    path: &Path,
    readers: Readers,
    home: Option<&fs::Metadata>,
) -> io::Result<()> {
    let own = path.metadata()?;
    let handed_down = home
        .filter(|home| home.mode() & SETGID != 0)
        .map(MetadataExt::gid);
    let give = |group| {
        if own.gid() == group {
            Ok(())
        } else {
            chown(path, None, Some(group))
        }
    };
    handed_down.map(give).transpose()?;
    let allowed = match readers {
        Readers::Everyone => OWNER | GROUP | OTHERS,
        // The group's bits would otherwise open it to another group.
        Readers::Group(group)
            if handed_down.map_or_else(|| give(group).is_ok(), |given| given == group) =>
        {
            OWNER | GROUP
        }
        _ => OWNER,
    };
    let hands_down = handed_down.is_some() && own.is_dir();
    set_mode(
        path,
        own.mode() & (allowed | SETGID) | if hands_down { SETGID } else { 0 },
    )
}

/// Lets those who can read a copy run it, if its original is a program.
pub(super) fn keep_runnable(copy: &Path, original: &Path) -> io::Result<()> {
    let mode = copy.metadata()?.mode();
    let runners = original.metadata()?.mode() & SEARCH & (mode & READ) >> 2;
    set_mode(copy, mode | runners)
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
