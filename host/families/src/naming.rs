//! A model's names in saved files, in a live model and in Megatron.

use std::sync::LazyLock;

use crate::ModelConfig;
use crate::config::{Setting, Task};
use crate::cut::CutKind;
use crate::families::{families, wrappers};
use crate::family::{Family, Renamed, renamed};
use crate::module::{Leaf, dotted};
use crate::name_map::{Join, Link, NameMap};
use crate::rules::{is_in_prediction_module, is_tower};
use crate::sizes::PREDICTION_LAYERS;

/// Where a language model lies that was taken from a multimodal one and saved alone.
const TAKEN_FROM_MULTIMODAL: &str = "model.language_model";

impl Family {
    pub(crate) fn body_names(&self) -> Renamed {
        renamed(self.body.name, self.body.live.unwrap_or(self.body.name))
    }

    pub(crate) fn embedding(&self) -> &'static str {
        let mut modules = self.body.children.iter();
        let embedding = modules.find(|module| module.cut.kind == CutKind::Vocabulary);
        embedding.map_or("", |module| module.name)
    }
}

/// Every name that the embedding's weight has in some family, saved or live, the longest first. What
/// comes before it in a state dict is the model's place there.
pub fn embedding_names() -> &'static [String] {
    static NAMES: LazyLock<Vec<String>> = LazyLock::new(|| {
        let alone = families().map(|family| (family.body_names(), family.embedding()));
        let inside = wrappers().map(|wrapper| (wrapper.body, "embed_tokens"));
        let both = |(body, name): (Renamed, &str)| {
            [body.saved, body.live].map(|body| dotted([body, name, "weight"]))
        };
        let mut names = Vec::from_iter(alone.chain(inside).flat_map(both));
        names.sort_by(|a, b| b.len().cmp(&a.len()).then(a.cmp(b)));
        names.dedup();
        names
    });
    &NAMES
}

/// Without the first component, which a model with a head puts before the names of its body.
fn without_base(body: &'static str) -> &'static str {
    body.split_once('.').map_or("", |(_, rest)| rest)
}

/// A leaf, with what comes before its names in this model.
pub(crate) struct Placed {
    pub leaf: Leaf,
    pub under: Renamed,
    pub is_head: bool,
}

impl Placed {
    pub fn saved(&self) -> String {
        dotted([self.under.saved, &self.leaf.saved()])
    }
}

fn renaming(whole: &str, part: &str) -> Link {
    Link {
        whole: whole.into(),
        parts: vec![part.into()],
        join: Join::Rows,
    }
}

/// One link for each run of neighbours that have the same name in the other set.
fn links(
    leaves: &[Placed],
    whole: impl Fn(&Placed) -> Option<String>,
    join: impl Fn(&[Placed]) -> Join,
) -> Vec<Link> {
    let runs = leaves.chunk_by(|a, b| whole(a) == whole(b) && a.saved() != b.saved());
    let link = |run: &[Placed]| {
        Some(Link {
            whole: whole(&run[0])?,
            parts: run.iter().map(Placed::saved).collect(),
            join: join(run),
        })
    };
    runs.filter_map(link).collect()
}

impl ModelConfig {
    /// Whether its names are known. They are not for a language model inside a multimodal one that is unknown.
    pub fn has_known_names(&self) -> bool {
        match self.setting {
            Setting::Alone => true,
            Setting::Inside(_) => self.task != Task::Bare,
            Setting::InsideUnknown => false,
        }
    }

    fn body(&self) -> Renamed {
        let own = self.family.body_names();
        match self.setting {
            Setting::Inside(wrapper) => wrapper.body,
            _ if self.task == Task::Bare => {
                renamed(without_base(own.saved), without_base(own.live))
            }
            _ => own,
        }
    }

    /// The body's leaves in order, and then the output layer.
    pub(crate) fn leaves(&self) -> Vec<Placed> {
        let (under, is_head) = (self.body(), false);
        let body = Leaf::all(self.family.body.children).into_iter();
        let body = body.map(|leaf| Placed {
            leaf,
            under,
            is_head,
        });
        body.chain([self.head()]).collect()
    }

    fn head(&self) -> Placed {
        Placed {
            leaf: Leaf::alone(&self.family.head),
            under: match self.setting {
                Setting::Inside(wrapper) => wrapper.head,
                Setting::Alone | Setting::InsideUnknown => renamed("", ""),
            },
            is_head: true,
        }
    }

    /// The embedding's weight, as saved files name it.
    pub fn embedding_name(&self) -> String {
        dotted([self.body().saved, self.family.embedding(), "weight"])
    }

    /// The output layer's weight likewise, unless the config's class has none.
    pub fn head_name(&self) -> Option<String> {
        (self.task == Task::NextToken).then(|| self.head().saved() + ".weight")
    }

    /// Whether transformers saves this model under its live names, and so without the last step from them.
    pub fn saves_live_names(&self) -> bool {
        self.family.saves_live_names && !matches!(self.setting, Setting::Inside(_))
    }

    /// Between the names that `save_pretrained` writes and those of a live model.
    ///
    /// [`NameMap::parts_of`] takes every name that transformers loads: also those that are saved, those
    /// that published files have, and those of the body alone.
    pub fn live_names(&self) -> NameMap {
        let (leaves, body) = (self.leaves(), self.body());
        let join = |run: &[Placed]| match run[0].leaf.is_stacked_live() {
            true => Join::Experts,
            false => Join::Rows,
        };
        let live_under = |body: &'static str| {
            move |placed: &Placed| {
                let (head, name) = (placed.under.live, placed.leaf.live());
                Some(dotted([if placed.is_head { head } else { body }, &name]))
            }
        };
        let mut all = links(&leaves, live_under(body.live), join);
        let mut bodies = vec![body.saved];
        let mut towers: &[Renamed] = &[];
        if let Setting::Inside(wrapper) = self.setting {
            towers = wrapper.towers;
        } else {
            let Renamed { saved, live } = self.family.body_names();
            bodies.extend([saved, live, without_base(saved), TAKEN_FROM_MULTIMODAL]);
        }
        for start in towers
            .iter()
            .chain([&body])
            .filter(|one| !one.saved.is_empty())
        {
            all.push(renaming(start.live, start.saved));
        }
        all.extend(towers.iter().map(|one| renaming(one.saved, one.saved)));
        for other in bodies {
            all.extend(links(&leaves, live_under(other), join));
            for placed in &leaves {
                let head = placed.under.saved;
                let under = if placed.is_head { head } else { other };
                let names = [placed.leaf.saved(), placed.leaf.alias()];
                all.extend(names.map(|name| renaming(&dotted([under, &name]), &placed.saved())));
            }
        }
        all.into_iter().collect()
    }

    /// Between the names that `save_pretrained` writes and those of Megatron's local layers, with each
    /// layer and expert under its number in the whole model. `None` if the family is not mapped.
    pub fn megatron_names(&self) -> Option<NameMap> {
        if self.family.megatron.is_none() || !matches!(self.setting, Setting::Alone) {
            return None;
        }
        let join = |run: &[Placed]| match run {
            [first, _, ..] if !first.leaf.module().heads.is_empty() => Join::HeadGroups,
            _ => Join::Rows,
        };
        let links = links(&self.leaves(), |placed| placed.leaf.megatron(), join);
        Some(links.into_iter().collect())
    }

    /// The tensors that a prediction layer has besides those of any layer: their names there in Megatron, and in saved
    /// files, which follow DeepSeek V3 and number prediction layer `number` on from the decoder's last.
    pub fn prediction_names(&self, number: u32) -> [(&'static str, String); 4] {
        [
            ("enorm.weight", "enorm.weight"),
            ("hnorm.weight", "hnorm.weight"),
            ("eh_proj.weight", "eh_proj.weight"),
            ("final_layernorm.weight", "shared_head.norm.weight"),
        ]
        .map(|(megatron, saved)| (megatron, self.in_prediction_layer(number, saved)))
    }

    /// The names under which saved files repeat the embedding and the output layer in a prediction layer.
    pub fn prediction_copies(&self, number: u32) -> [String; 2] {
        ["embed_tokens.weight", "shared_head.head.weight"]
            .map(|saved| self.in_prediction_layer(number, saved))
    }

    /// The saved name of `part` of that layer.
    pub fn in_prediction_layer(&self, number: u32, part: &str) -> String {
        let layer = self.model.architecture().layers.saturating_add(number);
        format!("{}.layers.{layer}.{part}", self.body().saved)
    }

    /// Whether a saved tensor is one that the config allows and does not describe: of a tower, a prediction
    /// layer or a head of the model's own.
    pub fn is_beside_the_decoder(&self, name: &str) -> bool {
        let own = name.strip_prefix(&format!("{}.", self.body().saved));
        let layer = own
            .unwrap_or(name)
            .strip_prefix("layers.")
            .and_then(|rest| rest.split('.').next()?.parse().ok());
        let past_the_last =
            layer.and_then(|layer: u32| layer.checked_sub(self.model.architecture().layers));
        past_the_last.is_some_and(|past| Some(past) < self.size(PREDICTION_LAYERS))
            || is_in_prediction_module(name)
            || (self.task == Task::OwnHead && own.is_none())
            || (!matches!(self.setting, Setting::Alone) && is_tower(name))
    }

    /// The ends of the names, saved and live, of the tensors that transformers holds in f32 whatever the
    /// model's type. `*` stands for a number.
    pub fn tensors_that_keep_their_type(&self) -> Vec<String> {
        let mut names = Vec::new();
        for leaf in Leaf::all(self.family.body.children) {
            if leaf.path.iter().any(|module| module.keeps_type) {
                let ending = if leaf.module().is_bare { "" } else { "weight" };
                let spellings = [leaf.saved(), leaf.live(), leaf.alias()];
                names.extend(spellings.map(|name| dotted([&name, ending])));
            }
        }
        names.dedup();
        names
    }
}
