"""Small models with awkward shapes, and the ways to wrap them."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH = 23, 14

# FSDP2 of PyTorch 2.6 is for accelerators only. To run on a CPU it needs two methods that have nothing to do, and a
# copy that does not count as a change of the parameters.
IS_EARLY_FSDP = not hasattr(torch.cpu.Stream, "record_event")
if IS_EARLY_FSDP:
    torch.cpu.Stream.record_event = lambda _: torch.cpu.Event()
    torch.cpu.Stream.wait_event = lambda *_: None
    split_copy = torch.split_with_sizes_copy
    torch.split_with_sizes_copy = lambda *given, dim, out: split_copy(*given, dim=dim, out=[one.data for one in out])


class Block(nn.Module):
    """A mixture of experts, in which a leaf uses only some."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.router = nn.Linear(WIDTH, 5, bias=False)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(5))
        self.dropout = nn.Dropout(0.2)
        self.gain = nn.Parameter(torch.ones(1))

    def forward(self, hidden):
        normed = self.norm(hidden)
        scores, chosen = self.router(normed).softmax(-1).max(-1)
        output = torch.zeros_like(hidden)
        for index, expert in enumerate(self.experts):
            if (rows := (chosen == index).nonzero()[:, 0]).numel():
                update = expert(normed[rows]).tanh() * scores[rows, None]
                output = output.index_add(0, rows, update.to(output.dtype))
        return hidden + self.gain * self.dropout(output)


class Network(nn.Module):
    """It has tied, frozen and unused parameters, and a block that runs twice."""

    def __init__(self, reentrant=None, repeats=True):
        super().__init__()
        torch.manual_seed(1)
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.unused = nn.Linear(3, 3)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embedding.weight
        self.blocks[0].norm.bias.requires_grad_(False)
        self.reentrant = reentrant
        self.order = [0, 1, 0] if repeats else [0, 1]

    def forward(self, tokens):
        hidden = self.embedding(tokens[:-1])
        for index in self.order:
            block = self.blocks[index]
            hidden = (
                block(hidden) if self.reentrant is None else checkpoint(block, hidden, use_reentrant=self.reentrant)
            )
        return nn.functional.cross_entropy(self.head(hidden).float(), tokens[1:])


def tokens(step, leaf):
    generator = torch.Generator().manual_seed(1000 * step + leaf)
    return torch.randint(VOCABULARY, (2 + (step + leaf) % 4,), generator=generator)


def wrap(model, how, blocks=None, **options):
    """`how` is plain, ddp, fsdp, or hsdp with two replicas."""
    if how == "ddp":
        return DistributedDataParallel(model, **options)
    if how != "plain":
        ranks = dist.get_world_size()
        shape, names = ((2, ranks // 2), ("replicate", "shard")) if how == "hsdp" else ((ranks,), ("shard",))
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        for module in [*(getattr(model, "blocks", []) if blocks is None else blocks), model]:
            fully_shard(module, mesh=mesh, **options)
    return model


def whole(tensor):
    """Through PyTorch's own gathering."""
    if tensor is None:
        return None
    return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().clone()


def causal_lm(family="llama", **settings):
    import transformers

    sizes = {
        "vocab_size": 53,
        "hidden_size": 24,
        "intermediate_size": 44,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 3,
        "head_dim": 8,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": None,
        "initializer_range": 0.2,
    }
    torch.manual_seed(2)
    config = transformers.AutoConfig.for_model(family, **sizes | settings)
    return transformers.AutoModelForCausalLM.from_config(config)
