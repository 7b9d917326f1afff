//! Choosing tensors by name, and the type that weights are rounded to.

use glob::Pattern;
use shardwright_families::AnyConfig;

use super::{nested, quantised};
use crate::error::{Error, Result};
use crate::folder::is_named;
use crate::optimizer::STATE_PREFIX;
use crate::state_dict::can_round;
use crate::view::Views;
use crate::{Checkpoint, Dtype, megatron};

/// Which tensors a conversion takes, and in which type. By default it takes all, as they are.
///
/// In a pattern, `*` stands for any text, dots included, `?` for one character, and `[0-3]` for one
/// of some.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Selection {
    /// If there are any, a tensor must match one of these patterns.
    pub only: Vec<String>,
    /// A tensor, entry, setting or file that matches one of these is left out. A file that describes the model,
    /// such as its tokenizer, must be named in full.
    pub skip: Vec<String>,
    /// Leaves out an optimizer's state, whether it is packed, among the tensors or in a file of its own.
    pub without_optimizer: bool,
    /// Weights of 16 bits or more are rounded once, from their stored values, to this
    /// floating-point type. A value that would overflow is an error. A trainer's state, the parts of quantised
    /// weights, and what transformers holds in f32 whatever the model's type keep theirs.
    pub dtype: Option<Dtype>,
}

/// A selection whose patterns are sound.
pub(crate) struct Filter {
    only: Vec<Pattern>,
    skip: Vec<Pattern>,
    without_optimizer: bool,
    pub dtype: Option<Dtype>,
}

impl Filter {
    pub fn new(selection: &Selection) -> Result<Self> {
        if let Some(dtype) = selection.dtype.filter(|&dtype| !can_round(dtype)) {
            return Err(Error::options(format!(
                "weights can be rounded to F64, F32, BF16 or F16, and not to {dtype}"
            )));
        }
        let compiled = |patterns: &[String]| {
            let compile = |text: &String| {
                // To the library, two stars cross folders, which a tensor's name does not have.
                let mut letters = Vec::from_iter(text.chars());
                letters.dedup_by(|next, last| (*last, *next) == ('*', '*'));
                Pattern::new(&String::from_iter(letters)).map_err(|error| {
                    Error::options(format!("{text:?} is not a pattern: {}", error.msg))
                })
            };
            patterns.iter().map(compile).collect::<Result<_>>()
        };
        Ok(Self {
            only: compiled(&selection.only)?,
            skip: compiled(&selection.skip)?,
            without_optimizer: selection.without_optimizer,
            dtype: selection.dtype,
        })
    }

    pub fn skips(&self, name: &str) -> bool {
        self.skip.iter().any(|pattern| pattern.matches(name))
            || (self.without_optimizer && nested::is_optimizer_state(name))
    }

    pub fn keeps(&self, name: &str) -> bool {
        !self.skips(name)
            && (self.only.is_empty() || self.only.iter().any(|pattern| pattern.matches(name)))
    }

    /// Whether it takes the optimizer state that is not among a checkpoint's tensors.
    pub fn keeps_optimizer(&self) -> bool {
        !self.without_optimizer && self.keeps(STATE_PREFIX)
    }

    /// Keeps the selected tensors, and rounds the weights among them. A pattern that finds nothing
    /// here is likely mistyped, unless it has already skipped some of the source's tensors.
    pub fn apply(
        &self,
        source: &Checkpoint,
        config: Option<&AnyConfig>,
        views: &mut Views,
        notes: &mut Vec<String>,
    ) -> Result<()> {
        let finds_none = |pattern: &&Pattern| !views.keys().any(|name| pattern.matches(name));
        let no_match = |pattern: &Pattern| format!("no tensor matches {:?}", pattern.as_str());
        if let Some(mut problem) = self.only.iter().find(finds_none).map(no_match) {
            let example = views.keys().next();
            problem.extend(example.map(|name| format!("; they have names like {name:?}")));
            return Err(Error::options(problem));
        }
        for pattern in self.skip.iter().filter(finds_none) {
            let packed = source.optimizer.as_ref().map(|_| STATE_PREFIX);
            let lost = source.state.lost.keys().map(String::as_str);
            let mut names = source
                .names()
                .chain(source.entries())
                .chain(packed)
                .chain(lost);
            let is_setting = ["args.", "config."]
                .iter()
                .any(|start| pattern.as_str().starts_with(start));
            let names_file = || {
                Ok::<_, Error>(
                    source
                        .all_items()?
                        .keys()
                        .any(|name| is_named(name, pattern)),
                )
            };
            if !is_setting && !names.any(|name| pattern.matches(name)) && !names_file()? {
                notes.push(no_match(pattern) + ", so it skips nothing");
            }
        }
        views.retain(|name, _| self.keeps(name));
        if views.is_empty() && !(self.only.is_empty() && self.skip.is_empty()) {
            return Err(Error::options("the patterns leave no tensor"));
        }
        let Some(dtype) = self.dtype else {
            return Ok(());
        };
        let kept = kept_types(config);
        let keeps_type = |name: &String| {
            quantised::is_part_of_weight(views, name)
                || nested::is_optimizer_state(name)
                || nested::is_trainers_own(name)
                || kept.iter().any(|pattern| pattern.matches(name))
                || source.state.complex.contains(name)
        };
        let keep_types = Vec::from_iter(views.keys().map(keeps_type));
        for (view, keeps_type) in views.values_mut().zip(keep_types) {
            if can_round(view.dtype) && !keeps_type {
                view.dtype = dtype;
            }
        }
        Ok(())
    }
}

/// The tensors that must not be rounded. In any family, only the small differences within a router's bias count.
fn kept_types(config: Option<&AnyConfig>) -> Vec<Pattern> {
    let known = config.and_then(|config| config.known.as_ref());
    let mut endings = vec![
        "e_score_correction_bias".into(),
        "router.expert_bias".into(),
        "*inv_freq".into(),
    ];
    endings.extend(
        known
            .iter()
            .flat_map(|one| one.tensors_that_keep_their_type()),
    );
    let both = |ending: String| [Pattern::new(&ending), Pattern::new(&format!("*.{ending}"))];
    endings.into_iter().flat_map(both).flatten().collect()
}

impl Checkpoint {
    /// Leaves out the files that a filter does.
    pub(crate) fn leave_out(&mut self, filter: &Filter) {
        self.folder.skip.extend(filter.skip.iter().cloned());
        self.folder.without_optimizer |= !filter.keeps_optimizer();
        self.folder.without_progress |= !filter.only.is_empty();
    }

    /// Some of the tensors and entries, under the same names, and perhaps rounded.
    ///
    /// # Errors
    /// If a pattern is unsound, or one of `only` matches nothing.
    pub fn selected(&self, selection: &Selection) -> Result<Self> {
        let filter = Filter::new(selection)?;
        let mut views = self.views();
        let mut notes = Vec::new();
        // Rounding needs no config, so one that cannot be read only names no tensor that must keep its type.
        let config = filter.dtype.and_then(|_| self.read_config().ok()?);
        filter.apply(self, config.as_ref(), &mut views, &mut notes)?;
        let mut selected = self.with_views(views)?;
        selected.leave_out(&filter);
        selected.notes.append(&mut notes);
        selected.dict.state = self.state.clone();
        let entries = &mut selected.dict.state.entries;
        entries.retain(|name, _| filter.keeps(name) || name == megatron::COMMON_ENTRY);
        selected
            .dict
            .state
            .lost
            .retain(|name, _| filter.keeps(name));
        selected.optimizer = self.optimizer.clone().filter(|_| filter.keeps_optimizer());
        if let Some(dtype) = filter.dtype {
            selected.set_config_dtype(dtype)?;
        }
        Ok(selected)
    }
}
