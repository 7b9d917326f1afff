//! The variables that each launcher sets, and reading one launcher's alone.

use std::fmt;
use std::path::Path;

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
    /// `PMI_RANK` and `PMI_SIZE`, as the `mpiexec` of MPICH and of Intel MPI sets them.
    Mpich,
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

pub struct Family {
    pub launcher: Launcher,
    /// What `SHARDWRIGHT_LAUNCHER` calls it.
    pub name: &'static str,
    pub rank: &'static str,
    ranks: &'static [&'static str],
    local_rank: &'static str,
    local_ranks: Option<&'static str>,
    server: Option<&'static str>,
    /// How many machines the job has.
    hosts: &'static [&'static str],
    /// Any one of these tells jobs apart.
    identity: &'static [&'static str],
    /// These tell apart the jobs that share an identity.
    refinements: &'static [&'static str],
}

/// Launchers nest, so the innermost comes first.
pub const FAMILIES: [Family; 5] = [
    Family {
        launcher: Launcher::Torchrun,
        name: "torchrun",
        hosts: &["GROUP_WORLD_SIZE"],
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
        name: "openmpi",
        hosts: &[],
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
        launcher: Launcher::Mpich,
        name: "mpich",
        hosts: &[],
        rank: "PMI_RANK",
        ranks: &["PMI_SIZE"],
        local_rank: "MPI_LOCALRANKID",
        local_ranks: Some("MPI_LOCALNRANKS"),
        server: None,
        identity: &[],
        refinements: &[],
    },
    Family {
        launcher: Launcher::Slurm,
        name: "slurm",
        hosts: &["SLURM_STEP_NUM_NODES"],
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
        name: "ascend",
        hosts: &[],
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

/// The environment, in which a variable that is empty counts as unset.
pub struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    pub fn text(&self, name: &str) -> Option<String> {
        let value = self.0(name)?.trim().to_owned();
        (!value.is_empty()).then_some(value)
    }

    pub fn has(&self, name: &str) -> bool {
        self.text(name).is_some()
    }

    fn number(&self, name: &str) -> Result<Option<u32>, Error> {
        let parse = |value: String| {
            value
                .parse()
                .map_err(|_| Error::Setup(format!("{name}={value:?} is not a count")))
        };
        self.text(name).map(parse).transpose()
    }

    /// The folder that `torchrun` made for this launch, and no other.
    pub fn torchrun_folder(&self) -> Option<String> {
        let file = self.text("TORCHELASTIC_ERROR_FILE")?;
        // The file is `attempt_N/LOCAL_RANK/error.json` in that folder.
        let attempt = Path::new(&file).ancestors().nth(2)?;
        attempt
            .file_name()?
            .to_str()?
            .starts_with("attempt_")
            .then(|| attempt.display().to_string())
    }
}

/// What one family of variables says.
pub struct Claim {
    pub launch: Launch,
    pub family: &'static Family,
    size_name: &'static str,
}

impl fmt::Display for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}={} {}={}",
            self.family.rank, self.launch.rank, self.size_name, self.launch.ranks
        )
    }
}

fn check_below(name: &str, value: u32, size_name: &str, size: u32) -> Result<(), Error> {
    if value >= size {
        return Err(Error::Setup(format!(
            "{name}={value} is not below the {size} of {size_name}"
        )));
    }
    Ok(())
}

impl Family {
    pub fn is_present(&self, variables: &Variables<'_>) -> bool {
        let in_step = SLURM_STEP.iter().any(|name| variables.has(name));
        match self.launcher {
            Launcher::Slurm => in_step && variables.has(self.rank),
            // `srun` sets the `PMI_` variables too, and says more in its own.
            Launcher::Mpich if in_step => variables.has(self.local_rank),
            // With `-pmi-port` there is no rank, which must be an error and not a job of one.
            Launcher::Mpich => variables.has(self.rank) || variables.has(self.local_rank),
            _ => variables.has(self.rank),
        }
    }

    pub fn read(&'static self, variables: &Variables<'_>) -> Result<Claim, Error> {
        let size_name = *self
            .ranks
            .iter()
            .find(|name| variables.has(name))
            .unwrap_or(&self.ranks[0]);
        let half_set =
            |set: &str, unset: &str| Error::Setup(format!("{set} is set and {unset} is not"));
        let rank = variables
            .number(self.rank)?
            .ok_or_else(|| half_set(self.local_rank, self.rank))?;
        let ranks = variables
            .number(size_name)?
            .ok_or_else(|| half_set(self.rank, size_name))?;
        check_below(self.rank, rank, size_name, ranks)?;
        let optional = |name: Option<&str>| name.map_or(Ok(None), |name| variables.number(name));
        let local_rank = variables.number(self.local_rank)?;
        let server = optional(self.server)?;
        let local_ranks = match (self.launcher, variables.text(SLURM_COUNTS), server) {
            (Launcher::Slurm, Some(counts), Some(server)) => Some(tasks_on_node(&counts, server)?),
            _ => optional(self.local_ranks)?,
        };
        if let (Some(local_rank), Some(local_ranks)) = (local_rank, local_ranks) {
            let count_name = self.local_ranks.unwrap_or(SLURM_COUNTS);
            check_below(self.local_rank, local_rank, count_name, local_ranks)?;
        }
        let job = variables
            .text("SHARDWRIGHT_JOB")
            .or_else(|| self.job(variables));
        let launch = Launch {
            launcher: self.launcher,
            rank,
            ranks,
            local_rank,
            local_ranks,
            server,
            job,
        };
        Ok(Claim {
            launch,
            family: self,
            size_name,
        })
    }

    fn job(&self, variables: &Variables<'_>) -> Option<String> {
        // torchrun's run id is "none" unless the user gives one.
        let identifies = |name: &&str| variables.text(name).is_some_and(|value| value != "none");
        self.identity.iter().any(identifies).then(|| {
            let names = self.identity.iter().chain(self.refinements);
            let values = names.map(|name| variables.text(name).unwrap_or_default());
            let folder = variables
                .torchrun_folder()
                .filter(|_| self.launcher == Launcher::Torchrun);
            format!(
                "{:?} {:?}",
                self.launcher,
                values.chain(folder).collect::<Vec<_>>()
            )
        })
    }

    /// A variable that says that the job has several machines.
    pub fn sign_of_several_hosts(&self, variables: &Variables<'_>) -> Option<String> {
        let counts = self.hosts.iter().map(|&name| (name, 1));
        counts
            .chain(self.server.map(|name| (name, 0)))
            .find_map(|(name, most)| {
                let value = variables.number(name).ok()?.filter(|&value| value > most)?;
                Some(format!(
                    "{name}={value} says that the job is on several hosts"
                ))
            })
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
