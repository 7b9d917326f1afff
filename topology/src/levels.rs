//! How devices nest into servers and larger units.

use core::num::NonZeroU32;

use crate::{Group, Mesh, MeshError, Rank};

/// A machine's levels, innermost first. Level 0 is a server.
///
/// Each has a bound: how many devices make a server, how many servers make the next unit, and so
/// on. The last may be unlimited. Rank `r` is taken to run on device `r`, so the last server may be
/// partly filled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Levels {
    /// Devices in one unit of each level; 0 stands for unlimited.
    units: [u32; Self::MAX],
    count: u8,
}

impl Levels {
    /// The most levels in a machine.
    pub const MAX: usize = 6;

    /// Takes one bound for each level, with `None` for unlimited.
    ///
    /// # Errors
    /// If a bound is 0, an inner level is unlimited, or there are too few or too many levels or
    /// devices.
    pub const fn new(bounds: &[Option<u32>]) -> Result<Self, LevelError> {
        let given = bounds.len();
        if given == 0 || given > Self::MAX {
            return Err(LevelError::LevelCount { given });
        }
        let mut units = [0; Self::MAX];
        let mut devices = 1u32;
        let mut level = 0;
        while level < bounds.len() {
            devices = match bounds[level] {
                Some(0) => {
                    return Err(LevelError::Zero {
                        what: "the size of a level",
                    });
                }
                Some(bound) => match devices.checked_mul(bound) {
                    Some(devices) => devices,
                    None => return Err(LevelError::TooManyDevices),
                },
                None if level + 1 == bounds.len() => 0,
                None => return Err(LevelError::InnerUnlimited { level }),
            };
            units[level] = devices;
            level += 1;
        }
        Ok(Self {
            units,
            count: bounds.len() as u8,
        })
    }

    /// How many levels there are.
    pub const fn count(&self) -> usize {
        self.count as usize
    }

    /// Each level's bound.
    pub fn bounds(&self) -> impl ExactSizeIterator<Item = Option<u32>> + Clone {
        (0..self.count()).map(|level| Some(self.unit_size(level)? / self.inner_size(level)))
    }

    /// Devices in one unit of `level`, or `None` if that level is unlimited or absent.
    pub fn unit_size(&self, level: usize) -> Option<u32> {
        let devices = self.units.get(level).copied();
        devices.filter(|&devices| devices != 0)
    }

    /// Devices in a server, or `None` for a machine of one unlimited level.
    pub fn per_server(&self) -> Option<u32> {
        self.unit_size(0)
    }

    fn inner_size(&self, level: usize) -> u32 {
        level.checked_sub(1).map_or(1, |inner| self.units[inner])
    }

    /// The product of the bounds under `level`: 1 for level 0, and all of them past the end.
    ///
    /// # Errors
    /// If one of those bounds is unlimited.
    pub fn below(&self, level: usize) -> Result<u32, LevelError> {
        match self.inner_size(level.min(self.count())) {
            0 => Err(LevelError::Unbounded {
                level: self.count() - 1,
            }),
            devices => Ok(devices),
        }
    }

    /// The innermost level of which one unit holds `devices`.
    ///
    /// # Errors
    /// If `devices` is 0 or more than the machine has.
    pub fn top_level(&self, devices: u32) -> Result<usize, LevelError> {
        self.level_between(Rank(0), Rank(count_of(devices)?.get() - 1))
    }

    /// A search limit for `pp`, meant to keep a pipeline within one level.
    ///
    /// It is the most units of the top level that any of `devices`, `devices / 2`, `devices / 4`,
    /// ... fills. It is not monotonic: servers of 8 give 8 for 8 devices and 6 for 12.
    ///
    /// # Errors
    /// As [`Levels::top_level`].
    pub fn pipeline_bound(&self, devices: u32) -> Result<u32, LevelError> {
        (0..=count_of(devices)?.ilog2()).try_fold(1, |bound, halvings| {
            let part = devices >> halvings;
            Ok(bound.max(part / self.inner_size(self.top_level(part)?)))
        })
    }

    /// Splits `devices` into (devices used in each server, servers), ready for
    /// [`crate::factor::primes`].
    ///
    /// # Errors
    /// If `devices` is 0, or spans servers without filling the last.
    pub fn split_server(&self, devices: u32) -> Result<(NonZeroU32, NonZeroU32), LevelError> {
        let per_server = self.per_server().unwrap_or(devices).min(devices);
        if !devices.is_multiple_of(count_of(per_server)?.get()) {
            return Err(LevelError::PartialServer {
                devices,
                per_server,
            });
        }
        Ok((count_of(per_server)?, count_of(devices / per_server)?))
    }

    /// The innermost level of which one unit holds both ranks.
    ///
    /// # Errors
    /// If a rank is past the end of the machine.
    pub fn level_between(&self, a: Rank, b: Rank) -> Result<usize, LevelError> {
        let top = self.count() - 1;
        let highest = a.max(b).0;
        if let Some(capacity) = self.unit_size(top)
            && highest >= capacity
        {
            let devices = u64::from(highest) + 1;
            return Err(LevelError::DoesNotFit { devices, capacity });
        }
        Ok((0..top)
            .find(|&level| a.0 / self.units[level] == b.0 / self.units[level])
            .unwrap_or(top))
    }

    /// The highest level at which two members of a group meet, or `None` for a lone rank.
    ///
    /// # Errors
    /// If a rank is past the end of the machine.
    pub fn crossed_by(&self, group: &Group) -> Result<Option<usize>, LevelError> {
        let level = self.level_between(group.first(), group.last())?;
        Ok((group.size() > 1).then_some(level))
    }

    /// The highest level that any group along `axes` crosses, or `None` if the groups are lone
    /// ranks.
    ///
    /// For a whole job this is a closed form; for a sub-mesh it visits each group.
    ///
    /// # Errors
    /// If an axis is unknown, or the mesh is larger than the machine.
    pub fn crossed(&self, mesh: &Mesh, axes: &[&str]) -> Result<Option<usize>, LevelError> {
        let last = mesh.members().last();
        if last.0 != mesh.size() - 1 {
            let mut groups = mesh.groups(axes)?;
            return groups.try_fold(None, |level, group| Ok(level.max(self.crossed_by(&group)?)));
        }
        let top = self.level_between(Rank(0), last)?;
        let slowest = mesh
            .digits_in(mesh.select(axes)?)
            .rfind(|(_, digit)| digit.size > 1);
        // Groups tile the job in blocks, and a boundary inside a block always cuts some group.
        Ok(slowest.map(|(_, digit)| {
            let block = digit.size * digit.stride;
            (0..top)
                .find(|&level| self.units[level].is_multiple_of(block))
                .unwrap_or(top)
        }))
    }
}

fn count_of(devices: u32) -> Result<NonZeroU32, LevelError> {
    NonZeroU32::new(devices).ok_or(LevelError::Zero {
        what: "the number of devices",
    })
}

error_enum! {
    /// Why a job could not be placed on a machine's levels.
    #[derive(Eq)]
    pub enum LevelError {
        /// A count, a bound or a degree is 0.
        #[non_exhaustive]
        Zero { what: &'static str } => "{what} is 0, and must be at least 1";
        /// No levels, or more than [`Levels::MAX`].
        #[non_exhaustive]
        LevelCount { given: usize } => "a machine has 1 to {} levels, not {given}", Levels::MAX;
        /// A level other than the last is unlimited.
        #[non_exhaustive]
        InnerUnlimited { level: usize } => "level {level} needs a size: only the last level may be unlimited";
        /// The devices do not fit in `u32`.
        TooManyDevices => "that is more than {} devices", u32::MAX;
        /// Devices were counted through an unlimited level.
        #[non_exhaustive]
        Unbounded { level: usize } => "level {level} is unlimited, so its devices cannot be counted";
        /// The job is larger than the machine.
        #[non_exhaustive]
        DoesNotFit { devices: u64, capacity: u32 } => "{devices} devices do not fit in a machine of {capacity}";
        /// The devices fill several servers, and the last only in part.
        #[non_exhaustive]
        PartialServer { devices: u32, per_server: u32 }
            => "{devices} devices do not fill whole servers of {per_server}";
        /// The mesh could not be queried.
        Mesh(error: MeshError) => "{error}";
    }
}

impl From<MeshError> for LevelError {
    fn from(error: MeshError) -> Self {
        Self::Mesh(error)
    }
}
