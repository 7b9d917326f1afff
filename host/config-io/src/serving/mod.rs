//! The files of serving: tables of runs, profiles and saved deployments.

mod profile;
mod runs;
mod saved;

pub use profile::SavedServingProfile;
pub use runs::{ServingRow, is_serving_table, read_serving_runs};
pub use saved::SavedDeployment;
use shardwright_cost_model::Precision;
use shardwright_cost_model::serving::{Engine, WeightType};
use shardwright_families::Quantisation;

use crate::keys::DeploymentKeys;
use crate::{ClusterConfig, ModelConfig};

impl DeploymentKeys {
    /// The engine and the type of weights that these keys state, or else those that the cluster and the checkpoint
    /// imply.
    ///
    /// # Errors
    /// If the keys state no type, and the checkpoint is quantised in an unknown way.
    pub fn usual(
        &self,
        config: &ModelConfig,
        cluster: &ClusterConfig,
    ) -> Result<(Engine, WeightType), String> {
        let weights = match (self.weight_dtype, config.quantisation()) {
            (Some(weights), _) | (None, Quantisation::Known(weights)) => weights,
            (None, Quantisation::None) if Precision::from(cluster) == Precision::Fp16 => {
                WeightType::Fp16
            }
            (None, Quantisation::None) => WeightType::Bf16,
            (None, Quantisation::Other) => {
                return Err(
                    "the config's quantization_config is of no known kind; give weight_dtype"
                        .into(),
                );
            }
        };
        let engine = Engine::usual_on(cluster.cluster().device().maker())[0];
        Ok((self.engine.unwrap_or(engine), weights))
    }
}
