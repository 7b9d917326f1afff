//! The order of Megatron's five axes.

use core::{fmt, str::FromStr};

use shardwright_topology::{Mesh, ParallelAxis, order};

use crate::{LayoutError, Text};

pub(crate) const AXES: [&str; 5] = {
    let [a, b, c, d, e] = order::AXES;
    [a.name(), b.name(), c.name(), d.name(), e.name()]
};

/// Which axes vary fastest, written as Megatron does: the default is `tp-cp-ep-dp-pp`. An axis of size 1
/// may be left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AxisOrder {
    /// Indices into `AXES`: the listed ones, then the rest.
    axes: [u8; 5],
    listed: u8,
}

impl Default for AxisOrder {
    fn default() -> Self {
        Self {
            axes: [0, 1, 2, 3, 4],
            listed: 5,
        }
    }
}

impl AxisOrder {
    /// The mesh of these sizes in this order. It has all five axes.
    ///
    /// # Errors
    /// If a size is 0, an axis larger than 1 is left out, or there are too many ranks.
    pub fn mesh(&self, tp: u32, cp: u32, ep: u32, dp: u32, pp: u32) -> Result<Mesh, LayoutError> {
        let sizes = order::AXES.map(|axis| match axis {
            ParallelAxis::Tp => tp,
            ParallelAxis::Cp => cp,
            ParallelAxis::Ep => ep,
            ParallelAxis::Dp => dp,
            ParallelAxis::Pp => pp,
        });
        let axes = self
            .axes
            .map(|axis| (AXES[usize::from(axis)], sizes[usize::from(axis)]));
        if let Some(&(what, _)) = axes.iter().find(|&&(_, size)| size == 0) {
            return Err(LayoutError::Zero { what });
        }
        if let Some(&(axis, size)) = axes[usize::from(self.listed)..]
            .iter()
            .find(|&&(_, size)| size > 1)
        {
            return Err(LayoutError::AxisMissing { axis, size });
        }
        Mesh::fastest_first(&axes).map_err(|_| LayoutError::TooManyRanks)
    }
}

impl FromStr for AxisOrder {
    type Err = LayoutError;

    fn from_str(text: &str) -> Result<Self, LayoutError> {
        let mut order = Self {
            listed: 0,
            ..Self::default()
        };
        for name in text.split('-').map(str::trim) {
            let named = |&axis: &u8| AXES[usize::from(axis)].eq_ignore_ascii_case(name);
            let Some(at) = order.axes.iter().position(named) else {
                return Err(LayoutError::UnknownAxis {
                    axis: Text::new(name),
                    known: "tp, cp, ep, dp and pp",
                });
            };
            let next = usize::from(order.listed);
            if at < next {
                return Err(LayoutError::RepeatedAxis {
                    axis: AXES[usize::from(order.axes[at])],
                });
            }
            order.axes[next..=at].rotate_right(1);
            order.listed += 1;
        }
        Ok(order)
    }
}

impl fmt::Display for AxisOrder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, &axis) in self.axes[..usize::from(self.listed)].iter().enumerate() {
            let separator = if at == 0 { "" } else { "-" };
            write!(f, "{separator}{}", AXES[usize::from(axis)])?;
        }
        Ok(())
    }
}
