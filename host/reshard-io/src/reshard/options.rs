//! What to write.

use std::path::PathBuf;

use shardwright_comm_groups::Parallelism;

use crate::error::{Error, Result};
use crate::{Checkpoint, Placements, Processes, Rules};
use shardwright_placement::{Sharding, Table, USUAL_VOCAB_MULTIPLE, smallest_meshes};

/// One file for each.
const MAX_RANKS: u32 = 65_536;

/// The layout to write. With no degree and no sharding, it is a whole Hugging Face checkpoint.
///
/// Degrees give `pp × lcm(tp × fsdp, etp × ep)` ranks, in Megatron's order.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ReshardOptions {
    /// Tensor parallelism, which cuts tensors by the rules and pads the vocabulary.
    pub tp: Option<u32>,
    /// Pipeline parallelism, which deals out whole layers.
    pub pp: Option<u32>,
    /// Expert parallelism, which deals out whole experts.
    pub ep: Option<u32>,
    /// Cuts the first dimension of whatever a rank would hold, by PyTorch's rule.
    pub fsdp: Option<u32>,
    /// The split rules; the built-in ones by default.
    pub rules: Rules,
    /// With `tp`, the vocabulary is padded to a multiple of both this and `tp`; 64 by default.
    pub vocab_multiple: u64,
    /// The most data in one file of a whole checkpoint, unless one tensor has more; 50 GB by default.
    pub max_file_bytes: u64,
    /// Whether to replace a checkpoint that is already at the destination. Its model's card, code and
    /// tokenizer stay, unless the output has its own. A folder that holds anything else is never replaced.
    pub replace: bool,
    /// Tensor parallelism inside a routed expert; `tp` by default.
    pub etp: Option<u32>,
    /// Model chunks on each pipeline stage. Chunk `c` goes to stage `c % pp`.
    pub vpp: Option<u32>,
    /// The layers in each of the `pp × vpp` chunks. Without `pp`, their number decides it.
    pub stage_layers: Option<Vec<u32>>,
    /// A whole layout, in place of the degrees and `vocab_multiple`. Each of its ranks gets a file.
    pub sharding: Option<Sharding>,
    /// The processes that share the work, if this is one of several.
    pub processes: Option<Processes>,
    /// The files that these options were read from, which the output must not replace.
    pub inputs: Vec<PathBuf>,
}

impl Default for ReshardOptions {
    fn default() -> Self {
        Self {
            tp: None,
            pp: None,
            ep: None,
            fsdp: None,
            rules: Rules::default(),
            vocab_multiple: USUAL_VOCAB_MULTIPLE,
            max_file_bytes: 50_000_000_000,
            replace: false,
            etp: None,
            vpp: None,
            stage_layers: None,
            sharding: None,
            processes: None,
            inputs: Vec::new(),
        }
    }
}

impl ReshardOptions {
    /// Text that is equal for two options if they give the same bytes.
    pub(super) fn settings(&self) -> String {
        let common = Self {
            processes: None,
            replace: false,
            inputs: Vec::new(),
            ..self.clone()
        };
        format!("{common:?}")
    }

    fn has_degrees(&self) -> bool {
        let degrees = [self.tp, self.pp, self.ep, self.fsdp, self.etp, self.vpp];
        degrees.iter().any(Option::is_some) || self.stage_layers.is_some()
    }

    pub(super) fn wants_rank_files(&self) -> bool {
        self.has_degrees() || self.sharding.is_some()
    }

    /// The layout that the degrees, or the given sharding, stand for.
    ///
    /// # Errors
    /// If both are given, a degree is 0, or there would be more than 65,536 ranks.
    pub fn to_sharding(&self) -> Result<Sharding> {
        match &self.sharding {
            None => self.sharding_of_degrees(),
            Some(_) if self.has_degrees() => Err(Error::options(
                "give either degrees or a sharding, not both",
            )),
            Some(sharding) if sharding.meshes.world() > MAX_RANKS => Err(Error::options(format!(
                "the layout has {} ranks, and the limit is {MAX_RANKS} files; leave out its replicas",
                sharding.meshes.world()
            ))),
            Some(sharding) => Ok(sharding.clone()),
        }
    }

    fn sharding_of_degrees(&self) -> Result<Sharding> {
        let [tp, ep, fsdp, vpp] = [self.tp, self.ep, self.fsdp, self.vpp].map(|n| n.unwrap_or(1));
        let chunks = self.stage_layers.as_ref().map_or(1, Vec::len);
        let chunks = u32::try_from(chunks).unwrap_or(u32::MAX);
        let pp = self.pp.unwrap_or(chunks.div_ceil(vpp.max(1)));
        let mut in_words = format!("tp {tp}, pp {pp}, ");
        for (name, degree) in [("vpp", self.vpp), ("etp", self.etp)] {
            in_words.extend(degree.map(|degree| format!("{name} {degree}, ")));
        }
        in_words += &format!("ep {ep} and fsdp {fsdp}");
        if [tp, pp, ep, fsdp, vpp, self.etp.unwrap_or(1)].contains(&0) {
            return Err(Error::options(format!(
                "every degree must be at least 1, but they are {in_words}"
            )));
        }
        if vpp > 1 && pp == 1 {
            return Err(Error::options(format!(
                "vpp is {vpp}, but there is no pipeline to interleave: pp is 1"
            )));
        }
        let degrees = Parallelism {
            tp,
            cp: 1,
            pp,
            ep,
            etp: self.etp,
        };
        // FSDP cuts an expert over all the ranks that hold it.
        let meshes = smallest_meshes(degrees, fsdp, 1)
            .filter(|meshes| meshes.world() <= MAX_RANKS)
            .and_then(|meshes| meshes.with_expert_shard_group(meshes.edp()).ok())
            .ok_or_else(|| {
                Error::options(format!(
                    "{in_words} need more than the limit of {MAX_RANKS} ranks"
                ))
            })?;
        let mut sharding = Sharding::new(meshes);
        sharding.vpp = vpp;
        sharding.stage_layers.clone_from(&self.stage_layers);
        sharding.fsdp = fsdp > 1;
        sharding.vocab_multiple = self.tp.map_or(1, |_| self.vocab_multiple);
        Ok(sharding)
    }
}

/// Where a sharding puts each of a checkpoint's tensors, and what its config left to be assumed.
pub(super) fn place(
    source: &Checkpoint,
    sharding: &Sharding,
    options: &ReshardOptions,
) -> Result<(Table, Vec<String>)> {
    // Joining and FSDP need no config, so one that cannot be read does not stop them.
    let config = sharding.needs_model().then(|| source.read_config());
    let model = config.transpose()?.flatten().unwrap_or_default();
    let tensors = Vec::from_iter(source.tensors());
    let placements = Table::new(&tensors, &model, sharding, &options.rules)?;
    if let Some(etp) = options.etp.filter(|&etp| etp != options.tp.unwrap_or(1)) {
        placements.require_experts("etp", etp)?;
    }
    let warnings = model
        .known
        .map(|known| known.warnings_on_tensors().to_vec());
    Ok((placements, warnings.unwrap_or_default()))
}

impl Checkpoint {
    /// Which boxes of its tensors each rank would hold after a [`Reshard`](crate::Reshard) with these options.
    ///
    /// # Errors
    /// If the degrees do not fit the model, or a tensor has no rule or cannot be cut that way.
    pub fn placements(&self, options: &ReshardOptions) -> Result<Placements> {
        let (table, _) = place(self, &options.to_sharding()?, options)?;
        let tensors = self.tensors().cloned().collect();
        Ok(Placements::of_table(tensors, table))
    }
}
