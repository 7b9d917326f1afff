//! Runs the protocol of two processes a step at a time, in every order with up to two switches between them,
//! and with a crash at every step.
//!
//! The file system is real, and as unhelpful as a shared one: no lock shows, and every claim looks dead at once.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;
use std::{fs, io};

use super::{Destination, FileWriter, MayReplace, Output, Processes, Target};
use crate::error::Result;
use crate::state_dict::Buffers;
use crate::{Catalog, StateDict};

const FILES: [&str; 3] = ["first", "second", "index"];
const OLD: &str = "old";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Placing {
    /// The destination is not there, and may not be replaced.
    New,
    Exchange,
    TwoRenames,
    FileByFile,
}

/// One process: what it writes into every file, and its rank if it shares the work.
type Process = (&'static str, Option<u32>);

/// The first process takes some steps and the second some. Then the first finishes, and the second finishes or is dead.
#[derive(Clone, Copy, Debug)]
struct Order {
    steps: [usize; 2],
    second_dies: bool,
}

struct World {
    root: PathBuf,
    placing: Placing,
    order: Order,
    progress: Mutex<Progress>,
    changed: Condvar,
}

#[derive(Default)]
struct Progress {
    taken: [usize; 2],
    has_ended: [bool; 2],
    running: usize,
    /// Every whole checkpoint that has been at the destination.
    published: Vec<String>,
    faults: Vec<String>,
}

thread_local! {
    static CURRENT: RefCell<Option<(Arc<World>, usize)>> = const { RefCell::new(None) };
}

fn current() -> Option<(Arc<World>, usize)> {
    CURRENT.with_borrow(Clone::clone)
}

pub(super) fn can_exchange() -> bool {
    current().is_none_or(|(world, _)| world.placing != Placing::TwoRenames)
}

pub(super) fn has_locks() -> bool {
    current().is_none()
}

pub(super) fn is_durable() -> bool {
    current().is_none()
}

/// Waits for this process's turn. The steps of a dead one fail, and so change nothing.
pub(super) fn step() -> io::Result<()> {
    let Some((world, own)) = current() else {
        return Ok(());
    };
    let mut progress = world.progress.lock().unwrap();
    if progress.taken[own] == world.order.steps[own] && !progress.has_ended[1 - own] {
        world.observe(&mut progress);
        progress.running = 1 - own;
        world.changed.notify_all();
        progress = world
            .changed
            .wait_while(progress, |now| now.running != own)
            .unwrap();
    }
    progress.taken[own] += 1;
    assert!(progress.taken[own] < 1000, "a process never ends");
    if own == 1 && world.order.second_dies && progress.taken[1] > world.order.steps[1] {
        return Err(io::Error::other("it was killed"));
    }
    Ok(())
}

/// The text of each file directly in a folder.
fn contents(folder: &Path) -> BTreeMap<String, String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let read = |entry: fs::DirEntry| {
        Some((
            entry.file_name().into_string().ok()?,
            fs::read_to_string(entry.path()).ok()?,
        ))
    };
    entries.filter_map(read).collect()
}

/// How many files below a folder have this text.
fn count(folder: &Path, text: &str) -> usize {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let below: usize = entries.map(|entry| count(&entry.path(), text)).sum();
    below
        + contents(folder)
            .values()
            .filter(|found| *found == text)
            .count()
}

impl World {
    fn destination(&self) -> PathBuf {
        self.root.join("out")
    }

    /// Checks what must hold whenever a process can be stopped.
    fn observe(&self, progress: &mut Progress) {
        let found = contents(&self.destination());
        let texts = Vec::from_iter(found.values());
        let is_one_kind = texts.iter().all(|text| *text == texts[0]);
        let may_lack_files = match self.placing {
            Placing::New => !self.destination().exists() && progress.published.is_empty(),
            Placing::Exchange => false,
            Placing::TwoRenames => !self.destination().exists(),
            Placing::FileByFile => true,
        };
        if is_one_kind && found.len() == FILES.len() {
            progress.published.push(texts[0].clone());
        } else if !is_one_kind || !may_lack_files {
            progress
                .faults
                .push(format!("the destination holds {found:?}"));
        } else if self.placing != Placing::New {
            let is_somewhere = |text| count(&self.root, text) >= FILES.len();
            let is_replaced = progress.published.iter().any(|text| text != OLD);
            if !is_replaced && !is_somewhere(OLD) {
                progress
                    .faults
                    .push("the old checkpoint is lost, and nothing has replaced it".into());
            }
        }
    }

    fn run(self: &Arc<Self>, own: usize, process: Process, source: &StateDict) -> bool {
        let waiting = self
            .changed
            .wait_while(self.progress.lock().unwrap(), |now| now.running != own);
        drop(waiting);
        CURRENT.set(Some((self.clone(), own)));
        let result = self.write(process, source);
        let mut progress = self.progress.lock().unwrap();
        self.observe(&mut progress);
        if result.is_ok() && !progress.published.iter().any(|text| text == process.0) {
            progress.faults.push(format!(
                "{process:?} succeeded, and its output was never in place"
            ));
        }
        progress.has_ended[own] = true;
        progress.running = 1 - own;
        self.changed.notify_all();
        result.is_ok()
    }

    fn write(&self, (text, rank): Process, source: &StateDict) -> Result<()> {
        let anything: MayReplace = |_, _| Ok(Vec::new());
        let may_replace = (self.placing != Placing::New).then_some(anything);
        let mut destination = Destination::new(source, None, &self.destination(), may_replace)?;
        destination.is_fixed = self.placing == Placing::FileByFile;
        let mut output = Output::new(source, &destination, text);
        for name in &FILES[..2] {
            output.add_large(name, move |target| {
                target.write_at(text.as_bytes(), 0).map(|()| NoJobs)
            });
        }
        output.add_text(FILES[2], text);
        let processes = rank.map(|rank| {
            Processes::new(rank, 2)
                .unwrap()
                .with_patience(Duration::ZERO)
        });
        output.check(processes)?;
        output.write(processes, &|_| {}).map(drop)
    }
}

struct NoJobs;

impl FileWriter for NoJobs {
    fn jobs(&self) -> usize {
        0
    }

    fn run(&self, _: &Target, _: usize, _: &mut Buffers) -> Result<u64> {
        unreachable!("there are no jobs")
    }
}

/// Runs one order, and returns how many steps each process took.
fn try_order(
    processes: [Process; 2],
    placing: Placing,
    order: Order,
    source: &StateDict,
) -> [usize; 2] {
    let root = tempfile::tempdir_in("/dev/shm")
        .or_else(|_| tempfile::tempdir())
        .unwrap();
    let world = Arc::new(World {
        root: root.path().into(),
        placing,
        order,
        progress: Mutex::default(),
        changed: Condvar::new(),
    });
    if placing != Placing::New {
        fs::create_dir(world.destination()).unwrap();
        FILES
            .iter()
            .for_each(|name| fs::write(world.destination().join(name), OLD).unwrap());
    }
    let succeeded = std::thread::scope(|scope| {
        let world = &world;
        let threads = [0, 1].map(|own| scope.spawn(move || world.run(own, processes[own], source)));
        threads.map(|thread| thread.join().unwrap())
    });
    let progress = world.progress.lock().unwrap();
    let case = format!("{processes:?} {placing:?} {order:?} {succeeded:?}");
    assert_eq!(progress.faults, [""; 0], "{case}");
    let is_whole = contents(&world.destination()).len() == FILES.len();
    let is_at_once = matches!(placing, Placing::New | Placing::Exchange);
    let are_peers = processes[0].0 == processes[1].0;
    if order.second_dies {
        assert!(
            !(are_peers && is_at_once) || succeeded[0],
            "{case}: the survivor failed"
        );
        assert!(
            is_whole || !is_at_once || !succeeded[0],
            "{case}: the output is gone"
        );
        return progress.taken;
    }
    assert!(
        is_whole || succeeded == [false; 2],
        "{case}: the output is gone"
    );
    if are_peers && is_at_once {
        assert_eq!(succeeded, [true; 2], "{case}");
        assert_eq!(
            fs::read_dir(&root).unwrap().count(),
            1,
            "{case}: something is left"
        );
    }
    progress.taken
}

/// Tries every `stride`th switch back, from a place that moves with the first switch.
fn explore(processes: [Process; 2], stride: usize) {
    let folder = tempfile::tempdir().unwrap();
    let source = Catalog::new(folder.path()).finish().unwrap();
    let mut orders = 0;
    for placing in [
        Placing::New,
        Placing::Exchange,
        Placing::TwoRenames,
        Placing::FileByFile,
    ] {
        for second_dies in [false, true] {
            let mut steps = [0, 0];
            loop {
                let taken = try_order(processes, placing, Order { steps, second_dies }, &source);
                orders += 1;
                steps = match steps {
                    [first, second] if second < taken[1] => [first, second + stride],
                    [first, _] if first < taken[0] => [first + 1, (first + 1) % stride],
                    _ => break,
                };
            }
        }
    }
    println!("{orders} orders");
    assert!(orders * stride > 3000);
}

const PEERS: [Process; 2] = [("new", Some(0)), ("new", Some(1))];
const RIVALS: [Process; 2] = [("ours", None), ("theirs", None)];
const RIVAL_LAUNCHES: [Process; 2] = [("ours", Some(0)), ("theirs", Some(0))];

#[test]
fn peers_publish_one_whole_output() {
    explore(PEERS, 11);
}

#[test]
fn rival_runs_never_mix_or_empty_the_destination() {
    explore(RIVALS, 3);
    explore(RIVAL_LAUNCHES, 11);
}

#[test]
#[ignore = "a minute; `cargo xtask sweep` runs it"]
fn that_holds_in_every_order() {
    for processes in [PEERS, RIVALS, RIVAL_LAUNCHES] {
        explore(processes, 1);
    }
}
