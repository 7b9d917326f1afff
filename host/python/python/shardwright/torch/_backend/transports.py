"""What runs a back end's jobs: shared memory on one machine, and with it Gloo between several."""

import contextlib
import functools
import itertools
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright import _native
from shardwright.torch import _group
from shardwright.torch._backend.work import Message, Outcome, Threads
from shardwright.torch._collectives import readable, writable
from shardwright.torch._group import IS_SEND, SMALL_SCRATCH_BYTES, TAG, Group, Transfer, close_gloo, runs, wait_for_gloo
from shardwright.torch._kernels import as_bytes
from shardwright.torch._memory import CPU, is_plain
from shardwright.torch._program import Request
from shardwright.torch._schedule import execute

_call = functools.lru_cache(maxsize=1024)(_native.Call)
# Gloo's tags have 31 bits. A message's header goes under the lower half, and its contents above, clear of `TAG`.
_HEADER_TAGS = 1 << 30
_CONTENT_TAGS = 1 << 28


class Transport(Protocol):
    rank: int
    size: int

    def run(self, job: Request, output: Tensor, input: Tensor | None = None, limit: timedelta | None = None) -> None:
        """Runs a collective on contiguous tensors, in place if there is no `input`."""

    def refuse(self, why: str) -> None:
        """Makes the collective that the other ranks are in fail."""

    def send(self, tensor: Tensor, peer: int, tag: int) -> Outcome: ...

    def receive(self, tensor: Tensor, peer: int | None, tag: int) -> Outcome: ...

    def abort(self) -> None:
        """Fails all calls, here and on ranks that wait for this one."""

    def close(self) -> None: ...


def connect(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Transport:
    # A job that is destroyed and made again may get the same store, with its old keys.
    store = dist.PrefixStore(f"{size}.{store.add(f'starts of {rank} of {size}', 1)}", store)
    keys = [f"machine of {peer}" for peer in range(size)]
    store.set(keys[rank], _group.machine())
    start = time.monotonic()
    # The store's own wait ignores Ctrl-C.
    while not store.check(keys):
        if (waited := time.monotonic() - start) > timeout.total_seconds():
            missing = [peer for peer, key in enumerate(keys) if not store.check([key])]
            if missing:
                raise dist.DistStoreError(f"timed out after {timeout}: ranks {missing} did not join the group")
        time.sleep(min(0.1, 0.001 + waited / 4))
    machines = [store.get(key) for key in keys]
    if len(set(machines)) == 1:
        return OneMachine(store, rank, size, timeout)
    return Machines(store, rank, runs(machines), timeout)


def _memory(tensor: Tensor) -> tuple[Tensor, int, int]:
    return tensor, tensor.data_ptr(), tensor.nbytes


class OneMachine:
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.rank = rank
        self.size = size
        self.collectives = _native.Communicator(dist.PrefixStore("collectives", store), rank, size, timeout)
        # A send must not wait for the collective that another thread is in.
        self._messages = _native.Communicator(
            dist.PrefixStore("messages", store), rank, size, timeout, SMALL_SCRATCH_BYTES
        )
        self._threads = Threads()

    def run(self, job: Request, output: Tensor, input: Tensor | None = None, limit: timedelta | None = None) -> None:
        self.collectives.run(_call(job), _memory(output), None if input is None else _memory(input), limit)

    def refuse(self, why: str) -> None:
        self.collectives.refuse()

    def send(self, tensor: Tensor, peer: int, tag: int) -> Outcome:
        return Message(self._messages.send(_memory(readable(tensor)), peer, tag), self._threads)

    def receive(self, tensor: Tensor, peer: int | None, tag: int) -> Outcome:
        buffer = tensor if is_plain(tensor) else torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
        deliver = None if buffer is tensor else lambda: tensor.data.copy_(buffer)
        return Message(self._messages.receive(_memory(buffer), peer, tag), self._threads, deliver)

    def abort(self) -> None:
        self.collectives.abort()
        self._messages.abort()

    def close(self) -> None:
        self.collectives.close()
        self._messages.close()
        self._threads.join()


class _Local:
    """A message within the machine, waited for as Gloo's are."""

    def __init__(self, message: Outcome) -> None:
        self._message = message

    def wait(self) -> None:
        self._message.wait(None)
        if self._message.error is not None:
            raise self._message.error


class Machines(Group):
    """Runs lowered schedules, with each message on shared memory or on Gloo according to where its peer is."""

    def __init__(self, store: dist.Store, rank: int, servers: tuple[int, ...], timeout: timedelta) -> None:
        super().__init__(None)
        self.rank = rank
        self.size = sum(servers)
        self._state.servers[CPU.type] = servers
        self.reaches_hosts = True
        self._network: Any = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, self.size, timeout)
        first, end = next(run for run in itertools.pairwise([0, *itertools.accumulate(servers)]) if rank < run[1])
        self._neighbours = range(first, end)
        own_store = dist.PrefixStore(f"machine from {first}", store)
        self._local = _native.Communicator(own_store, rank - first, end - first, timeout, SMALL_SCRATCH_BYTES)
        self._threads = Threads()
        self._sent = itertools.count()
        self._limit: timedelta | None = None

    def _swap(self, values: Sequence[int]) -> Tensor:
        sent = torch.tensor([values] * self.size, device=CPU)
        received = torch.empty_like(sent)
        work = self._network.all_to_all_single(received, sent, [], [], dist.distributed_c10d.AllToAllOptions())
        try:
            wait_for_gloo(work, self._limit)
        except BaseException:
            self.abort()
            raise
        return received

    def post(self, batches: Sequence[Sequence[Transfer]]) -> list[Any]:
        works = []
        for is_send, peer, tensor in sorted(itertools.chain.from_iterable(batches), key=IS_SEND):
            if peer in self._neighbours:
                start = self._local.send if is_send else self._local.receive
                works.append(_Local(Message(start(_memory(tensor), peer - self._neighbours.start, 0), self._threads)))
            else:
                works.append((self._network.send if is_send else self._network.recv)([tensor], peer, TAG))
        return works

    def run(self, job: Request, output: Tensor, input: Tensor | None = None, limit: timedelta | None = None) -> None:
        self._limit = limit
        if job.collective == "all_to_all":
            self.agree(job.collective)
            self._check_counts(job)
        else:
            self.agree(job)
        try:
            if job.collective == "all_to_all" and input is not None:
                self._all_to_all(job, output, input)
            elif job.collective != "barrier":
                execute(self, job, output.detach(), [] if input is None else [input])
        except BaseException:
            # Ranks that wait for this one have no other way to learn that its peer is gone.
            self.abort()
            raise

    def _check_counts(self, job: Request) -> None:
        sent, expected = self._swap([*(job.counts or ()), *(job.received_counts or ())]).chunk(2, dim=1)
        for sender, receiver in (sent != expected.t()).nonzero().tolist():
            raise RuntimeError(
                f"ranks disagree: rank {sender} sends {sent[sender, receiver]} bytes to rank {receiver}, "
                f"which expects {expected[receiver, sender]}"
            )

    def _all_to_all(self, job: Request, output: Tensor, input: Tensor) -> None:
        outgoing, incoming = as_bytes(input).split(job.counts), as_bytes(output).split(job.received_counts)
        incoming[self.rank].copy_(outgoing[self.rank])
        transfers = [
            (is_send, peer, part)
            for is_send, parts in [(True, outgoing), (False, incoming)]
            for peer, part in enumerate(parts)
            if peer != self.rank and part.numel() > 0
        ]
        for work in self.post([transfers]):
            work.wait()

    def refuse(self, why: str) -> None:
        with contextlib.suppress(RuntimeError):
            self.agree(f"a collective with bad arguments ({why})")

    def send(self, tensor: Tensor, peer: int, tag: int) -> Outcome:
        """Gloo ends a process whose buffer is too small for a message, so a header first gives the size."""
        contents_tag = _HEADER_TAGS + next(self._sent) % _CONTENT_TAGS
        header = torch.tensor([tensor.nbytes, contents_tag], device=CPU)
        works = [self._network.send([header], peer, tag % _HEADER_TAGS)]
        if tensor.nbytes > 0:
            works.append(self._network.send([as_bytes(readable(tensor))], peer, contents_tag))
        return self._threads.start(lambda: [work.wait() for work in works])

    def receive(self, tensor: Tensor, peer: int | None, tag: int) -> Outcome:
        """A receive from any rank cannot wait on two transports, so the program's own messages all go by Gloo."""
        header = torch.empty(2, dtype=torch.int64, device=CPU)
        tag %= _HEADER_TAGS
        work = self._network.recv_anysource([header], tag) if peer is None else self._network.recv([header], peer, tag)

        def receive_contents() -> int:
            work.wait()
            sender: int = work._source_rank() if peer is None else peer
            size, contents_tag = header.tolist()
            target = tensor.data if size == tensor.nbytes else torch.empty(size, dtype=torch.int8, device=CPU)
            if size > 0:
                with writable(target, is_read=False) as buffer:
                    self._network.recv([as_bytes(buffer)], sender, contents_tag).wait()
            if size != tensor.nbytes:
                raise RuntimeError(
                    f"ranks disagree: rank {sender} sent {size} bytes, and {tensor.nbytes} were expected"
                )
            return sender

        return self._threads.start(receive_contents)

    def abort(self) -> None:
        self._local.abort()
        close_gloo(self._network)

    def close(self) -> None:
        # PyTorch may hold on to the group, so the other ranks would not otherwise see this one go.
        self.abort()
        self._threads.join()
        self._local.close()
