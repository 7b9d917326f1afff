//! The entry for callers who only know the type at run time, through which the typed ones go too.

use bytemuck::{cast_slice, cast_slice_mut};
use shardwright_det_pipeline::Collective;

use crate::execute::Request;
use crate::protocol::{Description, Kind, RankCall, Route};
use crate::{Communicator, DType, Element, ElementType, Error, Partition, Reduce};

/// A collective with its arguments, for [`Communicator::run_bytes`]. Counts are in elements.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[allow(
    missing_docs,
    reason = "the fields are the arguments of the method of the same name"
)]
pub enum Operation<'a> {
    /// As [`Communicator::all_reduce`].
    AllReduce { how: Reduce },
    /// As [`Communicator::reduce_scatter`].
    ReduceScatter { counts: Partition<'a>, how: Reduce },
    /// As [`Communicator::reduce`].
    Reduce { root: u32, how: Reduce },
    /// As [`Communicator::all_gather`].
    AllGather { counts: Partition<'a> },
    /// As [`Communicator::broadcast`].
    Broadcast { root: u32 },
    /// As [`Communicator::gather`].
    Gather { counts: Partition<'a>, root: u32 },
    /// As [`Communicator::scatter`].
    Scatter { counts: Partition<'a>, root: u32 },
    /// As [`Communicator::all_to_all`]; never in place.
    AllToAll,
    /// As [`Communicator::all_to_all_v`]; never in place.
    AllToAllV {
        send_counts: &'a [usize],
        receive_counts: &'a [usize],
    },
}

fn check_whole_elements(element: ElementType, what: &str, bytes: &[u8]) -> Result<(), Error> {
    let len = bytes.len() as u64;
    if !len.is_multiple_of(element.size()) {
        return Err(Error::Setup(format!(
            "the {len} bytes of the {what} are not a whole number of {element} elements"
        )));
    }
    Ok(())
}

/// `counts` in the parts that elements are stored as, kept in `ends` if that differs.
fn in_parts<'a>(
    counts: Partition<'a>,
    element: ElementType,
    ends: &'a mut Vec<u64>,
) -> Result<Partition<'a>, Error> {
    let parts = element.part_count();
    if parts == 1 {
        return Ok(counts);
    }
    ends.clear();
    ends.extend(counts.ends().map(|end| end.saturating_mul(parts)));
    Ok(Partition::from_ends(ends)?)
}

impl Communicator {
    pub(super) fn run_typed<T: Element>(
        &mut self,
        operation: Operation<'_>,
        input: Option<&[T]>,
        output: &mut [T],
    ) -> Result<(), Error> {
        let (input, output) = (input.map(cast_slice), cast_slice_mut(output));
        self.run_bytes(operation, T::DTYPE, input, output)
    }

    /// Runs a collective on bytes, at any alignment, that hold elements of a type given at run time.
    /// This is also how booleans and complex numbers are reduced.
    ///
    /// With no `input` the call is in place: `output` is the whole buffer, and a rank's own run lies
    /// at its place there. Otherwise, a buffer that a rank has no use for is ignored, such as the
    /// output of a gather anywhere but on its root.
    ///
    #[doc = example!(on 3 ranks)]
    /// // Which parameters has any rank used?
    /// let mut used = [[1, 0, 0], [0, 0, 1], [1, 0, 0]][world.rank() as usize];
    /// world.run_bytes(Operation::AllReduce { how: Op::Max.into() }, ElementType::Bool, None, &mut used)?;
    /// assert_eq!(used, [1, 0, 1]);
    #[doc = example!(end)]
    pub fn run_bytes(
        &mut self,
        operation: Operation<'_>,
        element: impl Into<ElementType>,
        input: Option<&[u8]>,
        output: &mut [u8],
    ) -> Result<(), Error> {
        self.run_operation(operation, element.into(), input, output)
    }

    fn run_operation(
        &mut self,
        operation: Operation<'_>,
        element: ElementType,
        mut input: Option<&[u8]>,
        mut output: &mut [u8],
    ) -> Result<(), Error> {
        let rank = self.rank();
        match operation {
            _ if input.is_none() => {}
            Operation::Broadcast { root } | Operation::Scatter { root, .. } if root != rank => {
                input = Some(&[])
            }
            Operation::Reduce { root, .. } | Operation::Gather { root, .. } if root != rank => {
                output = &mut []
            }
            _ => {}
        }
        check_whole_elements(element, "input", input.unwrap_or_default())
            .and_then(|()| check_whole_elements(element, "output", output))
            .map_err(|why| self.executor.endpoint.refuse(why))?;
        let whole = |bytes: &[u8]| Partition::whole(bytes.len() as u64 / element.size());
        let ranks = self.ranks();
        let how = match operation {
            Operation::Reduce { how, .. } | Operation::ReduceScatter { how, .. } => how,
            _ => Reduce::default(),
        };
        let (collective, counts) = match operation {
            Operation::AllReduce { how } => {
                return self.executor.all_reduce(element, how, input, output);
            }
            Operation::AllToAllV {
                send_counts,
                receive_counts,
            } => return self.run_all_to_all_v(element, send_counts, receive_counts, input, output),
            Operation::Reduce { root, .. } => {
                (Collective::Reduce { root }, whole(input.unwrap_or(output)))
            }
            Operation::ReduceScatter { counts, .. } => (Collective::ReduceScatter, counts),
            Operation::Broadcast { root } => (Collective::Broadcast { root }, whole(output)),
            Operation::AllGather { counts } => (Collective::AllGather, counts),
            Operation::Gather { counts, root } => (Collective::Gather { root }, counts),
            Operation::Scatter { counts, root } => (Collective::Scatter { root }, counts),
            Operation::AllToAll => {
                let runs = equal_runs(input.unwrap_or(output), element, ranks);
                (
                    Collective::AllToAll,
                    runs.map_err(|why| self.executor.endpoint.refuse(why))?,
                )
            }
        };
        let counts = in_parts(counts, element, &mut self.lists);
        let request = counts.and_then(|counts| Request::new(collective, counts, element, how));
        self.executor.run(request, input, output)
    }

    fn run_all_to_all_v(
        &mut self,
        element: ElementType,
        send_counts: &[usize],
        receive_counts: &[usize],
        input: Option<&[u8]>,
        output: &mut [u8],
    ) -> Result<(), Error> {
        let ranks = self.ranks() as usize;
        let check = |counts: &[usize], list, what, bytes: &[u8]| {
            Error::check_length(list, counts.len(), ranks as u64)?;
            let total = counts
                .iter()
                .fold(0u64, |total, &count| total.saturating_add(count as u64));
            Error::check_length(what, bytes.len() / element.size() as usize, total)
        };
        let valid = input
            .ok_or(Error::Job(shardwright_det_pipeline::Error::AllToAllInPlace))
            .and_then(|input| check(send_counts, "list of send counts", "input", input))
            .and_then(|()| check(receive_counts, "list of receive counts", "output", output));
        valid.map_err(|why| self.executor.endpoint.refuse(why))?;

        // Each rank's row is its send counts, and then its receive counts.
        let row = 2 * ranks;
        let own_row = self.rank() as usize * row;
        let table = &mut self.lists;
        table.resize(ranks * row, 0);
        let own_counts = send_counts.iter().chain(receive_counts);
        for (place, &count) in table[own_row..].iter_mut().zip(own_counts) {
            *place = count as u64;
        }
        let rows = Partition::even(table.len() as u64, ranks as u32)?;
        let request = Request::moving(Collective::AllGather, rows, DType::U64.into())?;
        let request = Ok(request.within(Description::new(Kind::AllToAllCounts, element, 0), None));
        self.executor.run(request, None, cast_slice_mut(table))?;

        let pairs = || (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to)));
        for (from, to) in pairs() {
            let sent = table[from * row + to];
            let expected = table[to * row + ranks + from];
            if sent != expected {
                let (from, to) = (from as u32, to as u32);
                let call =
                    |kind, count| Description::new(kind, element, count).encode(Route::Staged);
                let sender = RankCall::new(from, call(Kind::Send { to }, sent));
                let receiver = RankCall::new(to, call(Kind::Receive { from }, expected));
                return Err(sender.mismatch(receiver));
            }
        }
        // The running totals of the send counts take the table's place, and never overtake them.
        let mut end = 0;
        for (from, to) in pairs() {
            end += table[from * row + to] * element.part_count();
            table[from * ranks + to] = end;
        }
        let matrix = Partition::from_ends(&table[..ranks * ranks])?;
        let request = Request::moving(Collective::AllToAllV, matrix, element);
        self.executor.run(request, input, output)
    }
}

/// Cuts a buffer into one run of whole elements for each rank.
fn equal_runs(bytes: &[u8], element: ElementType, ranks: u32) -> Result<Partition<'static>, Error> {
    let elements = bytes.len() as u64 / element.size();
    if !elements.is_multiple_of(ranks.into()) {
        return Err(Error::Setup(format!(
            "{elements} elements cannot be cut into equal runs for {ranks} ranks"
        )));
    }
    Ok(Partition::even(elements, ranks)?)
}
