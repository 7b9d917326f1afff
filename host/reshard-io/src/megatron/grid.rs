//! The model-parallel ranks of one stage, and their folders.

use shardwright_comm_groups::{Mesh, Parallelism, Rank};

use super::Args;
use shardwright_placement::smallest_meshes;

const MAX_RANKS: u32 = 65_536;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Grid {
    pub tp: u32,
    pub pp: u32,
    pub ep: u32,
    pub etp: u32,
    /// MindSpeed's `moe_tp_extend_ep`: tensor-parallel ranks share out experts, and do not cut them.
    pub tp_extends_ep: bool,
}

/// One rank of a stage.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Holder {
    pub tp: u32,
    /// Which part of each of its experts it has.
    pub etp: u32,
    /// Which run of experts it has.
    pub owner: u32,
}

impl Grid {
    pub fn of(args: &Args) -> Self {
        let degree = |name| args.count(name).unwrap_or(1);
        let tp = degree("tensor_model_parallel_size");
        let tp_extends_ep = args.is_set("moe_tp_extend_ep");
        let etp = args.count("expert_tensor_parallel_size");
        let etp = args.count("num_experts").and(etp).unwrap_or(tp);
        Self {
            tp,
            pp: degree("pipeline_model_parallel_size"),
            ep: degree("expert_model_parallel_size"),
            etp: if tp_extends_ep { 1 } else { etp },
            tp_extends_ep,
        }
    }

    /// Into how many runs the experts are dealt.
    pub fn owners(&self) -> u32 {
        self.ep
            .saturating_mul(if self.tp_extends_ep { self.tp } else { 1 })
    }

    /// The ranks of one stage that each write a folder of the legacy form.
    pub fn holders(&self) -> Result<Vec<Holder>, String> {
        let Self {
            tp, pp, ep, etp, ..
        } = *self;
        if !tp.is_multiple_of(etp) {
            return Err(format!(
                "etp {etp} does not divide tp {tp}, so two ranks would share a folder of the legacy form"
            ));
        }
        let degrees = Parallelism {
            tp,
            cp: 1,
            pp: 1,
            ep: self.owners(),
            etp: Some(etp),
        };
        let meshes = smallest_meshes(degrees, 1, 1)
            .filter(|meshes| meshes.world().saturating_mul(pp) <= MAX_RANKS);
        let meshes = meshes.ok_or_else(|| {
            format!("tp {tp}, pp {pp} and ep {ep} need more than the limit of {MAX_RANKS} ranks")
        })?;
        let (dense, expert) = (meshes.sharded_dense(), meshes.sharded_expert());
        let along = |mesh: &Mesh, axis: &str, rank: u32| {
            let at = mesh.coordinates(Rank(rank)).expect("a rank of the mesh");
            let place = mesh.axes().position(|(name, _)| name == axis);
            place.map_or(0, |place| at[place])
        };
        let holder = |rank| Holder {
            tp: along(&dense, "tp", rank),
            etp: along(&expert, "tp", rank),
            owner: along(&expert, "ep", rank),
        };
        Ok((0..meshes.world()).map(holder).collect())
    }

    pub fn folder(&self, stage: u32, holder: Holder) -> String {
        let mut name = format!("mp_rank_{:02}", holder.tp);
        let ep = holder.owner / (self.owners() / self.ep).max(1);
        for (degree, index) in [(self.pp, stage), (self.ep, ep)] {
            name.extend((degree > 1).then(|| format!("_{index:03}")));
        }
        name
    }
}
