"""Refusing what makes bits depend on the cluster, and the one way to go on all the same."""

import warnings
from typing import NamedTuple

RISKS = (
    "buffers",
    "clipping",
    "hardware",
    "kernels",
    "loader",
    "optimizer",
    "outside_parameters",
    "rank_local_parameters",
    "scheduler",
    "subnormals",
    "sync_batch_norm",
    "threads",
    "tied_parameters",
)

accepted: set[str] = set()


class ReproducibilityWarning(UserWarning):
    """This run's bits depend on the cluster, for a reason that `accept_risk` has allowed."""


class accept_risk:
    """Lets this process go on in spite of the named risks, each of which an error names.

    What would be refused then gives a `ReproducibilityWarning`, and what would be put right is left as it is. Call it
    on every rank, before `Leaves`, `tensor_parallel` or a trainer is built. As a `with` block, it holds only within.
    """

    def __init__(self, *risks: str) -> None:
        for risk in risks:
            if risk not in RISKS:
                raise ValueError(f"there is no risk {risk!r}; they are {', '.join(RISKS)}")
        self._added = set(risks) - accepted
        accepted.update(risks)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        accepted.difference_update(self._added)


class Hazard(NamedTuple):
    """A risk that this run has, with its cause and the change that removes it."""

    risk: str
    message: str


def refuse(risk: str, message: str) -> None:
    """Raises, unless the risk is accepted."""
    if risk not in accepted:
        raise ValueError(f'{message}. To go on without the same bits on every cluster, call sw.accept_risk("{risk}")')
    warnings.warn(message, ReproducibilityWarning, stacklevel=2)
