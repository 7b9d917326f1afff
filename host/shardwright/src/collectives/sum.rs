//! `sum`: safetensors files as the leaves of one reduction.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use sha2::{Digest, Sha256};
use shardwright_det_runtime::{
    Communicator, DType, Element, ElementType, Partition, Reduce, with_element,
};
use shardwright_reshard_io::{Dtype, TensorFile, TensorFileWriter, TensorInfo};

use super::args::{self, ReduceArgs};
use super::ranks::RankArgs;
use crate::output::{Answer, Output, printable};

/// Tensors are reduced in windows of this size, so memory does not grow with them.
const WINDOW_BYTES: u64 = 2 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// One safetensors file for each leaf, in order; there may be more or fewer than ranks
    #[arg(value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Where the result goes; a file of that name is replaced once the result is whole
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    ranks: RankArgs,
    #[command(flatten)]
    reduce: ReduceArgs,
}

impl Args {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Answer> {
        let tensors = self.checked_tensors()?;
        let Some(shape) = self.ranks.run(|world| self.reduce_files(world, &tensors))? else {
            return Ok(Answer::Yes);
        };
        let sha256 = sha256(&self.output).with_context(|| self.output.display().to_string())?;
        if out.wants_json() {
            out.json(&serde_json::json!({ "sha256": sha256, "tensors": tensors.len(), "leaves": self.files.len() }))?;
        } else {
            let (op, files, order) = (self.reduce.op, self.files.len(), self.reduce.order);
            writeln!(
                out,
                "{op} of {files} files on {shape}, in the {order} order"
            )?;
            writeln!(
                out,
                "{sha256}  {}",
                printable(&self.output.display().to_string())
            )?;
        }
        Ok(Answer::Yes)
    }

    /// The tensors that every file has, by name.
    fn checked_tensors(&self) -> anyhow::Result<Vec<Tensor>> {
        let (first_path, first) = (self.files[0].display(), TensorFile::open(&self.files[0])?);
        let output = self.output.canonicalize().ok();
        ensure!(
            !self.output.is_dir(),
            "--output {} is a folder",
            self.output.display()
        );
        for path in &self.files {
            let (file, shown) = (TensorFile::open(path)?, path.display());
            ensure!(
                output.is_none() || path.canonicalize().ok() != output,
                "--output would replace the input {shown}"
            );
            if let Some(extra) = file
                .tensors()
                .find(|tensor| first.tensor(tensor.name()).is_none())
            {
                bail!(
                    "{shown} has a tensor {:?} that {first_path} lacks",
                    extra.name()
                );
            }
            for wanted in first.tensors() {
                let name = wanted.name();
                let found = file
                    .tensor(name)
                    .ok_or_else(|| anyhow!("{shown} lacks the tensor {name:?} of {first_path}"))?;
                let [here, there] = [found, wanted]
                    .map(|tensor| format!("{} {:?}", tensor.dtype(), tensor.shape()));
                ensure!(
                    here == there,
                    "tensor {name:?} is {here} in {shown} and {there} in {first_path}"
                );
            }
        }
        let with_dtype = |info: &TensorInfo| {
            let element = match info.dtype() {
                Dtype::Bool => ElementType::Bool,
                Dtype::C64 => ElementType::Complex(DType::F32),
                number => DType::try_from(number)?.into(),
            };
            let part = element.part();
            let how = element.reduce_parts(self.reduce.how(part))?;
            self.reduce.reduction(part)?;
            anyhow::Ok(Tensor {
                info: info.clone(),
                part,
                how,
            })
        };
        let tensors = first.tensors().map(|tensor| {
            with_dtype(tensor).with_context(|| format!("{first_path}: tensor {:?}", tensor.name()))
        });
        tensors.collect()
    }

    /// One rank's work. Rank 0 writes the result.
    fn reduce_files(&self, world: &mut Communicator, tensors: &[Tensor]) -> anyhow::Result<String> {
        let deal = Partition::even(self.files.len() as u64, world.ranks())?;
        // Refuse an order that does not fit even when there is no element to reduce.
        let nothing = shardwright_det_pipeline::Job::all_reduce(
            world.shape(),
            shardwright_det_pipeline::Reduction::sum(DType::F32),
            0,
        );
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
        let leaves = leaves.collect::<anyhow::Result<Vec<_>>>()?;
        let infos = tensors.iter().map(|tensor| tensor.info.clone());
        let mut writer = (world.rank() == 0)
            .then(|| TensorFileWriter::create(&self.output, infos))
            .transpose()?;
        for Tensor {
            info: tensor,
            part,
            how,
        } in tensors
        {
            for offset in (0..tensor.bytes()).step_by(WINDOW_BYTES as usize) {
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
            }
        }
        writer.map(TensorFileWriter::finish_replacing).transpose()?;
        // No rank reports success unless the file is there.
        world.barrier()?;
        Ok(args::describe(&world.shape()))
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
    ) -> anyhow::Result<Vec<T>> {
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
    let (mut file, mut hash, mut block) =
        (std::fs::File::open(path)?, Sha256::new(), vec![0; 1 << 20]);
    while let read @ 1.. = file.read(&mut block)? {
        hash.update(&block[..read]);
    }
    Ok(hash
        .finalize()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect())
}
