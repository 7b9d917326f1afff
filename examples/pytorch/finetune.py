"""Fine-tunes a language model. Stop it, start it again on other ranks or another wrapper, and no bit changes.

torchrun --nproc-per-node 3 examples/pytorch/finetune.py run --wrap fsdp
torchrun --nproc-per-node 2 examples/pytorch/finetune.py run --wrap ddp
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwright.torch as sw

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder", type=Path, help="holds the checkpoints and the fingerprints")
parser.add_argument("--wrap", choices=["ddp", "fsdp"], default="ddp")
parser.add_argument("--backend", default="gloo", help="gloo, shardwright or nccl")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--text", type=Path, default=Path(__file__).parents[2] / "LICENSE-APACHE", help="what to learn")
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--save-every", type=int, default=2)
parser.add_argument("--leaves", type=int, default=7, help="micro-batches in a step")
parser.add_argument("--tokens", type=int, default=32, help="in a micro-batch")
args = parser.parse_args()

device = torch.device("cpu")
if "nccl" in args.backend:
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
sw.settle(device)
dist.init_process_group(args.backend)

tokens = AutoTokenizer.from_pretrained(args.model)(args.text.read_text("utf-8-sig"), return_tensors="pt").input_ids[0]
samples = tokens.unfold(0, args.tokens, args.tokens).to(device)
model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32, attention_dropout=0.1).to(device).train()
if args.wrap == "fsdp":
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
else:
    model = DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)


def state() -> dict[str, object]:
    return dict(zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True))


# A checkpoint gets its .metadata last, so one that a kill cut short is passed over.
start = max((int(path.parent.name.removeprefix("step-")) for path in args.folder.glob("step-*/.metadata")), default=0)
if start > 0:
    saved = state()
    dcp.load(saved, checkpoint_id=args.folder / f"step-{start}")
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])

leaves = sw.Leaves(model, args.leaves)
sampler = sw.LeafSampler(leaves, samples)
log = sw.FingerprintLog(args.folder / "fingerprints.jsonl", model)
for step in range(start, args.steps):
    for leaf in leaves:
        sw.seed_leaf(step, leaf)
        batch = samples[sampler.indices(step, leaf)]
        leaves.backward(model(input_ids=batch, labels=batch, use_cache=False).loss)
    log.record(step, leaves.loss)
    norm = sw.clip_grad_norm_(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step} loss {leaves.loss.item()!r} norm {norm.item()!r}", flush=True)
    if (step + 1) % args.save_every == 0 or step + 1 == args.steps:
        dcp.save(state(), checkpoint_id=args.folder / f"step-{step + 1}")
dist.destroy_process_group()
