"""The parts of a transformer layer.

The code never uses the number of heads: it reshapes with -1. So it also runs on the slice of the heads that one
tensor-parallel rank holds.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.errors import InvalidValue
from workbench.models.config import ModelConfig
from workbench.models.positions import Rotation, rotate, token_positions


class TanhGELU(nn.Module):
    """The tanh approximation of GELU.

    Training uses torch's fused kernel. Evaluation in float32 uses the same separate steps as transformers' GPT-2. The
    two differ only in rounding, but GPT-2's large activations turn that into a difference of 5e-4 in its logits.
    """

    def forward(self, x: Tensor) -> Tensor:
        if self.training or x.dtype != torch.float32:
            return F.gelu(x, approximate="tanh")
        gate = x.pow(3.0).mul_(0.044715).add_(x).mul_(math.sqrt(2 / math.pi)).tanh_()
        return (gate + 1.0).mul_(0.5).mul_(x)


ACTIVATIONS: dict[str, type[nn.Module]] = {"gelu": nn.GELU, "gelu_tanh": TanhGELU, "relu": nn.ReLU, "swiglu": nn.SiLU}


class Linear(nn.Linear):
    """A linear layer. ``split`` is the weight's axis that tensor parallelism cuts: 0 is column-wise, 1 is row-wise."""

    def __init__(self, inputs: int, outputs: int, split: int | None = None, bias: bool = True) -> None:
        super().__init__(inputs, outputs, bias)
        self.split = split

    def reset_parameters(self) -> None:
        """Do nothing, because the values come from ``initial_tensor`` or from a checkpoint."""


class Embedding(nn.Embedding):
    """An embedding table. ``split`` is the axis that tensor parallelism divides among the ranks."""

    def __init__(self, rows: int, width: int, split: int | None = None) -> None:
        super().__init__(rows, width)
        self.split = split

    def reset_parameters(self) -> None:
        """Do nothing, because the values come from ``initial_tensor`` or from a checkpoint."""


def make_norm(config: ModelConfig, width: int | None = None) -> nn.LayerNorm | nn.RMSNorm:
    return (nn.RMSNorm if config.norm_type == "rms" else nn.LayerNorm)(width or config.hidden, eps=config.norm_eps)


class Cache:
    """A key-value cache (KV cache). Pass the same one as ``cache=`` to successive calls, with only the new tokens."""

    def __init__(self) -> None:
        self.length = 0  # How many tokens the earlier calls have read.
        self.held: dict[nn.Module, tuple[Tensor, ...]] = {}

    def extend(self, owner: nn.Module, axis: int, *new: Tensor) -> tuple[Tensor, ...]:
        """Append the new tensors to those that are cached for the module ``owner``, and return the joined tensors."""
        if owner in self.held:
            new = tuple(torch.cat(pair, axis) for pair in zip(self.held[owner], new, strict=True))
        self.held[owner] = new
        return new

    def __repr__(self) -> str:
        return f"Cache(length={self.length})"


class InputEmbedding(nn.Module):
    """The sum of the word, position and token type embeddings."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.words = Embedding(config.vocab_rows, config.hidden, split=0)
        self.positions = None
        if config.positions == "learned":
            if config.max_positions is None:
                raise InvalidValue("Learned positions need max_positions; give it, or let the Trainer fill it in.")
            self.positions = Embedding(config.position_offset + config.max_positions, config.hidden)
        self.token_types = Embedding(config.token_types, config.hidden) if config.token_types else None
        self.norm = make_norm(config) if config.norm == "post" else None
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self,
        input_ids: Tensor,
        token_type_ids: Tensor | None = None,
        start: int = 0,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        """In a causal model, the padding that ``attention_mask`` hides takes no position."""
        x = self.words(input_ids)
        if self.token_types is not None:
            x = x + self.token_types(input_ids.new_zeros(1) if token_type_ids is None else token_type_ids)
        if self.positions is not None:
            x = x + self.positions(self._position_ids(input_ids, start, attention_mask))
        return self.dropout(x if self.norm is None else self.norm(x))

    def _position_ids(self, input_ids: Tensor, start: int, mask: Tensor | None) -> Tensor:
        counted = mask.bool() if mask is not None and self.config.causal else None
        end = start + input_ids.shape[-1]
        if end > (self.config.max_positions or 0) and counted is not None:
            end = int(counted.sum(-1).max())
        if end > (self.config.max_positions or 0):
            raise InvalidValue(
                f"An input of {end} tokens outruns the model's {self.config.max_positions} positions; shorten it, or "
                f"extend the table with load_model(..., max_positions={end})."
            )
        if not self.config.position_offset:
            return token_positions(counted, start, input_ids.shape[-1], input_ids.device)
        padding = self.config.position_offset - 1
        real = input_ids != padding
        return real.cumsum(-1) * real + padding


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, kv_heads: int | None = None) -> None:
        super().__init__()
        width, kv_width = config.heads * config.head_width, (kv_heads or config.heads) * config.head_width
        self.query = Linear(config.hidden, width, split=0, bias=config.has_qkv_bias)
        self.key = Linear(config.hidden, kv_width, split=0, bias=config.has_qkv_bias)
        self.value = Linear(config.hidden, kv_width, split=0, bias=config.has_qkv_bias)
        self.out = Linear(width, config.hidden, split=1, bias=config.bias)
        self.group = width // kv_width  # How many query heads share a key-value head.
        self.config = config
        self.head_width = config.head_width
        self.dropout = config.attention_dropout_rate

    def heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_width))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool = False) -> Tensor:
        """Each input has shape (row, position, head, head size). The result has shape (row, position, width)."""
        if self.group > 1 and key.is_cuda and (mask is not None or value.dtype == torch.float32):
            # Of CUDA's fused kernels, those that take groups take neither a mask nor float32.
            key, value = (part.repeat_interleave(self.group, 2) for part in (key, value))
        mixed = F.scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            attn_mask=mask,
            dropout_p=self.dropout if self.training else 0.0,
            is_causal=causal and mask is None and query.shape[1] > 1,
            enable_gqa=key.shape[2] != query.shape[2],
        )
        return mixed.transpose(1, 2).flatten(2)


class SelfAttention(Attention):
    def __init__(self, config: ModelConfig, causal: bool) -> None:
        super().__init__(config, config.kv_heads)
        self.causal = causal
        self.query_norm = make_norm(config, config.head_width) if config.qk_norm else None
        self.key_norm = make_norm(config, config.head_width) if config.qk_norm else None

    def queries_and_keys(self, x: Tensor, turn: Rotation | None) -> tuple[Tensor, Tensor]:
        query, key = self.heads(self.query(x)), self.heads(self.key(x))
        if self.query_norm is not None and self.key_norm is not None:  # In mixed precision, x is still float32.
            query, key = self.query_norm(query.to(x.dtype)), self.key_norm(key.to(x.dtype))
        return rotate(query, turn), rotate(key, turn)

    def mix(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, turn: Rotation | None, cache: Cache | None
    ) -> Tensor:
        """Rotate the queries and keys, and attend to these tokens and the cached ones."""
        query, key = rotate(query, turn), rotate(key, turn)
        if cache is not None:
            key, value = cache.extend(self, 1, key, value)
        return self.attend(query, key, value, mask, self.causal)

    def forward(self, x: Tensor, mask: Tensor | None, turn: Rotation | None, cache: Cache | None = None) -> Tensor:
        return self.out(self.mix(*self.queries_and_keys(x, None), self.heads(self.value(x)), mask, turn, cache))


class MLP(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        gated, bias = config.activation == "swiglu", config.has_mlp_bias
        self.gate = Linear(config.hidden, config.ffn_width, split=0, bias=bias) if gated else None
        self.up = Linear(config.hidden, config.ffn_width, split=0, bias=bias)
        self.down = Linear(config.ffn_width, config.hidden, split=1, bias=bias)
        self.activation = ACTIVATIONS[config.activation]()

    def forward(self, x: Tensor) -> Tensor:
        if self.gate is None:
            return self.down(self.activation(self.up(x)))
        return self.down(self.activation(self.gate(x)) * self.up(x))


class Block(nn.Module):
    """Self-attention, then a feed-forward network. Subclasses put cross-attention between the two."""

    def __init__(self, config: ModelConfig, causal: bool) -> None:
        super().__init__()
        self.attention_norm = make_norm(config)
        self.attention = SelfAttention(config, causal)
        self.mlp_norm = make_norm(config)
        self.mlp = MLP(config)
        self.dropout = nn.Dropout(config.dropout)
        self.pre_norm = config.norm == "pre"

    def attend(self, x: Tensor, mask: Tensor | None, turn: Rotation | None, cache: Cache | None = None) -> Tensor:
        if self.pre_norm:
            return x + self.dropout(self.attention(self.attention_norm(x), mask, turn, cache))
        return self.attention_norm(x + self.dropout(self.attention(x, mask, turn, cache)))

    def feed_forward(self, x: Tensor) -> Tensor:
        if self.pre_norm:
            return x + self.dropout(self.mlp(self.mlp_norm(x)))
        return self.mlp_norm(x + self.dropout(self.mlp(x)))


class Layer(Block):
    def forward(self, x: Tensor, mask: Tensor | None, turn: Rotation | None, cache: Cache | None = None) -> Tensor:
        return self.feed_forward(self.attend(x, mask, turn, cache))
