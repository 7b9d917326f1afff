//! Sub-communicators for the named groups of a plan.

use std::ptr::null_mut;

use shardwright_comm_groups::{Backend, Creation, Fingerprint, Rank, Settings};

use super::{Communicator, Config, Error};

/// The id with which a rank says that it is no member.
const NO_MEMBER: u64 = 0xffff_ffff;

/// HCCL joins devices only, so groups on the host get no communicator; nor does a lone rank, unless it is exclusive.
impl Backend for Communicator {
    type Error = Error;

    fn place(&self) -> (Rank, u32) {
        (Rank(self.rank()), self.ranks())
    }

    fn compare(&mut self, ours: Fingerprint) -> Result<Option<(Rank, Fingerprint)>, Error> {
        let device = self.handle.device.clone();
        let stream = device.stream()?;
        let mut all = device.allocate(size_of::<u64>() as u64 * u64::from(self.ranks()))?;
        self.all_gather(&device.upload(&ours.0.to_le_bytes())?, &mut all, &stream)?;
        let all = all.to_vec()?;
        let theirs = all
            .as_chunks()
            .0
            .iter()
            .map(|&bytes| Fingerprint(u64::from_le_bytes(bytes)));
        Ok((0..)
            .map(Rank)
            .zip(theirs)
            .find(|&(_, theirs)| theirs != ours))
    }

    fn create(&mut self, creation: &Creation<'_>) -> Result<Option<Self>, Error> {
        if creation.settings.on_host {
            return Ok(None);
        }
        if self.handle.parent.is_some() {
            return Err(Error::Invalid(format!(
                "HCCL cannot cut groups from the sub-communicator {}",
                self.name()
            )));
        }
        // Names must be unique in the process, which may have other worlds.
        let world = self.name().bytes().fold(0u32, |hash, byte| {
            hash.wrapping_mul(31).wrapping_add(byte.into())
        });
        let config = Config::default()
            .with_buffer_mib(creation.settings.buffer_mib)
            .with_mode(creation.settings.mode)
            .with_name(format!("{}_{world:08x}", creation.name()));
        if creation.members.position(Rank(self.rank())).is_some() {
            let members: Vec<u32> = creation.members.ranks().map(|rank| rank.0).collect();
            return self.cut(&members, creation.id.to_u64(), &config).map(Some);
        }
        let size = creation.members.size();
        // SAFETY: the list may be null beside this id.
        unsafe {
            self.handle
                .create_sub(size, null_mut(), NO_MEMBER, 0, &config)
        }?;
        Ok(None)
    }

    fn duplicate(&mut self, settings: Settings, copy: usize) -> Result<Option<Self>, Error> {
        let config = Config::default()
            .with_buffer_mib(settings.buffer_mib)
            .with_mode(settings.mode);
        let all = Vec::from_iter(0..self.ranks());
        self.cut_for(("copy", copy), &all, config).map(Some)
    }

    fn name(&self) -> Option<&str> {
        Some(Communicator::name(self))
    }
}
