//! Starting this binary again as the ranks of a job.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};

/// Set in a rank's process: what it is to do.
pub const ROLE: &str = "SHARDWRIGHT_TEST_ROLE";

/// Root is exempt from limits that users meet, so a rank runs as nobody.
#[allow(unsafe_code)]
pub fn give_up_root() {
    const NOBODY: u32 = 65534;
    if rustix::process::geteuid().is_root() {
        // SAFETY: these calls take no pointers, and the process has only this thread.
        assert!(unsafe { libc::setgid(NOBODY) == 0 && libc::setuid(NOBODY) == 0 });
        // Changing the user hides a process's descriptors from itself.
        rustix::process::set_dumpable_behavior(rustix::process::DumpableBehavior::Dumpable)
            .unwrap();
    }
}

pub fn new_job() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!(
        "test {} {} ../\n$(x)",
        std::process::id(),
        COUNT.fetch_add(1, Ordering::Relaxed)
    )
}

/// A process that is killed when the test lets go of it.
pub struct Process {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Process {
    pub fn start(command: &mut Command) -> Self {
        let mut child = command
            .stdin(Stdio::null())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        Self {
            lines: BufReader::new(child.stdout.take().unwrap()).lines(),
            child,
        }
    }

    /// One rank, whose environment has nothing but these variables.
    pub fn with_variables<'a>(
        role: &str,
        variables: impl IntoIterator<Item = (&'a str, &'a str)>,
    ) -> Self {
        let mut command = Command::new(std::env::current_exe().unwrap());
        let library_path = std::env::vars_os().filter(|(name, _)| name == "LD_LIBRARY_PATH");
        Self::start(
            command
                .env_clear()
                .envs(library_path)
                .env(ROLE, role)
                .envs(variables),
        )
    }

    /// One rank, with the variables that `torchrun` would give it.
    pub fn rank(role: &str, job: &str, rank: u32, ranks: u32) -> Self {
        let (rank, ranks) = (rank.to_string(), ranks.to_string());
        Self::with_variables(
            role,
            [
                ("TORCHELASTIC_RUN_ID", job),
                ("RANK", &rank),
                ("WORLD_SIZE", &ranks),
            ],
        )
    }

    pub fn job(role: &str, ranks: u32) -> Vec<Self> {
        let job = new_job();
        (0..ranks)
            .map(|rank| Self::rank(role, &job, rank, ranks))
            .collect()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Its next line of output; empty once it has ended.
    pub fn line(&mut self) -> String {
        self.lines.next().map(Result::unwrap).unwrap_or_default()
    }

    pub fn signal(&self, signal: rustix::process::Signal) {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.child), signal)
            .unwrap();
    }

    pub fn succeeds(&mut self) -> bool {
        self.child.wait().unwrap().success()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}
