//! Collects the pieces that a format's reader finds, and turns them into whole tensors.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use shardwright_reshard_math::{Dims, Region, Window};

use super::coverage::Flaw;
use super::entries::TrainerState;
use super::{Sources, StateDict, Tensor};
use crate::error::{Context, Error, Result, invalid_tensor};
use crate::view::{Piece, View};
use crate::{Dtype, TensorInfo};

/// Far above any model, and low enough to refuse before memory runs out.
pub(crate) const MAX_TENSORS: usize = 4_000_000;

/// What a file says about the shape of the whole tensor.
#[derive(Clone, Copy)]
pub(crate) enum Extent {
    Exactly(Dims),
    AtLeast(Dims),
}

/// The pieces that readers have found so far.
#[derive(Default)]
pub struct Catalog {
    path: PathBuf,
    /// The files that they lie in.
    pub sources: Sources,
    /// Warnings for the user.
    pub notes: Vec<String>,
    /// A file that should be there and is not. It is reported with a tensor that suffers from it.
    pub missing: Option<String>,
    /// A file that may rightly be absent, to be named if a tensor has a hole.
    pub suspect: Option<String>,
    /// Why a file could not be read. It too is reported with a tensor that suffers from it.
    pub unreadable: Option<Error>,
    /// The values that are not tensors.
    pub state: TrainerState,
    numbers: HashMap<Arc<str>, u32>,
    tensors: Vec<Tensor>,
    /// Pieces share these, since most layers are alike.
    dims: HashSet<Arc<[u64]>>,
}

impl Catalog {
    /// An empty one, for the checkpoint at `path`.
    pub fn new(path: &Path) -> Self {
        Self {
            path: path.into(),
            ..Self::default()
        }
    }

    /// The path that is being opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Records that the file at `path` knows this tensor, and returns the tensor's number.
    pub(crate) fn declare(
        &mut self,
        path: &Path,
        name: &Arc<str>,
        dtype: Dtype,
        extent: Extent,
    ) -> Result<u32> {
        let (Extent::Exactly(shape) | Extent::AtLeast(shape)) = extent;
        let Some(&number) = self.numbers.get(name) else {
            if self.tensors.len() == MAX_TENSORS {
                let problem = format!("a checkpoint may have at most {MAX_TENSORS} tensors");
                return Err(Error::invalid(path, problem));
            }
            let info = TensorInfo::with_shape(name.clone(), dtype, shape).in_file(path)?;
            self.numbers.insert(name.clone(), self.tensors.len() as u32);
            self.tensors.push(Tensor::without_pieces(info));
            return Ok(self.tensors.len() as u32 - 1);
        };
        let Tensor { info, pieces, .. } = &mut self.tensors[number as usize];
        let (known_type, known) = (info.dtype(), info.dims());
        let can_grow = matches!(extent, Extent::AtLeast(_)) && known.len() == shape.len();
        if known_type != dtype || (known != shape && !can_grow) {
            let other = pieces.first().map(|piece| self.sources.label(piece.file));
            let other = other.as_deref().unwrap_or("another file");
            let problem = format!(
                "tensor {name:?} is {dtype} {shape:?} here, but {known_type} {known:?} in {other}"
            );
            return Err(Error::invalid(path, problem));
        }
        if known != shape {
            let larger = Vec::from_iter(known.iter().zip(shape.iter()).map(|(a, b)| *a.max(b)));
            let larger = Dims::new(&larger).in_tensor(name).in_file(path)?;
            *info =
                TensorInfo::with_shape(info.shared_name().clone(), dtype, larger).in_file(path)?;
        }
        Ok(number)
    }

    /// A declared tensor, by its number.
    pub(crate) fn info(&self, tensor: u32) -> &TensorInfo {
        &self.tensors[tensor as usize].info
    }

    /// Adds a piece of a declared tensor.
    pub(crate) fn place(&mut self, tensor: u32, mut piece: Piece) -> Result<()> {
        let Tensor { info, pieces, .. } = &mut self.tensors[tensor as usize];
        let region = piece.region();
        if let Err(error) = Window::new(info.dims(), region) {
            let path = self.sources.path(piece.file);
            return Err(invalid_tensor(path, info.name(), error));
        }
        if !region.is_empty() {
            if let Some(known) = self.dims.get(&piece.dims) {
                piece.dims = known.clone();
            } else {
                self.dims.insert(piece.dims.clone());
            }
            pieces.push(piece);
        }
        Ok(())
    }

    /// Adds what the file at `path` holds of a tensor.
    pub fn add(&mut self, path: &Path, name: &str, view: View) -> Result<()> {
        let tensor = self.declare(path, &name.into(), view.dtype, Extent::Exactly(view.shape))?;
        let mut pieces = view.pieces.into_iter();
        pieces.try_for_each(|piece| self.place(tensor, piece))
    }

    /// Whether some file has this tensor.
    pub fn has(&self, name: &str) -> bool {
        self.numbers.contains_key(name)
    }

    /// Adds a tensor that `file` holds whole.
    pub fn place_whole(&mut self, file: u32, info: &TensorInfo, offset: u64) -> Result<()> {
        let path = self.sources.path(file).to_owned();
        let extent = Extent::Exactly(info.dims());
        let tensor = self.declare(&path, info.shared_name(), info.dtype(), extent)?;
        let region = Region::whole(info.dims());
        self.place(tensor, Piece::of_array(file, info, offset, &region))
    }

    /// Checks that the pieces tile every tensor. The notes are not kept.
    pub fn finish(self) -> Result<StateDict> {
        // Freed first, since sorting the pieces takes memory of its own.
        drop((self.numbers, self.dims));
        let path = self.path;
        let mut tensors = self.tensors;
        tensors.sort_unstable_by(|a, b| a.info.name().cmp(b.info.name()));
        let mut holes = Vec::new();
        for tensor in &mut tensors {
            match tensor.arrange() {
                Some(Flaw::Hole(hole)) => holes.push((tensor.info.shared_name().clone(), hole)),
                Some(Flaw::Overlap(a, b)) => {
                    let name = tensor.info.name();
                    let [a, b] = [&tensor.pieces[a], &tensor.pieces[b]].map(|piece| {
                        format!("{:?} in {}", piece.region(), self.sources.label(piece.file))
                    });
                    let problem = format!("shards of tensor {name:?} overlap: {a} and {b}");
                    return Err(Error::invalid(&path, problem));
                }
                None => {}
            }
        }
        match (self.unreadable, holes.first(), self.missing) {
            (Some(error), Some((tensor, _)), _) => return Err(error.while_seeking(tensor)),
            (Some(error), None, _) => return Err(error),
            (None, Some(_), missing) => {
                let problem = describe_holes(missing.or(self.suspect), &holes);
                return Err(Error::incomplete(&path, problem));
            }
            (None, None, Some(file)) => {
                return Err(Error::incomplete(&path, format!("{file} is missing")));
            }
            (None, None, None) => {}
        }
        let mut sizes = tensors.iter().map(|tensor| tensor.info.bytes());
        if sizes.try_fold(0, u64::checked_add).is_none() {
            let problem = "its tensors add up to more than 2^64 bytes";
            return Err(Error::invalid(&path, problem));
        }
        Ok(StateDict {
            path,
            sources: Arc::new(self.sources),
            tensors,
            state: self.state,
        })
    }
}

fn describe_holes(lost_file: Option<String>, holes: &[(Arc<str>, String)]) -> String {
    const SHOWN: usize = 5;
    let cause = lost_file.map_or(String::new(), |file| format!("{file} is missing, and "));
    let shown = holes.iter().take(SHOWN);
    let mut listed = Vec::from_iter(shown.map(|(name, hole)| format!("{hole} of tensor {name:?}")));
    if holes.len() > SHOWN {
        listed.push(format!("parts of {} more", holes.len() - SHOWN));
    }
    format!("{cause}no file holds {}", listed.join("; "))
}
