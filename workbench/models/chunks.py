"""Attention from a text's positions to the neighbors of its chunks, which every form of Retro shares.

With chunks of m tokens, the neighbors of chunk u are read at m positions, which start at the chunk's own last token,
(u + 1) * m - 1. The comments here say that the chunk "serves" these positions, and call them its "window".
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.models.layers import Attention, Cache
from workbench.models.positions import Rotation, key_mask, rotate


@dataclass(frozen=True)
class Span:
    """The positions from ``start`` to ``end`` that one call computes, with the padding masks that it needs."""

    chunk_length: int
    start: int
    end: int
    real_tokens: Tensor | None  # (batch, position), from position 0
    real_neighbors: Tensor | None  # (batch, chunk, neighbor, token), from chunk 0
    weights: dict[int, Tensor] | None  # If it is a dict, each layer stores its cross-attention weights in it.

    @property
    def new_chunks(self) -> slice:
        """The chunks that this call completes."""
        return slice(self.start // self.chunk_length, self.end // self.chunk_length)


def after_cached(owner: nn.Module, cache: Cache | None, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
    """Put the last cached chunk's keys and values before those of the new chunks, which run along axis 1."""
    if cache is None:
        return key, value
    key, value = cache.extend(owner, 1, key, value)
    cache.held[owner] = (key[:, -1:], value[:, -1:])
    return key, value


def attend_to_neighbors(
    attention: Attention, query: Tensor, turn: Rotation | None, key: Tensor, value: Tensor, span: Span
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Let each position attend to the neighbors of the chunk that serves it.

    Args:
        attention: The module whose heads these are.
        query: (batch, position, head, head size), not yet rotated.
        turn: The rotation of the queries of one window.
        key: (batch, chunk, neighbor, token, head, head size), for the chunks that serve these positions.
        value: The same for the values.
        span: Where the positions lie.

    Returns:
        The result, (batch, position, width); whether each position had any neighbor, (batch, position, 1); and if
        ``span`` asks for them, the weights, (batch, head, position, neighbor, token).
    """
    size, start, end, (batch, _, *neighbors) = span.chunk_length, span.start, span.end, key.shape[:4]
    chunks = slice(max(start // size - 1, 0), end // size)
    # The windows that these chunks serve cover positions low to high. Queries are padded to fill them.
    low, high = (chunks.start + 1) * size - 1, (chunks.stop + 1) * size - 1
    unserved, before = max(low - start, 0), max(start - low, 0)

    def positions(windows: Tensor) -> Tensor:
        """Reshape (batch * chunk, position in window, ...) to (batch, position, ...), with zeros where none serves."""
        served = windows.unflatten(0, (batch, -1)).flatten(1, 2)[:, before : before + end - start - unserved]
        return F.pad(served, (0, 0) * (windows.dim() - 2) + (unserved, 0))

    query = F.pad(query[:, unserved:], (0, 0, 0, 0, before, high - end))
    query = rotate(query.unflatten(1, (-1, size)).flatten(0, 1), turn)
    key, value = (part.flatten(2, 3).flatten(0, 1) for part in (key, value))
    real = None if span.real_neighbors is None else span.real_neighbors[:, chunks].flatten(0, 1).flatten(1)
    any_real = query.new_ones(len(query), dtype=torch.bool) if real is None else real.any(-1)
    weights = None
    if span.weights is not None:
        keys = key.float().repeat_interleave(attention.group, 2)
        scores = torch.einsum("rqhd,rkhd->rqhk", query.float(), keys) / attention.head_width**0.5
        if real is not None:
            scores = scores.masked_fill(~real[:, None, None], -torch.inf)
        weights = positions(scores.softmax(-1).nan_to_num()).transpose(1, 2).unflatten(-1, neighbors)
    mixed = positions(attention.attend(query, key, value, key_mask(real)))
    return mixed, positions(any_real[:, None, None].expand(-1, size, 1)), weights
