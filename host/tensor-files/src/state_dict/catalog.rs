//! Collects the pieces that a format's reader finds, and turns them into whole tensors.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use shardwright_reshard_math::{Region, Shape, Window};

use super::coverage::Flaw;
use super::entries::TrainerState;
use super::{Sources, StateDict, Tensor};
use crate::error::{Error, Result};
use crate::view::{Piece, View, row_major};
use crate::{Dtype, TensorInfo};

/// Far above any model, and low enough to refuse before memory runs out.
pub(crate) const MAX_TENSORS: usize = 4_000_000;

/// What a file says about the shape of the whole tensor.
#[derive(Clone, Copy)]
pub(crate) enum Extent {
    Exactly(Shape),
    AtLeast(Shape),
}

/// Where a box of a tensor lies in a row-major array.
pub(crate) struct Geometry {
    pub region: Region,
    pub stored: Window,
}

impl Geometry {
    /// An array that holds exactly `region`.
    pub fn plain(region: Region) -> Self {
        Self {
            region,
            stored: Window::whole(*region.size()),
        }
    }
}

/// The pieces that readers have found so far.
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
            sources: Sources::default(),
            notes: Vec::new(),
            missing: None,
            suspect: None,
            unreadable: None,
            numbers: HashMap::new(),
            tensors: Vec::new(),
            dims: HashSet::new(),
            state: TrainerState::default(),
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
        let in_file = |error| Error::invalid(path, error);
        let Some(&number) = self.numbers.get(name) else {
            if self.tensors.len() == MAX_TENSORS {
                return Err(Error::invalid(
                    path,
                    format!("a checkpoint may have at most {MAX_TENSORS} tensors"),
                ));
            }
            let info = TensorInfo::with_shape(name.clone(), dtype, shape).map_err(in_file)?;
            self.numbers.insert(name.clone(), self.tensors.len() as u32);
            self.tensors.push(Tensor::without_pieces(info));
            return Ok(self.tensors.len() as u32 - 1);
        };
        let tensor = &mut self.tensors[number as usize];
        let known = tensor.info.dims();
        let can_grow = matches!(extent, Extent::AtLeast(_)) && known.len() == shape.len();
        if tensor.info.dtype() != dtype || (known != shape && !can_grow) {
            let other = tensor
                .pieces
                .first()
                .map_or("another file".into(), |piece| {
                    self.sources.label(piece.file)
                });
            let problem = format!(
                "tensor {name:?} is {dtype} {shape:?} here, but {} {known:?} in {other}",
                tensor.info.dtype()
            );
            return Err(Error::invalid(path, problem));
        }
        if known != shape {
            let larger: Vec<u64> = known
                .iter()
                .zip(shape.iter())
                .map(|(a, b)| *a.max(b))
                .collect();
            let larger =
                Shape::new(&larger).map_err(|error| in_file(Error::tensor(name, error)))?;
            tensor.info = TensorInfo::with_shape(tensor.info.shared_name().clone(), dtype, larger)
                .map_err(in_file)?;
        }
        Ok(number)
    }

    /// Adds a box of a declared tensor, whose array starts at `offset` in `file`.
    pub(crate) fn place(
        &mut self,
        tensor: u32,
        file: u32,
        offset: u64,
        geometry: Geometry,
    ) -> Result<()> {
        let Geometry { region, stored } = geometry;
        let strides = row_major(stored.shape());
        let before = stored
            .region()
            .start()
            .iter()
            .zip(strides)
            .map(|(start, stride)| start.saturating_mul(stride));
        let before = if region.is_empty() { 0 } else { before.sum() };
        let piece = Piece::new(
            file,
            self.tensors[tensor as usize].info.dtype(),
            offset,
            &region,
            &strides,
        );
        self.place_piece(tensor, piece.advanced(before))
    }

    pub(crate) fn place_piece(&mut self, tensor: u32, mut piece: Piece) -> Result<()> {
        let (tensor, region) = (&mut self.tensors[tensor as usize], piece.region());
        Window::new(tensor.info.dims(), region).map_err(|error| {
            Error::invalid(
                self.sources.path(piece.file),
                Error::tensor(tensor.info.name(), error),
            )
        })?;
        if !region.is_empty() {
            match self.dims.get(&piece.dims) {
                Some(known) => piece.dims = known.clone(),
                None => drop(self.dims.insert(piece.dims.clone())),
            }
            tensor.pieces.push(piece);
        }
        Ok(())
    }

    /// Adds what the file at `path` holds of a tensor.
    pub fn add(&mut self, path: &Path, name: &str, view: View) -> Result<()> {
        let tensor = self.declare(path, &name.into(), view.dtype, Extent::Exactly(view.shape))?;
        view.pieces
            .into_iter()
            .try_for_each(|piece| self.place_piece(tensor, piece))
    }

    /// Whether some file has this tensor.
    pub fn has(&self, name: &str) -> bool {
        self.numbers.contains_key(name)
    }

    /// Adds a tensor that `file` holds whole.
    pub fn place_whole(&mut self, file: u32, info: &TensorInfo, offset: u64) -> Result<()> {
        let path = self.sources.path(file).to_owned();
        let tensor = self.declare(
            &path,
            &info.shared_name(),
            info.dtype(),
            Extent::Exactly(info.dims()),
        )?;
        self.place(
            tensor,
            file,
            offset,
            Geometry::plain(Region::whole(info.dims())),
        )
    }

    /// Checks that the pieces tile every tensor. The notes are not kept.
    pub fn finish(self) -> Result<StateDict> {
        let Self {
            path,
            sources,
            missing,
            suspect,
            unreadable,
            numbers,
            mut tensors,
            dims,
            state,
            notes: _,
        } = self;
        drop((numbers, dims));
        tensors.sort_unstable_by(|a, b| a.info.shared_name().cmp(&b.info.shared_name()));
        let mut holes = Vec::new();
        for tensor in &mut tensors {
            let flaw = tensor.arrange();
            let (name, tiles) = (tensor.info.name(), &tensor.pieces[..tensor.tiles]);
            match flaw {
                Some(Flaw::Hole(hole)) => holes.push((tensor.info.shared_name().clone(), hole)),
                Some(Flaw::Overlap(a, b)) => {
                    let [a, b] = [a, b].map(|at| {
                        format!(
                            "{:?} in {}",
                            tiles[at].region(),
                            sources.label(tiles[at].file)
                        )
                    });
                    return Err(Error::invalid(
                        &path,
                        format!("shards of tensor {name:?} overlap: {a} and {b}"),
                    ));
                }
                None => {}
            }
        }
        match (unreadable, holes.first(), missing) {
            (Some(error), Some((tensor, _)), _) => return Err(error.while_seeking(tensor)),
            (Some(error), None, _) => return Err(error),
            (None, Some(_), missing) => {
                return Err(Error::incomplete(
                    &path,
                    describe_holes(missing.or(suspect), &holes),
                ));
            }
            (None, None, Some(file)) => {
                return Err(Error::incomplete(&path, format!("{file} is missing")));
            }
            (None, None, None) => {}
        }
        if tensors
            .iter()
            .try_fold(0u64, |total, tensor| total.checked_add(tensor.info.bytes()))
            .is_none()
        {
            return Err(Error::invalid(
                &path,
                "its tensors add up to more than 2^64 bytes",
            ));
        }
        Ok(StateDict {
            path,
            sources: Arc::new(sources),
            tensors,
            state,
        })
    }
}

fn describe_holes(lost_file: Option<String>, holes: &[(Arc<str>, String)]) -> String {
    const SHOWN: usize = 5;
    let cause = lost_file
        .map(|file| format!("{file} is missing, and "))
        .unwrap_or_default();
    let mut listed: Vec<_> = holes
        .iter()
        .take(SHOWN)
        .map(|(name, hole)| format!("{hole} of tensor {name:?}"))
        .collect();
    if holes.len() > SHOWN {
        listed.push(format!("parts of {} more", holes.len() - SHOWN));
    }
    format!("{cause}no file holds {}", listed.join("; "))
}
