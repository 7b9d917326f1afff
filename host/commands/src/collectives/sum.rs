//! `sum`: safetensors files as the leaves of one reduction.

use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Serialize;
use sha2::{Digest, Sha256};
use shardwright_config_io::options;
use shardwright_det_pipeline::{Job, Reduction};
use shardwright_det_runtime::{
    Communicator, DType, Element, ElementType, Partition, Reduce, with_element,
};
use shardwright_reshard_io::{Dtype, TensorFile, TensorFileWriter, TensorInfo};

use crate::request::check_not_input;
use crate::{Caller, Error, Launcher, RankOptions, ReduceOptions, describe_shape, path_keyword};

/// Tensors are reduced in windows of this size, so memory does not grow with them.
const WINDOW_BYTES: u64 = 2 << 20;

options! {
    /// What [`sum`] is asked.
    pub struct SumRequest {
        /// One safetensors file for each leaf, in order; there may be more or fewer than ranks
        #[arg(value_name = "FILE", required = true)]
        pub files: Vec<PathBuf>,
        /// Where the result goes; a file of that name is replaced once the result is whole
        #[serde(deserialize_with = "path_keyword")]
        #[arg(long, value_name = "FILE", required = true)]
        pub output: Option<PathBuf>,
        #[flatten = "..ranks"]
        pub ranks: RankOptions,
        #[flatten = "..reduce"]
        pub reduce: ReduceOptions,
    }
}

/// What [`sum`] answers.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct SumReport {
    /// The hash of the file that was written, in hexadecimal.
    pub sha256: String,
    /// How many tensors it has.
    pub tensors: usize,
    /// How many files were reduced.
    pub leaves: usize,
    /// Where the ranks were, in words.
    #[serde(skip)]
    pub shape: String,
}

/// Reduces safetensors files, with the same bits on any cluster. Only the process of rank 0 gets a report.
///
/// # Errors
/// If the files differ in their tensors, one cannot be read or written, or a rank cannot be started or fails.
pub fn sum<L: Launcher>(
    request: &SumRequest,
    launcher: &L,
    caller: &dyn Caller,
) -> Result<Option<SumReport>, L::Error> {
    let output = request.output.as_ref().ok_or(Error::Missing("--output"))?;
    let tensors = request.checked_tensors(output)?;
    let work = |world: &mut Communicator| request.reduce_files(world, &tensors, output, caller);
    let Some(shape) = launcher.run(&request.ranks, work)? else {
        return Ok(None);
    };
    let sha256 = sha256(output).map_err(Error::on_file("read", output))?;
    Ok(Some(SumReport {
        sha256,
        tensors: tensors.len(),
        leaves: request.files.len(),
        shape,
    }))
}

impl SumRequest {
    /// The tensors that every file has, by name.
    fn checked_tensors(&self, output: &Path) -> Result<Vec<Tensor>, Error> {
        let first_path = self
            .files
            .first()
            .ok_or(Error::Missing("a file to reduce"))?;
        let (first_path, first) = (first_path.display(), TensorFile::open(first_path)?);
        ensure!(
            !output.is_dir(),
            "--output {} is a folder",
            output.display()
        );
        check_not_input(output, &self.files)?;
        for path in &self.files {
            let file = TensorFile::open(path)?;
            let shown = path.display();
            for name in file.tensors().map(TensorInfo::name) {
                ensure!(
                    first.tensor(name).is_some(),
                    "{shown} has a tensor {name:?} that {first_path} lacks"
                );
            }
            for wanted in first.tensors() {
                let name = wanted.name();
                let lacking =
                    || Error::Invalid(format!("{shown} lacks the tensor {name:?} of {first_path}"));
                let found = file.tensor(name).ok_or_else(lacking)?;
                let [here, there] = [found, wanted]
                    .map(|tensor| format!("{} {:?}", tensor.dtype(), tensor.shape()));
                ensure!(
                    here == there,
                    "tensor {name:?} is {here} in {shown} and {there} in {first_path}"
                );
            }
        }
        let tensors = first.tensors().map(|info| {
            let refused =
                |error| Error::Invalid(format!("{first_path}: tensor {:?}: {error}", info.name()));
            self.tensor(info).map_err(refused)
        });
        tensors.collect()
    }

    fn tensor(&self, info: &TensorInfo) -> Result<Tensor, Error> {
        let element = match info.dtype() {
            Dtype::Bool => ElementType::Bool,
            Dtype::C64 => ElementType::Complex(DType::F32),
            number => DType::try_from(number)?.into(),
        };
        let part = element.part();
        let how = element.reduce_parts(self.reduce.how(part))?;
        self.reduce.reduction(part)?;
        Ok(Tensor {
            info: info.clone(),
            part,
            how,
        })
    }

    /// One rank's work. Rank 0 writes the result.
    fn reduce_files(
        &self,
        world: &mut Communicator,
        tensors: &[Tensor],
        output: &Path,
        caller: &dyn Caller,
    ) -> Result<String, Error> {
        let deal = Partition::even(self.files.len() as u64, world.ranks())?;
        // Refuse an order that does not fit even when there is no element to reduce.
        let nothing = Job::all_reduce(world.shape(), Reduction::sum(DType::F32), 0);
        nothing
            .with_leaves(deal)
            .with_order(self.reduce.order)
            .lower()?;
        let kept_open = spare_descriptors(world.ranks());
        let leaves = deal.range(world.rank()).map(|leaf| {
            let file = TensorFile::open(&self.files[leaf as usize])?;
            Ok(if leaf < kept_open {
                file
            } else {
                file.without_descriptor()
            })
        });
        let leaves = leaves.collect::<Result<Vec<_>, Error>>()?;
        let infos = tensors.iter().map(|tensor| tensor.info.clone());
        let mut writer = (world.rank() == 0)
            .then(|| TensorFileWriter::create(output, infos))
            .transpose()?;
        let total_bytes = tensors.iter().map(|tensor| tensor.info.bytes()).sum();
        let progress = (world.rank() == 0).then(|| caller.progress(total_bytes));
        for Tensor {
            info: tensor,
            part,
            how,
        } in tensors
        {
            for offset in (0..tensor.bytes()).step_by(WINDOW_BYTES as usize) {
                caller.check_not_stopped()?;
                let window = Window {
                    name: tensor.name(),
                    offset,
                    bytes: WINDOW_BYTES.min(tensor.bytes() - offset),
                };
                with_element!(*part, T => {
                    let result: Vec<T> = window.reduce(world, deal, &leaves, *how)?;
                    if let Some(writer) = &mut writer {
                        writer.append(window.name, bytemuck::cast_slice(&result))?;
                    }
                });
                progress.iter().for_each(|done| done(window.bytes));
            }
        }
        writer.map(TensorFileWriter::finish_replacing).transpose()?;
        // No rank reports success unless the file is there.
        world.barrier()?;
        Ok(describe_shape(&world.shape()))
    }
}

/// How many leaves may stay open. Rank 0 needs two descriptors for each process that it starts.
fn spare_descriptors(ranks: u32) -> u64 {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    limit
        .unwrap_or(u64::MAX)
        .saturating_sub(2 * u64::from(ranks) + 32)
        / 2
}

/// A tensor that every file has, and how the numbers that it is stored as are reduced.
struct Tensor {
    info: TensorInfo,
    part: DType,
    how: Reduce,
}

/// Part of a tensor.
struct Window<'a> {
    name: &'a str,
    offset: u64,
    bytes: u64,
}

impl Window<'_> {
    fn reduce<T: Element>(
        &self,
        world: &mut Communicator,
        deal: Partition<'_>,
        leaves: &[TensorFile],
        how: Reduce,
    ) -> Result<Vec<T>, Error> {
        let mut buffer = vec![T::zeroed(); (self.bytes / T::DTYPE.size()) as usize];
        let mut sums = world.accumulator(deal, buffer.len(), how)?;
        for file in leaves {
            file.read(
                self.name,
                self.offset,
                bytemuck::cast_slice_mut(&mut buffer),
            )?;
            sums.push(&buffer)?;
        }
        world.all_reduce_leaves(&mut sums, &mut buffer)?;
        Ok(buffer)
    }
}

fn sha256(path: &Path) -> std::io::Result<String> {
    let mut file = std::fs::File::open(path)?;
    let mut hash = Sha256::new();
    let mut block = vec![0; 1 << 20];
    while let read @ 1.. = file.read(&mut block)? {
        hash.update(&block[..read]);
    }
    Ok(crate::report::hexadecimal(&hash.finalize()))
}
