//! Making communicators. A global one waits for all its ranks, and one that is cut from it for none.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char};

use hccl_sys::*;
use serde_json::Value;

use crate::links::CONNECT_TIMEOUT;
use crate::progress::wait;
use crate::state::{Comm, Locked, Meeting, Origin, State};
use crate::status::{Outcome, device, put, refuse, require};
use crate::work::Seat;

/// The id with which a rank says that it is no member of a new communicator.
const NO_MEMBER: u64 = 0xffff_ffff;

#[derive(Default)]
struct Settings {
    name: String,
    retries: bool,
    /// What else the ranks must agree on, as text.
    terms: String,
}

unsafe fn settings(state: &mut State, config: *const HcclCommConfig) -> Outcome<Settings> {
    // SAFETY: the C caller's promise.
    let config = unsafe { config.as_ref() }
        .ok_or_else(|| refuse(HCCL_E_PTR, "the configuration is null"))?;
    let buffer = config.hcclBufferSize;
    let level = config.hcclDeterministic;
    let may_be_unset = !state.option("old config");
    require(
        config.reserved[8..12]
            .iter()
            .all(|byte| byte.to_ne_bytes() == [0xf0]),
        HCCL_E_PARA,
        "the magic word is wrong",
    )?;
    require(
        buffer != 0 && (may_be_unset || buffer != u32::MAX),
        HCCL_E_PARA,
        "the buffer size is invalid",
    )?;
    require(
        level <= 2 || may_be_unset && level == u32::MAX,
        HCCL_E_PARA,
        "the determinism is invalid",
    )?;
    let bytes = config.hcclCommName.map(|byte| byte.to_ne_bytes()[0]);
    let name = CStr::from_bytes_until_nul(&bytes)
        .map_err(|_| refuse(HCCL_E_PARA, "the name has no end"))?;
    let terms = format!(
        "buffer {buffer} mode {} determinism {level}",
        config.hcclOpExpansionMode
    );
    state.count(&terms);
    let retries = config
        .hcclRetryEnable
        .map(|byte| byte.to_ne_bytes()[0])
        .windows(4)
        .any(|level| level == b"L1:1");
    Ok(Settings {
        name: name.to_string_lossy().into(),
        retries,
        terms,
    })
}

fn join(
    mut state: Locked,
    key: String,
    settings: Settings,
    rank: u32,
    ranks: u32,
    origin: Origin,
) -> Outcome<HcclComm> {
    let Settings { name, retries, .. } = settings;
    let device = device()?;
    let group = state.handle(1);
    let terms = format!("{ranks} {name} {retries} {}", settings.terms);
    require(rank < ranks, HCCL_E_PARA, "the rank is out of range")?;
    let mut here = state.comms.values().filter(|comm| comm.device == device);
    let is_taken = here.clone().any(|comm| comm.name == name);
    require(!is_taken, HCCL_E_PARA, "the name is in use")?;
    let has_table = here.any(|comm| comm.origin == Origin::RankTable);
    require(
        origin != Origin::RankTable || !has_table,
        HCCL_E_UNAVAIL,
        "this device has a rank table's communicator already",
    )?;
    let meeting = state
        .meetings
        .entry(key.clone())
        .or_insert_with(|| Meeting {
            group,
            terms: terms.clone(),
            arrived: BTreeSet::new(),
        });
    require(
        meeting.terms == terms,
        HCCL_E_PARA,
        "ranks disagree about the communicator",
    )?;
    require(
        meeting.arrived.insert(rank),
        HCCL_E_PARA,
        "a rank came twice",
    )?;
    let seat = Seat {
        group: meeting.group,
        rank,
        ranks,
    };
    state.changed();
    let all_came = |state: &State| state.meetings[&key].arrived.len() == ranks as usize;
    if !matches!(origin, Origin::CutFrom(_)) {
        state = wait(state, Some(CONNECT_TIMEOUT), HCCL_E_TIMEOUT, all_came)?;
    }
    let handle = state.handle(1);
    let name = match name.is_empty() {
        true => format!("group{:x}", seat.group),
        false => name,
    };
    state.seats.insert((seat.group, rank), handle);
    state.comms.insert(
        handle,
        Comm {
            seat,
            streams: BTreeSet::new(),
            device,
            name,
            retries,
            origin,
        },
    );
    Ok(handle as HcclComm)
}

unsafe fn join_root(
    state: Locked,
    root: *const HcclRootInfo,
    settings: Settings,
    rank: u32,
    ranks: u32,
) -> Outcome<HcclComm> {
    // SAFETY: the C caller's promise.
    let root = unsafe { root.as_ref() }
        .ok_or_else(|| refuse(HCCL_E_PTR, "the root info is null"))?
        .to_bytes();
    require(
        root.ends_with(b"root"),
        HCCL_E_PARA,
        "the root info is not from HcclGetRootInfo",
    )?;
    let key = format!("{:?}", &root[..8]);
    join(state, key, settings, rank, ranks, Origin::RootInfo)
}

/// The number of ranks in a sound table: numbers are strings, and each server has a run of ranks.
fn ranks_in(path: &str) -> Option<u32> {
    let table: Value = serde_json::from_slice(&std::fs::read(path).ok()?).ok()?;
    let number = |value: &Value| value.as_str()?.parse::<u32>().ok();
    let servers = table["server_list"].as_array()?.iter().map(|server| {
        server["device"]
            .as_array()?
            .iter()
            .map(|device| number(&device["device_id"]).and(number(&device["rank_id"])))
            .collect()
    });
    let mut servers: Vec<BTreeSet<u32>> = servers.collect::<Option<_>>()?;
    servers.sort();
    let ranks: Vec<u32> = servers.iter().flatten().copied().collect();
    let is_sound = table["status"] == "completed"
        && ["1.0", "1.2"].contains(&table["version"].as_str()?)
        && number(&table["server_count"])? as usize == servers.len()
        && ranks.iter().copied().eq(0..ranks.len() as u32);
    is_sound.then_some(ranks.len() as u32)
}

unsafe fn join_table(
    state: Locked,
    path: *const c_char,
    settings: Settings,
    rank: u32,
) -> Outcome<HcclComm> {
    require(!path.is_null(), HCCL_E_PTR, "the path is null")?;
    // SAFETY: the C caller's promise.
    let path = unsafe { CStr::from_ptr(path) }.to_string_lossy();
    let ranks = ranks_in(&path)
        .filter(|_| path.len() < 4096)
        .ok_or_else(|| refuse(HCCL_E_PARA, "the rank table is unsound"))?;
    let key = format!("{path} {}", settings.name);
    join(state, key, settings, rank, ranks, Origin::RankTable)
}

export! {
    fn HcclGetRootInfo(state, root: *mut HcclRootInfo) -> HcclResult {
        device()?;
        let bytes = [&(state.handle(1) as u64).to_le_bytes()[..], &[0; 4096], b"root"].concat();
        put(root, HcclRootInfo::from_bytes(&bytes).unwrap())
    }
    fn HcclCommInitRootInfo(
        state, ranks: u32, root: *const HcclRootInfo, rank: u32, comm: *mut HcclComm
    ) -> HcclResult {
        put(comm, join_root(state, root, Default::default(), rank, ranks)?)
    }
    fn HcclCommInitRootInfoConfig(
        state, ranks: u32, root: *const HcclRootInfo, rank: u32, config: *const HcclCommConfig, comm: *mut HcclComm
    ) -> HcclResult {
        let settings = settings(&mut state, config)?;
        put(comm, join_root(state, root, settings, rank, ranks)?)
    }
    fn HcclCommInitClusterInfoConfig(
        state, path: *const c_char, rank: u32, config: *mut HcclCommConfig, comm: *mut HcclComm
    ) -> HcclResult {
        let settings = settings(&mut state, config)?;
        put(comm, join_table(state, path, settings, rank)?)
    }
    fn HcclCreateSubCommConfig(
        state, parent: *mut HcclComm, ranks: u32, list: *mut u32, id: u64, rank: u32, config: *mut HcclCommConfig,
        comm: *mut HcclComm
    ) -> HcclResult {
        if list.is_null() && id == NO_MEMBER {
            return Ok(());
        }
        require(!parent.is_null() && !list.is_null(), HCCL_E_PTR, "the parent or the ranks are null")?;
        let list = std::slice::from_raw_parts(list, ranks as usize);
        let Comm { seat: world, retries, origin, .. } = *state.comm(*parent)?;
        require(!matches!(origin, Origin::CutFrom(_)), HCCL_E_NOT_SUPPORT, "only a global communicator can be cut")?;
        let is_sound = list.get(rank as usize) == Some(&world.rank) && list.iter().all(|&rank| rank < world.ranks);
        require(is_sound && id != NO_MEMBER, HCCL_E_PARA, "the new rank must be the caller's index in the list")?;
        let own = settings(&mut state, config)?;
        let terms = format!("{} {list:?}", own.terms);
        let settings = Settings { name: own.name, retries: retries || own.retries, terms };
        let key = format!("{} {id}", world.group);
        put(comm, join(state, key, settings, rank, ranks, Origin::CutFrom((*parent).addr()))?)
    }
    fn HcclCommDestroy(state, comm: HcclComm) -> HcclResult {
        let seat = state.comm(comm)?.seat;
        let handle = comm.addr();
        state.touch(handle..handle + 1, true, "a communicator was destroyed")?;
        if state.comms.values().any(|other| other.origin == Origin::CutFrom(handle)) {
            state.violations.push("a communicator was destroyed before one cut from it".into());
        }
        state.seats.remove(&(seat.group, seat.rank));
        state.streams.remove(&handle);
        state.comms.remove(&handle);
        Ok(())
    }
    fn HcclGetRankId(state, comm: HcclComm, rank: *mut u32) -> HcclResult {
        put(rank, state.comm(comm)?.seat.rank)
    }
    fn HcclGetRankSize(state, comm: HcclComm, ranks: *mut u32) -> HcclResult {
        put(ranks, state.comm(comm)?.seat.ranks)
    }
    fn HcclGetCommName(state, comm: HcclComm, name: *mut c_char) -> HcclResult {
        let mut padded = [0u8; COMM_NAME_MAX_LENGTH as usize];
        let text = state.comm(comm)?.name.as_bytes();
        padded[..text.len()].copy_from_slice(text);
        put(name.cast(), padded)
    }
    fn HcclGetCommAsyncError(state, comm: HcclComm, status: *mut HcclResult) -> HcclResult {
        state.comm(comm)?;
        put(status, HCCL_SUCCESS)
    }
}
