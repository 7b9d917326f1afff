"""What collectives need from a process group: messages, a check that the ranks agree, and waits that Ctrl-C ends."""

import contextlib
import hashlib
import itertools
import os
import socket
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.torch._memory import CPU, Views

# Our messages stay apart from the program's own on back ends that match by tag.
TAG = 0x53570001
_UNUSED_TAG = TAG + 1
_SIGNAL_INTERVAL = timedelta(milliseconds=100)
_DESCRIPTION_BYTES = 512

Transfer = tuple[bool, int, Tensor]
"""Whether it is a send, the peer's rank in the group, and the memory."""


@dataclass
class _Memory:
    """What is kept from one call on a group to the next. It must not refer to the group, which it would keep alive."""

    servers: tuple[int, ...] | None = None
    scratch: dict[tuple[int, bool], Views] = field(default_factory=dict)


_memories: "weakref.WeakKeyDictionary[dist.ProcessGroup, _Memory]" = weakref.WeakKeyDictionary()


class Group:
    """A process group, or this process alone."""

    def __init__(self, process_group: dist.ProcessGroup | None) -> None:
        self.process_group = process_group
        self.rank = 0 if process_group is None else process_group.rank()
        self.size = 1 if process_group is None else process_group.size()
        self._memory = _Memory() if process_group is None else _memories.setdefault(process_group, _Memory())

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> "Group":
        """The group that a caller means: by default all ranks, which is this process where there is no job."""
        if group is None:
            return cls(dist.group.WORLD if dist.is_initialized() else None)
        if group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"rank {dist.get_rank()} is not a member of this process group")
        return cls(group)

    def global_rank(self, rank: int) -> int:
        return rank if self.process_group is None else dist.get_global_rank(self.process_group, rank)

    def group_rank(self, rank: int) -> int:
        ranks = [0] if self.process_group is None else dist.get_process_group_ranks(self.process_group)
        if rank not in ranks:
            raise ValueError(f"rank {rank} is not a member of this process group")
        return ranks.index(rank)

    @property
    def reaches_hosts(self) -> bool:
        """Whether it can move CPU tensors."""
        return self.process_group is not None and CPU in self.process_group._device_types

    def agree(self, call: str) -> None:
        """Raises on every rank unless all give the same description of their call.

        Only hosts take part, so no device waits. A group that cannot move CPU tensors is not checked.
        """
        if self.size == 1 or not self.reaches_hosts or len(set(self._swap([digest(call)]).view(-1).tolist())) == 1:
            return
        text = call.encode()[:_DESCRIPTION_BYTES].ljust(_DESCRIPTION_BYTES)
        calls = [bytes(row).decode(errors="replace").strip() for row in self._swap(list(text)).tolist()]
        other = next((rank for rank, theirs in enumerate(calls) if theirs != calls[0]), self.size - 1)
        raise RuntimeError(
            f"ranks disagree: rank {self.global_rank(0)} called {calls[0]}, "
            f"and rank {self.global_rank(other)} called {calls[other]}"
        )

    @contextlib.contextmanager
    def checking(self, name: str) -> Iterator[None]:
        """Where this rank's arguments are refused inside, the other ranks' `agree` raises too."""
        try:
            yield
        except (TypeError, ValueError) as error:
            with contextlib.suppress(RuntimeError):
                self.agree(f"{name} with bad arguments ({error})")
            raise

    def _swap(self, values: list[int]) -> Tensor:
        """Every rank's values, a row each. An all-to-all takes one round, and an all-gather one for each rank."""
        sent = torch.tensor([values] * self.size, device=CPU)
        received = torch.empty_like(sent)
        self.wait(dist.all_to_all_single(received, sent, group=self.process_group, async_op=True), CPU)
        return received

    def servers(self, device: torch.device) -> tuple[int, ...]:
        """How many consecutive ranks each machine has.

        The first call is a collective of the whole group, which NCCL also requires before a batch among some ranks.
        """
        if self._memory.servers is None:
            own = torch.full((1,), digest(machine()), device=device)
            machines = [torch.empty_like(own) for _ in range(self.size)]
            self.wait(dist.all_gather(machines, own, group=self.process_group, async_op=True), device)
            self._memory.servers = runs(torch.cat(machines).tolist())
        return self._memory.servers

    def scratch(self, lane: int, size: int, device: torch.device) -> Views:
        """Accelerators cache their allocations. On the CPU, new memory would take page faults in every call."""
        if device != CPU:
            return Views(torch.empty(size, dtype=torch.int8, device=device))
        # What is made in inference mode cannot be written to outside it.
        kept, key = self._memory.scratch, (lane, torch.is_inference_mode_enabled())
        if key not in kept or kept[key].tensor.numel() < size:
            kept[key] = Views(torch.empty(size, dtype=torch.int8, device=CPU))
        return kept[key]

    def post(self, transfers: Sequence[Transfer]) -> list[Any]:
        """Starts one batch of sends and receives, and returns what to wait for."""
        group = self.process_group
        if group is None or not transfers[0][2].is_cpu:
            return self.post_as_batch(transfers)
        # Back ends for CPUs have no batches, and take less time when their receives are posted first.
        works = [group.recv([tensor], peer, TAG) for is_send, peer, tensor in transfers if not is_send]
        return works + [group.send([tensor], peer, TAG) for is_send, peer, tensor in transfers if is_send]

    def post_as_batch(self, transfers: Sequence[Transfer]) -> list[Any]:
        """NCCL and HCCL need the transfers together. They lack some types, but both have bytes."""
        batch = []
        for is_send, peer, tensor in transfers:
            start = dist.isend if is_send else dist.irecv
            batch.append(dist.P2POp(start, tensor.view(torch.int8), self.global_rank(peer), self.process_group, TAG))
        return dist.batch_isend_irecv(batch)

    def wait(self, work: Any, device: torch.device) -> None:
        """Waits for one of PyTorch's own collectives."""
        if device == CPU and self._gloo() is not None:
            with self.closing_on_interrupt():
                wait_for_gloo(work)
        else:
            work.wait()

    @contextlib.contextmanager
    def closing_on_interrupt(self) -> Iterator[None]:
        """A rank that leaves in mid-call closes Gloo's connections, or the others would wait for it."""
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            if (gloo := self._gloo()) is not None:
                close_gloo(gloo)
            raise

    def _gloo(self) -> Any:
        if self.process_group is None or not self.reaches_hosts:
            return None
        backend = self.process_group._get_backend(CPU)
        return backend if isinstance(backend, dist.ProcessGroupGloo) else None


def wait_for_gloo(work: Any) -> None:
    """Gloo's own wait ignores signals, so this one comes up for them. It serves collectives, and not sends."""
    while True:
        try:
            work.wait(_SIGNAL_INTERVAL)
            return
        except RuntimeError:
            if work.is_completed():
                work.wait()
                return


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
