//! What `xtask/interop/families.py` recorded of transformers' models.

use std::collections::BTreeMap;
use std::fs;

use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest, Sha256};
use shardwright_config_io::ModelConfig;
use shardwright_reshard_io::{Checkpoint, Dtype, TensorFileWriter, TensorInfo};
use tempfile::TempDir;

use crate::support::fixture;

pub type Shapes = BTreeMap<String, Vec<u64>>;
/// Each tensor's shape and the number of its first element. The others count up from there.
pub type Numbered = BTreeMap<String, (Vec<u64>, u32)>;

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Recorded {
    pub config: Value,
    pub parameters: u64,
    /// Digests of the language model's names and shapes.
    pub saved_list: String,
    pub live_list: String,
    /// A digest of its parameters' names, in a live model's order.
    pub parameter_order: String,
    /// The rest is only there for the tiny models.
    pub live: Shapes,
    pub tied: BTreeMap<String, String>,
    pub saved: Numbered,
    pub kept_in_f32: Vec<String>,
    /// A digest of the last rank's shards under TP 2 and PP 2.
    pub last_rank: String,
}

impl Recorded {
    pub fn model(&self) -> ModelConfig {
        ModelConfig::parse(&self.config.to_string(), "the record").unwrap()
    }

    /// The elements are numbered in the order of the live names.
    pub fn numbered_live(&self) -> Numbered {
        let (mut numbered, mut first) = (Numbered::new(), 0);
        for (name, shape) in &self.live {
            numbered.insert(name.clone(), (shape.clone(), first));
            first += shape.iter().product::<u64>() as u32;
        }
        for (head, embedding) in &self.tied {
            numbered.insert(head.clone(), numbered[embedding].clone());
        }
        numbered
    }

    pub fn folder(&self, tensors: &Numbered, dtype: Dtype) -> TempDir {
        let folder = TempDir::new().unwrap();
        let infos = tensors
            .iter()
            .map(|(name, (shape, _))| TensorInfo::new(name, dtype, shape).unwrap());
        let mut writer =
            TensorFileWriter::create(folder.path().join("model.safetensors"), infos).unwrap();
        for (name, (shape, first)) in tensors {
            writer.append(name, &counting(shape, *first)).unwrap();
        }
        writer.finish().unwrap();
        fs::write(folder.path().join("config.json"), self.config.to_string()).unwrap();
        folder
    }
}

pub fn counting(shape: &[u64], first: u32) -> Vec<u8> {
    let elements = (first..).take(shape.iter().product::<u64>() as usize);
    elements.flat_map(u32::to_le_bytes).collect()
}

pub fn record() -> Vec<Recorded> {
    let text = fs::read_to_string(fixture("families.jsonl")).unwrap();
    let mut entries: Vec<Recorded> = text
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect();
    // transformers has Kimi K2 only as DeepSeek V3.
    let mut kimi = entries
        .iter()
        .find(|entry| entry.config["model_type"] == "deepseek_v3")
        .unwrap()
        .clone();
    kimi.config["model_type"] = "kimi_k2".into();
    entries.push(kimi);
    entries
}

pub fn tiny_models() -> impl Iterator<Item = Recorded> {
    record().into_iter().filter(|entry| !entry.live.is_empty())
}

pub fn digest(bytes: impl AsRef<[u8]>) -> String {
    Sha256::digest(bytes)[..8]
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}

#[track_caller]
pub fn assert_holds(checkpoint: &Checkpoint, expected: &Numbered, config: &Value) {
    let names = Vec::from_iter(checkpoint.tensors().map(TensorInfo::name));
    assert_eq!(names, Vec::from_iter(expected.keys()), "{config}");
    for (tensor, (shape, first)) in checkpoint.tensors().zip(expected.values()) {
        let mut bytes = vec![0; tensor.bytes() as usize];
        checkpoint
            .load(tensor.name(), Dtype::U32, &mut bytes)
            .unwrap();
        assert!(
            tensor.shape() == shape && bytes == counting(shape, *first),
            "{} of {config}",
            tensor.name()
        );
    }
}
