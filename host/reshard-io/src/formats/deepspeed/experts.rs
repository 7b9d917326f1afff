//! DeepSpeed's `MoE` layers. A rank numbers its own experts from 0, and each expert also has a file under its number in
//! the whole model.

use std::collections::HashMap;
use std::path::Path;

use super::files::Files;
use super::zero::Vector;
use crate::Catalog;
use crate::error::{Error, Result};
use crate::pickle::Value;
use crate::torch::file as torch_file;

const MARKER: &str = ".deepspeed_moe.experts.deepspeed_experts.";

/// The layer, the expert's number and the rest of a tensor's name.
fn parted(name: &str) -> Option<(&str, u64, &str)> {
    let (layer, rest) = name.split_once(MARKER)?;
    let (number, rest) = rest.split_once('.')?;
    Some((layer, number.parse().ok()?, rest))
}

#[derive(Default)]
pub(super) struct Experts {
    /// How many each layer has, by its name.
    counts: HashMap<String, u64>,
    /// What their files hold.
    pub saved: Vec<(Value, Value)>,
}

impl Experts {
    pub fn read(
        catalog: &mut Catalog,
        folder: &Path,
        files: &Files,
        model: &Value,
    ) -> Result<Self> {
        if !model.get("ds_autoep_layers").is_none() {
            let problem = "it comes from DeepSpeed's AutoEP, and only the experts of its MoE layer are supported";
            return Err(Error::invalid(folder, problem));
        }
        let mut experts = Self::default();
        let mut files_read = 0;
        for (layer, count) in (0..).zip(model.get("num_experts").items()) {
            let count = count.count().and_then(|count| u32::try_from(count).ok());
            let count =
                count.ok_or_else(|| Error::invalid(folder, "its num_experts are not numbers"))?;
            for expert in 0..count {
                let lack = || {
                    Error::incomplete(
                        folder,
                        format!("the file layer_{layer}_expert_{expert}_* is missing"),
                    )
                };
                let path = files.experts.get(&(layer, expert)).ok_or_else(lack)?;
                let saved = torch_file::open(&mut catalog.sources, path, None)?;
                for (key, _) in saved.pairs() {
                    let own = key
                        .text()
                        .and_then(parted)
                        .filter(|own| own.1 == u64::from(expert));
                    let stray = || Error::invalid(path, format!("{key} is not of expert {expert}"));
                    experts
                        .counts
                        .insert(own.ok_or_else(stray)?.0.into(), count.into());
                }
                experts.saved.extend_from_slice(saved.pairs());
                files_read += 1;
            }
        }
        if files_read != files.experts.len() {
            let problem = format!(
                "its model has {files_read} experts, and it has files for {}; remove the stale files",
                files.experts.len()
            );
            return Err(Error::invalid(folder, problem));
        }
        Ok(experts)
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
            for (name, _) in parameters.iter_mut().filter(|_| ep > 1) {
                let misfit = || {
                    format!(
                        "{ep} ranks have a {name:?} each, and it is not of experts that they divide"
                    )
                };
                let (layer, local, rest) = parted(name).ok_or_else(misfit)?;
                let count = self
                    .counts
                    .get(layer)
                    .filter(|&&count| count.is_multiple_of(ep) && local < count / ep);
                let number = owner * (count.ok_or_else(misfit)? / ep) + local;
                *name = format!("{layer}{MARKER}{number}.{rest}");
            }
            let rank = |sharer| match is_data_first {
                true => owner * sharers + sharer,
                false => sharer * ep + owner,
            };
            Ok(Vector {
                number: vector.number,
                parameters,
                ranks: (0..sharers).map(|sharer| rank(sharer) as usize).collect(),
            })
        };
        (0..ep).map(of_owner).collect()
    }
}
