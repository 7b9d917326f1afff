"""Checkpoints that no layout shows in: PyTorch's distributed format, with the stock model's names and shapes."""

import dataclasses
import io
import pickle
import secrets
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.optim import Optimizer

from shardwright._checkpoint import Checkpoint, torch_dtype
from shardwright._commands import StrPath
from shardwright.torch._boxes import of_whole
from shardwright.torch._loading import load_held
from shardwright.torch._parallel.cuts import Cuts
from shardwright.torch._pieces import CutModel, Whole

VERSION = 1
# Everything but the tensors is stored as bytes in a tensor of this name, so that reading it runs no code.
_RECORD = "train_state.shardwright"


class _Planner(dcp.DefaultSavePlanner):
    """Writes each piece as a chunk of its whole tensor."""

    def __init__(self, tensors: Mapping[tuple[str, ...], Whole]) -> None:
        super().__init__()
        self._paths = {".".join(path): path for path in tensors}
        self._chunks = {
            MetadataIndex(".".join(path), offsets): (whole.shape, values)
            for path, whole in tensors.items()
            for values, offsets, _ in whole.pieces
            if values.numel() > 0
        }

    def create_local_plan(self) -> SavePlan:
        plan = super().create_local_plan()
        items = list(plan.items)
        for index, (shape, values) in self._chunks.items():
            chunk = ChunkStorageMetadata(torch.Size(index.offset or ()), values.shape)
            data = TensorWriteData(chunk, TensorProperties(values.dtype), torch.Size(shape))
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        self.plan = dataclasses.replace(plan, items=items, planner_data=plan.planner_data | self._paths)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> Any:
        # A view would be saved with all the memory that it is a part of.
        return self._chunks[index][1].clone() if index in self._chunks else super().lookup_object(index)


def save(model: CutModel, configs: list[Any], cuts: Cuts, path: Path, optimizer: Optimizer | None, state: Any) -> None:
    """Writes a private folder, and gives it its name once it is whole."""
    ranks = model.ranks

    def describe() -> tuple[Path, dict[str, Any] | None, set[str]]:
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise FileExistsError(f"{path} exists already; give each checkpoint a folder of its own")
        _decoded(_encoded(state))
        private = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
        frozen = {place.name for place in model.places if not place.parameter.requires_grad}
        return private, None if optimizer is None else _describe(model, optimizer), frozen

    outcomes = ranks.outcomes(describe, "save")
    private = outcomes[0][0]
    described = None if optimizer is None else _merged([own for _, own, _ in outcomes])
    tensors = _tensors(model, described, {} if optimizer is None else optimizer.state)
    record = {
        "version": VERSION,
        "cuts": dataclasses.asdict(cuts),
        "kind": model.kind,
        "training": model.training,
        "frozen": sorted({name for _, _, frozen in outcomes for name in frozen}),
        "constants": {name: one.cpu() for name, one in model.constants.items()},
        "optimizer": described,
        "state": state,
    }
    stored = {_RECORD: _encoded(record)} if ranks.rank == 0 else {}

    def publish() -> None:
        if ranks.rank == 0:
            # Opening it shows whether every rank's file is here.
            with Checkpoint(private):
                pass
            for config in configs:
                config.save_pretrained(private)
            private.rename(path)

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            dcp.save(stored, checkpoint_id=private, planner=_Planner(tensors), process_group=ranks.process_group)
        ranks.outcomes(publish, "save")
    finally:
        shutil.rmtree(private, ignore_errors=True)


def _tensors(model: CutModel, described: Any, states: Mapping[Any, Any]) -> dict[tuple[str, ...], Whole]:
    """The weights and the optimizer's tensors, by their paths in the checkpoint."""
    tensors: dict[tuple[str, ...], Whole] = {("model", whole.name): whole for whole in model.wholes(lambda one: one)}
    keys = {} if described is None else described["tensors"]
    for key in dict.fromkeys(key for own in keys.values() for key in own):
        for whole in model.wholes({one: state.get(key) for one, state in states.items()}.get):
            if key in keys.get(whole.name, ()):
                tensors["optimizer", "state", whole.name, key] = whole
    return tensors


def _encoded(value: Any) -> Tensor:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.frombuffer(bytearray(buffer.getvalue()), dtype=torch.uint8)


def _decoded(stored: Tensor) -> Any:
    try:
        return torch.load(io.BytesIO(stored.numpy().tobytes()), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise TypeError("state may hold only tensors, numbers, text, and lists and dicts of those") from error


def _describe(model: CutModel, optimizer: Optimizer) -> dict[str, Any]:
    """All that an optimizer keeps besides its tensors with an element for each weight, by the stock names."""
    names = {id(place.parameter): place.name for place in model.places}
    described: dict[str, Any] = {
        "kind": type(optimizer).__name__,
        "groups": [],
        "members": {},
        "tensors": {},
        "others": {},
    }
    for number, group in enumerate(optimizer.param_groups):
        described["groups"].append({key: one for key, one in group.items() if key not in ("params", "param_names")})
        for parameter in group["params"]:
            if id(parameter) not in names:
                raise ValueError(f"the optimizer has a tensor of shape {list(parameter.shape)} that is not the model's")
            name, kept = names[id(parameter)], optimizer.state.get(parameter, {})
            if described["members"].setdefault(name, number) != number:
                raise ValueError(f"the pieces of {name} are in different groups of the optimizer")
            tensors = [key for key, one in kept.items() if isinstance(one, Tensor) and one.shape == parameter.shape]
            described["tensors"][name] = tensors
            others = {key: one for key, one in kept.items() if key not in tensors}
            described["others"][name] = {
                key: one.cpu() if isinstance(one, Tensor) else one for key, one in others.items()
            }
    held = {id(one) for group in optimizer.param_groups for one in group["params"]}
    if partial := [name for key, name in names.items() if name in described["members"] and key not in held]:
        raise ValueError(f"the optimizer has only some pieces of {partial[0]}")
    return described


def _merged(by_rank: list[Any]) -> dict[str, Any]:
    merged: dict[str, Any] = by_rank[0]
    for rank, other in enumerate(by_rank):
        is_alike = other is not None and str(other["groups"]) == str(merged["groups"])
        if not is_alike or any(merged["members"].get(name, one) != one for name, one in other["members"].items()):
            raise ValueError(f"the optimizers of the group's ranks 0 and {rank} have different groups or settings")
        for key in ("members", "tensors", "others"):
            merged[key] |= other[key]
    return merged


def read_record(checkpoint: Checkpoint, cuts: Cuts) -> dict[str, Any] | None:
    """What `save` recorded, if it wrote this checkpoint. Other cuts are refused."""
    if _RECORD not in checkpoint:
        return None
    record: dict[str, Any] = _decoded(checkpoint.read(_RECORD).torch())
    if record["version"] > VERSION:
        raise ValueError(f"{checkpoint.path} has version {record['version']}, which needs a later shardwright")
    if (saved := Cuts(**record["cuts"])) != cuts:
        raise ValueError(
            f"{checkpoint.path} was trained with {saved}, and {cuts} would give other bits. To start another run "
            "from its weights, convert it with `shardwright reshard --to hf`"
        )
    return record


def load(model: CutModel, cuts: Cuts, path: StrPath, optimizer: Optimizer | None) -> Any:
    """Checks all that it can before it changes anything."""
    with Checkpoint(path) as checkpoint:
        if (record := read_record(checkpoint, cuts)) is None:
            raise ValueError(f"{path} was not written by save; for its weights alone, call sw.load_checkpoint")
        _check_model(model, record, checkpoint)
        described = None if optimizer is None else record["optimizer"]
        states = {} if optimizer is None else _blank_states(model, optimizer, described, path)
        tensors = _tensors(model, described, states).items()
        load_held([of_whole(dataclasses.replace(whole, name=".".join(key))) for key, whole in tensors], checkpoint)
    if optimizer is not None:
        numbered = optimizer.state_dict()["param_groups"]
        held = [one for group in optimizer.param_groups for one in group["params"]]
        groups = [own | saved for own, saved in zip(numbered, record["optimizer"]["groups"], strict=True)]
        kept = {number: states[one] for number, one in enumerate(held) if states[one]}
        optimizer.load_state_dict({"state": kept, "param_groups": groups})
    model.train(record["training"])
    frozen = set(record["frozen"])
    for place in model.places:
        place.parameter.requires_grad_(place.name not in frozen)
    for name, constant in model.constants.items():
        constant.data = record["constants"][name].to(constant.device)
    return record["state"]


def _check_model(model: CutModel, record: dict[str, Any], checkpoint: Checkpoint) -> None:
    if record["kind"] != model.kind:
        raise ValueError(f"{checkpoint.path} was trained as a {record['kind']}, and this model is a {model.kind}")
    stored = {name.removeprefix("model."): one for name, one in checkpoint.tensors.items() if name.startswith("model.")}
    if differing := sorted(
        (stored.keys() ^ model.shapes.keys()) | (record["constants"].keys() ^ model.constants.keys())
    ):
        raise ValueError(f"only one of {checkpoint.path} and this model has {differing[0]}")
    if (dtype := torch_dtype(next(iter(stored.values())).dtype)) != model.dtype:
        raise ValueError(f"{checkpoint.path} was trained in {dtype}, and this model is {model.dtype}")


def _blank_states(model: CutModel, optimizer: Optimizer, saved: Any, path: StrPath) -> dict[Tensor, dict[str, Any]]:
    if saved is None:
        raise ValueError(f"{path} was saved without an optimizer")
    own = _describe(model, optimizer)
    if (own["kind"], len(own["groups"])) != (saved["kind"], len(saved["groups"])):
        found = [f"{one['kind']} with {len(one['groups'])} groups" for one in (saved, own)]
        raise ValueError(f"{path} has the state of {found[0]}, and the optimizer is {found[1]}")
    states: dict[Tensor, dict[str, Any]] = {}
    for name, parameter, *_ in model.places:
        if own["members"].get(name) != saved["members"].get(name):
            raise ValueError(f"{name} is not in the same group of the optimizer as it was in {path}")
        if name in saved["members"]:
            others = {
                key: one.clone() if isinstance(one, Tensor) else one for key, one in saved["others"][name].items()
            }
            states[parameter] = others | {key: torch.empty_like(parameter.detach()) for key in saved["tensors"][name]}
    return states
