//! Named families, and the communicators that they need.

use shardwright_topology::{Mesh, Rank};

use crate::error::{MAX_FAMILIES, MAX_NAME_BYTES};
use crate::{
    BufferMemory, CommunicatorId, Creation, Family, FamilyError, Members, Membership, Meshes,
    Options, PlanError, Platform, Settings, Text,
};

#[derive(Clone, Copy, Debug)]
struct Entry<'a> {
    name: Text<MAX_NAME_BYTES>,
    family: Family<'a>,
    settings: Settings,
}

/// The named groups of a job, and from them the communicators to create and to share.
///
/// A plan does not know whose it is, so ranks that add the same families derive the same creations. Groups share a
/// communicator when their ranks, expansion mode, buffer size and platform are equal. The first family is the whole
/// job, under the names `default_pg` and `world`.
#[derive(Clone, Debug)]
pub struct Plan<'a> {
    world: u32,
    entries: heapless::Vec<Entry<'a>, MAX_FAMILIES>,
}

impl<'a> Plan<'a> {
    /// The most names in a plan, the world's included.
    pub const MAX_FAMILIES: usize = MAX_FAMILIES;
    /// The longest name, in bytes of UTF-8.
    pub const MAX_NAME_BYTES: usize = MAX_NAME_BYTES;
    /// HCCL's buffer size when `HCCL_BUFFSIZE` is not set.
    pub const DEFAULT_BUFFER_MIB: u32 = 200;

    /// A plan for ranks `0..world`, with the default buffer size and platform.
    ///
    /// # Errors
    /// If `world` is 0.
    pub fn new(world: u32) -> Result<Self, PlanError> {
        Self::with_defaults(world, Self::DEFAULT_BUFFER_MIB, Platform::default())
    }

    /// A plan whose world communicator has this buffer size and platform, as has every request that sets no other.
    ///
    /// # Errors
    /// If `world` or `buffer_mib` is 0.
    pub fn with_defaults(
        world: u32,
        buffer_mib: u32,
        platform: Platform,
    ) -> Result<Self, PlanError> {
        let all = Mesh::new(&[("all", world)]).map_err(|_| PlanError::Zero {
            what: "the number of ranks",
        })?;
        let settings = Options::default()
            .keep_name()
            .resolve(buffer_mib, platform)?;
        let mut plan = Self {
            world,
            entries: heapless::Vec::new(),
        };
        let entry = Entry {
            name: Text::new("default_pg"),
            family: Family::single(all.members()),
            settings,
        };
        plan.entries.push(entry).map_err(|_| PlanError::Full)?;
        Ok(plan)
    }

    /// A plan with a family for each axis of `mesh`, named after it, slowest first.
    ///
    /// # Errors
    /// If an axis has a name that [`add`](Self::add) refuses.
    pub fn for_mesh(mesh: &Mesh) -> Result<Self, PlanError> {
        let mut plan = Self::new(mesh.members().last().0.saturating_add(1))?;
        for (axis, _) in mesh.axes() {
            plan.add(axis, Family::along(mesh, &[axis])?)?;
        }
        Ok(plan)
    }

    /// Adds the families of [`Meshes::USUAL`], and those of HSDP if the meshes have a shard group.
    ///
    /// # Errors
    /// As [`add`](Self::add).
    pub fn add_usual(&mut self, meshes: &Meshes) -> Result<(), PlanError> {
        let names = Meshes::USUAL.iter().chain(meshes.hsdp_names());
        let families = names.filter_map(|&name| Some((name, meshes.family(name).ok()?)));
        self.add_all(families, Options::default())
    }

    /// Adds the groups on the host that coordinate replicas of `tp × cp` consecutive ranks:
    /// `dp_leader_group`, the first rank of each, and then `tp_cpu_group`, the replicas. Each is left out
    /// if its groups would have one rank.
    ///
    /// # Errors
    /// If `tp × cp` does not divide the number of ranks, or as [`add`](Self::add).
    pub fn add_control_groups(&mut self, tp: u32, cp: u32) -> Result<(), PlanError> {
        let block = tp.saturating_mul(cp);
        let dp = self
            .world
            .checked_div(block)
            .ok_or(PlanError::Zero { what: "tp × cp" })?;
        let blocks = Family::strided(self.world, dp, block, 1)?;
        let leaders = Mesh::new(&[("dp", dp), ("block", block)])
            .and_then(|mesh| mesh.group(&["dp"], Rank(0)))
            .map_err(FamilyError::Mesh)?;
        let wanted = [
            (dp > 1).then_some(("dp_leader_group", Family::single(leaders))),
            (block > 1).then_some(("tp_cpu_group", blocks)),
        ];
        self.add_all(wanted.into_iter().flatten(), Options::default().on_host())
    }

    /// Adds all or none.
    pub(crate) fn add_all(
        &mut self,
        mut families: impl Iterator<Item = (&'static str, Family<'a>)>,
        options: Options,
    ) -> Result<(), PlanError> {
        let before = self.entries.len();
        families
            .try_for_each(|(name, family)| self.add_with(name, family, options))
            .inspect_err(|_| self.entries.truncate(before))
    }

    /// Names a family. Adding the same name, groups and options again does nothing.
    ///
    /// # Errors
    /// If the name is bad or stands for something else, a rank is outside the job, or the plan is full.
    pub fn add(&mut self, name: &str, family: Family<'a>) -> Result<(), PlanError> {
        self.add_with(name, family, Options::default())
    }

    /// [`add`](Self::add) with options.
    ///
    /// # Errors
    /// Also, if the buffer size is 0.
    pub fn add_with(
        &mut self,
        name: &str,
        family: Family<'a>,
        options: Options,
    ) -> Result<(), PlanError> {
        let text = Text::new(name);
        if !(1..=Self::MAX_NAME_BYTES).contains(&name.len()) || name.contains(char::is_control) {
            return Err(PlanError::BadName { name: text });
        }
        family.check_range(0, self.world)?;
        let defaults = self.entries[0].settings;
        let mut settings = options.resolve(defaults.buffer_mib, defaults.platform)?;
        let Some(at) = self.find(name) else {
            let entry = Entry {
                name: text,
                family,
                settings,
            };
            return self.entries.push(entry).map_err(|_| PlanError::Full);
        };
        let held = &self.entries[at];
        same_groups(text, &held.family, &family)?;
        // The world's name is always kept.
        settings.keep_name |= at == 0;
        if held.settings != settings {
            return Err(PlanError::OptionsDiffer { name: text });
        }
        Ok(())
    }

    /// The number of ranks in the job.
    pub fn world(&self) -> u32 {
        self.world
    }

    /// Whether the name is in the plan.
    pub fn contains(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    /// Each name with its groups and settings, in the order added.
    pub fn families(&self) -> impl ExactSizeIterator<Item = (&str, &Family<'a>, Settings)> + Clone {
        self.entries
            .iter()
            .map(|entry| (entry.name.as_str(), &entry.family, entry.settings))
    }

    /// The communicators to create, in order, lazily. The world's is not among them.
    pub fn creations(&self) -> impl Iterator<Item = Creation<'_>> {
        let entries = self.entries.iter().enumerate().skip(1);
        entries.flat_map(move |(at, entry)| {
            let groups = (0..entry.family.count()).zip(entry.family.groups());
            groups.filter_map(move |(group, members)| {
                let id = self.communicator(at, group, &members)?;
                (id.family as usize == at).then_some(Creation {
                    id,
                    family: entry.name.as_str(),
                    group,
                    members,
                    settings: entry.settings,
                })
            })
        })
    }

    /// The place of `rank` under a name, or `None` if it is in none of those groups.
    ///
    /// # Errors
    /// If the name is unknown.
    pub fn membership(&self, name: &str, rank: Rank) -> Result<Option<Membership<'_>>, PlanError> {
        Ok(self.membership_at(self.lookup(name)?, rank))
    }

    /// Every group that holds `rank`, the world first.
    pub fn memberships(&self, rank: Rank) -> impl Iterator<Item = Membership<'_>> {
        (0..self.entries.len()).filter_map(move |at| self.membership_at(at, rank))
    }

    /// The device memory that the communicators of `rank` take.
    pub fn buffer_memory(&self, rank: Rank) -> BufferMemory {
        let mut memory = BufferMemory::default();
        for at in 0..self.entries.len() {
            let place = self
                .membership_at(at, rank)
                .filter(|place| !place.settings.on_host);
            if let Some(Membership { settings, .. }) = place
                && let Some(id) = place.and_then(|place| place.communicator)
            {
                let bytes = 2 * (u64::from(settings.buffer_mib) << 20);
                memory.without_reuse.0 += bytes;
                if id.family as usize == at {
                    memory.communicators += 1;
                    memory.with_reuse.0 += bytes;
                }
            }
        }
        memory
    }

    pub(crate) fn membership_at(&self, at: usize, rank: Rank) -> Option<Membership<'_>> {
        let entry = &self.entries[at];
        let (group, members) = entry.family.group_of(rank)?;
        Some(Membership {
            family: entry.name.as_str(),
            group,
            members,
            position: members.position(rank)?,
            communicator: self.communicator(at, group, &members),
            settings: entry.settings,
        })
    }

    /// Of the groups with the same ranks and settings, the one under the earliest name creates the communicator.
    fn communicator(&self, at: usize, group: u32, members: &Members<'_>) -> Option<CommunicatorId> {
        let own = CommunicatorId {
            family: at as u32,
            group,
        };
        let key = self.entries[at].settings.key();
        if key.is_none() || at == 0 {
            return Some(own);
        }
        if members.size() == 1 {
            return None;
        }
        let mut alike = (0..)
            .zip(&self.entries[..at])
            .filter(|(_, earlier)| earlier.settings.key() == key);
        let shared = alike.find_map(|(family, earlier)| {
            Some(CommunicatorId {
                family,
                group: earlier.family.number_of(members)?,
            })
        });
        Some(shared.unwrap_or(own))
    }

    fn find(&self, name: &str) -> Option<usize> {
        if name == "world" {
            return Some(0);
        }
        self.entries
            .iter()
            .position(|entry| entry.name.as_str() == name)
    }

    pub(crate) fn lookup(&self, name: &str) -> Result<usize, PlanError> {
        self.find(name).ok_or_else(|| {
            let mut known = Text::new("");
            for (at, entry) in self.entries.iter().enumerate() {
                known.push(if at == 0 { "" } else { ", " });
                known.push(entry.name.as_str());
            }
            PlanError::UnknownName {
                name: Text::new(name),
                known,
            }
        })
    }
}

/// Finds the first rank in which two families of one name differ.
fn same_groups(
    name: Text<MAX_NAME_BYTES>,
    held: &Family<'_>,
    requested: &Family<'_>,
) -> Result<(), PlanError> {
    let count = held.count().max(requested.count());
    let Some(group) = (0..count).find(|&group| held.get(group) != requested.get(group)) else {
        return Ok(());
    };
    let pair = [held.get(group), requested.get(group)];
    let ranks_at = |position| pair.map(|members| members?.get(position));
    let position = (0..u32::MAX)
        .find(|&position| matches!(ranks_at(position), [a, b] if a != b))
        .unwrap_or(0);
    let [held, requested] = ranks_at(position);
    Err(PlanError::NameTaken {
        name,
        group,
        position,
        held,
        requested,
    })
}
