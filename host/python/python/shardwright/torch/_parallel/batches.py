"""One leaf's tokens: checked, padded to whole chunks, and with the sequences that they belong to."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.torch._fingerprint import fingerprint
from shardwright.torch._group import digest
from shardwright.torch._parallel.cuts import Cuts

IGNORED = -100
KEYS = ("input_ids", "labels", "attention_mask", "position_ids")
_INTEGERS = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


class Leaf:
    """A batch. Each tensor has a column for every position of `slots` chunks, of which the last may be spare."""

    def __init__(self, batch: Mapping[str, Any], cuts: Cuts, slots: int, vocabulary: int, device: torch.device) -> None:
        self.batch = {key: one.to(device) if isinstance(one, Tensor) else one for key, one in batch.items()}
        self.given = _checked(self.batch, vocabulary)
        tokens = self.given["input_ids"]
        self.rows, self.length = tokens.shape
        self.chunk_length = -(-self.length // cuts.chunks)
        width = slots * self.chunk_length

        def padded(tensor: Tensor) -> Tensor:
            return F.pad(tensor, (0, width - tensor.shape[1]))

        labels = self.given.get("labels", tokens)[:, 1:]
        self.is_labelled = labels != IGNORED
        """For each next token, without padding."""
        self.count = int(self.is_labelled.sum())
        self.tokens = padded(tokens)
        self.targets = padded(labels.where(self.is_labelled, tokens[:, 1:]))
        self.is_real = padded(self.given.get("attention_mask", torch.ones_like(tokens))).bool()
        columns = torch.arange(width, device=device).expand(self.rows, width)
        is_first = self.is_real & (self.is_real.cumsum(1) == 1)
        positions = self.given.get("position_ids")
        # As in transformers, positions that start again part the sequences of a row, unless there is a mask.
        if positions is not None and "attention_mask" not in self.given:
            is_first[:, 1 : self.length] = positions.diff() != 1
        self.starts = (columns * is_first).cummax(1).values
        """The column of the first real token of each position's sequence."""
        self.places = columns - self.starts
        """The distance from there."""
        self.positions = (self.places if cuts.match_sampler else columns) if positions is None else padded(positions)
        self.is_plain = bool(self.is_real.all() and not self.starts.any())
        """Whether each row is one sequence without padding."""

    def columns(self, chunk: int) -> slice:
        return slice(chunk * self.chunk_length, (chunk + 1) * self.chunk_length)

    def digest(self) -> int:
        """Equal on ranks that have the same tensors."""
        tensors = {key: one for key, one in self.batch.items() if isinstance(one, Tensor)}
        return digest(str(sorted(fingerprint(tensors).items())))

    def sequences(self) -> dict[tuple[int, int], list[int]]:
        """The rows that have a sequence, by its first column and its end."""
        found: dict[tuple[int, int], list[int]] = {}
        for row, starts in enumerate(self.starts.tolist()):
            firsts = sorted(set(starts))
            for span in zip(firsts, [*firsts[1:], len(starts)], strict=True):
                found.setdefault(span, []).append(row)
        return found


def _checked(batch: Mapping[str, Any], vocabulary: int) -> dict[str, Tensor]:
    given = {key: batch[key] for key in KEYS if batch.get(key) is not None}
    if "input_ids" not in given:
        raise ValueError("the batch has no input_ids")
    for key, tensor in given.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{key} must be a tensor, not {type(tensor).__name__}")
        if tensor.dtype not in _INTEGERS and key != "attention_mask":
            raise TypeError(f"{key} must hold integers, not {tensor.dtype}")
        shape = given["input_ids"].shape
        if tensor.dim() != 2 or tensor.numel() == 0:
            raise ValueError(f"{key} must have rows of tokens, and its shape is {list(tensor.shape)}")
        if key == "position_ids" and tensor.shape == (1, shape[1]):
            tensor = tensor.expand(shape)
        if tensor.shape != shape:
            raise ValueError(f"{key} is {list(tensor.shape)}, and input_ids is {list(shape)}")
        if key == "attention_mask" and not ((tensor == 0) | (tensor == 1)).all():
            raise ValueError("attention_mask must hold only 0 and 1; mark packed sequences with position_ids")
        given[key] = tensor.long()
    check_tokens("input_ids", given["input_ids"], vocabulary)
    if "labels" in given:
        check_tokens("labels", given["labels"][given["labels"] != IGNORED], vocabulary)
    return given


def check_tokens(name: str, tokens: Tensor, vocabulary: int) -> None:
    """No slice of the vocabulary would claim a token outside it, so nothing later would notice one."""
    if len(outside := tokens[(tokens < 0) | (tokens >= vocabulary)]):
        raise ValueError(f"{name} has the token {int(outside[0])}, and the vocabulary has {vocabulary}")
