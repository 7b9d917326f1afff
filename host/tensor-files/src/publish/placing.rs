//! How a finished output gets to its destination.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use super::holder::Holder;
use super::{Destination, access, create_folders_of, disk};
use crate::error::{At, Error, Result, shown};

/// The hidden folder from which files move into a destination that must stay. Only one run can have it.
const TURN: &str = "moving";
/// How long a run waits for another to move its files in.
const TURN_PATIENCE: Duration = Duration::from_secs(if cfg!(test) { 0 } else { 10 });

impl Destination {
    /// Puts the holder's output in place. It has the files `names`, of which some are `copies` of other files.
    pub(super) fn publish(
        &self,
        holder: &Holder,
        names: &[&Path],
        copies: &[(&Path, &Path)],
    ) -> Result<()> {
        let placed = if self.is_fixed {
            self.fill(holder, names, copies)
        } else {
            self.complete(&holder.output(), names, copies)
                .and_then(|()| self.swap(holder))
        };
        disk::sync_folder(self.workplace());
        let replaced = holder.replaced();
        match placed {
            Ok(()) => holder.discard_replaced(),
            Err(error) if disk::remove_empty_folder(&replaced).is_err() && replaced.exists() => {
                let problem = format!(
                    "what it held is now in {}, after this error: {error}",
                    shown(&replaced)
                );
                return Err(Error::invalid(self.given(), problem));
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// Gives `output` its permissions, and the destination's files that must stay.
    fn complete(&self, output: &Path, names: &[&Path], copies: &[(&Path, &Path)]) -> Result<()> {
        // The folder may have gained files while the output was being written.
        let kept = self.check(names)?;
        self.set_access(output, names, copies, &kept)
            .at(self.given())?;
        for name in &kept {
            let (old, new) = (self.path().join(name), output.join(name));
            create_folders_of(output, name).at(&old)?;
            let linked = fs::hard_link(&old, &new);
            linked
                .or_else(|_| fs::copy(&old, &new).map(drop))
                .at(&old)?;
        }
        let folders = kept.iter().flat_map(|name| name.ancestors().skip(1));
        let own = (!self.is_fixed).then_some(Path::new(""));
        let folders =
            BTreeSet::from_iter(folders.filter(|name| name.parent().is_some()).chain(own));
        for name in folders.into_iter().rev() {
            if let Ok(before) = self.path().join(name).metadata() {
                access::imitate(&output.join(name), &before).at(self.given())?;
            }
        }
        Ok(())
    }

    /// All that is new is closed to those who cannot read its source, or the files that it replaces.
    fn set_access(
        &self,
        output: &Path,
        names: &[&Path],
        copies: &[(&Path, &Path)],
        kept: &[PathBuf],
    ) -> io::Result<()> {
        let before = self.path().metadata().ok();
        let mut old = Vec::from_iter(before.iter().flat_map(|_| self.contents()).flatten());
        old.retain(|name| !kept.iter().any(|kept| kept.starts_with(name)));
        let old = Vec::from_iter(old.iter().map(|name| self.path().join(name)));
        let readers = self.readers.of(old.iter().map(PathBuf::as_path));
        for entry in HashSet::<&Path>::from_iter(names.iter().flat_map(|name| name.ancestors())) {
            access::restrict(&output.join(entry), readers, before.as_ref())?;
        }
        for (name, original) in copies {
            let copy = output.join(name);
            let on_the_way = original.ancestors().take(name.iter().count() + 1);
            access::restrict(&copy, readers.of(on_the_way), before.as_ref())?;
            access::keep_runnable(&copy, original)?;
        }
        Ok(())
    }

    fn swap(&self, holder: &Holder) -> Result<()> {
        let (output, path) = (holder.output(), self.path());
        // A rename replaces an empty folder and nothing else.
        match disk::rename(&output, path) {
            Err(error) if disk::is_not_empty(&error) && self.may_replace.is_some() => {
                let in_two_steps = |_| {
                    rename_all(&[
                        (path.into(), holder.replaced()),
                        (output.clone(), path.into()),
                    ])
                };
                disk::exchange(&output, path).or_else(in_two_steps)
            }
            Err(error) if disk::is_not_empty(&error) => return Err(Error::exists(self.given())),
            other => other,
        }
        .at(self.given())
    }

    /// Waits while another run moves its files in.
    pub(super) fn await_turn(&self, patience: Duration) {
        let (turn, started) = (self.hidden_folder(TURN), Instant::now());
        while self.is_fixed && turn.exists() && started.elapsed() < patience {
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// Fills a folder that must stay. Files move one by one, so runs take turns or they would mix theirs.
    fn fill(&self, holder: &Holder, names: &[&Path], copies: &[(&Path, &Path)]) -> Result<()> {
        let turn = self.hidden_folder(TURN);
        disk::create_private_folder(&holder.replaced()).at(self.given())?;
        self.await_turn(TURN_PATIENCE);
        match disk::create_private_folder(&turn) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                let problem = format!(
                    "another run is moving its files in, or was killed at that; if none is at work, look at what \
                    the hidden folders hold, and remove {}",
                    shown(&turn)
                );
                return Err(Error::invalid(self.given(), problem));
            }
            other => other.at(self.given())?,
        }
        // From here on, no other process can take the output away.
        let output = turn.join("output");
        let moved = disk::rename(&holder.output(), &output).at(self.given());
        let moved = moved.and_then(|()| self.complete(&output, names, copies));
        let moved = moved.and_then(|()| {
            self.move_in(&output, &holder.replaced(), names)
                .at(self.given())
        });
        let _ = disk::remove_folder(&turn);
        moved
    }

    /// Moves the old entries out and the new ones in, those of `names` last and in their order.
    fn move_in(&self, output: &Path, replaced: &Path, names: &[&Path]) -> io::Result<()> {
        let old = self.contents()?.into_iter();
        let mut moves =
            Vec::from_iter(old.map(|name| (self.path().join(&name), replaced.join(&name))));
        let mut new = disk::entries(output);
        let tops = names.iter().map(|name| name.iter().next());
        let places: HashMap<_, _> = tops.zip(0..).collect();
        new.sort_by_key(|path| places.get(&path.file_name()).copied());
        for path in new {
            let name = path.file_name().unwrap_or_default();
            moves.push((path.clone(), self.path().join(name)));
        }
        rename_all(&moves)
    }
}

/// Makes every move, or tries to undo those that it made.
fn rename_all(moves: &[(PathBuf, PathBuf)]) -> io::Result<()> {
    for (done, (from, to)) in moves.iter().enumerate() {
        if let Err(error) = disk::rename(from, to) {
            let mut made = moves[..done].iter().rev();
            let _ = made.try_for_each(|(from, to)| disk::rename(to, from));
            return Err(error);
        }
    }
    Ok(())
}
