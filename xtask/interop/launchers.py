"""Under the real torchrun, Open MPI and MPICH, a job has all the ranks that were started, or is refused.

Needs Open MPI, and micromamba to fetch MPICH.
"""

import os
import subprocess
import sys
from pathlib import Path

from _cargo import executable

MPICH = Path("target/tools/mpich").resolve()
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--standalone", "--local-addr=127.0.0.1"]
OPEN_MPI = ["mpirun", "--oversubscribe", *"--mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo".split()]
MPIEXEC = [str(MPICH / "bin/mpiexec"), *"-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1".split()]
# These keep MPICH's traffic in shared memory, and let Open MPI run where the checks run as root.
SETTINGS = {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm", "OMPI_ALLOW_RUN_AS_ROOT": "1"}
SETTINGS["OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"] = "1"
JOB_OF_ONE = ["env", "RANK=0", "WORLD_SIZE=1"]
ONE_TASK_STEP = ["env", "SLURM_PROCID=0", "SLURM_STEP_NUM_TASKS=1", "SLURM_JOB_ID=1"]
# A script may start each rank through a shell of its own.
IN_A_SHELL = ["sh", "-c", '"$0"; exit $?']


def run(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, env=os.environ | SETTINGS, capture_output=True, text=True, timeout=120, check=False)


def main() -> None:
    if not MPICH.exists():
        subprocess.run(["micromamba", "create", "-qy", "-p", str(MPICH), "-c", "conda-forge", "mpich"], check=True)
    program = executable(["--example", "count_ranks"])
    against_mpich = {"MPICC": str(MPICH / "bin/mpicc"), "MPICH_CC": "gcc", "CARGO_TARGET_DIR": "target/mpich"}
    with_mpich = ["env", f"LD_LIBRARY_PATH={MPICH / 'lib'}", executable(["--example", "count_ranks"], against_mpich)]

    jobs_of_two = [
        [*TORCHRUN, "--nproc-per-node=2", program],
        [*ONE_TASK_STEP, *TORCHRUN, "--nproc-per-node=2", program],
        [*OPEN_MPI, "-n", "2", program],
        [*OPEN_MPI, "-n", "2", program, "mpi"],
        [*JOB_OF_ONE, *OPEN_MPI, "-n", "2", program],
        [*OPEN_MPI, "-n", "1", *TORCHRUN, "--nproc-per-node=2", program],
        [*MPIEXEC, "-n", "2", program],
        [*MPIEXEC, "-n", "2", *IN_A_SHELL, program],
        [*MPIEXEC, "-n", "2", *with_mpich, "mpi"],
        [*JOB_OF_ONE, *MPIEXEC, "-n", "2", program],
    ]
    for command in jobs_of_two:
        done = run(command)
        lines = sorted(done.stdout.splitlines())
        assert done.returncode == 0 and lines == ["rank 0 counts 2", "rank 1 counts 2"], done

    # Open MPI's library takes each process that another launcher started for a job of its own.
    alone = ["env", "OMPI_MCA_ess_singleton_isolated=1", "OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self"]
    refusals = [
        ([*alone, *TORCHRUN, "--nproc-per-node=2", program, "mpi"], "WORLD_SIZE=2 says that there are more"),
        ([*alone, *MPIEXEC, "-n", "2", program, "mpi"], "PMI_SIZE=2 says that there are more"),
        (["env", "RANK=0", "WORLD_SIZE=2", *OPEN_MPI, "-n", "3", program], "WORLD_SIZE=2, and OMPI_COMM_WORLD_RANK="),
    ]
    for command, reason in refusals:
        done = run(command)
        assert done.returncode != 0 and "counts" not in done.stdout and reason in done.stderr, done
    print(f"{len(jobs_of_two)} launches have all their ranks, and {len(refusals)} wrong ones are refused")


if __name__ == "__main__":
    main()
