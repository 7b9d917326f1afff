# mypy: allow-untyped-calls
"""Every family against transformers: its parameters, its tensors, their two sets of names, and a cut and a join.

The answers are recorded, and `cargo test` holds the crates to them without PyTorch. `--write` records them afresh.
Other arguments choose model types.
"""

import copy
import hashlib
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import transformers
from _checkpoints import Tensors, ranks, require, shardwright
from _sums import check_sums
from _tiny import Config, auto_class, build, configs
from _variants import variants
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

RECORD = Path("host/reshard-io/tests/checkpoints/families.jsonl")


def language_model(model: Any) -> Tensors:
    """Its tensors under their live names, without a tied head."""
    inner = getattr(model.base_model, "language_model", None)
    parts = [model] if inner is None else [inner, model.get_output_embeddings()]
    own = {id(tensor) for part in parts for tensor in part.state_dict(keep_vars=True).values()}
    tensors = model.state_dict(keep_vars=True).items()
    return {name: one for name, one in tensors if id(one) in own and name not in model.all_tied_weights_keys}


def digest(tensors: Tensors) -> str:
    lines = "".join(f"{name} {list(tensors[name].shape)}\n" for name in sorted(tensors))
    return hashlib.sha256(lines.encode()).hexdigest()[:16]


def describe(stated: Config, model: Any, scratch: Path) -> dict[str, Any]:
    """What needs no data."""
    live = language_model(model)
    parameters = sum(tensor.numel() for tensor in live.values() if isinstance(tensor, torch.nn.Parameter))
    for text in (json.dumps(stated), model.config.to_json_string()):
        (scratch / "config.json").write_text(text)
        counted = shardwright("estimate", scratch, "--cluster=h200", "--devices=1")["parameters"]
        require(counted == parameters, f"{counted} parameters, and transformers builds {parameters}, for {text}")
    saved = revert_weight_conversion(model, live)
    order = " ".join(name for name, _ in model.named_parameters() if name in live)
    lists = {"saved_list": digest(saved), "live_list": digest(live)}
    lists["parameter_order"] = hashlib.sha256(order.encode()).hexdigest()[:16]
    return {"config": stated, "parameters": parameters} | lists


def require_same(found: Tensors, wanted: Tensors, what: str) -> None:
    require(found.keys() == wanted.keys(), f"{what}: {sorted(found.keys() ^ wanted.keys())[:4]}")
    for name, tensor in wanted.items():
        require(found[name].dtype == tensor.dtype and torch.equal(found[name], tensor), f"{what}: {name}")


def check_names(model: Any, scratch: Path) -> dict[str, Any]:
    """Numbers all elements, so that each saved tensor shows which run of which live one it is."""
    live, first = model.state_dict(), 0
    untied = {name: live[name] for name in sorted(live) if name not in model.all_tied_weights_keys}
    for tensor in untied.values():
        tensor.copy_(torch.arange(first, first + tensor.numel()).view(tensor.shape))
        first += tensor.numel()
    require(first < 2**24, "every number is exact in f32")
    model.save_pretrained(scratch / "model")
    (saved,) = ranks(scratch / "model")
    starts = {name: int(tensor.flatten()[0]) for name, tensor in saved.items()}
    for name, tensor in saved.items():
        require(torch.equal(tensor.flatten().long(), starts[name] + torch.arange(tensor.numel())), f"{name} is a run")

    dcp.save({"model": live}, checkpoint_id=scratch / "run", no_dist=True)
    shardwright("reshard", scratch / "run", scratch / "hf", "--to=hf", "--config", scratch / "model")
    require_same(ranks(scratch / "hf")[0], saved, "--to hf")
    shardwright("reshard", scratch / "model", scratch / "dcp", "--to=dcp", "--model-key=model")
    loaded = {name: torch.zeros_like(tensor) for name, tensor in live.items()}
    dcp.load({"model": loaded}, checkpoint_id=scratch / "dcp", no_dist=True)
    require_same(loaded, live, "--to dcp")

    shardwright("reshard", scratch / "model", scratch / "narrow", "--to=dcp", "--dtype=bf16")
    ours = shardwright("inspect", scratch / "narrow")["tensors"]
    narrow = type(model).from_pretrained(scratch / "model", dtype=torch.bfloat16)
    kept = sorted(name for name, tensor in language_model(narrow).items() if tensor.dtype == torch.float32)
    require(all(ours[name]["dtype"] == "F32" for name in kept), f"--dtype spares {kept}")
    return {
        "live": {name: list(tensor.shape) for name, tensor in untied.items()},
        "tied": model.all_tied_weights_keys,
        "saved": {name: [list(tensor.shape), starts[name]] for name, tensor in saved.items()},
        "kept_in_f32": kept,
    }


def check_cut(config: Config, scratch: Path) -> str:
    """Returns a digest of the last rank's shards, once transformers has shown that such shards add up."""
    for as_live in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            check_sums(config, Path(folder), as_live)
    whole = {name: tensor.int() for name, tensor in ranks(scratch / "model")[0].items()}
    save_file(whole, scratch / "model/model.safetensors")
    shardwright("reshard", scratch / "model", scratch / "cut", "--tp=2", "--pp=2")
    shardwright("reshard", scratch / "cut", scratch / "joined")
    require_same(ranks(scratch / "joined")[0], whole, "a cut and a join")
    shards = sorted(ranks(scratch / "cut")[-1].items())
    return hashlib.sha256(b"".join(name.encode() + one.numpy().tobytes() for name, one in shards)).hexdigest()[:16]


def check_tiny(config: Config, scratch: Path) -> dict[str, Any]:
    model = build(config)
    return describe(config, model, scratch) | check_names(model, scratch) | {"last_rank": check_cut(config, scratch)}


def check_variant(stated: Config, scratch: Path) -> dict[str, Any]:
    own = stated if "model_type" in stated else stated["text_config"]
    with torch.device("meta"):
        model = auto_class(own).from_config(transformers.AutoConfig.for_model(**copy.deepcopy(own)))
    return describe(stated, model, scratch)


def main() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    chosen = [word for word in sys.argv[1:] if word != "--write"]
    key = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode
    recorded = {key(json.loads(line)["config"]): line for line in RECORD.read_text().splitlines()}
    cases = [(check_tiny, config) for config in configs()] + [(check_variant, config) for config in variants()]
    lines, checked = [], 0
    for check, config in cases:
        line = recorded.get(key(config), "")
        if not chosen or (config.get("model_type") or config["text_config"]["model_type"]) in chosen:
            with tempfile.TemporaryDirectory() as folder, torch.no_grad():
                found = key(check(config, Path(folder)))
            require("--write" in sys.argv or found == line, f"the record of {config}")
            line, checked = found, checked + 1
        lines.append(line)
    if "--write" in sys.argv:
        RECORD.write_text("".join(line + "\n" for line in lines if line))
    print(f"{checked} configs have the parameters, tensors, names and cuts of transformers {transformers.__version__}")


if __name__ == "__main__":
    main()
