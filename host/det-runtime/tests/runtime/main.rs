//! One suite on all back ends, and faults with real processes. This binary also plays the ranks.

#[cfg(target_os = "linux")]
mod faults;
mod launchers;
#[cfg(feature = "mpi")]
mod over_mpi;
#[cfg(target_os = "linux")]
mod processes;
mod server;
#[cfg(target_os = "linux")]
mod start_up;
mod suite;
mod threads;

use libtest_mimic::{Arguments, Trial};

type Test = (&'static str, fn());

fn trials(group: &str, tests: &[Test]) -> Vec<Trial> {
    let trial = |&(name, test): &Test| {
        Trial::test(format!("{group}::{name}"), move || {
            test();
            Ok(())
        })
    };
    tests.iter().map(trial).collect()
}

fn main() {
    #[cfg(target_os = "linux")]
    if let Ok(role) = std::env::var(processes::ROLE) {
        #[cfg(feature = "mpi")]
        if let Some(role) = role.strip_prefix("mpi ") {
            return over_mpi::play(role);
        }
        processes::give_up_root();
        return faults::play(&role);
    }
    let mut all = trials("threads", threads::TESTS);
    all.extend(trials("server", server::TESTS));
    all.extend(trials("launchers", launchers::TESTS));
    #[cfg(target_os = "linux")]
    all.extend(trials("processes", faults::TESTS));
    #[cfg(target_os = "linux")]
    all.extend(trials("start_up", start_up::TESTS));
    #[cfg(feature = "mpi")]
    all.extend(trials("mpi", over_mpi::TESTS));
    libtest_mimic::run(&Arguments::from_args(), all).exit();
}
