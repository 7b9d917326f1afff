//! Safetensors files: whole tensors as transformers loads them, or a file for each rank.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use shardwright_placement::Table;
use shardwright_reshard_math::Shard;

use super::options::place;
use super::plan::Form;
use super::{Reshard, ReshardOptions};
use crate::conventions::{Names, nested};
use crate::error::{At, Error, Result};
use crate::formats::{index, optimizer_file};
use crate::pickle::Value;
use crate::publish::{FileWriter, Output, Target};
use crate::safetensors::header::{self, MAX_HEADER_BYTES};
use crate::safetensors::manifest::{self, Manifest, torch_region};
use crate::safetensors::stream::ShardWriter;
use crate::torch::archive::{self, Archive, ArchiveWriter};
use crate::torch::state_file;
use crate::{Checkpoint, OutputFile, parallel};

impl<'a> Reshard<'a> {
    /// Plans the folder `destination` as safetensors files, under the source's names. For transformers, give it
    /// what [`Checkpoint::as_hf`] returns.
    ///
    /// # Errors
    /// If the degrees do not fit the model, a tensor has no rule or cannot be cut that way, or the
    /// destination is taken, cannot be written or overlaps the source.
    pub fn new(
        source: &'a Checkpoint,
        destination: impl AsRef<Path>,
        options: &ReshardOptions,
    ) -> Result<Self> {
        Self::of(source, destination.as_ref(), options, (), || {
            Ok(Box::new(Safetensors::new(source, options)?))
        })
    }
}

#[derive(Debug)]
struct Safetensors<'a> {
    source: &'a Checkpoint,
    table: Table,
    notes: Vec<String>,
    files: Vec<File>,
    /// What the file of a packed optimizer will hold.
    optimizer: Option<Value>,
}

#[derive(Clone, Debug)]
struct File {
    summary: OutputFile,
    /// The source's tensors that it may hold.
    candidates: Range<usize>,
}

impl<'a> Safetensors<'a> {
    fn new(source: &'a Checkpoint, options: &ReshardOptions) -> Result<Self> {
        let (table, mut notes) = place(source, &options.to_sharding()?, options)?;
        notes.extend(caveats(source));
        let file = |name, rank, candidates| File {
            summary: OutputFile::named(name, rank),
            candidates,
        };
        let all = 0..source.tensors().len();
        let outline: Vec<_> = if options.wants_rank_files() {
            let ranks = table.ranks();
            let of_rank = |rank| file(manifest::file_name(rank, ranks), Some(rank), all.clone());
            (0..ranks).map(of_rank).collect()
        } else if is_adapter(source) {
            vec![file(index::ADAPTER_FILE.into(), None, all)]
        } else {
            let runs = runs_of_tensors(source, options.max_file_bytes);
            let files = runs.len();
            let of_run = |(number, run)| file(index::file_name(number, files), None, run);
            runs.into_iter().enumerate().map(of_run).collect()
        };
        let optimizer = source.optimizer.as_ref().map(|packed| packed.unpack());
        let mut form = Self {
            optimizer: optimizer.transpose()?.map(optimizer_file::encode),
            source,
            table,
            notes,
            files: Vec::new(),
        };
        form.files = parallel::filter_map(&outline, |file, _| form.measured(file).map(Some))?;
        Ok(form)
    }

    /// A file's tensors by number, with its shard of each.
    fn contents(&self, file: &File) -> impl Iterator<Item = (usize, Shard<'_>)> {
        let on_rank = self.table.on_rank(file.summary.rank.unwrap_or(0));
        file.candidates
            .clone()
            .filter_map(move |tensor| Some((tensor, on_rank.shard(tensor)?)))
    }

    fn measured(&self, outline: &File) -> Result<File> {
        let mut file = outline.clone();
        let summary = &mut file.summary;
        for (number, shard) in self.contents(outline) {
            let tensor = &self.source.stored()[number];
            let problem = "with its padding, the file would pass 2^64 bytes";
            let bytes = tensor.info.of_shard(&shard)?.bytes();
            let bytes = bytes.checked_add(summary.bytes);
            summary.bytes = bytes.ok_or_else(|| Error::tensor(tensor.info.name(), problem))?;
            summary.tensors += 1;
            for block in shard.blocks() {
                summary.transfers += self.source.pieces_in(tensor, &block.region) as u64;
            }
        }
        Ok(file)
    }

    fn name(&self, tensor: usize) -> &str {
        self.source.stored()[tensor].info.name()
    }

    fn start(
        &self,
        target: &Target,
        file: &File,
        for_torch: bool,
    ) -> Result<impl FileWriter + use<'_>> {
        let metadata = match file.summary.rank {
            None => header::pytorch_metadata(),
            Some(rank) => {
                let mut manifest =
                    Manifest::new(rank, self.table.ranks(), self.table.degrees().clone());
                self.contents(file)
                    .for_each(|(tensor, shard)| manifest.add(self.name(tensor).into(), &shard));
                manifest.into_metadata(for_torch)
            }
        };
        let tensors = self.contents(file).map(|(tensor, _)| tensor).collect();
        let on_rank = self.table.on_rank(file.summary.rank.unwrap_or(0));
        let shard_of = move |tensor| on_rank.shard(tensor).expect("one of the file's own");
        let has_own_thread = self.files.len() >= parallel::threads();
        ShardWriter::start(
            self.source,
            target,
            &metadata,
            tensors,
            shard_of,
            has_own_thread,
        )
    }

    fn write_index(&self, target: &Target) -> Result<()> {
        let mut listed = BTreeMap::new();
        for file in &self.files {
            let names = file.candidates.clone().map(|tensor| self.name(tensor));
            listed.extend(names.map(|name| (name, &*file.summary.name)));
        }
        let index = index::encode(self.source.bytes(), &listed);
        target.write_at(&index, 0)
    }
}

impl Form for Safetensors<'_> {
    fn checkpoint(&self) -> &Checkpoint {
        self.source
    }

    fn files(&self) -> Vec<OutputFile> {
        self.files.iter().map(|file| file.summary.clone()).collect()
    }

    fn notes(&self) -> &[String] {
        &self.notes
    }

    fn is_for_trainer(&self) -> bool {
        false
    }

    fn table(&self) -> Option<&Table> {
        Some(&self.table)
    }

    fn add_to<'a>(&'a self, output: &mut Output<'a>) {
        if self.source.entries().len() > 0 {
            output.add_small(state_file::NAME, |target| {
                archive::write_value(self.source, target, &state_file::encode(&self.source.state))
            });
        }
        if let Some(optimizer) = &self.optimizer {
            output.add_large(optimizer_file::NAME, |target| {
                Ok(ArchiveWriter::new(
                    self.source,
                    Archive::new(optimizer).at(&target.path)?,
                ))
            });
        }
        let mut shards = self.table.shards();
        let for_torch = shards.all(|shard| torch_region(&shard).is_some());
        for file in &self.files {
            output.add_large(&file.summary.name, move |target| {
                self.start(target, file, for_torch)
            });
        }
        if self.files.len() > 1 && self.files[0].summary.rank.is_none() {
            output.add_small(index::NAME, |target| self.write_index(target));
        }
    }
}

/// What a user might take the output for, and it is not.
fn caveats(source: &Checkpoint) -> Vec<String> {
    let mut notes = Vec::new();
    let models = nested::models(source.names());
    let is_trainers =
        |(prefix, names): &(String, _)| !prefix.is_empty() || *names != Names::HuggingFace;
    if models.iter().any(is_trainers) {
        notes.push("its tensors keep a trainer's names, which transformers would take for a model with random \
            weights; --to hf converts them".into());
    }
    notes
}

/// A merged model may still have the adapter's config beside it, but not its names.
fn is_adapter(source: &Checkpoint) -> bool {
    let is_pefts = |name: &str| name.starts_with("base_model.") || name == "prompt_embeddings";
    let has_its_names = || {
        source
            .names()
            .any(|name| is_pefts(name) || name.contains(".lora_"))
    };
    source.made_files.contains_key(index::ADAPTER_CONFIG)
        || (source.home.join(index::ADAPTER_CONFIG).is_file() && has_its_names())
}

/// Consecutive tensors for each file of a whole checkpoint, within the limits on data and header.
fn runs_of_tensors(source: &Checkpoint, max_bytes: u64) -> Vec<Range<usize>> {
    // More than the type, shape and offsets of any tensor take.
    const ENTRY_BYTES: u64 = 160;
    let mut runs = Vec::new();
    let mut start = 0;
    let mut bytes = 0;
    let mut header = 0;
    for (number, tensor) in source.tensors().enumerate() {
        let entry = tensor.name().len() as u64 + ENTRY_BYTES;
        if number > start
            && (bytes + tensor.bytes() > max_bytes || header + entry > MAX_HEADER_BYTES)
        {
            runs.push(start..number);
            start = number;
            bytes = 0;
            header = 0;
        }
        bytes += tensor.bytes();
        header += entry;
    }
    runs.push(start..source.tensors().len());
    runs
}
