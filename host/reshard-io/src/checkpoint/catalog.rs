//! Collects the pieces that a format's reader finds, and turns them into whole tensors.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use shardwright_reshard_math::{Region, Shape, Window};

use super::coverage::{self, Flaw};
use super::{Checkpoint, Geometry, Piece, Sources, Tensor};
use crate::error::{Error, Result};
use crate::{Dtype, Format, TensorInfo};

/// Far above any model, and low enough to refuse before memory runs out.
pub(crate) const MAX_TENSORS: usize = 4_000_000;

/// What a file says about the shape of the whole tensor.
#[derive(Clone, Copy)]
pub(crate) enum Extent {
    Exactly(Shape),
    AtLeast(Shape),
}

pub(crate) struct Catalog {
    path: PathBuf,
    pub sources: Sources,
    pub notes: Vec<String>,
    /// A file that should be there and is not. It is reported with a tensor that suffers from it.
    pub missing: Option<String>,
    /// A file that may rightly be absent, to be named if a tensor has a hole.
    pub suspect: Option<String>,
    /// Why a file could not be read. It too is reported with a tensor that suffers from it.
    pub unreadable: Option<Error>,
    numbers: HashMap<Arc<str>, u32>,
    tensors: Vec<Tensor>,
    geometries: HashMap<Geometry, u32>,
}

impl Catalog {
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
            geometries: HashMap::new(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Records that the file at `path` knows this tensor, and returns the tensor's number.
    pub fn declare(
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
            self.tensors.push(Tensor {
                info,
                pieces: Vec::new(),
                tiles: 0,
                tallest: 0,
            });
            return Ok(self.tensors.len() as u32 - 1);
        };
        let tensor = &mut self.tensors[number as usize];
        let known = tensor.info.shape;
        let can_grow = matches!(extent, Extent::AtLeast(_)) && known.len() == shape.len();
        if tensor.info.dtype != dtype || (known != shape && !can_grow) {
            let other = tensor
                .pieces
                .first()
                .map_or("another file".into(), |piece| {
                    self.sources.label(piece.file)
                });
            let problem = format!(
                "tensor {name:?} is {dtype} {shape:?} here, but {} {known:?} in {other}",
                tensor.info.dtype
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
            tensor.info =
                TensorInfo::with_shape(tensor.info.name.clone(), dtype, larger).map_err(in_file)?;
        }
        Ok(number)
    }

    /// Adds a box of a declared tensor, whose array starts at `offset` in `file`.
    pub fn place(&mut self, tensor: u32, file: u32, offset: u64, geometry: Geometry) -> Result<()> {
        let tensor = &mut self.tensors[tensor as usize];
        Window::new(tensor.info.shape, geometry.region).map_err(|error| {
            Error::invalid(
                self.sources.path(file),
                Error::tensor(tensor.info.name(), error),
            )
        })?;
        if !geometry.region.is_empty() {
            let next = self.geometries.len() as u32;
            let geometry = *self.geometries.entry(geometry).or_insert(next);
            tensor.pieces.push(Piece {
                file,
                geometry,
                offset,
            });
        }
        Ok(())
    }

    /// Adds a tensor that `file` holds whole.
    pub fn place_whole(&mut self, file: u32, info: &TensorInfo, offset: u64) -> Result<()> {
        let path = self.sources.path(file).to_owned();
        let tensor = self.declare(&path, &info.name, info.dtype, Extent::Exactly(info.shape))?;
        self.place(
            tensor,
            file,
            offset,
            Geometry::plain(Region::whole(info.shape)),
        )
    }

    pub fn finish(self, format: Format) -> Result<Checkpoint> {
        let Self {
            path,
            sources,
            notes,
            missing,
            suspect,
            unreadable,
            numbers,
            mut tensors,
            geometries,
        } = self;
        drop(numbers);
        let mut geometries: Vec<_> = geometries.into_iter().collect();
        geometries.sort_unstable_by_key(|(_, number)| *number);
        let geometries: Vec<_> = geometries
            .into_iter()
            .map(|(geometry, _)| geometry)
            .collect();
        let region = |piece: &Piece| &geometries[piece.geometry as usize].region;

        tensors.sort_unstable_by(|a, b| a.info.name.cmp(&b.info.name));
        let mut holes = Vec::new();
        for tensor in &mut tensors {
            tensor.arrange(region);
            let (name, tiles) = (tensor.info.name(), &tensor.pieces[..tensor.tiles]);
            match coverage::flaw(
                &tensor.info.shape,
                &tiles.iter().map(region).collect::<Vec<_>>(),
            ) {
                Some(Flaw::Hole(hole)) => holes.push((tensor.info.name.clone(), hole)),
                Some(Flaw::Overlap(a, b)) => {
                    let [a, b] = [a, b].map(|at| {
                        format!(
                            "{:?} in {}",
                            region(&tiles[at]),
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
        Ok(Checkpoint {
            path,
            config: None,
            format,
            notes,
            sources,
            geometries,
            tensors,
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

impl Tensor {
    /// Sorts the pieces, and moves all but the first of each region to the end.
    fn arrange<'a>(&mut self, region: impl Fn(&Piece) -> &'a Region) {
        self.pieces.sort_by(|a, b| region(a).cmp(region(b)));
        let mut copies = Vec::new();
        self.pieces.dedup_by(|copy, first| {
            let is_copy = region(copy) == region(first);
            copies.extend(is_copy.then_some(*copy));
            is_copy
        });
        self.tiles = self.pieces.len();
        self.tallest = self
            .pieces
            .iter()
            .filter_map(|piece| region(piece).size().first().copied())
            .max()
            .unwrap_or(1);
        self.pieces.append(&mut copies);
    }
}
