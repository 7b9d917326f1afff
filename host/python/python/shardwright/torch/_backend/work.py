"""Calls that end later: PyTorch's `Work`, and the thread that runs a group's collectives in their order."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# How often a wait in Rust comes up for signals.
_SIGNAL_SECONDS = 0.05


class Outcome:
    """The result of a function that runs on another thread."""

    def __init__(self) -> None:
        self.value: Any = None
        self.error: BaseException | None = None
        self._ended = threading.Event()
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], None]] = []

    def run(self, function: Callable[[], Any]) -> None:
        try:
            self.value = function()
        except BaseException as error:
            self.error = error

    def end(self) -> None:
        with self._lock:
            self._ended.set()
        while self._callbacks:
            self._callbacks.pop()()

    def wait(self, seconds: float | None) -> bool:
        """Whether it has ended within that time."""
        return self._ended.wait(seconds)

    def when_ended(self, callback: Callable[[], None]) -> None:
        with self._lock:
            if not self._ended.is_set():
                self._callbacks.append(callback)
                return
        callback()


class Threads:
    """Threads that each wait for one message. One that woke during the interpreter's exit would abort it."""

    def __init__(self) -> None:
        self._running: set[threading.Thread] = set()

    def start(self, function: Callable[[], Any]) -> Outcome:
        outcome = Outcome()

        def run() -> None:
            outcome.run(function)
            outcome.end()
            self._running.discard(thread)

        thread = threading.Thread(target=run, name="shardwright message", daemon=True)
        self._running.add(thread)
        thread.start()
        return outcome

    def join(self) -> None:
        for thread in list(self._running):
            thread.join()


class Message(Outcome):
    """A send or a receive that the runtime moves by itself. Its value is the peer."""

    def __init__(self, transfer: Any, threads: Threads, deliver: Callable[[], object] | None = None) -> None:
        self.value = None
        self.error = None
        self._transfer = transfer
        self._threads = threads
        self._deliver = deliver

    def wait(self, seconds: float | None) -> bool:
        deadline = None if seconds is None else time.monotonic() + seconds
        while self.value is None and self.error is None:
            nap = _SIGNAL_SECONDS if deadline is None else max(0, min(_SIGNAL_SECONDS, deadline - time.monotonic()))
            try:
                peer = self._transfer.wait(timedelta(seconds=nap))
                if peer is not None and self._deliver is not None:
                    self._deliver()
                self.value = peer
            except RuntimeError as error:
                self.error = error
            if nap == 0:
                break
        return self.value is not None or self.error is not None

    def when_ended(self, callback: Callable[[], None]) -> None:
        self._threads.start(lambda: self.wait(None)).when_ended(callback)


class Work(dist.Work):
    """Errors come from `wait`. A `Work` made from a failed future would report success."""

    def __init__(self, outcome: Outcome, outputs: list[Tensor]) -> None:
        super().__init__()
        self._outcome = outcome
        self._outputs = outputs

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self._outcome.wait(timeout.total_seconds() if timeout else None):
            raise dist.DistBackendError(f"timed out after {timeout}, waiting for the other ranks")
        if self._outcome.error is not None:
            raise self._outcome.error
        return True

    def is_completed(self) -> bool:
        return self._outcome.wait(0)

    def source_rank(self) -> int:
        self.wait()
        return int(self._outcome.value)

    def result(self) -> list[Tensor]:
        return self._outputs

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        outcome, outputs = self._outcome, self._outputs

        def result(_: object) -> list[Tensor]:
            if outcome.error is not None:
                raise outcome.error
            return outputs

        # DDP reads futures in C++, which sees an error only if a callback raised it.
        ended: torch.futures.Future[None] = torch.futures.Future()
        future = ended.then(result)
        outcome.when_ended(lambda: ended.set_result(None))
        if torch._C._current_graph_task_id() != -1:
            # DDP waits in C++ too, at the end of the backward pass, where Ctrl-C is not heard. This wait comes first.
            def wait() -> None:
                outcome.wait(None)

            torch.autograd.Variable._execution_engine.queue_callback(wait)
        return future


class Worker:
    """Runs functions one after another, on a thread that starts with the first."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[tuple[Outcome, Callable[[], Any], bool] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self.pending: set[Outcome] = set()

    def submit(self, function: Callable[[], Any]) -> Outcome:
        outcome = Outcome()
        self.pending.add(outcome)
        self._queue.put((outcome, function, torch.is_inference_mode_enabled()))
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="shardwright collectives", daemon=True)
            self._thread.start()
        return outcome

    def _serve(self) -> None:
        while (item := self._queue.get()) is not None:
            outcome, function, is_inference = item
            with torch.inference_mode() if is_inference else contextlib.nullcontext():
                outcome.run(function)
            # A future's callback may start a collective and wait for it, which must then run at once.
            self.pending.discard(outcome)
            outcome.end()
            del item, outcome, function

    def stop(self) -> None:
        """Returns once all that was submitted has run."""
        if self._thread is not None and self._thread is not threading.current_thread():
            self._queue.put(None)
            self._thread.join()
            self._thread = None
