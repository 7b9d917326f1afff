"""The numbered pieces that a model's work is cut into."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Cuts:
    """The pieces that decide a run's bits. A layout only says who computes each, so keep these when it changes.

    Attention is always cut into its key-value groups, and a mixture of experts into its experts.

    Args:
        leaves: The micro-batches of a step.
        chunks: The parts of each sequence, which is the most that context parallelism can use.
        mlp: The slices of each MLP.
        vocabulary: The slices of the embedding and the head.
        match_sampler: Training computes its log-probabilities with the sampler's kernels, so the two have equal bits.
    """

    leaves: int = 24
    chunks: int = 1
    mlp: int = 8
    vocabulary: int = 8
    match_sampler: bool = False

    def __post_init__(self) -> None:
        for name in ("leaves", "chunks", "mlp", "vocabulary"):
            check_count(name, getattr(self, name))
        if not isinstance(self.match_sampler, bool):
            raise TypeError(f"match_sampler must be True or False, not {self.match_sampler!r}")


def check_count(name: str, value: object, least: int = 1) -> None:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
