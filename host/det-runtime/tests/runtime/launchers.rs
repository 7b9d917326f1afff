//! Reading a rank's place from the variables of its launcher.

use shardwright_det_runtime::{Error, Launch, Launcher};

use crate::Test;

pub const TESTS: &[Test] = &[
    ("nested_launchers", nested_launchers),
    ("broken_variables_are_refused", broken_variables),
    ("a_job_is_never_taken_for_a_smaller_one", never_smaller),
    (
        "contradictions_are_refused_with_both_sides_and_can_be_settled",
        contradictions,
    ),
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

fn nested_launchers() {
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
            "SLURM_PROCID=0 SLURM_NTASKS=99 SLURM_STEP_NUM_TASKS=11 \
             SLURM_STEP_TASKS_PER_NODE=4(x2),3 SLURM_NODEID={node}"
        );
        assert_eq!(place(&step), (Launcher::Slurm, 0, 11, Some(tasks)));
    }
    // A batch script is one process, whatever it says of the whole job.
    assert_eq!(read("SLURM_PROCID=0 SLURM_NTASKS=8").unwrap(), None);
}

fn broken_variables() {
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

fn never_smaller() {
    let open_mpi = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2";
    let mpich = "PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2";
    let step = |tasks| format!("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS={tasks}");
    for (variables, expected) in [
        (mpich.to_owned(), (Launcher::Mpich, 1, 2)),
        (
            format!("RANK=0 WORLD_SIZE=1 {mpich} {}", step(1)),
            (Launcher::Mpich, 1, 2),
        ),
        (
            format!("RANK=0 WORLD_SIZE=1 {open_mpi}"),
            (Launcher::OpenMpi, 1, 2),
        ),
        (
            format!("RANK=0 WORLD_SIZE=1 {}", step(4)),
            (Launcher::Slurm, 0, 4),
        ),
        (
            format!("PMI_RANK=0 PMI_SIZE=4 {}", step(4)),
            (Launcher::Slurm, 0, 4),
        ),
        (
            format!("RANK_ID=5 RANK_SIZE=8 {}", step(1)),
            (Launcher::Ascend, 5, 8),
        ),
        (
            format!("RANK_ID=5 RANK_SIZE=16 {}", step(2)),
            (Launcher::Ascend, 5, 16),
        ),
        // A script may copy one launcher's numbers into another's variables.
        (
            format!("RANK=1 WORLD_SIZE=2 {open_mpi}"),
            (Launcher::Torchrun, 1, 2),
        ),
        // Each task of a sweep runs a torchrun of its own.
        (
            format!("RANK=0 WORLD_SIZE=1 TORCHELASTIC_RUN_ID=a {}", step(4)),
            (Launcher::Torchrun, 0, 1),
        ),
    ] {
        let (launcher, rank, ranks, _) = place(&variables);
        assert_eq!((launcher, rank, ranks), expected, "{variables}");
    }
    let error = read("MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2 PMI_ID=0").unwrap_err();
    assert_eq!(
        error.to_string(),
        "MPI_LOCALRANKID is set and PMI_RANK is not"
    );
}

fn contradictions() {
    let open_mpi = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4";
    for (torch, more) in [
        ("RANK=0 WORLD_SIZE=4", ""),
        ("RANK=1 WORLD_SIZE=2", ""),
        ("RANK=0 WORLD_SIZE=1", "TORCHELASTIC_RUN_ID=a"),
    ] {
        let variables = format!("{torch} {more} {open_mpi}");
        let error = read(&variables).unwrap_err().to_string();
        assert!(
            error.contains(&format!("{torch}, and {open_mpi}"))
                && error.contains("SHARDWRIGHT_LAUNCHER"),
            "{error}"
        );
        assert_eq!(
            place(&format!("{variables} SHARDWRIGHT_LAUNCHER=OpenMPI")),
            (Launcher::OpenMpi, 1, 4, None)
        );
    }
    let error = |choice| {
        read(&format!("{open_mpi} SHARDWRIGHT_LAUNCHER={choice}"))
            .unwrap_err()
            .to_string()
    };
    assert_eq!(
        error("slurm"),
        "SHARDWRIGHT_LAUNCHER=slurm and SLURM_PROCID is not set"
    );
    assert!(error("lsf").ends_with("is none of torchrun, openmpi, mpich, slurm, ascend"));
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
    let launched = |folder, rank| {
        job(&format!(
            "MASTER_PORT=1 TORCHELASTIC_ERROR_FILE=/{folder}/attempt_0/{rank}/error.json"
        ))
    };
    assert!(launched("a", 0) == launched("a", 1) && launched("a", 0) != launched("b", 0));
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
