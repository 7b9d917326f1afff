//! Small models whose elements are their own row-major numbers, so a shard shows where it came from.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use shardwright_reshard_io::{
    Checkpoint, Dtype, Error, Reshard, ReshardOptions, TensorFile, TensorFileWriter, TensorInfo,
};
use tempfile::TempDir;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/checkpoints")
        .join(name)
}

pub fn copy_of(name: &str) -> TempDir {
    let copy = TempDir::new().unwrap();
    for entry in fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
        fs::write(
            copy.path().join(entry.file_name()),
            fs::read(entry.path()).unwrap(),
        )
        .unwrap();
    }
    copy
}

/// From 1, so that padding stands out.
pub fn numbered(elements: u64) -> Vec<u8> {
    (1..=elements as u32).flat_map(u32::to_le_bytes).collect()
}

pub fn model(config: Value, tensors: &[(&str, &[u64])]) -> TempDir {
    let folder = TempDir::new().unwrap();
    let infos = tensors
        .iter()
        .map(|(name, shape)| TensorInfo::new(name, Dtype::U32, shape).unwrap());
    let mut writer =
        TensorFileWriter::create(folder.path().join("model.safetensors"), infos).unwrap();
    for (name, shape) in tensors {
        writer
            .append(name, &numbered(shape.iter().product()))
            .unwrap();
    }
    writer.finish().unwrap();
    if !config.is_null() {
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    }
    folder
}

/// One layer of width 4 with 4 query and 2 KV heads of size 1, unless `changes` say otherwise.
pub fn config(model_type: &str, changes: Value) -> Value {
    let mut config = json!({
        "model_type": model_type, "hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 4,
        "num_key_value_heads": 2, "head_dim": 1, "intermediate_size": 4, "vocab_size": 5,
    });
    config
        .as_object_mut()
        .unwrap()
        .extend(changes.as_object().unwrap().clone());
    config
}

/// From words such as `tp 2 fsdp 3`.
pub fn degrees(words: &str) -> ReshardOptions {
    let mut options = ReshardOptions::default();
    for pair in words.split_whitespace().collect::<Vec<_>>().chunks(2) {
        let numbers: Vec<u32> = pair[1].split(',').map(|n| n.parse().unwrap()).collect();
        let degree = Some(numbers[0]);
        match pair[0] {
            "tp" => options.tp = degree,
            "pp" => options.pp = degree,
            "ep" => options.ep = degree,
            "fsdp" => options.fsdp = degree,
            "etp" => options.etp = degree,
            "vpp" => options.vpp = degree,
            "stage-layers" => options.stage_layers = Some(numbers),
            other => panic!("no degree {other}"),
        }
    }
    options
}

/// Vouches for the ranks of PyTorch's safetensors shards, of which these tests always have four.
pub fn open_whole(path: impl AsRef<Path>) -> Result<Checkpoint, Error> {
    let opened = Checkpoint::open(&path)?;
    let mut options = shardwright_reshard_io::OpenOptions::default();
    options.ranks = Some(4);
    match opened.format() {
        shardwright_reshard_io::Format::TorchSafetensors => Checkpoint::open_with(path, &options),
        _ => Ok(opened),
    }
}

pub fn reshard(source: impl AsRef<Path>, options: &ReshardOptions) -> Result<TempDir, Error> {
    let (source, output) = (open_whole(&source)?, TempDir::new().unwrap());
    Reshard::new(&source, &output, options)?
        .write(|_| {})
        .map(|_| output)
}

/// Reshards, and checks that nothing was lost.
#[track_caller]
pub fn split(source: impl AsRef<Path>, words: &str) -> TempDir {
    let output = reshard(&source, &degrees(words)).unwrap();
    let [before, after] =
        [source.as_ref(), output.path()].map(|path| Checkpoint::open(path).unwrap());
    let found = before.diff(&after, |_| {}).unwrap();
    assert!(found.is_empty(), "{found:?}");
    output
}

/// All that a folder holds, sorted.
pub fn names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect();
    names.sort();
    names
}

pub fn tensor_files(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    paths.retain(|path| {
        path.extension()
            .is_some_and(|ending| ending == "safetensors")
    });
    paths.sort();
    paths
}

/// The shape and bytes of a tensor in one file.
pub fn stored(file: &Path, name: &str) -> Option<(Vec<u64>, Vec<u8>)> {
    let file = TensorFile::open(file).unwrap();
    let tensor = file.tensor(name)?;
    let mut bytes = vec![0; tensor.bytes() as usize];
    file.read(name, 0, &mut bytes).unwrap();
    Some((tensor.shape().into(), bytes))
}

/// Asserts, element by element, that each rank holds exactly these indices of `dim` and all of the
/// other dimensions. Indices past the end stand for zero padding.
#[track_caller]
pub fn assert_shards(folder: &TempDir, name: &str, dim: usize, expected: &[impl AsRef<[u64]>]) {
    let whole = Checkpoint::open(folder)
        .unwrap()
        .tensor(name)
        .unwrap()
        .shape()
        .to_vec();
    let (outer, inner): (u64, u64) = (
        whole[..dim].iter().product(),
        whole[dim + 1..].iter().product(),
    );
    let files = tensor_files(folder);
    assert_eq!(files.len(), expected.len());
    for (file, indices) in files.iter().zip(expected.iter().map(AsRef::as_ref)) {
        let (mut shape, mut bytes) = (whole.clone(), Vec::new());
        shape[dim] = indices.len() as u64;
        for (before, &index) in
            (0..outer).flat_map(|before| indices.iter().map(move |index| (before, index)))
        {
            let number = |after| {
                if index < whole[dim] {
                    (before * whole[dim] + index) * inner + after + 1
                } else {
                    0
                }
            };
            bytes.extend((0..inner).flat_map(|after| (number(after) as u32).to_le_bytes()));
        }
        assert!(
            stored(file, name) == Some((shape, bytes)),
            "{name} in {file:?} is not {indices:?} of dimension {dim}"
        );
    }
}

/// The ranks that have a tensor.
pub fn holders(folder: &TempDir, name: &str) -> Vec<usize> {
    tensor_files(folder)
        .iter()
        .enumerate()
        .filter(|(_, file)| stored(file, name).is_some())
        .map(|(rank, _)| rank)
        .collect()
}

#[track_caller]
pub fn refused<T>(result: Result<T, Error>, words: &[&str]) {
    let message = result.err().expect("an error").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message}");
}

/// A safetensors file with any header at all.
pub fn raw_file(path: &Path, header: &str, data: &[u8]) {
    fs::write(
        path,
        [
            &(header.len() as u64).to_le_bytes(),
            header.as_bytes(),
            data,
        ]
        .concat(),
    )
    .unwrap();
}

/// One of PyTorch's shard files, with byte tensors given as name, offsets and shape.
pub fn torch_shard(folder: &Path, number: u32, pieces: &[(&str, [u64; 2], [u64; 2])]) {
    let (mut header, mut offsets, mut end) = (json!({}), json!({}), 0);
    for (name, start, shape) in pieces {
        header[name] = json!({"dtype": "U8", "shape": shape, "data_offsets": [end, end + shape[0] * shape[1]]});
        offsets[name] = json!({"saved_offsets": start, "a_later_key": 1});
        end += shape[0] * shape[1];
    }
    header["__metadata__"] = json!({"DCP_SHARDING_INFO": offsets.to_string()});
    let name = format!("shard-{number:05}-model-00001-of-00001.safetensors");
    raw_file(
        &folder.join(name),
        &header.to_string(),
        &vec![number as u8; end as usize],
    );
}

pub fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

/// Zeroes the checksums of the `torch.save` archives in a file, as PyTorch can, so that an edit is no damage.
pub fn drop_checksums(bytes: &mut [u8]) {
    const CRC: usize = 16;
    for at in 0..bytes.len().saturating_sub(CRC + 4) {
        if bytes[at..].starts_with(b"PK\x01\x02") {
            bytes[at + CRC..][..4].fill(0);
        }
    }
}

/// Replaces the first occurrence.
pub fn replace(path: &Path, old: &[u8], new: &[u8]) {
    edit(path, |bytes| {
        let at = bytes
            .windows(old.len())
            .position(|found| found == old)
            .expect("the bytes to replace");
        bytes.splice(at..at + old.len(), new.iter().copied());
        drop_checksums(bytes);
    });
}

pub enum Expect {
    Halves(usize),
    Copies,
}
pub use Expect::{Copies, Halves};

/// Checks every tensor's two shards at tp 2.
#[track_caller]
pub fn check_at_tp_2(config: Value, tensors: &[(&str, &[u64], Expect)]) {
    let shapes: Vec<_> = tensors
        .iter()
        .map(|(name, shape, _)| (*name, *shape))
        .collect();
    let two = split(model(config, &shapes), "tp 2");
    for (name, shape, expect) in tensors {
        let (dim, ranges) = match *expect {
            Halves(dim) => (dim, [0..shape[dim] / 2, shape[dim] / 2..shape[dim]]),
            Copies => (0, [0..shape[0], 0..shape[0]]),
        };
        assert_shards(&two, name, dim, &ranges.map(Vec::from_iter));
    }
}
