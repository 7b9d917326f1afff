//! The shape of a process group of `shardwright-comm-groups` on a cluster.

use core::fmt;

use shardwright_comm_groups::Members;
use shardwright_topology::Levels;

use crate::Shape;

/// A group has unequal numbers of ranks on its servers, and too little room was given to list them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UnequalServers {
    /// How many servers the group is on.
    pub servers: u32,
    /// How many there was room for.
    pub room: usize,
}

impl fmt::Display for UnequalServers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { servers, room } = self;
        write!(
            f,
            "the group lies unequally on {servers} servers, and there is room to list {room}"
        )
    }
}

impl core::error::Error for UnequalServers {}

impl<'a> Shape<'a> {
    /// Which members of a group share a server, when ranks fill the servers of `levels` in order. A
    /// rank of the shape is a position in the group.
    ///
    /// Only a group with unequal numbers on its servers needs `room`, one entry for each server. An
    /// entry for each member is always enough.
    ///
    /// ```
    /// use shardwright_comm_groups::Family;
    /// use shardwright_det_pipeline::Shape;
    /// use shardwright_topology::Levels;
    ///
    /// let servers_of_eight = Levels::new(&[Some(8), None])?;
    /// let every_third = Family::strided(24, 3, 8, 3)?.get(0).unwrap();
    /// let mut room = [0; 8];
    /// let shape = Shape::of_group(every_third, &servers_of_eight, &mut room)?;
    /// assert_eq!([0, 1, 2].map(|server| shape.ranks_of(server)), [0..3, 3..6, 6..8]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// If the group needs more room.
    pub fn of_group(
        group: Members<'_>,
        levels: &Levels,
        room: &'a mut [u64],
    ) -> Result<Self, UnequalServers> {
        let server_of = |rank: u32| levels.per_server().map_or(0, |devices| rank / devices);
        let mut homes = group.ranks().map(|rank| server_of(rank.0)).peekable();
        let mut servers = 0;
        let mut position = 0;
        let mut first_size = 0;
        let mut is_equal = true;
        while let Some(home) = homes.next() {
            position += 1;
            if homes.peek() == Some(&home) {
                continue;
            }
            if let Some(end) = room.get_mut(servers as usize) {
                *end = position;
            }
            servers += 1;
            if servers == 1 {
                first_size = position;
            }
            is_equal &= position == first_size * u64::from(servers);
        }
        let too_little = UnequalServers {
            servers,
            room: room.len(),
        };
        // A group is never empty and its ends rise, so neither constructor can refuse.
        if is_equal {
            return Self::new(servers, first_size as u32).map_err(|_| too_little);
        }
        let ends = room.get(..servers as usize).ok_or(too_little)?;
        Self::from_ends(ends).map_err(|_| too_little)
    }
}

#[cfg(test)]
mod tests {
    use shardwright_comm_groups::Family;

    use super::*;

    #[test]
    fn members_share_a_server_of_the_shape_exactly_when_they_share_one_of_the_machine() {
        for (per_server, size, stride) in [(8, 6, 4), (8, 8, 3), (4, 12, 1), (5, 4, 6), (64, 2, 2)]
        {
            let levels = Levels::new(&[Some(per_server), None]).unwrap();
            let family = Family::strided(48, 48 / size, size, stride).unwrap();
            for group in family.groups() {
                let mut room = [0; 12];
                let shape = Shape::of_group(group, &levels, &mut room).unwrap();
                assert_eq!(shape.ranks(), size);
                for position in 1..size {
                    let [a, b] = [position - 1, position];
                    let home = |position| group.get(position).unwrap().0 / per_server;
                    assert_eq!(shape.server_of(a) == shape.server_of(b), home(a) == home(b));
                }
            }
        }
    }

    #[test]
    fn only_unequal_servers_need_room() {
        let levels = Levels::new(&[Some(8), None]).unwrap();
        let first = |size, stride| {
            Family::strided(24, stride, size, stride)
                .unwrap()
                .get(0)
                .unwrap()
        };
        let shape = Shape::of_group(first(6, 4), &levels, &mut []).unwrap();
        assert_eq!((shape.servers(), shape.ranks()), (3, 6));
        let error = Shape::of_group(first(8, 3), &levels, &mut [0; 2]).unwrap_err();
        assert_eq!((error.servers, error.room), (3, 2));
    }
}
