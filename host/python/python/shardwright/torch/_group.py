"""What collectives need from a process group: messages, a check that the ranks agree, and waits that Ctrl-C ends."""

import contextlib
import functools
import hashlib
import itertools
import operator
import os
import secrets
import socket
import time
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright import _native
from shardwright.torch._memory import CPU, Scratch

BACKEND_NAME = "shardwright"
# Our messages stay apart from the program's own on back ends that match by tag.
TAG = 0x53570001
_UNUSED_TAG = TAG + 1
_ASIDE_TAG = TAG + 3
_STEP_TAGS = range(TAG + 4, TAG + 4096)
_SIGNAL_INTERVAL = timedelta(milliseconds=100)
_DESCRIPTION_BYTES = 512
_SHORT_BYTES = 1 << 16
IS_SEND = operator.itemgetter(0)
_SHARING_LIMIT = timedelta(seconds=10)
SMALL_SCRATCH_BYTES = 1 << 16

_S = TypeVar("_S")
_T = TypeVar("_T")
Transfer = tuple[bool, int, Tensor]
"""Whether it is a send, the peer's rank in the group, and the memory."""


@dataclass
class _GroupState:
    """What is kept from one call on a group to the next. It must not refer to the group, which it would keep alive."""

    rank: int = 0
    size: int = 1
    reaches_hosts: bool = False
    is_ours: bool = False
    shares_memory: bool = False
    servers: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """By the type of each device whose back end all ranks have used."""
    direct: tuple[str, ...] = ()
    """The types of accelerator that have a back end which sends from their own memory."""
    shared: _native.Communicator | None = None
    """Compares calls in microseconds, where all ranks are on one machine. Gloo takes hundreds."""
    scratch: dict[tuple[int, bool], Scratch] = field(default_factory=dict)
    abandoned_receives: list[Any] = field(default_factory=list)
    step_tags: Iterator[int] = field(default_factory=lambda: itertools.cycle(_STEP_TAGS))


_states: "weakref.WeakKeyDictionary[dist.ProcessGroup, _GroupState]" = weakref.WeakKeyDictionary()
shortcuts: dict[int, Callable[[Tensor, Any, torch.dtype | None], bool]] = {}
"""By the `id` of a process group, an all-reduce that costs one step of Python, and says whether it took the call."""


def _new_state(group: Any) -> _GroupState:
    reaches_hosts = CPU in group._device_types
    is_ours = reaches_hosts and hasattr(group._get_backend(CPU), "run_job")
    shortcut = group._get_backend(CPU).shortcut if is_ours else None
    if shortcut is not None:
        shortcuts[id(group)] = shortcut
        weakref.finalize(group, shortcuts.pop, id(group), None)
    direct = tuple(device.type for device in group._device_types if _sends_from(group, device))
    state = _GroupState(group.rank(), group.size(), reaches_hosts, is_ours, shortcut is not None, direct=direct)
    return _states.setdefault(group, state)


def _sends_from(group: Any, device: torch.device) -> bool:
    """Whether an accelerator has a back end of its own. Gloo lists accelerators, but sends only from the host."""
    backend = group._get_backend(device)
    is_the_hosts = CPU in group._device_types and backend is group._get_backend(CPU)
    return not is_the_hosts and not isinstance(backend, dist.ProcessGroupGloo)


class Group:
    """A process group, or this process alone."""

    def __init__(self, process_group: dist.ProcessGroup | None) -> None:
        self.process_group = process_group
        state = _GroupState() if process_group is None else _states.get(process_group)
        self._state: _GroupState = state or _new_state(process_group)
        self._tag = TAG
        self.rank = self._state.rank
        self.size = self._state.size
        self.reaches_hosts = self._state.reaches_hosts
        """Whether it can move CPU tensors."""
        self.is_ours = self._state.is_ours
        """Whether the shardwright back end is what moves them."""
        self.shares_memory = self._state.shares_memory
        """Whether it does so within one machine."""
        self.abandoned_receives = self._state.abandoned_receives
        """Those of a step that ended early. Gloo cannot take one back, so it must live until its message has come."""

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> "Group":
        """The group that a caller means: by default all ranks, which is this process where there is no job."""
        if group is None:
            return cls(dist.group.WORLD)
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"rank {dist.get_rank()} is not a member of this process group")
        return cls(group)

    @property
    def has_asides(self) -> bool:
        """Only Gloo tells messages apart by their tags, and takes them from any thread."""
        return self.size > 1 and isinstance(self.host_backend, dist.ProcessGroupGloo)

    def asides(self) -> tuple["Group", "Group"]:
        """The same ranks twice more: for one other thread, and for one step, whose messages may cross another's."""
        # This is a collective the first time, and only the calling thread may make those.
        self.servers(CPU)
        of_thread, of_step = Group(self.process_group), Group(self.process_group)
        of_thread._tag = _ASIDE_TAG
        of_step._tag = next(self._state.step_tags)
        return of_thread, of_step

    def global_rank(self, rank: int) -> int:
        return rank if self.process_group is None else dist.get_global_rank(self.process_group, rank)

    def group_rank(self, rank: int) -> int:
        ranks = [0] if self.process_group is None else dist.get_process_group_ranks(self.process_group)
        if rank not in ranks:
            raise ValueError(f"rank {rank} is not a member of this process group")
        return ranks.index(rank)

    @property
    def host_backend(self) -> Any:
        return self.process_group._get_backend(CPU) if self.process_group is not None and self.reaches_hosts else None

    @property
    def timeout(self) -> timedelta | None:
        """That of the back end for CPUs, if it tells."""
        return getattr(getattr(self.host_backend, "options", None), "_timeout", None)

    @property
    def accelerator(self) -> str | None:
        """The type of accelerator from whose memory it sends, if there is one."""
        return next(iter(self._state.direct), None)

    def wire(self, device: torch.device) -> torch.device:
        """Where the tensors of `device` are while they travel: there, or on the host."""
        if device == CPU or not self.reaches_hosts or device.type in self._state.direct:
            return device
        return CPU

    def agree(self, *call: Hashable) -> None:
        """Raises on every rank unless all give the same description of their call.

        Only hosts take part, so no device waits. A group that cannot move CPU tensors is not checked.
        """
        if self.size == 1 or not self.reaches_hosts:
            return
        _, hashed = _describe(call)
        if not self._all_equal(hashed):
            raise self.disagreement(*call)

    def _all_equal(self, value: int) -> bool:
        if self.shares_memory:
            try:
                return bool(self.host_backend.all_equal(value))
            except _native.MismatchError:
                return False
        if self._state.shared is None:
            return len(set(self._swap([value]).view(-1).tolist())) == 1
        return self._state.shared.all_equal(value)

    def disagreement(self, *call: Hashable) -> RuntimeError:
        """The error that names two different calls. All ranks ask for it, once they know that there are such."""
        described, _ = _describe(call)
        text = described.encode()[:_DESCRIPTION_BYTES].ljust(_DESCRIPTION_BYTES)
        calls = [bytes(row).decode(errors="replace").strip() for row in self._swap(list(text)).tolist()]
        other = next((rank for rank, theirs in enumerate(calls) if theirs != calls[0]), self.size - 1)
        return RuntimeError(
            f"ranks disagree: rank {self.global_rank(0)} called {calls[0]}, "
            f"and rank {self.global_rank(other)} called {calls[other]}"
        )

    def checking(self, name: str) -> "_Checking":
        """Where this rank's arguments are refused inside the `with` block, the other ranks' `agree` raises too."""
        return _Checking(self, name)

    def outcomes(self, step: Callable[[], _T], action: str) -> list[_T]:
        """Every rank's result of a step. If it fails on any rank, all say that this rank cannot do `action`."""
        failure: Exception | None = None
        own: tuple[Any, str | None]
        try:
            own = (step(), None)
        except Exception as error:
            own, failure = (None, str(error)), error
        outcomes: list[tuple[Any, str | None]] = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(outcomes, own, group=self.process_group)
        if failure is not None:
            raise failure
        for rank, (_, problem) in enumerate(outcomes):
            if problem is not None:
                raise RuntimeError(f"rank {self.global_rank(rank)} cannot {action}: {problem}")
        return [result for result, _ in outcomes]

    def prepared(self, step: Callable[[], _T], summary: Callable[[_T], _S], action: str) -> tuple[_T, list[_S]]:
        """As `outcomes`, for a result that stays here. The other ranks get only its summary."""
        own: list[_T] = []

        def summarised() -> _S:
            own.append(step())
            return summary(own[0])

        summaries = self.outcomes(summarised, action)
        return own[0], summaries

    def _swap(self, values: Sequence[int]) -> Tensor:
        """Every rank's values, a row each. An all-to-all takes one round, and an all-gather one for each rank."""
        sent = torch.tensor([values] * self.size, device=CPU)
        received = torch.empty_like(sent)
        self.wait(dist.all_to_all_single(received, sent, group=self.process_group, async_op=True), CPU)
        return received

    def servers(self, device: torch.device) -> tuple[int, ...]:
        """How many consecutive ranks each machine has.

        The first call for a type of device is a collective of the whole group, which NCCL and HCCL require before a
        batch among some ranks.
        """
        if self.size == 1:
            return (1,)
        device = self.wire(device)
        kind = device.type
        known = self._state.servers
        if kind not in known:
            own = torch.full((1,), digest(machine()), device=device)
            machines = [torch.empty_like(own) for _ in range(self.size)]
            self.wait(dist.all_gather(machines, own, group=self.process_group, async_op=True), device)
            known[kind] = runs(torch.cat(machines).tolist())
            if device == CPU and len(known[kind]) == 1 and not self.shares_memory:
                self._share_memory()
        return known[kind]

    def _share_memory(self) -> None:
        """Ranks that cannot share memory, such as those of different users, go on comparing calls through the group."""
        assert self.process_group is not None
        fresh = int(self._swap([secrets.randbits(63)])[0])
        store = dist.PrefixStore(
            f"shardwright {fresh}", dist.distributed_c10d._get_process_group_store(self.process_group)
        )
        timeout = self.timeout or dist.default_pg_timeout
        shared = None
        with contextlib.suppress(RuntimeError):
            shared = _native.Communicator(store, self.rank, self.size, timeout, SMALL_SCRATCH_BYTES, _SHARING_LIMIT)
        if self._swap([int(shared is not None)]).all():
            self._state.shared = shared

    def scratch(self, size: int, device: torch.device) -> Scratch:
        """Accelerators cache their allocations. On the CPU, new memory would take page faults in every call."""
        if device != CPU:
            return Scratch(size, device)
        # What is made in inference mode cannot be written to outside it.
        kept, mode = self._state.scratch, (self._tag, torch.is_inference_mode_enabled())
        if mode not in kept or kept[mode].size < size:
            kept[mode] = Scratch(size, CPU)
        return kept[mode]

    def post(self, batches: Sequence[Sequence[Transfer]]) -> list[Any]:
        """Starts the batches of one exchange, and returns what to wait for."""
        transfers = list(itertools.chain.from_iterable(batches))
        _, _, first = transfers[0]
        if first.is_cpu:
            return self._post_on_host(transfers)
        if self.wire(first.device) == CPU:
            return self._post_through_host(transfers)
        # NCCL serves all peers of a batch at once, and each batch costs it a launch.
        return [work for batch in ([transfers] if first.is_cuda else batches) for work in self.post_as_batch(batch)]

    def _post_on_host(self, transfers: Sequence[Transfer]) -> list[Any]:
        """Back ends for CPUs have no batches. Gloo is fastest with short sends first, and otherwise receives first."""
        group = self.process_group
        assert group is not None
        _, _, first = transfers[0]
        ordered = sorted(transfers, key=IS_SEND, reverse=first.nbytes <= _SHORT_BYTES)
        return [(group.send if is_send else group.recv)([one], peer, self._tag) for is_send, peer, one in ordered]

    def _post_through_host(self, transfers: Sequence[Transfer]) -> list[Any]:
        staged = []
        arrivals = []
        for is_send, peer, tensor in transfers:
            copy = tensor.to(CPU) if is_send else torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
            staged.append((is_send, peer, copy))
            if not is_send:
                arrivals.append(_Arrival(tensor, copy))
        return [*self._post_on_host(staged), *arrivals]

    def post_as_batch(self, transfers: Sequence[Transfer]) -> list[Any]:
        """NCCL and HCCL need the transfers together. They lack some types, but both have bytes."""
        batch = []
        for is_send, peer, tensor in transfers:
            start = dist.isend if is_send else dist.irecv
            batch.append(dist.P2POp(start, tensor.view(torch.int8), self.global_rank(peer), self.process_group, TAG))
        return dist.batch_isend_irecv(batch)

    def wait(self, work: Any, device: torch.device) -> None:
        """Waits for one of PyTorch's own collectives."""
        try:
            if device == CPU and isinstance(self.host_backend, dist.ProcessGroupGloo):
                wait_for_gloo(work)
            else:
                work.wait()
        except BaseException:
            self.abandon(device)
            raise

    def abandon(self, device: torch.device) -> None:
        """A rank that leaves in mid-call breaks its connections, or the others would wait for it."""
        if self.wire(device) != CPU:
            return
        if self._state.shared is not None:
            self._state.shared.abort()
        if isinstance(backend := self.host_backend, dist.ProcessGroupGloo):
            close_gloo(backend)
        elif self.is_ours:
            backend.abort()


@dataclass
class _Arrival:
    """The last leg of a message that came through the host. It is waited for after the message itself."""

    target: Tensor
    staged: Tensor

    def wait(self) -> None:
        self.target.copy_(self.staged)


@dataclass
class _Checking:
    ranks: Group
    name: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None and isinstance(error, TypeError | ValueError):
            with contextlib.suppress(RuntimeError):
                self.ranks.agree(f"{self.name} with bad arguments ({error})")


@functools.lru_cache(maxsize=1024)
def _describe(call: tuple[Hashable, ...]) -> tuple[str, int]:
    text = ", ".join(map(str, call))
    return text, digest(text)


def wait_for_gloo(work: Any, limit: timedelta | None = None) -> None:
    """Gloo's own wait ignores signals, so this one comes up for them. It serves collectives, and not sends."""
    start = time.monotonic()
    while True:
        try:
            work.wait(_SIGNAL_INTERVAL)
            return
        except RuntimeError:
            if work.is_completed():
                work.wait()
                return
        if limit is not None and time.monotonic() - start > limit.total_seconds():
            raise RuntimeError(f"timed out after {limit}, waiting for the other ranks")


def close_gloo(gloo: Any) -> None:
    """Gloo has no abort, but it closes every connection when a receive times out."""
    for peer in range(gloo.size()):
        if peer != gloo.rank():
            with contextlib.suppress(RuntimeError):
                gloo.recv([torch.empty(1, device=CPU)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


def digest(text: str) -> int:
    """A hash that is the same in every process, and fits a signed 64-bit integer."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "little") >> 1


def runs(values: Sequence[object]) -> tuple[int, ...]:
    """The lengths of the runs of equal values."""
    return tuple(len(list(run)) for _, run in itertools.groupby(values))


def machine() -> str:
    """Equal for processes that share a kernel and a network, and so can share memory."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read().strip()} {os.readlink('/proc/self/ns/net')}"
    except OSError:
        return socket.gethostname()
