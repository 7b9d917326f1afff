"""Conversions to and from trainers' forms against cp and the trainers' own scripts, on tmpfs; their peak memory.

Needs about 10 GB of free memory in /dev/shm, or in the folder that SHARDWRIGHT_BENCH_DIR names.
"""

import importlib
import io
import itertools
import math
import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from reshard import ROUNDS, llama, medians, peak_mib, run, write_at_tp4
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

SHARDWRIGHT = os.environ["SHARDWRIGHT"]
FORMS = {
    "dcp": ["--fsdp", "8"],
    "megatron": ["--transformer-impl", "local", "--tp", "2", "--pp", "2"],
    "megatron-legacy": ["--transformer-impl", "local", "--tp", "2", "--pp", "2"],
    "mindspeed": ["--tp", "2", "--pp", "2"],
}


def race(title: str, source: Path, target: Path, flags: list[str], peers: dict[str, Callable[[], None]]) -> None:
    """Peers run in this process, so that their imports are not timed."""
    command = (SHARDWRIGHT, "reshard", source, target, *flags)
    times = medians(target, {"": partial(run, *command), "cp -r": partial(run, "cp", "-r", source, target)} | peers)
    ours = times.pop("")
    ratios = ", ".join(f"{ours / seconds:.2f} of {name} ({seconds:.2f} s)" for name, seconds in times.items())
    print(f"{title:24} {ours:5.2f} s {peak_mib(*command):5.1f} MiB  {ratios}", flush=True)


def with_torch(source: Path, target: Path) -> None:
    target.mkdir()
    dcp_to_torch_save(source, target / "model.pt")


def write_zero3(folder: Path, ranks: int) -> None:
    """Half the tensors, since they are f32. The moments are left out, so that cp copies only what is converted."""
    shapes = {name: torch.Size(shape) for name, shape in itertools.islice(llama(), 3 + 9 * 9)}
    share = sum(math.ceil(shape.numel() / ranks) for shape in shapes.values())
    (folder / "global_step1").mkdir(parents=True)
    (folder / "latest").write_text("global_step1")
    model = {"module": {}, "buffer_names": [], "param_shapes": [shapes], "shared_params": {}}
    for rank in range(ranks):
        stem = folder / f"global_step1/zero_pp_rank_{rank}_mp_rank_00"
        state = {"zero_stage": 3, "partition_count": ranks, "fp32_flat_groups": [torch.rand(share)]}
        torch.save({"optimizer_state_dict": state}, f"{stem}_optim_states.pt")
        torch.save(model, f"{stem}_model_states.pt")


def write_many_chunks(folder: Path, ranks: int, tensors: int) -> None:
    """Every rank has a row of every tensor. As in a real job, no rank's objects are shared with another's."""
    folder.mkdir()
    stored: dict[str, dcp.STORAGE_TYPES] = {}
    places, chunk = {}, io.BytesIO()
    torch.save(torch.ones(1, 4), chunk)
    size = chunk.tell()
    for number in range(tensors):
        name = f"app.model.model.layers.{number}.self_attn.q_proj.weight"
        chunks = [dcp.ChunkStorageMetadata(torch.Size([rank, 0]), torch.Size([1, 4])) for rank in range(ranks)]
        stored[name] = dcp.TensorStorageMetadata(dcp.TensorProperties(torch.float32), torch.Size([ranks, 4]), chunks)
    for rank in range(ranks):
        file = f"__{rank}_0.distcp"
        (folder / file).write_bytes(chunk.getvalue() * tensors)
        for number, name in enumerate(pickle.loads(pickle.dumps(list(stored)))):
            places[dcp.MetadataIndex(name, [rank, 0], rank)] = _StorageInfo(file, number * size, size)
    with (folder / ".metadata").open("wb") as metadata:
        pickle.dump(dcp.Metadata(stored, storage_data=places), metadata)


def main(scratch: Path) -> None:
    model, trained, back = scratch / "model", scratch / "trained", scratch / "back"
    write_at_tp4(trained, llama())
    run(SHARDWRIGHT, "reshard", trained, model)
    shutil.rmtree(trained)
    print(f"A Llama of {(model / 'model.safetensors').stat().st_size / 1e9:.2f} GB, median of {ROUNDS}")
    for form, degrees in FORMS.items():
        race(f"hf to {form}", model, trained, ["--to", form, *degrees], {})
        peers: dict[str, Callable[[], None]] = {"dcp_to_torch_save": partial(with_torch, trained, back)}
        race(f"{form} to hf", trained, back, ["--to", "hf"], peers if form == "dcp" else {})
        run(SHARDWRIGHT, "diff", model, back)
        for folder in (trained, back):
            shutil.rmtree(folder)
    shutil.rmtree(model)

    os.environ["DS_ACCELERATOR"] = "cpu"
    vars(torch.jit).setdefault("script", lambda function: function)
    script = importlib.import_module("deepspeed.utils.zero_to_fp32")
    vars(script).update(print=lambda *_: None, tqdm=lambda items, **_: items)
    write_zero3(trained, 8)
    theirs = partial(script.convert_zero_checkpoint_to_fp32_state_dict, trained, safe_serialization=True)
    race("ZeRO 3 to safetensors", trained, back, ["--optimizer", "none"], {"zero_to_fp32": partial(theirs, back)})
    theirs(model)
    run(SHARDWRIGHT, "diff", model, back)
    for folder in (model, trained, back):
        shutil.rmtree(folder)

    write_many_chunks(trained, 1000, 1000)
    for flags in ([], ["--to", "dcp", "--fsdp", "1000"]):
        start = time.perf_counter()
        peak = peak_mib(SHARDWRIGHT, "reshard", trained, back, *flags)
        print(f"1,000,000 chunks {' '.join(flags) or 'joined':22} {time.perf_counter() - start:5.1f} s {peak:5.0f} MiB")
        shutil.rmtree(back)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=os.environ.get("SHARDWRIGHT_BENCH_DIR", "/dev/shm")) as scratch_folder:
        main(Path(scratch_folder))
