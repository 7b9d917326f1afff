//! Comparing two checkpoints: all that a conversion accounts for.

mod entries;
mod files;

use crate::conventions::state_dict::Keys;
use crate::error::Result;
use crate::optimizer::STATE_PREFIX;
use crate::{Checkpoint, Comparison, DiffOptions, EntryDifference, EntryKind};

impl Checkpoint {
    /// What differs from `second`: tensors bit for bit, the optimizer's state, other entries, the config and the
    /// other files. Threads call `progress` with the bytes of this checkpoint done since their last call.
    ///
    /// # Errors
    /// If copies within either checkpoint disagree, either is damaged or changes meanwhile, or a read fails.
    pub fn diff(&self, second: &Self, progress: impl Fn(u64) + Sync) -> Result<Comparison> {
        self.diff_with(second, &DiffOptions::default(), progress)
    }

    /// The same, perhaps within a tolerance.
    ///
    /// # Errors
    /// As [`Checkpoint::diff`].
    pub fn diff_with(
        &self,
        second: &Self,
        options: &DiffOptions,
        progress: impl Fn(u64) + Sync,
    ) -> Result<Comparison> {
        let mut found = self.compare_state(second, options, &progress)?;
        files::compare([self, second], options, &mut found)?;
        Ok(found)
    }

    /// All but the files beside them.
    fn compare_state(
        &self,
        second: &Self,
        options: &DiffOptions,
        progress: &(dyn Fn(u64) + Sync),
    ) -> Result<Comparison> {
        let has_optimizer = |side: &Self| {
            side.optimizer.is_some() || side.names().any(|name| name.starts_with(STATE_PREFIX))
        };
        let is_packed = self.optimizer.is_some() || second.optimizer.is_some();
        if is_packed && has_optimizer(self) && has_optimizer(second) {
            let [first, second] = [self, second].map(|side| side.unpacked(Keys::default()));
            return first?.compare_state(&second?, options, progress);
        }
        let mut found = self.compare_tensors(second, options, progress)?;
        if is_packed {
            let state = |side: &Self| {
                side.optimizer
                    .as_ref()
                    .map(|_| "an optimizer's state".into())
            };
            found.entries.push(EntryDifference {
                kind: EntryKind::Entry,
                name: STATE_PREFIX.trim_end_matches('.').into(),
                first: state(self),
                second: state(second),
            });
        }
        found.entries.append(&mut entries::compare(self, second)?);
        Ok(found)
    }
}
