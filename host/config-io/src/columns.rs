//! The columns of a table that nothing reads. One that was meant as a setting would change every answer.

use serde_json::Value;

use crate::input::did_you_mean;

/// Words that mark a column as a setting or a measurement, under some other program's name for it.
const TELLING_WORDS: &str = "parallel parallelism tp pp dp cp ep vpp etp edp sp mbs gbs bs batch microbatch micro \
    recompute recomputation checkpointing ac remat zero fsdp offload seq seqlen sequence stage stages gpu gpus npus \
    nodes devices world precision dtype quantization lora overlap schedule step tensor pipeline expert experts \
    isl osl ttft tpot itl kv draft prefill decode replicas";

/// Such a column is a remark, whatever else its name holds.
const REMARK_PREFIX: &str = "note";

/// Says what is wrong with the keys of `row` that are neither `read` nor merely `descriptive`.
///
/// A key that looks like a setting is an error. For each of the others there is a warning, unless the
/// row also holds a model's own keys.
pub(crate) fn check(
    row: &Value,
    read: &[&str],
    descriptive: &[&str],
    warnings: &mut Vec<String>,
) -> Result<(), String> {
    let holds_model = row.get("model_type").is_some();
    let given = row.as_object().into_iter().flatten();
    for (key, _) in given.filter(|(_, value)| !value.is_null()) {
        let name = key.as_str();
        let is_known = read.contains(&name) || descriptive.contains(&name);
        if is_known || name.is_empty() || name.starts_with(REMARK_PREFIX) {
            continue;
        }
        let plain = name.to_lowercase();
        let is_telling = |word: &str| TELLING_WORDS.split_whitespace().any(|known| known == word);
        // A config has keys such as `num_experts`, and so only the clearest words count beside one.
        let is_setting = match holds_model {
            true => ["parallel_size", "_parallel", "batch", "recompute"]
                .iter()
                .any(|word| plain.contains(word)),
            false => plain.split(|c: char| !c.is_alphanumeric()).any(is_telling),
        };
        // Many plain words are near `other`, which holds only tags.
        let meant = did_you_mean(name, read).filter(|&meant| meant != "other");
        if is_setting || meant.is_some() {
            let hint = meant.map(|meant| format!(" (did you mean {meant:?}?)"));
            return Err(format!(
                "unknown column {name:?}{}. Left out, it could change the answer. \
                 Give it the name of a flag, or call it \"{REMARK_PREFIX}_{name}\" if it is only a remark",
                hint.unwrap_or_default()
            ));
        }
        if !holds_model {
            warnings.push(format!("the column {name:?} is not used"));
        }
    }
    Ok(())
}
