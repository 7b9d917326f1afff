"""A row's comparisons on one rank."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

Values = Tensor | Mapping[str, Tensor]


@dataclass
class Findings:
    """A comparison that fails raises nothing, so the ranks stay in step."""

    compared: int = 0
    faults: list[str] = field(default_factory=list)
    note: str = ""
    """What was measured and is not promised."""

    def require(self, holds: bool, fault: str) -> None:
        self.compared += 1
        if not holds:
            self.faults.append(fault)

    def same(self, what: str, found: Values, wanted: Values) -> None:
        """Requires equal bits."""
        for name, ours, theirs in self._pairs(what, found, wanted):
            count = differing(ours, theirs)
            self.require(count == 0, f"{name}: {count} of {theirs.numel()} elements have other bits")

    def close(self, what: str, found: Values, wanted: Values, tolerance: float) -> None:
        """Requires that each tensor is off by no more than `tolerance` of its norm."""
        for name, ours, theirs in self._pairs(what, found, wanted):
            error = (ours.double() - theirs.double()).norm()
            norm = theirs.double().norm()
            self.require(bool(error <= tolerance * norm), f"{name}: off by {error / norm:.1e} of its norm")

    def _pairs(self, what: str, found: Values, wanted: Values) -> Iterator[tuple[str, Tensor, Tensor]]:
        ours, theirs = ({"": side} if isinstance(side, Tensor) else side for side in (found, wanted))
        for key in [*theirs, *(key for key in ours if key not in theirs)]:
            name = f"{what}, {key}" if key else what
            if key not in ours or key not in theirs:
                self.require(False, f"{name}: only one side has it")
            elif (ours[key].dtype, ours[key].shape) != (theirs[key].dtype, theirs[key].shape):
                self.require(False, f"{name}: the type or the shape differs")
            else:
                yield name, ours[key].detach().cpu(), theirs[key].detach().cpu()


def differing(one: Tensor, other: Tensor) -> int:
    """How many elements of two like tensors have other bits."""
    ours, theirs = (side.cpu().reshape(-1, 1).contiguous().view(torch.uint8) for side in (one, other))
    return int((ours != theirs).any(1).sum())
