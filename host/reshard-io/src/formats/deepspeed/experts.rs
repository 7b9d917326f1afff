//! The experts of DeepSpeed's `MoE` layer and of its AutoEP. Each has a file under its number in the whole model.
//!
//! A rank's own state knows only its own experts: the `MoE` layer numbers them from 0, and AutoEP stacks them.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use super::files::Files;
use super::zero::Vector;
use crate::Catalog;
use crate::error::{Error, Result};
use crate::pickle::Value;
use crate::torch::file as torch_file;
use crate::view::View;

const MARKER: &str = ".deepspeed_moe.experts.deepspeed_experts.";

/// The layer, the expert's number and the rest of the name of a tensor of the `MoE` layer.
fn parted(name: &str) -> Option<(&str, u64, &str)> {
    let (layer, rest) = name.split_once(MARKER)?;
    let (number, rest) = rest.split_once('.')?;
    Some((layer, number.parse().ok()?, rest))
}

/// Which of a layer's experts a rank's stack has.
pub(super) struct Stack {
    numbers: Vec<u64>,
    count: u64,
}

impl Stack {
    /// The whole layer's stack, with holes for other ranks' experts.
    pub fn placed(&self, own: &View) -> Result<View, String> {
        if own.rows() != self.numbers.len() as u64 {
            return Err(format!(
                "{:?} is not a stack of {} experts",
                own.shape,
                self.numbers.len()
            ));
        }
        let place = |(row, &number)| own.slice(0, row..row + 1)?.as_part(0, number, self.count);
        let mut experts = (0..).zip(&self.numbers).map(place);
        let mut whole = experts.next().ok_or("a rank has no expert")??;
        experts
            .try_for_each(|expert| whole.merge(expert?))
            .map(|()| whole)
    }
}

#[derive(Default)]
pub(super) struct Experts {
    /// How many each `MoE` layer has, by its name.
    counts: HashMap<String, u64>,
    /// AutoEP's record of which rank has which, by the name of the module that holds them.
    placements: HashMap<String, Value>,
    /// What their files hold, with AutoEP's stacked again.
    pub saved: Vec<(Value, Value)>,
}

impl Experts {
    pub fn read(
        catalog: &mut Catalog,
        folder: &Path,
        files: &Files,
        model: &Value,
    ) -> Result<Self> {
        let invalid = |problem: String| Error::invalid(folder, problem);
        let mut experts = Self::default();
        for layer in model.get("ds_autoep_layers").items() {
            let placement = layer.get("expert_placement");
            let is_known = layer.get("checkpoint_format").text() == Some("per_expert_files")
                && placement.get("version").count() == Some(1);
            let module = layer.get("expert_key_prefix").text().filter(|_| is_known);
            let unknown = "AutoEP's experts can be read only under ZeRO 1 or 2, with an expert_placement of version 1";
            let module = module.ok_or_else(|| invalid(unknown.into()))?;
            experts.placements.insert(module.into(), placement.clone());
        }
        let mut stacks = BTreeMap::<String, Vec<View>>::new();
        let mut files_read = 0;
        for (layer, count) in (0..).zip(model.get("num_experts").items()) {
            let count = count.count().and_then(|count| u32::try_from(count).ok());
            let count = count.ok_or_else(|| invalid("its num_experts are not numbers".into()))?;
            for expert in 0..count {
                let lack = || {
                    Error::incomplete(
                        folder,
                        format!("the file layer_{layer}_expert_{expert}_* is missing"),
                    )
                };
                let path = files.experts.get(&(layer, expert)).ok_or_else(lack)?;
                for (key, value) in torch_file::open(&mut catalog.sources, path, None)?.pairs() {
                    let name = key.text().unwrap_or_default();
                    if let Some((module, ..)) =
                        parted(name).filter(|own| own.1 == u64::from(expert))
                    {
                        experts.counts.insert(module.into(), count.into());
                        experts.saved.push((key.clone(), value.clone()));
                        continue;
                    }
                    let stack = name.strip_suffix(&format!(".{expert}")).zip(value.view());
                    let stray = || Error::invalid(path, format!("{key} is not of expert {expert}"));
                    let (stack, view) = stack.ok_or_else(stray)?;
                    let whole = View::stack(std::slice::from_ref(view));
                    let whole = whole.and_then(|one| one.as_part(0, expert.into(), count.into()));
                    stacks
                        .entry(stack.into())
                        .or_default()
                        .push(whole.map_err(invalid)?);
                }
                files_read += 1;
            }
        }
        for (name, mut parts) in stacks {
            let mut whole = parts.swap_remove(0);
            let merged = parts.into_iter().try_for_each(|part| whole.merge(part));
            merged.map_err(|problem| invalid(format!("tensor {name:?}: {problem}")))?;
            experts.saved.push((name.as_str().into(), whole.into()));
        }
        if files_read != files.experts.len() {
            let files = files.experts.len();
            return Err(invalid(format!(
                "its model has {files_read} experts, and it has files for {files}; remove the stale files"
            )));
        }
        Ok(experts)
    }

    /// What an expert-parallel rank has of a parameter of AutoEP.
    fn stack(&self, name: &str, owner: u64, ep: u64) -> Option<Stack> {
        let placement = self.placements.get(name.rsplit_once('.')?.0)?;
        let count = placement.get("num_experts").count()?;
        let own = placement.get("ranks").at(owner as usize);
        let number = |expert: &Value| expert.count().filter(|&number| number < count);
        let numbers = own
            .get("experts")
            .items()
            .iter()
            .map(number)
            .collect::<Option<_>>()?;
        let is_sound =
            placement.get("ep_size").count() == Some(ep) && own.get("rank").count() == Some(owner);
        is_sound.then_some(Stack { numbers, count })
    }

    /// The name in the whole model of an expert-parallel rank's parameter of the `MoE` layer.
    fn renumbered(&self, name: &str, owner: u64, ep: u64) -> Option<String> {
        let (layer, local, rest) = parted(name)?;
        let count = self
            .counts
            .get(layer)
            .filter(|count| count.is_multiple_of(ep))?;
        let number = (local < count / ep).then(|| owner * (count / ep) + local)?;
        Some(format!("{layer}{MARKER}{number}.{rest}"))
    }

    /// What one place among the ranks' vectors stands for. If only `sharers` of the ranks share a vector there, it
    /// has experts, and each expert-parallel rank has others.
    pub fn vectors(
        &self,
        vector: Vector,
        sharers: u64,
        model: &Value,
    ) -> Result<Vec<Vector>, String> {
        let ranks = vector.ranks.len() as u64;
        if sharers == 0 || !ranks.is_multiple_of(sharers) {
            return Err(format!(
                "{sharers} of its {ranks} ranks share a group of parameters"
            ));
        }
        let ep = ranks / sharers;
        let is_data_first = model
            .get("ds_config")
            .get("use_data_before_expert_parallelism")
            .is_true();
        let of_owner = |owner: u64| {
            let mut parameters = vector.parameters.clone();
            let mut stacks = HashMap::new();
            for (name, _) in &mut parameters {
                if let Some(stack) = self.stack(name, owner, ep) {
                    stacks.insert(name.clone(), stack);
                } else if ep > 1 {
                    let misfit = || {
                        format!(
                            "{ep} ranks have a {name:?} each, and it is not of experts that they divide"
                        )
                    };
                    *name = self.renumbered(name, owner, ep).ok_or_else(misfit)?;
                }
            }
            let rank = |sharer| match is_data_first {
                true => owner * sharers + sharer,
                false => sharer * ep + owner,
            };
            Ok(Vector {
                number: vector.number,
                parameters,
                stacks,
                ranks: (0..sharers).map(|sharer| rank(sharer) as usize).collect(),
            })
        };
        (0..ep).map(of_owner).collect()
    }
}
