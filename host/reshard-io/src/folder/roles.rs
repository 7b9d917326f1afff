//! What a file beside a checkpoint's tensors is, by its name.

use std::sync::LazyLock;

use glob::Pattern;

/// What a file or folder is to the checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// It holds or lists the tensors, so a conversion writes its own.
    Storage,
    /// `config.json`.
    Config,
    /// Other settings that are saved with the weights.
    Settings,
    /// What turns text, pictures or sound into the model's inputs.
    Tokenizer,
    /// Code that its loaders run or read.
    Code,
    /// Its card and its licence.
    Card,
    /// A trainer's optimizer, in files of its own.
    Optimizer,
    /// The rest of what a trainer resumes from.
    Progress,
    /// Nobody knows, so it is carried whole.
    Other,
    /// The same weights for another runtime, or an earlier save that the model's loaders pass over.
    OtherForm,
    /// Another step of the same run.
    OtherStep,
    /// Logs, and what editors, file systems and download tools keep for themselves.
    Clutter,
    /// It can neither be carried nor passed over, for this reason.
    Refused(&'static str),
}

/// Where a trainer's own files go in another trainer's checkpoint, so that neither takes them for its own.
pub(crate) const TRAINER_FOLDER: &str = "trainer-state";

/// These mean nothing at any depth.
const CLUTTER: &str = ".git .git[a-z]* .hg .svn .cache .huggingface .locks .no_exist .msc .mdl .mv ._* .DS_Store \
    .ipynb_checkpoints .idea .vscode .nfs* .*.swp .*shardwright-* Thumbs.db __MACOSX __pycache__ lost+found \
    events.out.tfevents.*";

/// The first that matches a name in the checkpoint's own folders decides.
const ROLES: [(Role, &str); 10] = [
    (
        Role::Clutter,
        "runs logs tb tensorboard tb_logs wandb mlruns swanlog",
    ),
    (Role::Config, "config.json"),
    // The list of chunks is what counts, so data files that it does not name are empty or stale.
    (
        Role::Storage,
        "*.distcp __*.metadata latest_checkpointed_iteration.txt fsdp_config.json",
    ),
    (
        Role::Settings,
        "generation_config.json adapter_config.json hf_quant_config.json quantize_config.json quant_config.json \
        quant_model_description*.json",
    ),
    (
        Role::Tokenizer,
        "tokenizer.json tokenizer_config.json tokenizer.model* spiece.model sentencepiece*.model tekken.json \
        tiktoken.model *.tiktoken vocab.json vocab.txt merges.txt special_tokens_map.json added_tokens.json \
        chat_template.jinja chat_template.json additional_chat_templates *processor_config.json",
    ),
    (
        Role::Code,
        "configuration.json configuration_*.py modeling_*.py tokenization_*.py *processing_*.py modules.json \
        sentence_bert_config.json config_sentence_transformers.json [0-9]_[A-Z]*",
    ),
    (
        Role::Card,
        "README* LICEN[CS]E* NOTICE* USE_POLICY* .eval_results",
    ),
    (
        Role::Optimizer,
        "optimizer.pt optimizer.bin optimizer_[0-9]* rank*-of-*-optimizer.pt zero_to_*.py latest",
    ),
    (
        Role::Progress,
        "trainer_state.json training_args.bin scheduler*.pt scheduler*.bin scaler.pt rng_state*.pth \
        random_states_*.pkl sampler*.bin dl_state_dict*.bin custom_checkpoint_*.pkl pytorch_model_fsdp* data.pt \
        critic train_state.pt latest_train_state.pt run_config.yaml train_dataloader_*.pt shardwright-generated.pt \
        trainer-state",
    ),
    (
        Role::OtherForm,
        "model.safetensors model-*-of-*.safetensors model.safetensors.index.json pytorch_model.bin \
        pytorch_model-*-of-*.bin pytorch_model.bin.index.json adapter_model.bin tf_model*.h5* flax_model*.msgpack* \
        rust_model.ot model*.onnx* *.gguf consolidated*.safetensors* consolidated*.pth original onnx openvino coreml \
        metal sharded",
    ),
];

fn patterns(list: &str) -> Vec<Pattern> {
    let pattern = |text| Pattern::new(text).expect("the lists are sound");
    list.split_whitespace().map(pattern).collect()
}

fn matches(patterns: &[Pattern], name: &str) -> bool {
    patterns.iter().any(|pattern| pattern.matches(name))
}

impl Role {
    /// That of a name in one of the checkpoint's own folders.
    pub fn of(name: &str) -> Self {
        static LISTS: LazyLock<[(Role, Vec<Pattern>); ROLES.len()]> =
            LazyLock::new(|| ROLES.map(|(role, list)| (role, patterns(list))));
        match LISTS.iter().find(|(_, list)| matches(list, name)) {
            _ if is_clutter(name) => Self::Clutter,
            Some((role, _)) => *role,
            None if name.starts_with('.') => Self::Refused("is hidden, and may be private"),
            None => Self::Other,
        }
    }

    /// Whether it says what the model is, and holds none of its state.
    pub fn describes(self) -> bool {
        matches!(
            self,
            Self::Config | Self::Settings | Self::Tokenizer | Self::Code | Self::Card
        )
    }

    pub fn is_trainers(self) -> bool {
        matches!(self, Self::Optimizer | Self::Progress)
    }

    /// Whether an output loses nothing without it.
    pub fn is_dispensable(self) -> bool {
        matches!(
            self,
            Self::Storage | Self::OtherForm | Self::OtherStep | Self::Clutter
        )
    }
}

pub(crate) fn is_clutter(name: &str) -> bool {
    static LIST: LazyLock<Vec<Pattern>> = LazyLock::new(|| patterns(CLUTTER));
    matches(&LIST, name)
}
