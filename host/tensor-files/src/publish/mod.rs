//! An output folder, whatever the format of its files: written by one process or by several, it
//! appears whole or not at all.
//!
//! A format lists its files in an [`Output`]. [`Destination`] says whether the folder may be
//! written and puts it in place, `staging` fills it from one process, and `shared` from several.

mod access;
mod attempt;
mod claims;
mod destination;
mod shared;
mod staging;

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

pub use destination::{Destination, MayReplace};
pub use shared::Processes;

use crate::error::{At, Result};
use crate::state_dict::Buffers;
use crate::{StateDict, files, parallel};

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
}

/// A new, empty file of the output.
pub struct Target {
    /// The open file.
    pub file: File,
    /// Where it will end up, for messages.
    pub path: PathBuf,
}

impl Target {
    pub(crate) fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        self.file.write_all_at(bytes, offset).at(&self.path)
    }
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
    large: Vec<(String, Start<'a>)>,
    small: Vec<(String, WriteWhole<'a>)>,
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
        }
    }

    /// Adds a file of tensors. `start` may write a header, and returns what writes the rest.
    pub fn add_large<W: FileWriter + 'a>(
        &mut self,
        name: &str,
        start: impl Fn(&Target) -> Result<W> + 'a,
    ) {
        let boxed: Start<'a> = Box::new(move |target| Ok(Box::new(start(target)?)));
        self.large.push((name.into(), boxed));
    }

    /// Adds a file that one process writes, after all the large ones. Where the files must appear
    /// one by one they do so in the order of these calls, so add last what marks a checkpoint as
    /// complete.
    pub fn add_small(&mut self, name: &str, write: impl Fn(&Target) -> Result<()> + 'a) {
        self.small.push((name.into(), Box::new(write)));
    }

    /// Adds a small file that is a copy of `original`.
    pub fn add_copy(&mut self, name: &str, original: &'a Path) {
        self.add_small(name, move |target| {
            let (mut original, _) = files::open(original)?;
            io::copy(&mut original, &mut &target.file).at(&target.path)?;
            Ok(())
        });
    }

    /// Adds a small file with this text.
    pub fn add_text(&mut self, name: &str, text: &'a str) {
        self.add_small(name, move |target| target.write_at(text.as_bytes(), 0));
    }

    /// Refuses a destination that is taken or cannot be written. It writes nothing.
    pub fn check(&self, processes: Option<Processes>) -> Result<()> {
        match (self.destination.check(&self.names()), processes) {
            (Err(_), Some(processes)) if shared::is_published_by_peers(self, processes) => Ok(()),
            (checked, _) => checked,
        }
    }

    /// Writes every file, alone or with other processes, and puts the folder in place.
    pub fn write(&self, processes: Option<Processes>, progress: Progress) -> Result<Contribution> {
        let written = match processes {
            Some(processes) => shared::write(self, processes, progress),
            None => staging::write(self, progress),
        };
        // A source that is being overwritten also shows as short reads and copies that disagree.
        written.or_else(|error| self.source.sources.check_unchanged().and(Err(error)))
    }

    fn names(&self) -> Vec<&str> {
        let large = self.large.iter().map(|(name, _)| name.as_str());
        let small = self.small.iter().map(|(name, _)| name.as_str());
        large.chain(small).collect()
    }

    fn create(&self, folder: &Path, name: &str) -> Result<Target> {
        let path = self.destination.path().join(name);
        create_folders_of(folder, name).at(&path)?;
        let file = File::create_new(folder.join(name)).at(&path)?;
        Ok(Target { file, path })
    }

    /// Writes these large files side by side into `folder`, and flushes them to disk.
    fn write_large(&self, files: Range<usize>, folder: &Path, progress: Progress) -> Result<()> {
        let mut started = Vec::new();
        for (name, start) in &self.large[files] {
            let target = self.create(folder, name)?;
            started.push((start(&target)?, target));
        }
        let jobs: Vec<_> = started.iter().map(|(writer, _)| writer.jobs()).collect();
        parallel::drain(&jobs, |file, job, buffers| {
            let (writer, target) = &started[file];
            writer.run(target, job, buffers).map(progress)
        })?;
        started.iter().try_for_each(|(writer, target)| {
            writer.finish(target)?;
            target.file.sync_all().at(&target.path)
        })
    }

    /// Adds the small files to a folder that has all the large ones. All reading is then over, so
    /// this is the moment to check that the source has stayed as it was.
    fn complete(&self, folder: &Path) -> Result<()> {
        for (name, write) in &self.small {
            let target = self.create(folder, name)?;
            write(&target)?;
            target.file.sync_all().at(&target.path)?;
        }
        let paths = self.names().into_iter().map(Path::new);
        for inner in BTreeSet::from_iter(paths.flat_map(|path| path.ancestors().skip(1))) {
            files::sync_folder(&folder.join(inner));
        }
        self.source.sources.check_unchanged()
    }
}

/// Creates the folders that the file `name` lies in below `root`, but never `root` itself, which
/// another process may just have moved away.
fn create_folders_of(root: &Path, name: &str) -> io::Result<()> {
    let mut folder = root.to_owned();
    for part in Path::new(name).parent().into_iter().flatten() {
        folder.push(part);
        match fs::create_dir(&folder) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
