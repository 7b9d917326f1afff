//! An output folder, whatever the format of its files: written by one process or by several, it
//! appears whole or not at all.
//!
//! A format lists its files in an [`Output`]. A process builds them in a `holder` of its own, and
//! [`Destination`] says whether that may be put in place, and puts it there. `shared` deals the work out to several.

mod access;
mod destination;
mod disk;
mod holder;
#[cfg(test)]
mod interleavings;
mod placing;
mod pool;
mod shared;
mod target;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

pub use destination::{Destination, MayReplace};
pub use shared::Processes;
pub use target::Target;

use crate::error::{At, Result};
use crate::state_dict::Buffers;
use crate::{StateDict, parallel};
use holder::Holder;

/// One file of tensors in the output.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct OutputFile {
    /// Its name in the output folder.
    pub name: String,
    /// Its rank, unless the output is a whole checkpoint.
    pub rank: Option<u32>,
    /// How many tensors it holds, whole or in part.
    pub tensors: u64,
    /// The bytes of their data, with padding.
    pub bytes: u64,
    /// How many boxes are copied into it from the source's pieces.
    pub transfers: u64,
}

impl OutputFile {
    /// One that holds nothing yet.
    pub fn named(name: String, rank: Option<u32>) -> Self {
        Self {
            name,
            rank,
            ..Self::default()
        }
    }
}

/// What one process did towards an output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Contribution {
    /// How many of the tensor files it wrote.
    pub files: usize,
    /// Whether it put the finished folder in place. One process does, and it should be the one
    /// that reports the result.
    pub published: bool,
    /// Whether the output was in place before it began. No other process may be left to report the result.
    pub came_late: bool,
}

/// Fills one large file in independent jobs, which threads run in any order.
pub trait FileWriter: Sync {
    /// How many jobs there are.
    fn jobs(&self) -> usize;

    /// Returns the bytes of tensor data written.
    fn run(&self, target: &Target, job: usize, buffers: &mut Buffers) -> Result<u64>;

    /// Runs after the last job, for what depends on the data, such as checksums.
    fn finish(&self, _target: &Target) -> Result<()> {
        Ok(())
    }
}

type Start<'a> = Box<dyn Fn(&Target) -> Result<Box<dyn FileWriter + 'a>> + 'a>;
type WriteWhole<'a> = Box<dyn Fn(&Target) -> Result<()> + 'a>;
type Progress<'a> = &'a (dyn Fn(u64) + Sync);

/// The files of an output, each with the function that writes it. Names are relative to the
/// destination, and may have folders in them.
///
/// Any process may write any file, so a file's bytes must follow from the source and the settings
/// alone, and never from the writing of another file.
pub struct Output<'a> {
    source: &'a StateDict,
    destination: &'a Destination,
    /// Everything besides the source that decides the bytes. Processes work together only if
    /// theirs are equal.
    settings: &'a str,
    large: Vec<(PathBuf, Start<'a>)>,
    small: Vec<(PathBuf, WriteWhole<'a>)>,
    /// The small files that are copies, with their originals.
    copies: Vec<(&'a Path, &'a Path)>,
}

impl<'a> Output<'a> {
    /// One without files. `settings` is all besides the source that decides the bytes.
    pub fn new(source: &'a StateDict, destination: &'a Destination, settings: &'a str) -> Self {
        Self {
            source,
            destination,
            settings,
            large: Vec::new(),
            small: Vec::new(),
            copies: Vec::new(),
        }
    }

    /// Adds a file of tensors. `start` may write a header, and returns what writes the rest.
    pub fn add_large<W: FileWriter + 'a>(
        &mut self,
        name: impl Into<PathBuf>,
        start: impl Fn(&Target) -> Result<W> + 'a,
    ) {
        let boxed: Start<'a> = Box::new(move |target| Ok(Box::new(start(target)?)));
        self.large.push((name.into(), boxed));
    }

    /// Adds a file that one process writes, after all the large ones. Where the files must appear
    /// one by one they do so in the order of these calls, so add last what marks a checkpoint as
    /// complete.
    pub fn add_small(
        &mut self,
        name: impl Into<PathBuf>,
        write: impl Fn(&Target) -> Result<()> + 'a,
    ) {
        self.small.push((name.into(), Box::new(write)));
    }

    /// Adds a copy of `original`, which nobody may read who cannot read that.
    pub fn add_copy(&mut self, name: &'a Path, original: &'a Path) {
        let sources = &self.source.sources;
        self.add_small(name, move |target| target.copy_whole(original, sources));
        self.copies.push((name, original));
    }

    /// Adds a small file with this text.
    pub fn add_text(&mut self, name: &str, text: &'a str) {
        self.add_small(name, move |target| target.write_at(text.as_bytes(), 0));
    }

    /// Refuses a destination that is taken or cannot be written. It writes nothing.
    pub fn check(&self, processes: Option<Processes>) -> Result<()> {
        match self.destination.check(&self.names()) {
            Err(_) if processes.is_some() && shared::may_be_published(self) => Ok(()),
            checked => checked.map(drop),
        }
    }

    /// Writes every file, alone or with other processes, and puts the folder in place.
    pub fn write(&self, processes: Option<Processes>, progress: Progress) -> Result<Contribution> {
        let written = match processes {
            Some(processes) => shared::write(self, processes, progress),
            None => self.write_alone(progress),
        };
        // A source that is being overwritten also shows as short reads and copies that disagree.
        written.or_else(|error| self.source.sources.check_unchanged().and(Err(error)))
    }

    /// The names of its files, the large ones first.
    pub fn names(&self) -> Vec<&Path> {
        let large = self.large.iter().map(|(name, _)| name.as_path());
        let small = self.small.iter().map(|(name, _)| name.as_path());
        large.chain(small).collect()
    }

    fn write_alone(&self, progress: Progress) -> Result<Contribution> {
        self.source.verify_replicas()?;
        self.destination.prepare(None)?;
        let holder = self.destination.new_holder()?;
        self.finish(&Vec::from_iter(0..self.large.len()), &holder, progress)?;
        self.destination.remove_other_pools();
        Ok(Contribution {
            files: self.large.len(),
            published: true,
            came_late: false,
        })
    }

    fn create(&self, folder: &Path, name: &Path) -> Result<Target> {
        let path = self.destination.path().join(name);
        create_folders_of(folder, name).at(&path)?;
        let file = disk::create_file(&folder.join(name)).at(&path)?;
        Ok(Target::new(file, path))
    }

    fn write_large(&self, files: &[usize], folder: &Path, progress: Progress) -> Result<()> {
        self.fill_large(files, |name| self.create(folder, name), progress)
    }

    /// Fills these large files, a few side by side.
    fn fill_large(
        &self,
        files: &[usize],
        open: impl Fn(&Path) -> Result<Target>,
        progress: Progress,
    ) -> Result<()> {
        for wave in files.chunks(parallel::threads()) {
            let mut started = Vec::new();
            for (name, start) in wave.iter().map(|&file| &self.large[file]) {
                let target = open(name)?;
                started.push((start(&target)?, target));
            }
            let jobs: Vec<_> = started.iter().map(|(writer, _)| writer.jobs()).collect();
            parallel::drain(&jobs, |file, job, buffers| {
                let (writer, target) = &started[file];
                writer.run(target, job, buffers).map(progress)
            })?;
            for (writer, target) in started {
                writer.finish(&target)?;
                target.close()?;
            }
        }
        Ok(())
    }

    fn fill_small(&self, open: impl Fn(&Path) -> Result<Target>) -> Result<()> {
        self.small.iter().try_for_each(|(name, write)| {
            let target = open(name)?;
            write(&target)?;
            target.close()
        })
    }

    /// Adds the large files that the holder still `lacks` and all the small ones, and publishes it.
    fn finish(&self, lacks: &[usize], holder: &Holder, progress: Progress) -> Result<()> {
        let (folder, names) = (holder.output(), self.names());
        self.write_large(lacks, &folder, progress)?;
        self.fill_small(|name| self.create(&folder, name))?;
        for inner in BTreeSet::from_iter(names.iter().flat_map(|name| name.ancestors().skip(1))) {
            disk::sync_folder(&folder.join(inner));
        }
        self.source.sources.check_all_that_was_read()?;
        self.destination.publish(holder, &names, &self.copies)
    }

    /// Whether the destination has every byte that would be written.
    fn is_in_place(&self) -> bool {
        let open = |name: &Path| {
            let path = self.destination.path().join(name);
            Ok(Target::to_compare(File::open(&path).at(&path)?, path))
        };
        let all = Vec::from_iter(0..self.large.len());
        let compared = self
            .fill_small(open)
            .and_then(|()| self.fill_large(&all, open, &|_| {}));
        compared
            .and_then(|()| self.source.verify_part(0, 1))
            .is_ok()
    }
}

/// Creates the folders that the file `name` lies in below `root`, but never `root` itself, which
/// another process may just have moved away.
fn create_folders_of(root: &Path, name: &Path) -> io::Result<()> {
    let mut folder = root.to_owned();
    for part in name.parent().into_iter().flatten() {
        folder.push(part);
        match fs::create_dir(&folder) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
