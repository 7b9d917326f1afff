//! Reading a rank's place from the variables of its launcher.

use shardwright_det_runtime::{Error, Launch, Launcher};

use crate::Test;

pub const TESTS: &[Test] = &[
    ("f21_nested_launchers", f21_nested_launchers),
    ("f21_broken_variables_are_refused", f21_broken_variables),
    ("jobs_have_names_of_their_own", job_names),
];

fn read(variables: &str) -> Result<Option<Launch>, Error> {
    let value = |name: &str| {
        variables
            .split(' ')
            .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
    };
    Launch::from_variables(|name| value(name).map(str::to_owned))
}

fn place(variables: &str) -> (Launcher, u32, u32, Option<u32>) {
    let launch = read(variables).unwrap().unwrap();
    (
        launch.launcher,
        launch.rank,
        launch.ranks,
        launch.local_ranks,
    )
}

fn f21_nested_launchers() {
    let slurm = "SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_STEP_ID=0";
    let nested = format!("RANK=11 WORLD_SIZE=16 LOCAL_RANK=3 LOCAL_WORLD_SIZE=8 {slurm}");
    assert_eq!(place(&nested), (Launcher::Torchrun, 11, 16, Some(8)));
    assert_eq!(place(slurm), (Launcher::Slurm, 1, 2, None));
    assert_eq!(
        place(&format!(
            "OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 {slurm}"
        )),
        (Launcher::OpenMpi, 2, 3, None)
    );
    assert_eq!(
        place("RANK_ID=7 RANK_SIZE=8 RANK="),
        (Launcher::Ascend, 7, 8, None)
    );
    for (node, tasks) in [4, 4, 3].into_iter().enumerate() {
        let step = format!(
            "SLURM_PROCID=0 SLURM_NTASKS=99 SLURM_STEP_NUM_TASKS=11 SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_NODEID={node}"
        );
        assert_eq!(place(&step), (Launcher::Slurm, 0, 11, Some(tasks)));
    }
    // A batch script is one process, whatever it says of the whole job.
    assert_eq!(read("SLURM_PROCID=0 SLURM_NTASKS=8").unwrap(), None);
}

fn f21_broken_variables() {
    for (variables, message) in [
        (
            "RANK=4 WORLD_SIZE=4",
            "RANK=4 is not below the 4 of WORLD_SIZE",
        ),
        (
            "RANK=0 OMPI_COMM_WORLD_SIZE=2",
            "RANK is set and WORLD_SIZE is not",
        ),
        ("RANK=-1 WORLD_SIZE=2", "RANK=\"-1\" is not a count"),
        (
            "RANK=0 WORLD_SIZE=2 LOCAL_RANK=2 LOCAL_WORLD_SIZE=2",
            "LOCAL_RANK=2 is not below the 2 of LOCAL_WORLD_SIZE",
        ),
        (
            "SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_NODEID=2 SLURM_STEP_TASKS_PER_NODE=2(x2)",
            "SLURM_STEP_TASKS_PER_NODE=\"2(x2)\" gives no count for node 2",
        ),
    ] {
        assert_eq!(read(variables).unwrap_err().to_string(), message);
    }
}

fn job_names() {
    let job = |more: &str| {
        read(&format!(
            "RANK=0 WORLD_SIZE=2 TORCHELASTIC_RUN_ID=none {more}"
        ))
        .unwrap()
        .unwrap()
        .job
    };
    assert_eq!(job(""), None);
    assert_ne!(job("MASTER_PORT=1"), job("MASTER_PORT=2"));
    assert_ne!(
        job("MASTER_PORT=1"),
        job("MASTER_PORT=1 TORCHELASTIC_RESTART_COUNT=1")
    );
    assert_eq!(
        job("MASTER_PORT=1 SHARDWRIGHT_JOB=mine").as_deref(),
        Some("mine")
    );
}
