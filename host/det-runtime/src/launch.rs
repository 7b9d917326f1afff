//! What a launcher tells its processes through the environment.

use crate::Error;

/// A family of environment variables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Launcher {
    /// `RANK` and `WORLD_SIZE`, as `torchrun` sets them.
    Torchrun,
    /// `OMPI_COMM_WORLD_RANK` and `OMPI_COMM_WORLD_SIZE`.
    OpenMpi,
    /// `SLURM_PROCID` within a job step.
    Slurm,
    /// `RANK_ID` and `RANK_SIZE`, as Ascend's scripts set them.
    Ascend,
}

/// This process's place in its job.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Launch {
    /// Who started it.
    pub launcher: Launcher,
    /// Its rank in the job.
    pub rank: u32,
    /// The number of ranks in the job.
    pub ranks: u32,
    /// Its rank on this machine (for Ascend, its device), if the launcher says.
    pub local_rank: Option<u32>,
    /// The number of ranks on this machine, if the launcher says.
    pub local_ranks: Option<u32>,
    /// The index of this machine, if the launcher says.
    pub server: Option<u32>,
    /// A name that the job's ranks share and no other job has: `SHARDWRIGHT_JOB` if that is set,
    /// and else the launcher's own identity of the job, if it gives one.
    pub job: Option<String>,
}

struct Family {
    launcher: Launcher,
    rank: &'static str,
    ranks: &'static [&'static str],
    local_rank: &'static str,
    local_ranks: Option<&'static str>,
    server: Option<&'static str>,
    /// Any one of these tells jobs apart.
    identity: &'static [&'static str],
    /// These tell apart the jobs that share an identity.
    refinements: &'static [&'static str],
}

/// Launchers nest, so the innermost comes first.
const FAMILIES: [Family; 4] = [
    Family {
        launcher: Launcher::Torchrun,
        rank: "RANK",
        ranks: &["WORLD_SIZE"],
        local_rank: "LOCAL_RANK",
        local_ranks: Some("LOCAL_WORLD_SIZE"),
        server: Some("GROUP_RANK"),
        identity: &["MASTER_PORT", "TORCHELASTIC_RUN_ID"],
        refinements: &["MASTER_ADDR", "TORCHELASTIC_RESTART_COUNT"],
    },
    Family {
        launcher: Launcher::OpenMpi,
        rank: "OMPI_COMM_WORLD_RANK",
        ranks: &["OMPI_COMM_WORLD_SIZE"],
        local_rank: "OMPI_COMM_WORLD_LOCAL_RANK",
        local_ranks: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
        server: None,
        identity: &["PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"],
        // A job id has only 16 bits of the launcher's process id; this key is random.
        refinements: &["OMPI_MCA_orte_precondition_transports"],
    },
    Family {
        launcher: Launcher::Slurm,
        rank: "SLURM_PROCID",
        ranks: &["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"],
        local_rank: "SLURM_LOCALID",
        local_ranks: None,
        server: Some("SLURM_NODEID"),
        identity: &["SLURM_JOB_ID", "SLURM_JOBID"],
        refinements: &["SLURM_STEP_ID", "SLURM_STEPID"],
    },
    Family {
        launcher: Launcher::Ascend,
        rank: "RANK_ID",
        ranks: &["RANK_SIZE"],
        local_rank: "ASCEND_DEVICE_ID",
        local_ranks: None,
        server: None,
        identity: &["JOB_ID", "RANK_TABLE_FILE"],
        refinements: &[],
    },
];

const SLURM_COUNTS: &str = "SLURM_STEP_TASKS_PER_NODE";

/// A batch script has `SLURM_PROCID` too, but is one process; only `srun` sets these.
const SLURM_STEP: [&str; 4] = [
    "SLURM_STEP_NUM_TASKS",
    SLURM_COUNTS,
    "SLURM_STEP_ID",
    "SLURM_STEPID",
];

impl Launch {
    /// Reads the environment; `None` if no launcher started this process.
    ///
    /// # Errors
    /// As for [`from_variables`](Self::from_variables).
    pub fn from_env() -> Result<Option<Self>, Error> {
        Self::from_variables(|name| {
            std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
        })
    }

    /// Reads the first family of variables that is present, in the order of [`Launcher`], and
    /// never mixes two.
    ///
    /// # Errors
    /// A value is no number, a rank has no size or is not below it, or Slurm's counts are broken.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, Error> {
        let text = |name: &str| {
            lookup(name)
                .map(|value| value.trim().to_owned())
                .filter(|value| !value.is_empty())
        };
        let number = |name: &str| {
            let parse = |value: String| {
                value
                    .parse::<u32>()
                    .map_err(|_| Error::Setup(format!("{name}={value:?} is not a count")))
            };
            text(name).map(parse).transpose()
        };
        let in_step = SLURM_STEP.iter().any(|name| text(name).is_some());
        let mut families = FAMILIES
            .iter()
            .filter(|family| family.launcher != Launcher::Slurm || in_step);
        let Some(family) = families.find(|family| text(family.rank).is_some()) else {
            return Ok(None);
        };

        let size_name = family
            .ranks
            .iter()
            .find(|name| text(name).is_some())
            .unwrap_or(&family.ranks[0]);
        let (Some(rank), Some(ranks)) = (number(family.rank)?, number(size_name)?) else {
            return Err(Error::Setup(format!(
                "{} is set and {size_name} is not",
                family.rank
            )));
        };
        let below = |name: &str, value: u32, size_name: &str, size: u32| match value < size {
            true => Ok(()),
            false => Err(Error::Setup(format!(
                "{name}={value} is not below the {size} of {size_name}"
            ))),
        };
        below(family.rank, rank, size_name, ranks)?;
        let (local_rank, server) = (
            number(family.local_rank)?,
            family.server.map_or(Ok(None), number)?,
        );
        let local_ranks = match (family.launcher, text(SLURM_COUNTS), server) {
            (Launcher::Slurm, Some(counts), Some(server)) => Some(tasks_on_node(&counts, server)?),
            _ => family.local_ranks.map_or(Ok(None), number)?,
        };
        if let (Some(local_rank), Some(local_ranks)) = (local_rank, local_ranks) {
            below(
                family.local_rank,
                local_rank,
                family.local_ranks.unwrap_or(SLURM_COUNTS),
                local_ranks,
            )?;
        }

        // torchrun's run id is "none" unless the user gives one.
        let identifies = |name: &&str| text(name).is_some_and(|value| value != "none");
        let identity = family.identity.iter().any(identifies).then(|| {
            let values = family
                .identity
                .iter()
                .chain(family.refinements)
                .map(|name| text(name).unwrap_or_default());
            format!("{:?} {:?}", family.launcher, values.collect::<Vec<_>>())
        });
        let job = text("SHARDWRIGHT_JOB").or(identity);
        Ok(Some(Self {
            launcher: family.launcher,
            rank,
            ranks,
            local_rank,
            local_ranks,
            server,
            job,
        }))
    }
}

/// One entry of Slurm's compressed counts, in which `2(x3),1` stands for 2, 2, 2, 1.
fn tasks_on_node(counts: &str, node: u32) -> Result<u32, Error> {
    let mut remaining = node;
    for entry in counts.split(',') {
        let repeated = entry
            .strip_suffix(')')
            .and_then(|entry| entry.split_once("(x"));
        let (tasks, nodes) = repeated.unwrap_or((entry, "1"));
        let (Ok(tasks), Ok(nodes)) = (tasks.parse::<u32>(), nodes.parse::<u32>()) else {
            break;
        };
        match remaining.checked_sub(nodes) {
            Some(later) => remaining = later,
            None => return Ok(tasks),
        }
    }
    Err(Error::Setup(format!(
        "{SLURM_COUNTS}={counts:?} gives no count for node {node}"
    )))
}
