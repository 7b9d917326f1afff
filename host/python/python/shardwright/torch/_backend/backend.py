"""The methods that `torch.distributed` calls."""

import os
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.torch._backend.calls import Calls, check, only
from shardwright.torch._backend.shortcut import all_reduce_shortcut
from shardwright.torch._backend.transports import OneMachine, Transport, connect
from shardwright.torch._backend.work import Work, Worker
from shardwright.torch._group import BACKEND_NAME, TAG
from shardwright.torch._memory import CPU
from shardwright.torch._program import Request

# How long calls that nobody waited for may take to end, when their group is destroyed.
_GRACE_SECONDS = 2.0
_MONITOR_TAG = TAG + 2

Tensors = Sequence[Tensor]


def _ended() -> Any:
    future: torch.futures.Future[None] = torch.futures.Future()
    future.set_result(None)
    return torch._C._distributed_c10d._create_work_from_future(future)


# What a call returns that has already ended well. PyTorch only waits for it, and does so without entering Python.
_ENDED = _ended()


class Backend(dist.BackendBase):
    """A call that the caller waits for runs on the caller's thread, and any other on the group's own, in order."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._transport = connect(store, rank, size, timeout)
        self._calls = Calls(self._transport)
        self._worker = Worker()
        self._timeout = timeout
        self._options = dist.BackendBase.Options(BACKEND_NAME, timeout)
        self._sequence_number = 0
        self._pid = os.getpid()
        self._close = weakref.finalize(self, _close, self._pid, self._transport, self._worker)
        self.shortcut = None
        if isinstance(self._transport, OneMachine):
            self.shortcut = all_reduce_shortcut(self._transport.collectives, self._calls, self._worker)

    def _start(self, options: Any, outputs: Tensors, call: Callable[..., None], *arguments: Any) -> Any:
        self._sequence_number += 1
        self._check_process()
        if not options.asyncOp and not self._worker.pending:
            self._run(call, *arguments)
            return _ENDED
        return Work(self._worker.submit(partial(self._run, call, *arguments)), list(outputs))

    def _check_process(self) -> None:
        if os.getpid() != self._pid:
            raise RuntimeError("a forked child cannot use its parent's process group")

    def _run(self, call: Callable[..., None], *arguments: Any) -> None:
        try:
            call(*arguments)
        except (TypeError, ValueError) as error:
            self._transport.refuse(str(error))
            raise

    def run_job(self, job: Request, output: Tensor, input: Tensor | None) -> None:
        """Runs one of `shardwright.torch`'s own collectives."""
        self._start(_WAITED_FOR, [], self._calls.run, job, output, input).wait()

    def all_equal(self, value: int) -> bool:
        """Whether all ranks of one machine give the same value."""
        transport = self._transport
        answers = []
        assert isinstance(transport, OneMachine)

        def compare() -> None:
            answers.append(transport.collectives.all_equal(value, self._calls.limit))

        self._start(_WAITED_FOR, [], compare).wait()
        return answers[0]

    def allreduce(self, tensors: Tensors, options: Any) -> Any:
        return self._start(options, tensors, self._all_reduce, tensors, options.reduceOp)

    allreduce_coalesced = allreduce_sparse = allreduce

    def _all_reduce(self, tensors: Tensors, op: Any) -> None:
        for tensor in tensors:
            self._calls.all_reduce(tensor, op)

    def reduce(self, tensors: Tensors, options: Any) -> Any:
        root, op = options.rootRank, options.reduceOp
        return self._start(options, tensors, lambda: self._calls.reduce(only(tensors), root, op))

    def broadcast(self, tensors: Tensors, options: Any) -> Any:
        root = options.rootRank
        return self._start(options, tensors, lambda: self._calls.broadcast(only(tensors), root))

    def barrier(self, options: Any) -> Any:
        limit = options.timeout if options.timeout > timedelta(0) else None
        return self._start(options, [], self._calls.barrier, limit)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, options: Any) -> Any:
        return self._start(options, _flat(outputs), _for_each, self._calls.all_gather, outputs, inputs)

    def allgather_coalesced(self, by_rank: Sequence[Tensors], inputs: Tensors, options: Any) -> Any:
        outputs = list(zip(*by_rank, strict=False))
        return self._start(options, _flat(by_rank), _for_each, self._calls.all_gather, outputs, inputs)

    def all_gather_single(self, output: Tensor, input: Tensor, options: Any) -> Any:
        return self._start(options, [output], self._calls.all_gather_single, output, input)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, options: Any) -> Any:
        return self._start(options, outputs, _for_each, self._calls.all_gather_single, outputs, inputs)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, options: Any) -> Any:
        root = options.rootRank
        return self._start(options, _flat(outputs), lambda: self._calls.gather(outputs, only(inputs), root))

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], options: Any) -> Any:
        root = options.rootRank
        return self._start(options, outputs, lambda: self._calls.scatter(only(outputs), inputs, root))

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], options: Any) -> Any:
        return self._start(options, outputs, _for_each, self._calls.reduce_scatter, outputs, inputs, options.reduceOp)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, options: Any) -> Any:
        return self._start(options, [output], self._calls.reduce_scatter_single, output, input, options.reduceOp)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, options: Any) -> Any:
        call = self._calls.reduce_scatter_single
        return self._start(options, outputs, _for_each, call, outputs, inputs, options.reduceOp)

    def alltoall(self, outputs: Tensors, inputs: Tensors, options: Any) -> Any:
        return self._start(options, outputs, self._calls.all_to_all, outputs, inputs)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: list[int], input_rows: list[int], options: Any
    ) -> Any:
        return self._start(options, [output], self._calls.all_to_all_single, output, input, output_rows, input_rows)

    def send(self, tensors: Tensors, peer: int, tag: int) -> Any:
        return Work(self._transport.send(self._message(tensors, peer, tag), peer, tag), list(tensors))

    def recv(self, tensors: Tensors, peer: int | None, tag: int) -> Any:
        return Work(self._transport.receive(self._message(tensors, peer, tag), peer, tag), list(tensors))

    def recv_anysource(self, tensors: Tensors, tag: int) -> Any:
        return self.recv(tensors, None, tag)

    def _message(self, tensors: Tensors, peer: int | None, tag: int) -> Tensor:
        self._check_process()
        tensor: Tensor = only(tensors)
        check(tensor)
        if tag < 0:
            raise ValueError(f"a tag must be at least 0, not {tag}")
        if peer is not None and not 0 <= peer < self.size():
            raise ValueError(f"there is no rank {peer} in a group of {self.size()}")
        return tensor

    def monitored_barrier(self, options: Any, waits_for_all: bool = False) -> None:
        """Rank 0 names the ranks that are late. The words are Gloo's, which programs search their logs for."""
        limit = options.timeout if options.timeout >= timedelta(0) else self._timeout
        if self.rank() == 0 and not limit:
            raise RuntimeError("Rank 0 timed out in monitoredBarrier after 0 ms")
        token = [torch.zeros(1, device=CPU)]
        if self.rank() != 0:
            try:
                self.send(token, 0, _MONITOR_TAG).wait()
                self.recv(token, 0, _MONITOR_TAG).wait()
            except RuntimeError as error:
                raise RuntimeError(
                    f"Rank {self.rank()} successfully reached monitoredBarrier, but received errors while waiting for "
                    f"send/recv from rank 0: {error}"
                ) from error
            return
        deadline = time.monotonic() + limit.total_seconds()
        peers = range(1, self.size())
        late = []
        for peer, work in [(peer, self.recv([token[0].clone()], peer, _MONITOR_TAG)) for peer in peers]:
            try:
                work.wait(timedelta(seconds=max(0.001, deadline - time.monotonic())))
            except RuntimeError:
                late.append(str(peer))
        if late:
            self.abort()
            who = f"Ranks {', '.join(late)}" if waits_for_all else f"Rank {late[0]}"
            raise RuntimeError(f"{who} failed to pass monitoredBarrier in {limit // timedelta(milliseconds=1)} ms")
        for work in [self.send(token, peer, _MONITOR_TAG) for peer in peers]:
            work.wait()

    def getBackendName(self) -> str:
        return BACKEND_NAME

    @property
    def options(self) -> Any:
        return self._options

    @property
    def supports_splitting(self) -> bool:
        return True

    def split(self, store: dist.Store, ranks: list[int], options: Any) -> "Backend | None":
        if self.rank() not in ranks:
            return None
        return Backend(dist.PrefixStore(str(ranks), store), ranks.index(self.rank()), len(ranks), options._timeout)

    def eager_connect_single_device(self, device: torch.device | None) -> None:
        """A group is connected from the start."""

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout
        self._calls.limit = timeout if timeout < self._timeout else None

    def _get_sequence_number_for_group(self) -> int:
        return self._sequence_number

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0."""

    def abort(self) -> None:
        if os.getpid() == self._pid:
            self._transport.abort()

    def shutdown(self) -> None:
        self._close()


_WAITED_FOR = dist.AllreduceOptions()
_WAITED_FOR.asyncOp = False


def _close(pid: int, transport: Transport, worker: Worker) -> None:
    """Also runs at exit. No thread may be left waiting then, or it would wake in an interpreter that is gone."""
    if os.getpid() != pid:
        return
    deadline = time.monotonic() + _GRACE_SECONDS
    if not all(outcome.wait(max(0, deadline - time.monotonic())) for outcome in list(worker.pending)):
        transport.abort()
    worker.stop()
    transport.close()


def _flat(lists: Sequence[Tensors]) -> list[Tensor]:
    return [tensor for tensors in lists for tensor in tensors]


def _for_each(call: Callable[..., None], outputs: Sequence[Any], inputs: Sequence[Any], *arguments: Any) -> None:
    if len(outputs) != len(inputs):
        raise ValueError(f"there are {len(outputs)} outputs for {len(inputs)} inputs")
    for output, input in zip(outputs, inputs, strict=True):
        call(output, input, *arguments)
