"""PyTorch's own suite for back ends, on 3 ranks: under our name, and under Gloo's, for which it has more tests."""

import multiprocessing
import os
import sys
import unittest
from typing import Any

from _torchrun import output

# The tests that may fail, and why.
KNOWN_FAILURES = {"test_ddp_logging_data_cpu": "DDP logs any back end from outside PyTorch as 'custom'"}
LEAST_PASSED = {"shardwright": 65, "gloo": 85}


def suite(name: str) -> Any:
    """The suite reads its settings when it is imported."""
    os.environ |= {"BACKEND": name, "WORLD_SIZE": "3"}
    import torch.distributed as dist
    from torch.testing._internal.common_distributed import DistTestCases

    from shardwright.torch._backend.backend import Backend

    dist.Backend.register_backend(name, Backend, devices=["cpu"])
    for feature in ["ddp", "subgroup", *(["plugin"] if name != "gloo" else [])]:
        DistTestCases.backend_feature[feature].add(name)
    from torch.testing._internal.distributed import distributed_test as tests

    # These checks look for the events that Gloo's C++ writes to the profiler.
    tests.PROFILING_SUPPORTED_BACKENDS.clear()
    tests.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.clear()

    class Suite(tests.TestDistBackend, tests.DistributedTest._DistTestBase):
        def setUp(self) -> None:
            super().setUp()
            # Spawned ranks would each import PyTorch again, for seconds.
            self._start_processes(multiprocessing.get_context("fork").Process)

    Suite.mark_statically_skipped()
    return Suite


def run(name: str, patterns: list[str]) -> None:
    loader = unittest.TestLoader()
    loader.testNamePatterns = patterns or None
    result = unittest.TextTestRunner(stream=sys.stderr).run(loader.loadTestsFromTestCase(suite(name)))
    failed = [test.id().rpartition(".")[2] for test, _ in result.failures + result.errors]
    print(result.testsRun - len(result.skipped) - len(failed), *failed)


def main() -> None:
    summaries = []
    for name, least in LEAST_PASSED.items():
        passed, *failed = output([sys.executable, __file__, name])[-1].split()
        if not set(failed) <= set(KNOWN_FAILURES) or int(passed) < least:
            sys.exit(f"as {name}, {passed} tests pass and these fail: {failed}; for details run {__file__} {name}")
        for test in failed:
            print(f"as {name}, {test} fails: {KNOWN_FAILURES[test]}")
        summaries.append(f"as {name}, {passed} pass and {len(failed)} fail")
    print("; ".join(summaries))


if __name__ == "__main__":
    run(sys.argv[1], sys.argv[2:]) if sys.argv[1:] else main()
