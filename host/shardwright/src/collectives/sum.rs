//! `sum`: safetensors files as the leaves of one reduction.

use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use sha2::{Digest, Sha256};
use shardwright_det_runtime::{Communicator, DType, Element, Partition, with_element};
use shardwright_reshard_io::{TensorFile, TensorFileWriter, TensorInfo};

use super::args::{self, ReduceArgs};
use super::ranks::RankArgs;
use crate::output::{Answer, Output, printable};

/// Tensors are reduced in windows of this size, so memory does not grow with them.
const WINDOW_BYTES: u64 = 2 << 20;
/// Leaves past this many are opened anew for each window, to stay within the limit on open files.
const OPEN_LEAVES: u64 = 512;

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
    fn checked_tensors(&self) -> anyhow::Result<Vec<(TensorInfo, DType)>> {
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
        let with_dtype = |tensor: &TensorInfo| {
            let dtype = DType::ALL
                .iter()
                .find(|dtype| dtype.name().eq_ignore_ascii_case(tensor.dtype().name()));
            let &dtype = dtype.ok_or_else(|| anyhow!("{} cannot be reduced", tensor.dtype()))?;
            self.reduce
                .reduction(dtype)
                .map(|_| (tensor.clone(), dtype))
        };
        let tensors = first.tensors().map(|tensor| {
            with_dtype(tensor).with_context(|| format!("{first_path}: tensor {:?}", tensor.name()))
        });
        tensors.collect()
    }

    /// One rank's work. Rank 0 writes the result.
    fn reduce_files(
        &self,
        world: &mut Communicator,
        tensors: &[(TensorInfo, DType)],
    ) -> anyhow::Result<String> {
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
        let leaves = deal.range(world.rank()).map(|leaf| {
            let path = self.files[leaf as usize].as_path();
            Ok((
                path,
                (leaf < OPEN_LEAVES)
                    .then(|| TensorFile::open(path))
                    .transpose()?,
            ))
        });
        let leaves = leaves.collect::<anyhow::Result<Vec<_>>>()?;
        let infos = tensors.iter().map(|(tensor, _)| tensor.clone());
        let mut writer = (world.rank() == 0)
            .then(|| TensorFileWriter::create(&self.output, infos))
            .transpose()?;
        for (tensor, dtype) in tensors {
            for offset in (0..tensor.bytes()).step_by(WINDOW_BYTES as usize) {
                let window = Window {
                    name: tensor.name(),
                    offset,
                    bytes: WINDOW_BYTES.min(tensor.bytes() - offset),
                };
                with_element!(*dtype, T => {
                    let result: Vec<T> = self.reduce_window(world, deal, &leaves, &window)?;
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

    fn reduce_window<T: Element>(
        &self,
        world: &mut Communicator,
        deal: Partition<'_>,
        leaves: &[(&Path, Option<TensorFile>)],
        window: &Window<'_>,
    ) -> anyhow::Result<Vec<T>> {
        let mut buffer = vec![T::zeroed(); (window.bytes / T::DTYPE.size()) as usize];
        let mut sums = world.accumulator(deal, buffer.len(), self.reduce.how(T::DTYPE))?;
        for (path, file) in leaves {
            let mut read = |file: &TensorFile| {
                file.read(
                    window.name,
                    window.offset,
                    bytemuck::cast_slice_mut(&mut buffer),
                )
            };
            match file {
                Some(file) => read(file)?,
                None => read(&TensorFile::open(path)?)?,
            }
            sums.push(&buffer)?;
        }
        world.all_reduce_leaves(&mut sums, &mut buffer)?;
        Ok(buffer)
    }
}

/// Part of a tensor.
struct Window<'a> {
    name: &'a str,
    offset: u64,
    bytes: u64,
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
