//! What a launcher tells its processes through the environment.

mod families;
pub(crate) mod host;

use crate::Error;
use families::{Claim, FAMILIES, Variables};
pub use families::{Launch, Launcher};

/// Names the family of variables to believe, where they report_mismatch each other.
const LAUNCHER_VARIABLE: &str = "SHARDWRIGHT_LAUNCHER";
/// A rank table is some kilobytes for each server.
const MAX_RANK_TABLE_BYTES: u64 = 64 << 20;

fn from_environment(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

impl Launch {
    /// Reads the environment; `None` if no launcher started this process.
    ///
    /// # Errors
    /// As for [`from_variables`](Self::from_variables).
    pub fn from_env() -> Result<Option<Self>, Error> {
        let mut launch = Self::from_variables(from_environment)?;
        // MPICH's variables do not identify the job, but its ranks descend from one process.
        if let Some(launch) = &mut launch
            && launch.launcher == Launcher::Mpich
            && launch.job.is_none()
        {
            launch.job = host::launcher_process("PMI_RANK");
        }
        Ok(launch)
    }

    /// Reads one family of variables, and never mixes two.
    ///
    /// Launchers nest and variables are inherited, so several families may be present. The one with
    /// the most ranks counts, if the others can be explained: as the launcher that started one of it
    /// on each machine, or as a job of one. Setting `SHARDWRIGHT_LAUNCHER` to `torchrun`, `openmpi`,
    /// `mpich`, `slurm` or `ascend` settles any other case.
    ///
    /// ```
    /// use shardwright_det_runtime::{Launch, Launcher};
    ///
    /// // Open MPI, in a container that sets PyTorch's variables for a job of one.
    /// let variables =
    ///     [("RANK", "0"), ("WORLD_SIZE", "1"), ("OMPI_COMM_WORLD_RANK", "3"), ("OMPI_COMM_WORLD_SIZE", "4")];
    /// let lookup = |name: &str| Some(variables.iter().find(|pair| pair.0 == name)?.1.to_owned());
    /// let launch = Launch::from_variables(lookup)?.unwrap();
    /// assert_eq!((launch.launcher, launch.rank, launch.ranks), (Launcher::OpenMpi, 3, 4));
    /// # Ok::<(), shardwright_det_runtime::Error>(())
    /// ```
    ///
    /// # Errors
    /// Two families report_mismatch each other, a value is no number, a rank has no size or is not below
    /// it, or Slurm's counts are broken.
    pub fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, Error> {
        Ok(choose(&Variables(&lookup))?.map(|claim| claim.launch))
    }

    /// Refuses a job that is known to have ranks on other machines.
    pub(crate) fn check_one_host(&self) -> Result<(), Error> {
        let variables = Variables(&from_environment);
        let ranks = self.ranks;
        let evidence = if let Some(here) = self.local_ranks {
            (here != ranks)
                .then(|| format!("{here} of the job's {ranks} ranks are on this machine"))
        } else if self.launcher == Launcher::Ascend {
            variables.text("RANK_TABLE_FILE").and_then(|path| {
let most = largest_server(&path).filter(|&most| most < ranks as usize)?;
Some(format!("no server of the rank table {path:?} has more than {most} of the job's {ranks} ranks"))
})
        } else {
            let family = FAMILIES
                .iter()
                .find(|family| family.launcher == self.launcher);
            family.and_then(|family| family.sign_of_several_hosts(&variables))
        };
        evidence.map_or(Ok(()), |evidence| Err(host::several_hosts(&evidence)))
    }

    /// Whether an earlier launch may have had the same name. Real launchers make a new one each time.
    pub(crate) fn name_may_be_reused(&self) -> bool {
        let variables = Variables(&from_environment);
        let is_by_hand = match self.launcher {
            Launcher::Torchrun => variables.torchrun_folder().is_none(),
            Launcher::Ascend => true,
            Launcher::OpenMpi | Launcher::Mpich | Launcher::Slurm => false,
        };
        is_by_hand || variables.has("SHARDWRIGHT_JOB")
    }

    /// Refuses a job whose rank 0 is known to run on another machine.
    pub(crate) fn check_first_host(&self) -> Result<(), Error> {
        let address = Variables(&from_environment)
            .text("MASTER_ADDR")
            .filter(|_| self.local_ranks.is_none());
        match address.filter(|address| host::is_elsewhere(address)) {
            Some(address) => Err(host::several_hosts(&format!(
                "rank 0 is at {address:?}, which is not this host"
            ))),
            None => Ok(()),
        }
    }
}

/// The variables that put this process in a job of several ranks, if any do.
#[allow(dead_code, reason = "only the MPI back end asks")]
pub(crate) fn sign_of_several_ranks() -> Result<Option<String>, Error> {
    let claim = choose(&Variables(&from_environment))?;
    Ok(claim
        .filter(|claim| claim.launch.ranks > 1)
        .map(|claim| claim.to_string()))
}

/// The most devices in one server of an HCCL rank table. A file that does not say gives `None`,
/// since judging it is HCCL's business.
fn largest_server(path: &str) -> Option<usize> {
    std::fs::metadata(path)
        .ok()
        .filter(|file| file.is_file() && file.len() <= MAX_RANK_TABLE_BYTES)?;
    let text = std::fs::read_to_string(path).ok()?;
    let table: serde_json::Value =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).ok()?;
    let servers = table["server_list"].as_array()?.iter();
    servers
        .map(|server| server["device"].as_array().map(Vec::len))
        .collect::<Option<Vec<_>>>()?
        .into_iter()
        .max()
}

fn choose(variables: &Variables<'_>) -> Result<Option<Claim>, Error> {
    if let Some(name) = variables.text(LAUNCHER_VARIABLE) {
        let family = FAMILIES
            .iter()
            .find(|family| family.name.eq_ignore_ascii_case(&name));
        let names = FAMILIES.each_ref().map(|family| family.name).join(", ");
        let family = family.ok_or_else(|| {
            Error::Setup(format!("{LAUNCHER_VARIABLE}={name:?} is none of {names}"))
        })?;
        if !variables.has(family.rank) {
            return Err(Error::Setup(format!(
                "{LAUNCHER_VARIABLE}={name} and {} is not set",
                family.rank
            )));
        }
        return family.read(variables).map(Some);
    }
    let mut present = FAMILIES
        .iter()
        .filter(|family| family.is_present(variables));
    let Some(innermost) = present.next() else {
        return Ok(None);
    };
    // What is broken in an outer family says nothing about this process.
    let mut outer = present.filter_map(|family| family.read(variables).ok());
    outer
        .try_fold(innermost.read(variables)?, |inner, outer| {
            settle(inner, outer, variables)
        })
        .map(Some)
}

/// Chooses between two families, of which `inner` is the one that usually runs inside the other.
fn settle(inner: Claim, outer: Claim, variables: &Variables<'_>) -> Result<Claim, Error> {
    use Launcher::{Ascend, Mpich, OpenMpi, Slurm, Torchrun};
    use std::cmp::Ordering::{Equal, Greater, Less};

    let (ours, theirs) = (&inner.launch, &outer.launch);
    // Anyone can export `RANK`; only torchrun itself sets this.
    let is_torchrun = ours.launcher == Torchrun && variables.has("TORCHELASTIC_RUN_ID");
    let numbers_its_own = is_torchrun || matches!(ours.launcher, OpenMpi | Mpich);
    match ours.ranks.cmp(&theirs.ranks) {
        Greater => Ok(inner),
        Equal if numbers_its_own || ours.rank == theirs.rank => Ok(inner),
        // Each task of a step may run a torchrun of its own, and torchrun does not start steps.
        Less if is_torchrun && matches!(theirs.launcher, Slurm | Ascend) => Ok(inner),
        // An Ascend script starts several ranks from each task of a step.
        Less if ours.launcher == Slurm || (ours.ranks == 1 && !numbers_its_own) => Ok(outer),
        Equal | Less => Err(Error::Setup(format!(
            "the launchers' variables report_mismatch each other: {inner}, and {outer}; \
             unset one pair, or set {LAUNCHER_VARIABLE} to {} or {}",
            inner.family.name, outer.family.name
        ))),
    }
}
