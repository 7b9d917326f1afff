//! One process filling the output in a hidden folder.

use std::fs::{self, File};

use super::destination::{OUTPUT, REPLACED};
use super::{Contribution, Destination, Output, Progress, access, attempt};
use crate::error::{At, Result};
use crate::parallel;

const KIND: &str = "partial-";

pub(super) fn write(output: &Output<'_>, progress: Progress<'_>) -> Result<Contribution> {
    let destination = output.destination;
    output.source.verify_replicas()?;
    remove_abandoned(destination);
    attempt::remove_attempts(destination, attempt::is_idle);

    let mut holder = tempfile::Builder::new()
        .prefix(&destination.hidden_prefix(KIND))
        .permissions(access::private())
        .tempdir_in(destination.create_workplace()?)
        .at(destination.path())?;
    // The lock is released however the process ends, which marks the holder as abandoned. Where
    // locks do not work, no other run can take one either, so none removes this.
    let lock = File::open(holder.path()).at(destination.path())?;
    let _ = lock.try_lock();
    let folder = holder.path().join(OUTPUT);
    fs::create_dir(&folder).at(destination.path())?;

    let files = output.large.len();
    for first in (0..files).step_by(parallel::threads()) {
        let wave = first..files.min(first + parallel::threads());
        output.write_large(wave, &folder, progress)?;
    }
    output.complete(&folder)?;
    destination.publish(&mut holder, &output.names())?;
    attempt::remove_attempts(destination, |_| true);
    Ok(Contribution {
        files,
        published: true,
    })
}

/// Frees the space that a killed run took. One killed in mid-swap holds the old checkpoint, and stays.
pub(super) fn remove_abandoned(destination: &Destination) {
    for holder in destination.hidden_folders(KIND) {
        if holder.join(OUTPUT).exists()
            && !holder.join(REPLACED).exists()
            && File::open(&holder).is_ok_and(|folder| folder.try_lock().is_ok())
        {
            let _ = fs::remove_dir_all(&holder);
        }
    }
}
