//! A model's settings, between a config and the arguments of Megatron or MindSpeed-LLM.
//!
//! Both are read into an [`Arithmetic`]. Whatever is written is read back and compared with where it came from, so a
//! setting that one side cannot express is never lost in silence.

mod described;
mod flags;
mod known;
mod made_config;
mod trained;

use serde_json::Value as Json;
use shardwright_families::{AnyConfig, Arithmetic, Meaning};

use super::Filter;
use super::megatron::require;
use crate::Checkpoint;
use crate::error::{Error, Result};
use crate::megatron::Args;
use crate::megatron::names::{self, EMBEDDING};
use crate::pickle::Value;
use crate::view::Views;
pub(crate) use flags::model_flags;

/// What stops a conversion unless the user leaves it out.
pub(crate) struct Unaccounted<'a> {
    filter: &'a Filter,
    /// The name by which to skip each, and what is wrong with it.
    found: Vec<(String, String)>,
}

impl<'a> Unaccounted<'a> {
    pub fn new(filter: &'a Filter) -> Self {
        let found = Vec::new();
        Self { filter, found }
    }

    /// A pattern that starts with a star is meant for tensors, and takes no setting along.
    pub fn is_skipped(&self, name: &str) -> bool {
        self.filter.skips(name) && !self.filter.skips(&format!(".{name}"))
    }

    pub fn add(&mut self, name: &str, problem: String) {
        if !self.is_skipped(name) {
            self.found.push((name.into(), problem));
        }
    }

    /// Fails if anything was added. `remedy` is what to do rather than skip it.
    pub fn refuse(&mut self, source: &Checkpoint, heading: &str, remedy: &str) -> Result<()> {
        if self.found.is_empty() {
            return Ok(());
        }
        let (mut names, problems): (Vec<_>, Vec<_>) = self.found.drain(..).unzip();
        names.dedup();
        let (problems, names) = (problems.join("; "), names.join(" --skip "));
        let problem = format!("{heading}: {problems}; {remedy}--skip {names} goes on regardless");
        Err(Error::invalid(source.path(), problem))
    }
}

fn to_json(value: &Value) -> Option<Json> {
    match value {
        Value::None => Some(Json::Null),
        Value::Bool(flag) => Some((*flag).into()),
        Value::Int(number) => Some((*number).into()),
        Value::Float(number) => Some((*number).into()),
        Value::Text(text) => Some((**text).into()),
        _ if value.is_sequence() => value.items().iter().map(to_json).collect(),
        _ if value.is_dict() => {
            let pair = |(key, value)| Some((key, to_json(value)?));
            value.named().map(pair).collect()
        }
        _ => None,
    }
}

/// One setting on which two accounts of a model differ.
struct Difference {
    argument: &'static str,
    key: &'static str,
    /// As each of the two has it.
    values: [String; 2],
}

/// Where both say something, and not the same.
fn differences(first: &Arithmetic, second: &Arithmetic, is_latent: bool) -> Vec<Difference> {
    type Shown = fn(&Arithmetic) -> Option<String>;
    #[rustfmt::skip]
    const SETTINGS: [(&str, &str, Shown); 9] = [
        ("layernorm_epsilon", "rms_norm_eps", |all| Some(all.epsilon?.to_string())),
        ("rotary_base", "rope_theta", |all| Some(all.rotary_base?.to_string())),
        ("rope_scaling", "rope_scaling", |all| Some(all.scaling.as_ref()?.to_string())),
        ("window_size", "sliding_window", |all| Some(all.window.as_ref()?.to_string())),
        ("moe_router_topk", "num_experts_per_tok", |all| Some(all.top_k?.to_string())),
        ("moe_router_score_function", "scoring_func", |all| {
            Some(if all.router?.is_sigmoid { "sigmoid" } else { "softmax" }.into())
        }),
        ("moe_router_pre_softmax", "norm_topk_prob", |all| Some(all.router?.normalises.to_string())),
        ("moe_router_topk_scaling_factor", "routed_scaling_factor", |all| Some(all.router?.scale.to_string())),
        ("moe_router_group_topk", "topk_group", |all| {
            Some(all.router?.groups.map_or("none".into(), |groups| groups.to_string()))
        }),
    ];
    let scalings = first.scaling.as_ref().zip(second.scaling.as_ref());
    let scale_alike = scalings.is_some_and(|(first, second)| first.is_like(second, is_latent));
    let difference = |(argument, key, shown): (_, _, Shown)| {
        let values = [shown(first)?, shown(second)?];
        let is_same = values[0] == values[1] || (key == "rope_scaling" && scale_alike);
        (!is_same).then_some(Difference {
            argument,
            key,
            values,
        })
    };
    SETTINGS.into_iter().filter_map(difference).collect()
}

/// What the tensors say of a model that its settings depend on.
#[derive(Clone, Copy)]
struct Outline {
    layers: u32,
    is_latent: bool,
    has_experts: bool,
}

/// The settings of a model that has Megatron's names.
pub(super) struct Settings<'a> {
    source: &'a Checkpoint,
    whole: &'a Views,
    outline: Outline,
    left: Unaccounted<'a>,
}

impl<'a> Settings<'a> {
    pub fn new(source: &'a Checkpoint, filter: &'a Filter, whole: &'a Views) -> Self {
        let outline = Outline {
            layers: names::count_layers(whole),
            is_latent: names::is_latent(whole),
            has_experts: names::count_experts(whole) > 0,
        };
        let left = Unaccounted::new(filter);
        Self {
            source,
            whole,
            outline,
            left,
        }
    }

    /// Refuses the arguments that a config has nothing for.
    pub fn account_for(&mut self, args: &Args, config: Option<&AnyConfig>) -> Result<()> {
        known::account(args, config, &[], &mut self.left);
        trained::account(args, self.outline, &mut self.left);
        let heading = "these of the trainer's settings may change the model, and a config has nothing for them";
        self.left.refuse(self.source, heading, "")
    }

    /// Refuses a config that describes another model than was trained.
    pub fn compare(&mut self, args: &Args, config: &AnyConfig) -> Result<()> {
        self.list_contradictions(args, config)?;
        let heading = "the config contradicts the run";
        self.left.refuse(
            self.source,
            heading,
            "give the run's own with --config, or ",
        )
    }

    fn list_contradictions(&mut self, args: &Args, config: &AnyConfig) -> Result<()> {
        let model = require(config)?.0.model().architecture();
        let rows = self.whole.get(EMBEDDING).map(|view| view.rows());
        // A config may count every row that was trained as a word.
        let is_also_right =
            rows == Some(model.vocab.into()) || args.count("vocab_size") == Some(model.vocab);
        let words = args.words().filter(|_| !is_also_right);
        let is_plain = model.latent.is_none();
        for (name, trained, stated) in [
            ("num_layers", args.layers(), model.layers),
            (
                "num_attention_heads",
                args.count("num_attention_heads"),
                model.heads,
            ),
            (
                "num_query_groups",
                args.kv_heads().filter(|_| is_plain),
                model.kv_heads,
            ),
            (
                "kv_channels",
                args.count("kv_channels").filter(|_| is_plain),
                model.head_dim,
            ),
            (
                "qk_head_dim",
                args.latent_key_width().filter(|_| !is_plain),
                model.head_dim,
            ),
            ("vocab_size", words, model.vocab),
        ] {
            if let Some(trained) = trained.filter(|&trained| trained != stated) {
                let problem = format!("{name} is {trained}, and the config says {stated}");
                self.left.add(&format!("args.{name}"), problem);
            }
        }
        let trained = trained::arithmetic(args, self.outline);
        let stated = config.arithmetic().unwrap_or_default();
        for Difference {
            argument,
            key,
            values,
        } in differences(&trained, &stated, self.outline.is_latent)
        {
            let problem = format!(
                "{key} is {} in the run, and {} in the config",
                values[0], values[1]
            );
            self.left.add(&format!("args.{argument}"), problem);
        }
        // A key that is not known stays in the config, where transformers passes over it.
        for (key, value, meaning) in config.keys_with_meaning() {
            if meaning == Meaning::AnotherModel {
                let problem = format!(
                    "the config's {key} is {:.80}, which the run did not have",
                    value.to_string()
                );
                self.left.add(&format!("config.{key}"), problem);
            }
        }
        Ok(())
    }

    /// The config without the keys that would make another model and that the user has skipped, if it has any.
    pub fn without_skipped_keys(&self, config: &AnyConfig) -> Result<Option<AnyConfig>> {
        let mut json = config.json.clone();
        for (key, _, meaning) in config.keys_with_meaning() {
            if meaning == Meaning::AnotherModel && self.left.is_skipped(&format!("config.{key}")) {
                for place in ["", "/rope_scaling", "/rope_parameters"] {
                    if let Some(Json::Object(keys)) = json.pointer_mut(place) {
                        keys.retain(|own, _| own != key);
                    }
                }
            }
        }
        let changed = (json != config.json).then(|| AnyConfig::new(json, "the config"));
        Ok(changed.transpose()?)
    }

    /// The config of a run that comes without one.
    pub fn make_config(&mut self, args: &Args) -> Result<AnyConfig> {
        let trained = trained::arithmetic(args, self.outline);
        let config = made_config::config_from(args, &trained, self.whole)?;
        let made = config.arithmetic().unwrap_or_default();
        for Difference {
            argument,
            key,
            values,
        } in differences(&trained, &made, self.outline.is_latent)
        {
            let problem = format!(
                "{key} is {} in the run, and would be {}",
                values[0], values[1]
            );
            self.left.add(&format!("args.{argument}"), problem);
        }
        let heading = format!(
            "a {} config cannot express the run's settings",
            config.model_type
        );
        self.left.refuse(self.source, &heading, "").map(|()| config)
    }

    /// Gives `args` all that a config says.
    pub fn describe(
        &mut self,
        config: &AnyConfig,
        for_mindspeed: bool,
        args: &mut Args,
    ) -> Result<()> {
        for (key, value, _) in config.keys_with_meaning() {
            self.left.add(
                &format!("config.{key}"),
                format!("{key} is {:.80}", value.to_string()),
            );
        }
        described::set_sizes(config, for_mindspeed, args)?;
        self.spell(
            config.arithmetic().unwrap_or_default(),
            for_mindspeed,
            "config",
            args,
        )
    }

    /// Puts a run's arguments into the other trainer's words.
    pub fn translate(&mut self, for_mindspeed: bool, args: &mut Args) -> Result<()> {
        let trained = trained::arithmetic(args, self.outline);
        if self.outline.has_experts && trained.router.is_none() {
            return Err(Error::no_config(
                "and its arguments do not say how its routers weigh experts",
            ));
        }
        known::account(args, None, &known::IN_BOTH_TRAINERS, &mut self.left);
        self.spell(trained, for_mindspeed, "args", args)
    }

    /// `origin` is how the names of the settings start, for skipping.
    fn spell(
        &mut self,
        mut wanted: Arithmetic,
        for_mindspeed: bool,
        origin: &str,
        args: &mut Args,
    ) -> Result<()> {
        let name =
            |argument, key| format!("{origin}.{}", if origin == "args" { argument } else { key });
        if self.left.is_skipped(&name("rope_scaling", "rope_scaling")) {
            wanted.scaling = None;
        }
        if self.left.is_skipped(&name("window_size", "sliding_window")) {
            wanted.window = None;
        }
        described::set_arithmetic(&wanted, self.outline, for_mindspeed, args);
        let written = trained::arithmetic(args, self.outline);
        for Difference {
            argument,
            key,
            values,
        } in differences(&wanted, &written, self.outline.is_latent)
        {
            let problem = format!("{key} is {}, and would be {}", values[0], values[1]);
            self.left.add(&name(argument, key), problem);
        }
        let trainer = if for_mindspeed {
            "MindSpeed-LLM"
        } else {
            "Megatron"
        };
        let heading = format!(
            "these settings may change the model, and {trainer}'s arguments have nothing for them"
        );
        self.left.refuse(self.source, &heading, "")
    }
}
