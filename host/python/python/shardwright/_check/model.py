"""A tiny Llama-like model and its data. Its sizes are awkward, so that shards are uneven and unaligned."""

from types import SimpleNamespace

import torch
from torch import Tensor, nn
from torch.nn import functional

_VOCABULARY = 67
_WIDTH = 42
_MLP_WIDTH = 75
_HEAD = 16
_KEY_HEADS = 4
_LAYERS = 2


class _Attention(nn.Module):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.config = SimpleNamespace(num_hidden_layers=_LAYERS)
        self.layer_idx = index
        self.head_dim = _HEAD
        self.q_proj = nn.Linear(_WIDTH, 2 * _KEY_HEADS * _HEAD, bias=False)
        self.k_proj = nn.Linear(_WIDTH, _KEY_HEADS * _HEAD, bias=False)
        self.v_proj = nn.Linear(_WIDTH, _KEY_HEADS * _HEAD, bias=False)
        self.o_proj = nn.Linear(2 * _KEY_HEADS * _HEAD, _WIDTH, bias=False)

    def forward(self, hidden: Tensor) -> tuple[Tensor, None]:
        def heads(layer: nn.Module, repeats: int) -> Tensor:
            split: Tensor = layer(hidden).unflatten(-1, (-1, 1, _HEAD))
            return split.expand(-1, -1, -1, repeats, -1).flatten(2, 3).transpose(1, 2)

        operands = (heads(self.q_proj, 1), heads(self.k_proj, 2), heads(self.v_proj, 2))
        attended = functional.scaled_dot_product_attention(*operands, is_causal=True)
        return self.o_proj(attended.transpose(1, 2).flatten(2)), None


class _Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(_WIDTH, _MLP_WIDTH, bias=False)
        self.up_proj = nn.Linear(_WIDTH, _MLP_WIDTH, bias=False)
        self.down_proj = nn.Linear(_MLP_WIDTH, _WIDTH)

    def forward(self, hidden: Tensor) -> Tensor:
        output: Tensor = self.down_proj(functional.silu(self.gate_proj(hidden)) * self.up_proj(hidden))
        return output


class _Layer(nn.Module):
    def __init__(self, index: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(_WIDTH)
        self.attention = _Attention(index)
        self.mlp_norm = nn.LayerNorm(_WIDTH)
        self.mlp = _Mlp()

    def forward(self, hidden: Tensor, dropout: float) -> Tensor:
        hidden = hidden + self.attention(self.attention_norm(hidden))[0]
        return hidden + functional.dropout(self.mlp(self.mlp_norm(hidden)), dropout, self.training)


class Model(nn.Module):
    """It gives the mean loss of predicting each next token."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.embedding = nn.Embedding(_VOCABULARY, _WIDTH)
        self.layers = nn.ModuleList(_Layer(index) for index in range(_LAYERS))
        self.head = nn.Linear(_WIDTH, _VOCABULARY, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.embedding(tokens[:, :-1])
        for layer in self.layers:
            hidden = layer(hidden, self.dropout)
        return functional.cross_entropy(self.head(hidden).float().flatten(0, 1), tokens[:, 1:].flatten())


def build(device: torch.device, dtype: torch.dtype = torch.float32, *, seed: int = 0, dropout: float = 0.1) -> Model:
    """The same weights in every process."""
    torch.default_generator.manual_seed(seed)
    return Model(dropout).to(device, dtype)


def tokens(step: int, leaf: int) -> Tensor:
    """A leaf's batch, on the host."""
    generator = torch.Generator().manual_seed(step << 24 | leaf)
    return torch.randint(_VOCABULARY, (2, 17 + 8 * (leaf % 3)), generator=generator)
