//! Writing a checkpoint again in another layout.

mod archive;
mod companions;
mod export;
mod options;
mod output;
mod write;

use std::ops::Range;
use std::path::Path;

use shardwright_placement::Table;
use shardwright_reshard_math::Shard;

use crate::Placements;
use crate::conventions::{Names, nested};
use crate::error::{Error, Result};
use crate::formats::{index, manifest, state_file};
use crate::safetensors::header::MAX_HEADER_BYTES;
use crate::{Checkpoint, Sharding, TensorInfo, parallel};
use companions::Companions;
pub use export::{Export, ExportOptions, OptimizerForm, Trainer};
pub use options::ReshardOptions;
pub use output::{Contribution, Processes};
use output::{Destination, Output};

/// One file of tensors in the output.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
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
    /// The source's tensors that it may hold.
    #[serde(skip)]
    candidates: Range<usize>,
}

impl OutputFile {
    fn named(name: String, rank: Option<u32>) -> Self {
        Self {
            name,
            rank,
            tensors: 0,
            bytes: 0,
            transfers: 0,
            candidates: 0..0,
        }
    }
}

/// Where a sharding puts each of a checkpoint's tensors, and what its config left to be assumed.
fn place(
    source: &Checkpoint,
    sharding: &Sharding,
    options: &ReshardOptions,
) -> Result<(Table, Vec<String>)> {
    // Joining and FSDP need no config, so one that cannot be read does not stop them.
    let config = if sharding.needs_model() {
        source.read_config()?
    } else {
        None
    };
    let model = config.unwrap_or_default();
    let tensors = Vec::from_iter(source.tensors());
    let placements = Table::new(&tensors, &model, sharding, &options.rules)?;
    if let Some(etp) = options.etp.filter(|&etp| etp != options.tp.unwrap_or(1)) {
        placements.require_experts("etp", etp)?;
    }
    let warnings = model.known.map(|known| known.warnings().to_vec());
    Ok((placements, warnings.unwrap_or_default()))
}

/// What a user might take the output for, and it is not.
fn caveats(source: &Checkpoint) -> Vec<String> {
    let mut notes = Vec::new();
    let models = nested::models(source.tensors().map(TensorInfo::name));
    if models
        .iter()
        .any(|(prefix, names)| !prefix.is_empty() || *names != Names::HuggingFace)
    {
        notes.push("its tensors keep a trainer's names, which transformers would take for a model with random weights; --to hf converts them".into());
    }
    if source.state.optimizer.is_some() {
        notes.push("its optimizer's state is left out; it comes along with --to megatron, megatron-legacy, mindspeed or dcp".into());
    }
    notes
}

/// A checked plan to write a checkpoint in another layout. Making it writes nothing.
#[derive(Debug)]
pub struct Reshard<'a> {
    source: &'a Checkpoint,
    destination: Destination,
    processes: Option<Processes>,
    settings: String,
    companions: Companions,
    placements: Table,
    notes: Vec<String>,
    files: Vec<OutputFile>,
    threads: usize,
}

impl<'a> Reshard<'a> {
    /// Plans the folder `destination`.
    ///
    /// # Errors
    /// If the degrees do not fit the model, a tensor has no rule or cannot be cut that way, or the
    /// destination is taken, cannot be written or overlaps the source.
    pub fn new(
        source: &'a Checkpoint,
        destination: impl AsRef<Path>,
        options: &ReshardOptions,
    ) -> Result<Self> {
        let destination = Destination::new(source, destination.as_ref(), options.replace)?;
        let sharding = options.to_sharding()?;
        let (placements, warnings) = place(source, &sharding, options)?;
        let companions = Companions::of(source)?;
        let mut plan = Self {
            source,
            destination,
            processes: options.processes,
            settings: options.settings(),
            placements,
            notes: [warnings, companions.notes.clone(), caveats(source)].concat(),
            companions,
            files: Vec::new(),
            threads: parallel::threads(),
        };
        let outline: Vec<_> = if options.wants_rank_files() {
            let ranks = plan.placements.ranks();
            (0..ranks)
                .map(|rank| {
                    (
                        manifest::file_name(rank, ranks),
                        Some(rank),
                        0..source.tensors.len(),
                    )
                })
                .collect()
        } else if is_adapter(source) {
            vec![(index::ADAPTER_FILE.into(), None, 0..source.tensors.len())]
        } else {
            let runs = runs_of_tensors(source, options.max_file_bytes);
            runs.iter()
                .enumerate()
                .map(|(number, run)| (index::file_name(number, runs.len()), None, run.clone()))
                .collect()
        };
        plan.files = parallel::filter_map(&outline, |(name, rank, candidates), _| {
            plan.measure(OutputFile {
                candidates: candidates.clone(),
                ..OutputFile::named(name.clone(), *rank)
            })
            .map(Some)
        })?;
        plan.output().check(plan.processes)?;
        Ok(plan)
    }

    /// The tensor files that it will write.
    pub fn files(&self) -> &[OutputFile] {
        &self.files
    }

    /// The bytes of data in all of them.
    pub fn bytes(&self) -> u64 {
        self.files
            .iter()
            .fold(0, |total, file| total.saturating_add(file.bytes))
    }

    /// Warnings for the user, such as what a config left to be assumed.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Each tensor, with the shape of its largest shard and a few words on how it is dealt out.
    pub fn cuts(&self) -> impl Iterator<Item = (&'a TensorInfo, Vec<u64>, String)> {
        self.source.tensors().enumerate().map(|(number, tensor)| {
            let largest = self
                .placements
                .layout(number)
                .shard(0)
                .map(|shard| shard.shape().to_vec());
            (
                tensor,
                largest.unwrap_or_default(),
                self.placements.describe(number),
            )
        })
    }

    /// Writes the output, with the source's config and tokenizer files. It appears whole or not at
    /// all. Threads call `progress` with the bytes written since their last call.
    ///
    /// # Errors
    /// If copies within the source disagree, the source changes meanwhile, or a read or write fails.
    pub fn write(&self, progress: impl Fn(u64) + Sync) -> Result<()> {
        self.contribute(progress).map(drop)
    }

    /// As [`Reshard::write`], and says which part this process had in it, for a reshard that
    /// [several](ReshardOptions::processes) share.
    ///
    /// # Errors
    /// As [`Reshard::write`].
    pub fn contribute(&self, progress: impl Fn(u64) + Sync) -> Result<Contribution> {
        self.output().write(self.processes, &progress)
    }

    fn output(&self) -> Output<'_> {
        let mut output = Output::new(self.source, &self.destination, &self.settings);
        self.companions.add_to(&mut output);
        if !self.source.state.entries.is_empty() {
            output.add_small(state_file::NAME, |target| {
                archive::write_value(self.source, target, &state_file::encode(&self.source.state))
            });
        }
        self.add_safetensors(&mut output);
        output
    }

    /// A file's tensors by number, with its shard of each.
    fn contents(&self, file: &OutputFile) -> impl Iterator<Item = (usize, Shard<'_>)> {
        let on_rank = self.placements.on_rank(file.rank.unwrap_or(0));
        file.candidates
            .clone()
            .filter_map(move |tensor| Some((tensor, on_rank.shard(tensor)?)))
    }

    fn measure(&self, mut file: OutputFile) -> Result<OutputFile> {
        for (number, shard) in self.contents(&file.clone()) {
            let tensor = &self.source.tensors[number];
            let bytes = file
                .bytes
                .checked_add(tensor.info.of_shard(&shard)?.bytes());
            file.bytes = bytes.ok_or_else(|| {
                Error::tensor(
                    tensor.info.name(),
                    "with its padding, the file would pass 2^64 bytes",
                )
            })?;
            file.tensors += 1;
            file.transfers += shard
                .blocks()
                .map(|block| self.source.pieces_in(tensor, &block.region) as u64)
                .sum::<u64>();
        }
        Ok(file)
    }
}

/// A merged model may still have the adapter's config beside it, but not its names.
fn is_adapter(source: &Checkpoint) -> bool {
    let is_pefts = |name: &str| name.starts_with("base_model.") || name == "prompt_embeddings";
    source.home.join(index::ADAPTER_CONFIG).is_file()
        && source
            .tensors()
            .any(|tensor| is_pefts(tensor.name()) || tensor.name().contains(".lora_"))
}

impl Checkpoint {
    /// Which boxes of its tensors each rank would hold after a [`Reshard`] with these options.
    ///
    /// # Errors
    /// If the degrees do not fit the model, or a tensor has no rule or cannot be cut that way.
    pub fn placements(&self, options: &ReshardOptions) -> Result<Placements> {
        let (table, _) = place(self, &options.to_sharding()?, options)?;
        Ok(Placements::of_table(
            self.tensors().cloned().collect(),
            table,
        ))
    }
}

/// Consecutive tensors for each file of a whole checkpoint, within the limits on data and header.
fn runs_of_tensors(source: &Checkpoint, max_bytes: u64) -> Vec<Range<usize>> {
    // More than the type, shape and offsets of any tensor take.
    const ENTRY_BYTES: u64 = 160;
    let (mut runs, mut start, mut bytes, mut header) = (Vec::new(), 0, 0, 0);
    for (number, tensor) in source.tensors().enumerate() {
        let entry = tensor.name().len() as u64 + ENTRY_BYTES;
        if number > start
            && (bytes + tensor.bytes() > max_bytes || header + entry > MAX_HEADER_BYTES)
        {
            runs.push(start..number);
            (start, bytes, header) = (number, 0, 0);
        }
        (bytes, header) = (bytes + tensor.bytes(), header + entry);
    }
    runs.push(start..source.tensors.len());
    runs
}
