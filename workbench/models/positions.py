"""Where each token stands and what it may attend to: position ids, rotary embeddings and attention masks."""

import math

import torch
from torch import Tensor

from workbench.models.config import ModelConfig

Rotation = tuple[Tensor, Tensor]
DISTANCE_BUCKETS = 32


def token_positions(real: Tensor | None, start: int, length: int, device: torch.device) -> Tensor:
    """Return the position ids of ``length`` tokens after ``start`` cached ones. Padding repeats the id before it."""
    if real is None:
        return torch.arange(start, start + length, device=device)
    return (real.cumsum(-1)[..., start:] - 1).clamp(min=0)


def _frequencies(config: ModelConfig, device: torch.device) -> Tensor:
    """Return RoPE's angle per position for each pair of channels."""
    rates = 1 / config.rope_theta ** (torch.arange(0, config.head_width, 2, device=device) / config.head_width)
    if (scaling := config.rope_scaling) is None:
        return rates
    # Llama 3 slows the channels that turn rarely within the original context, keeps the fast ones, and blends between.
    turns = rates * (scaling.original_max_position_embeddings / (2 * math.pi))
    kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    return torch.lerp(rates / scaling.factor, rates, kept.clamp(0, 1))


def rotation(
    config: ModelConfig, start: int, length: int, device: torch.device, real: Tensor | None = None
) -> Rotation | None:
    """Return RoPE's cosines and signed sines, (..., position, 1, head size), or None if positions are learned."""
    if config.positions != "rotary":
        return None
    angles = token_positions(real, start, length, device)[..., None, None] * _frequencies(config, device)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, by: Rotation | None) -> Tensor:
    """Apply rotary position embeddings (RoPE) to a tensor of shape (..., position, head, head size)."""
    if by is None:
        return x
    return torch.addcmul(x * by[0], x.roll(x.shape[-1] // 2, -1), by[1]).to(x.dtype)


def distance_buckets(length: int, device: torch.device) -> Tensor:
    """Return MPNet's bucket for each (query, key) pair. Each direction has 16: 8 exact, and 8 logarithmic up to 128."""
    positions = torch.arange(length, device=device)
    ahead = positions - positions[:, None]
    distance = ahead.abs()
    far = 8 + ((distance.clamp(min=8) / 8).log() / math.log(128 / 8) * 8).long()
    return torch.where(distance < 8, distance, far.clamp(max=15)) + 16 * (ahead > 0)


def real_tokens(mask: Tensor | None) -> Tensor | None:
    """Return the mask as booleans, or None if it hides nothing. Without a mask, attention uses its fastest kernel.

    This waits for the GPU, so the methods that a training step calls do not use it.
    """
    return None if mask is None or bool(mask.all()) else mask.bool()


def key_mask(real: Tensor | None) -> Tensor | None:
    """Turn a padding mask, (row, key), into an attention mask, (row, 1, 1, key).

    A row that is all padding attends to every key. Its result is not used, but it must not be NaN.
    """
    if real is None:
        return None
    return (real | ~real.any(-1, keepdim=True))[:, None, None, :]


def _causal_mask(real: Tensor | None, start: int, length: int, device: torch.device) -> Tensor | None:
    """Return the causal mask for ``length`` queries after ``start`` cached tokens, or None if none is needed.

    A padding query attends to the real tokens before it. The padding after a document consists of end tokens, so it
    computes the same as the real end token, and predicts the next document's first token as if there were no gap.
    Padding at the start of a row attends to itself. Its result is not used, but it must not be NaN.
    """
    if real is None and (start == 0 or length == 1):
        return None
    keys = torch.arange(start + length, device=device)
    queries = keys[start:, None]
    if real is None:
        return keys <= queries
    leading = real.cumsum(-1) == 0
    return ((keys <= queries) & real[:, None, None, :]) | ((keys == queries) & leading[:, None, None, :])


def mask_and_rotation(
    config: ModelConfig, hidden: Tensor, real: Tensor | None, start: int
) -> tuple[Tensor | None, Rotation | None]:
    """Return self-attention's mask and RoPE rotation for the states ``hidden``, after ``start`` cached tokens."""
    length, device = hidden.shape[1], hidden.device
    config.check_window(start + length)
    if not config.causal:
        return key_mask(real), rotation(config, start, length, device)
    return _causal_mask(real, start, length, device), rotation(config, start, length, device, real)
