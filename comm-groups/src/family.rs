//! Lists of disjoint groups.

use shardwright_topology::{Group, Mesh, Rank};

use crate::{FamilyError, Members};

/// The name under which the chosen axes of a mesh are joined. Nobody types it.
const JOINED: &str = "\0";

/// An ordered list of disjoint groups, such as all the tensor-parallel groups of a job.
///
/// It is a `Copy` value of fixed size. Strided and mesh families answer for one rank in constant time; listed groups
/// and starts are borrowed, and searched.
#[derive(Clone, Copy, Debug)]
pub struct Family<'a> {
    form: Form<'a>,
    count: u32,
    /// The highest rank of any group, offset included.
    last: Rank,
    offset: u32,
    only_ends: bool,
    /// Whether the groups' first ranks ascend.
    sorted: bool,
}

#[derive(Clone, Copy, Debug)]
enum Form<'a> {
    /// Along one axis of a mesh, or along none.
    Along(Mesh, &'static [&'static str]),
    /// Evenly spaced groups that tile the ranks from 0: the usual case, and the quickest.
    Tiled(Spacing),
    One(Group),
    /// Evenly spaced groups with these first ranks.
    Started(&'a [Rank], Spacing),
    Listed(&'a [&'a [Rank]]),
}

#[derive(Clone, Copy, Debug)]
struct Spacing {
    size: u32,
    stride: u32,
}

impl<'a> Family<'a> {
    fn of(form: Form<'a>, count: u32, last: Rank) -> Self {
        Self {
            form,
            count,
            last,
            offset: 0,
            only_ends: false,
            sorted: true,
        }
    }

    /// The groups whose ranks differ only on `axes`, adjacent or not, in Megatron's order.
    ///
    /// # Errors
    /// If an axis is unknown or repeated.
    pub fn along(mesh: &Mesh, axes: &[&str]) -> Result<Self, FamilyError> {
        let members = mesh.members();
        let first = mesh.group(axes, members.first())?;
        let size = first.size();
        let covers_job = members.last().0 == members.size() - 1;
        let form = match (first.stride(), axes) {
            (Some(stride), _) if covers_job => Form::Tiled(Spacing { size, stride }),
            (_, []) => Form::Along(*mesh, &[]),
            _ => Form::Along(mesh.flatten(axes, JOINED)?, &[JOINED]),
        };
        Ok(Self::of(form, members.size() / size, members.last()))
    }

    /// One group of a mesh, or all its ranks.
    pub fn single(group: Group) -> Self {
        Self::of(Form::One(group), 1, group.last())
    }

    /// `count` groups of `size` ranks, `stride` apart, that tile `world` ranks. Stride 1 gives consecutive blocks, and
    /// stride `count` interleaves them all.
    ///
    /// # Errors
    /// If `count × size` is not `world`, a number is 0, or `stride` does not divide `count`.
    pub fn strided(world: u32, count: u32, size: u32, stride: u32) -> Result<Self, FamilyError> {
        check_sizes(world, count, size, stride)?;
        let stride = if size == 1 { 1 } else { stride };
        if !count.is_multiple_of(stride) {
            return Err(FamilyError::BadStride { stride, count });
        }
        let last = Rank(world - 1);
        Ok(Self::of(Form::Tiled(Spacing { size, stride }), count, last))
    }

    /// As [`strided`](Self::strided), with each group's first rank given. Their order is kept.
    ///
    /// # Errors
    /// If the sizes are wrong, there are not `count` starts, or the groups overlap or leave the job.
    pub fn strided_from(
        world: u32,
        count: u32,
        size: u32,
        stride: u32,
        starts: &'a [Rank],
    ) -> Result<Self, FamilyError> {
        check_sizes(world, count, size, stride)?;
        let given = starts.len();
        if given as u64 != u64::from(count) {
            return Err(FamilyError::StartCount { given, count });
        }
        let span = u64::from(size - 1) * u64::from(stride);
        let lasts = starts.iter().map(|start| u64::from(start.0) + span);
        Self::checked(
            Form::Started(starts, Spacing { size, stride }),
            world,
            lasts,
        )
    }

    /// Groups as listed. They may differ in size, and need not cover the job.
    ///
    /// # Errors
    /// If there is no group, or one is empty, does not ascend, leaves the job or overlaps another.
    pub fn explicit(world: u32, groups: &'a [&'a [Rank]]) -> Result<Self, FamilyError> {
        if groups.is_empty() {
            return Err(FamilyError::NoGroups);
        }
        for (group, ranks) in (0..=u32::MAX).zip(groups) {
            if ranks.is_empty() {
                return Err(FamilyError::Empty { group });
            }
            if let Some(&[before, rank]) = ranks.windows(2).find(|pair| pair[0] >= pair[1]) {
                return Err(FamilyError::NotAscending {
                    group,
                    before,
                    rank,
                });
            }
        }
        let lasts = groups
            .iter()
            .map(|ranks| u64::from(ranks[ranks.len() - 1].0));
        Self::checked(Form::Listed(groups), world, lasts)
    }

    /// Checks the range and the overlap of groups whose highest ranks are `lasts`.
    fn checked(
        form: Form<'a>,
        world: u32,
        lasts: impl Iterator<Item = u64>,
    ) -> Result<Self, FamilyError> {
        let mut family = Self::of(form, 0, Rank(0));
        for (group, rank) in (0..u32::MAX).zip(lasts) {
            if rank >= u64::from(world) {
                return Err(FamilyError::OutOfRange { group, rank, world });
            }
            family.count = group + 1;
            family.last = family.last.max(Rank(rank as u32));
        }
        family.check_disjoint()?;
        family.sorted = family.groups().map(|group| group.first()).is_sorted();
        Ok(family)
    }

    /// Marks ranks off in a window that fits on the stack, and moves the window to the next rank in use.
    fn check_disjoint(&self) -> Result<(), FamilyError> {
        const WINDOW: usize = 1 << 15;
        let mut next = Some(0);
        while let Some(floor) = next.take() {
            let mut seen = [0u8; WINDOW / 8];
            for (later, group) in (0..self.count).zip(self.groups()) {
                for rank in group.ranks_from(floor) {
                    let bit = (rank.0 - floor) as usize;
                    if bit >= WINDOW {
                        next = Some(next.map_or(rank.0, |next: u32| next.min(rank.0)));
                        break;
                    }
                    if seen[bit / 8] >> (bit % 8) & 1 == 1 {
                        let earlier = self.group_of(rank).map_or(0, |(number, _)| number);
                        let groups = [earlier, later];
                        return Err(FamilyError::Overlap { rank, groups });
                    }
                    seen[bit / 8] |= 1 << (bit % 8);
                }
            }
        }
        Ok(())
    }

    /// Only the first and the last rank of each group: of pipelines, the stages that share tied embeddings.
    pub fn ends(self) -> Self {
        Self {
            only_ends: true,
            ..self
        }
    }

    /// The same groups with `offset` added to every rank, for a model that sits after another in one job.
    ///
    /// # Errors
    /// If a rank no longer fits in a `u32`.
    pub fn shifted(self, offset: u32) -> Result<Self, FamilyError> {
        self.check_range(offset, u32::MAX)?;
        Ok(Self {
            offset: self.offset + offset,
            last: Rank(self.last.0 + offset),
            ..self
        })
    }

    pub(crate) fn check_range(&self, offset: u32, world: u32) -> Result<(), FamilyError> {
        let rank = u64::from(self.last.0) + u64::from(offset);
        if rank < u64::from(world) {
            return Ok(());
        }
        let group = self.group_of(self.last).map_or(0, |(number, _)| number);
        Err(FamilyError::OutOfRange { group, rank, world })
    }

    /// How many groups there are: at least 1.
    pub fn count(&self) -> u32 {
        self.count
    }

    /// The group with this number.
    pub fn get(&self, number: u32) -> Option<Members<'a>> {
        let members = match self.form {
            Form::Along(ref mesh, axes) => Members::of(mesh.group_at(axes, number).ok()??),
            Form::Tiled(Spacing { size, stride }) => (number < self.count).then(|| {
                let first = number / stride * stride * size + number % stride;
                Members::spaced(Rank(first), stride, size)
            })?,
            Form::One(group) => (number == 0).then(|| Members::of(group))?,
            Form::Started(starts, Spacing { size, stride }) => {
                Members::spaced(*starts.get(number as usize)?, stride, size)
            }
            Form::Listed(groups) => Members::listed(groups.get(number as usize)?),
        };
        Some(self.finish(members))
    }

    fn finish(&self, members: Members<'a>) -> Members<'a> {
        match self.only_ends {
            true => members.ends().shifted(self.offset),
            false => members.shifted(self.offset),
        }
    }

    /// Every group, lazily and in order.
    pub fn groups(&self) -> impl Iterator<Item = Members<'a>> + Clone + use<'a> {
        let family = *self;
        (0..self.count).filter_map(move |number| family.get(number))
    }

    /// The number and the members of the group that holds `rank`, if one does.
    pub fn group_of(&self, rank: Rank) -> Option<(u32, Members<'a>)> {
        let holds = |(_, members): &(u32, Members<'_>)| members.position(rank).is_some();
        if let Form::Tiled(Spacing { size, stride }) = self.form {
            let inner = rank.0.checked_sub(self.offset)?;
            let number = inner / (stride * size) * stride + inner % stride;
            return Some((number, self.get(number)?)).filter(holds);
        }
        if let Form::Along(ref mesh, axes) = self.form {
            let inner = Rank(rank.0.checked_sub(self.offset)?);
            let members = self.finish(Members::of(mesh.group(axes, inner).ok()?));
            return Some((mesh.group_index(axes, inner).ok()?, members))
                .filter(|found| !self.only_ends || holds(found));
        }
        (0..self.count).zip(self.groups()).find(holds)
    }

    /// The number of the group that has exactly these members.
    pub(crate) fn number_of(&self, members: &Members<'_>) -> Option<u32> {
        let first = members.first();
        let number = match self.form {
            Form::Along(ref mesh, axes) => {
                // Unequal sizes are the usual case, and cheap to see.
                if !self.only_ends && mesh.size() / self.count != members.size() {
                    return None;
                }
                let inner = Rank(first.0.checked_sub(self.offset)?);
                let found = self.finish(Members::of(mesh.group(axes, inner).ok()?));
                return (found == *members).then(|| mesh.group_index(axes, inner).ok())?;
            }
            Form::Tiled(Spacing { size, .. }) if !self.only_ends && size != members.size() => {
                return None;
            }
            Form::Tiled(_) => self.group_of(first)?.0,
            Form::Started(starts, _) if self.sorted => {
                starts.partition_point(|start| start.0 + self.offset < first.0) as u32
            }
            Form::Listed(groups) if self.sorted => {
                groups.partition_point(|ranks| ranks[0].0 + self.offset < first.0) as u32
            }
            _ => self.groups().position(|group| group.first() == first)? as u32,
        };
        (self.get(number)? == *members).then_some(number)
    }

    /// The groups as vectors, which is what a framework's `new_group` takes.
    #[cfg(feature = "alloc")]
    pub fn to_lists(&self) -> alloc::vec::Vec<alloc::vec::Vec<Rank>> {
        self.groups().map(|group| group.ranks().collect()).collect()
    }
}

/// Two families are equal when they have the same groups in the same order, however they were described.
impl PartialEq for Family<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.count == other.count && self.groups().eq(other.groups())
    }
}

impl Eq for Family<'_> {}

fn check_sizes(world: u32, count: u32, size: u32, stride: u32) -> Result<(), FamilyError> {
    if count.checked_mul(size) != Some(world) {
        return Err(FamilyError::SizeMismatch { count, size, world });
    }
    let numbers = [
        ("number of groups", count),
        ("size of a group", size),
        ("stride", stride),
    ];
    match numbers.into_iter().find(|&(_, number)| number == 0) {
        Some((what, _)) => Err(FamilyError::Zero { what }),
        None => Ok(()),
    }
}
