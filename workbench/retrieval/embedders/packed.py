"""BERT on a CPU without padding: all tokens pass the linear layers as one matrix, and only attention sees texts."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.retrieval.embedders.base import CPU_BATCH_TOKENS, Tokens


class _Linear:
    """Several linear layers on one input. oneDNN keeps the weights packed, and fuses the GELU."""

    def __init__(self, *layers: Any) -> None:
        self._weight, self._bias = (
            torch.cat([getattr(x, name).detach() for x in layers]) for name in ("weight", "bias")
        )
        self._fused = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
        if self._fused:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight, CPU_BATCH_TOKENS)

    def __call__(self, x: Tensor, gelu: bool = False) -> Any:
        if self._fused:
            operation: tuple[Any, ...] = ("gelu", [], "none") if gelu else ("none", [], "")
            return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, *operation)
        x = F.linear(x, self._weight, self._bias)
        return F.gelu(x) if gelu else x


class _Layer:
    def __init__(self, layer: Any, heads: int) -> None:
        attention = layer.attention.self
        self._heads = heads
        self._qkv = _Linear(attention.query, attention.key, attention.value)
        self._out, self._attention_norm = _Linear(layer.attention.output.dense), layer.attention.output.LayerNorm
        self._up, self._down = _Linear(layer.intermediate.dense), _Linear(layer.output.dense)
        self._norm = layer.output.LayerNorm

    def __call__(self, x: Tensor, runs: list[tuple[int, int]]) -> Any:
        """``runs`` gives the count and the length of each run of equally long texts."""
        mixed = []
        for (count, length), qkv in zip(runs, self._qkv(x).split([n * length for n, length in runs]), strict=True):
            query, key, value = qkv.view(count, length, 3, self._heads, -1).permute(2, 0, 3, 1, 4)
            mixed.append(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(count * length, -1))
        x = self._attention_norm(self._out(torch.cat(mixed)).add_(x))
        return self._norm(self._down(self._up(x, gelu=True)).add_(x))


class PackedBert:
    """Computes what a transformers BERT or RoBERTa does, from its weights."""

    @staticmethod
    def suits(model: Any) -> bool:
        config = model.config
        return (
            config.model_type in ("bert", "roberta", "xlm-roberta")
            and config.hidden_act == "gelu"
            and getattr(config, "position_embedding_type", "absolute") == "absolute"
            and not getattr(config, "is_decoder", False)
        )

    def __init__(self, model: Any) -> None:
        self._embeddings = model.embeddings
        self._padding = None if model.config.model_type == "bert" else model.config.pad_token_id
        self._layers = [_Layer(layer, model.config.num_attention_heads) for layer in model.encoder.layer]

    def _positions(self, ids: np.ndarray) -> np.ndarray:
        if self._padding is None:
            return np.arange(len(ids))
        real = ids != self._padding  # RoBERTa counts on from its padding token's id.
        return np.cumsum(real) * real + self._padding

    def __call__(self, tokens: Tokens) -> list[Tensor]:
        """The last hidden states, as (text, token, hidden) for each run of equally long texts."""
        rows = [np.asarray(row, np.int64) for row in tokens]
        runs = [(len(list(run)), length) for length, run in itertools.groupby(map(len, rows))]
        ids, positions = (torch.from_numpy(np.concatenate(x))[None] for x in (rows, list(map(self._positions, rows))))
        x = self._embeddings(input_ids=ids, position_ids=positions, token_type_ids=torch.zeros_like(ids))[0]
        for layer in self._layers:
            x = layer(x, runs)
        return [part.unflatten(0, run) for part, run in zip(x.split([n * size for n, size in runs]), runs, strict=True)]
