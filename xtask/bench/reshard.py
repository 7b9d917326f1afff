"""`shardwright reshard` against cp and Python, on tmpfs; its peak memory; its time by tensor count.

Needs about 7 GB of free memory in /dev/shm, or in the folder that SHARDWRIGHT_BENCH_DIR names.
"""

import json
import multiprocessing
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

Shapes = Iterator[tuple[str, list[int]]]

ROUNDS = 5
HIDDEN, MLP, HEADS, KV_HEADS, VOCABULARY, LAYERS = 2048, 5632, 32, 4, 32000, 22


def llama() -> Shapes:
    """The shapes of a Llama of 1.1 billion parameters."""
    keys = HIDDEN // HEADS * KV_HEADS
    yield "model.embed_tokens.weight", [VOCABULARY, HIDDEN]
    yield "lm_head.weight", [VOCABULARY, HIDDEN]
    yield "model.norm.weight", [HIDDEN]
    layer = {
        "self_attn.q_proj": [HIDDEN, HIDDEN],
        "self_attn.k_proj": [keys, HIDDEN],
        "self_attn.v_proj": [keys, HIDDEN],
        "self_attn.o_proj": [HIDDEN, HIDDEN],
        "mlp.gate_proj": [MLP, HIDDEN],
        "mlp.up_proj": [MLP, HIDDEN],
        "mlp.down_proj": [HIDDEN, MLP],
        "input_layernorm": [HIDDEN],
        "post_attention_layernorm": [HIDDEN],
    }
    for number in range(LAYERS):
        for name, shape in layer.items():
            yield f"model.layers.{number}.{name}.weight", shape


def experts(count: int) -> Shapes:
    for number in range(count):
        layer, expert, kind = (
            number // 1000,
            number % 1000 // 2,
            ("up", "down")[number % 2],
        )
        yield f"model.layers.{layer}.mlp.experts.{expert}.{kind}_proj.weight", [16, 16]


def write_at_tp4(folder: Path, shapes: Shapes) -> None:
    """Random bf16 tensors, cut for four ranks."""
    whole = folder.with_name("whole")
    whole.mkdir()
    header, end = {}, 0
    for name, shape in shapes:
        start, end = end, end + 2 * shape[0] * (shape[1] if shape[1:] else 1)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text, noise = json.dumps(header).encode(), os.urandom(9_999_991)
    with (whole / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(noise[: end - start] for start in range(0, end, len(noise)))
    config = {
        "model_type": "llama",
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "vocab_size": VOCABULARY,
    }
    (whole / "config.json").write_text(json.dumps(config))
    run(os.environ["SHARDWRIGHT"], "reshard", whole, folder, "--tp", 4)
    shutil.rmtree(whole)


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)


def peak_mib(*command: object) -> float:
    """Measured by GNU time, since a child of this process would start from its parent's peak."""
    timed = subprocess.run(
        ["time", "-f", "%M", *map(str, command)],
        check=True,
        capture_output=True,
        text=True,
    )
    return int(timed.stderr.split()[-1]) / 1024


def python_rank(source: Path, target: Path, rank: int, threads: int) -> None:
    """Joins two memory-mapped ranks into one. It knows the model, and checks nothing."""
    import torch
    from safetensors.torch import load_file, save_file

    torch.set_num_threads(threads)
    first, second = (load_file(path) for path in sorted(source.glob("*.safetensors"))[2 * rank : 2 * rank + 2])
    joined = {
        name: part if part.ndim == 1 else torch.cat([part, second[name]], int("o_proj" in name or "down_proj" in name))
        for name, part in first.items()
    }
    save_file(joined, target / f"{rank}.safetensors")


def python(source: Path, target: Path, parallel: bool) -> None:
    """Forks from a process that has imported torch, so that importing is not timed."""
    target.mkdir()
    threads = max(1, len(os.sched_getaffinity(0)) // (2 if parallel else 1))
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=python_rank, args=(source, target, rank, threads)) for rank in range(2)]
    for worker in workers:
        worker.start()
        if not parallel:
            worker.join()
    for worker in workers:
        worker.join()
        if worker.exitcode:
            raise SystemExit("the Python reshard failed")


def medians(target: Path, contenders: dict[str, Callable[[], None]]) -> dict[str, float]:
    """The contenders take turns, after one round that is not counted."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(ROUNDS + 1):
        for name, contender in contenders.items():
            start = time.perf_counter()
            contender()
            seconds[name].append(time.perf_counter() - start)
            shutil.rmtree(target)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


def require_same_shards(ours: Path, theirs: Path) -> None:
    import torch
    from safetensors.torch import load_file

    for paths in zip(sorted(ours.glob("*.safetensors")), sorted(theirs.iterdir()), strict=True):
        a, b = map(load_file, paths)
        same = (torch.equal(a[name].view(torch.int16), b[name].view(torch.int16)) for name in a)
        if a.keys() != b.keys() or not all(same):
            raise SystemExit("Shardwright and Python disagree")


def main(scratch: Path) -> None:
    import safetensors.torch  # noqa: F401

    source, target = scratch / "tp4", scratch / "tp2"
    reshard = (os.environ["SHARDWRIGHT"], "reshard", source, target, "--tp", 2)

    write_at_tp4(source, llama())
    gigabytes = sum(path.stat().st_size for path in source.iterdir()) / 1e9
    times = medians(
        target,
        {
            "shardwright": partial(run, *reshard),
            "cp -r": partial(run, "cp", "-r", source, target),
            "Python, one rank at a time": partial(python, source, target, False),
            "Python, a process for each rank": partial(python, source, target, True),
        },
    )
    print(f"TP 4 to 2 of {gigabytes:.2f} GB, median of {ROUNDS}")
    for name, seconds in times.items():
        print(f"  {name:32} {seconds:6.3f} s  {seconds / times['shardwright']:5.2f} x shardwright")
    print(f"  peak memory {peak_mib(*reshard):.1f} MiB")
    python(source, scratch / "python", True)
    require_same_shards(target, scratch / "python")
    for folder in (source, target, scratch / "python"):
        shutil.rmtree(folder)

    cases = {f"{count} small tensors": experts(count) for count in (1_000, 10_000, 100_000)}
    cases["one tensor of 2.1 GB"] = iter([("mlp.down_proj.weight", [4, 1 << 28])])
    for name, shapes in cases.items():
        write_at_tp4(source, shapes)
        seconds = medians(target, {name: partial(run, *reshard)})[name]
        print(f"{name:34} {seconds:6.3f} s  peak memory {peak_mib(*reshard):.1f} MiB")
        for folder in (source, target):
            shutil.rmtree(folder)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=os.environ.get("SHARDWRIGHT_BENCH_DIR", "/dev/shm")) as scratch_folder:
        main(Path(scratch_folder))
