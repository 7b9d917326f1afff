//! A layout with its job, as `plan --output` saves it.

mod file;

use std::path::Path;

use shardwright_comm_groups::Meshes;
use shardwright_cost_model::{Architecture, Layout, Model, Planner};

use crate::input::{CONFIG_LIMIT, read_text};
use crate::keys::{LayoutKeys, with_stage_layers};
use crate::{ClusterConfig, Error, output};

/// A layout together with the model, cluster, job and profile that it was made for. Its file needs
/// no other. Opening one checks its arithmetic, and never whether it fits or a framework would start it.
///
/// ```
/// use shardwright_config_io::{ClusterConfig, ModelConfig, SavedLayout};
/// use shardwright_cost_model::{Planner, Profile, Space};
///
/// let config = ModelConfig::parse(r#"{"model_type": "gpt2", "n_embd": 768, "n_layer": 12}"#, "config.json")?;
/// let cluster = ClusterConfig::load("ascend-a2")?;
/// let job = config.usual_job(&cluster, 16, None);
/// let planner = Planner::new(config.model(), cluster.cluster(), &job, &Profile::default())?;
/// let best = planner.best(&Space::default()).ok_or("nothing fits")?;
///
/// let text = SavedLayout::new("gpt2", &cluster, &planner, &best.layout)?.to_json();
/// let saved = SavedLayout::parse(&text, "layout.json")?;
/// assert_eq!(saved.planner().estimate(saved.layout())?.time, best.time);
/// assert_eq!(saved.meshes().dp(), best.dp);
/// let error = saved.check_ranks(8).unwrap_err();
/// assert_eq!(error.to_string(), "layout.json: it is for 16 ranks, but there are 8");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct SavedLayout {
    /// What errors call it.
    place: String,
    model_name: String,
    cluster: ClusterConfig,
    planner: Planner,
    layout: Layout,
    keys: LayoutKeys,
    meshes: Meshes,
}

impl SavedLayout {
    /// A layout of the planner's job. `model_name` is for people.
    ///
    /// # Errors
    /// If the planner is for another cluster, or the layout does not divide its model and job.
    pub fn new(
        model_name: &str,
        cluster: &ClusterConfig,
        planner: &Planner,
        layout: &Layout,
    ) -> Result<Self, Error> {
        Self::checked("the layout", model_name, cluster, planner, layout)
    }

    fn checked(
        place: &str,
        model_name: &str,
        cluster: &ClusterConfig,
        planner: &Planner,
        layout: &Layout,
    ) -> Result<Self, Error> {
        let (named, planned) = (cluster.cluster(), planner.cluster());
        if (named.machine(), named.device()) != (planned.machine(), planned.device()) {
            let problem = format!("its planner is not for the cluster {:?}", cluster.name());
            return Err(Error::invalid(place, problem));
        }
        let refused = |rejection| Error::invalid(place, rejection);
        let keys = LayoutKeys::of(planner, layout).map_err(refused)?;
        let sizes = keys.stage_layers.as_deref().unwrap_or_default();
        Ok(Self {
            place: place.to_owned(),
            model_name: model_name.to_owned(),
            cluster: cluster.clone(),
            planner: *planner,
            layout: with_stage_layers(planner, layout, sizes).map_err(refused)?,
            meshes: planner
                .meshes(layout)
                .map_err(|error| Error::invalid(place, error))?,
            keys,
        })
    }

    /// Reads a layout file.
    ///
    /// # Errors
    /// If it cannot be read, or as [`SavedLayout::parse`].
    pub fn read(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        Self::parse(&read_text(path, CONFIG_LIMIT)?, &path.display().to_string())
    }

    /// Writes a layout file, which appears whole or not at all.
    ///
    /// # Errors
    /// If the operating system refuses.
    pub fn write(&self, path: impl AsRef<Path>) -> Result<(), Error> {
        output::write_text(path.as_ref(), &self.to_json())
    }

    /// What its model was called.
    pub fn model_name(&self) -> &str {
        &self.model_name
    }

    /// Its cluster.
    pub fn cluster(&self) -> &ClusterConfig {
        &self.cluster
    }

    /// Its model, cluster, job and profile.
    pub fn planner(&self) -> &Planner {
        &self.planner
    }

    /// The layout.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Its meshes, and so its groups.
    pub fn meshes(&self) -> &Meshes {
        &self.meshes
    }

    /// The layers in each of its `pp × vpp` chunks, in the model's order.
    pub fn stage_layers(&self) -> &[u32] {
        self.keys.stage_layers.as_deref().unwrap_or_default()
    }

    /// Checks that it is for a job of so many ranks.
    ///
    /// # Errors
    /// If not, with both numbers.
    pub fn check_ranks(&self, ranks: u32) -> Result<(), Error> {
        match self.meshes.world() {
            planned if planned == ranks => Ok(()),
            planned => Err(Error::invalid(
                &self.place,
                format!("it is for {planned} ranks, but there are {ranks}"),
            )),
        }
    }

    /// Checks that a model has the sizes that the layout was made for. The vocabulary may differ,
    /// since fine-tuning often adds tokens.
    ///
    /// # Errors
    /// If not, with both figures of every size that differs.
    pub fn check_model(&self, model: &Model) -> Result<(), Error> {
        check_sizes(&self.place, self.planner.model(), model)
    }
}

/// Checks that a model has the sizes of the one that the file called `place` was made for.
pub(crate) fn check_sizes(place: &str, planned: &Model, model: &Model) -> Result<(), Error> {
    let planned = sizes(planned.architecture());
    let differing: Vec<String> = planned
        .into_iter()
        .zip(sizes(model.architecture()))
        .filter(|(planned, given)| planned != given)
        .map(|((what, planned), (_, given))| format!("{planned} {what}, not {given}"))
        .collect();
    if differing.is_empty() {
        return Ok(());
    }
    let problem = format!("it is for a model with {}", differing.join("; "));
    Err(Error::invalid(place, problem))
}

fn sizes(model: &Architecture) -> [(&'static str, u32); 11] {
    let experts = model.experts.unwrap_or_default();
    let dense_layers = experts.leading_dense_layers + experts.other_dense_layers;
    [
        ("layers", model.layers),
        ("hidden units", model.hidden),
        ("attention heads", model.heads),
        ("KV heads", model.kv_heads),
        ("units in a head", model.head_dim),
        ("latent KV units", model.latent.unwrap_or_default().kv_rank),
        ("units in an MLP", model.mlp_width),
        ("experts", experts.routed),
        ("units in an expert", experts.width),
        ("units in the shared experts", experts.shared_width),
        ("dense layers beside those with experts", dense_layers),
    ]
}
