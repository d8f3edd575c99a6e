"""The transformer that every model is built from: an input embedding, the layers and a final norm."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from workbench.errors import InvalidValue, OutOfRange
from workbench.models.config import ModelConfig
from workbench.models.layers import Cache, Embedding, InputEmbedding, Layer, make_norm
from workbench.models.positions import DISTANCE_BUCKETS, distance_buckets, mask_and_rotation


@dataclass
class Output:
    """What a language model returns."""

    logits: Tensor  # (batch, position, vocabulary), or (selected position, vocabulary)
    binary_logits: Tensor | None = None  # BERT: (batch, 2)
    cross_attention: dict[int, Tensor] | None = None  # Retro: layer -> (batch, head, position, neighbor, token)


class Model(nn.Module):
    """The base class of all models. The trainer and the checkpoints use a model through these members."""

    # load_model sets these two.
    origin: tuple[Any, Any] = (None, None)  # The folder of the checkpoint, and the folder of its tokenizer.
    history: Any = None  # The checkpoint's record of what the model was trained on.

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config

    def weights(self) -> dict[str, Tensor]:
        """Return the parameters under the names that checkpoints use. A tied weight appears once."""
        return dict(self.state_dict(keep_vars=True))

    def tie(self) -> None:
        """Make tied weights one parameter again, after ``to_empty`` or a parallel plan has separated them."""

    def _check_tokens(self, name: str, ids: Tensor, mask: Tensor | None, axes: int = 2, seen: int = 0) -> None:
        if not isinstance(ids, Tensor) or ids.dim() != axes or ids.dtype not in (torch.int64, torch.int32):
            found = f"{ids.dtype} of shape {tuple(ids.shape)}" if isinstance(ids, Tensor) else type(ids).__name__
            raise InvalidValue(f"{name} is {found}; give a torch tensor of int64 with {axes} axes, batch first.")
        if axes == 2 and ids.numel() == 0:
            raise InvalidValue(f"{name} has shape {tuple(ids.shape)}; give at least one token.")
        expected = (*ids.shape[:-1], seen + ids.shape[-1])
        if not isinstance(mask, Tensor | None):
            raise InvalidValue(f"The mask of {name} is {type(mask).__name__}; give a torch tensor, 1 for real tokens.")
        if mask is not None and tuple(mask.shape) != expected:
            raise InvalidValue(f"The mask of {name} has shape {tuple(mask.shape)}; it must be {expected}.")
        if not self.training and ids.numel():  # Training skips this, because it would wait for the GPU.
            size = self.config.vocab_size or self.config.vocab_rows
            for token in map(int, ids.aminmax()):
                if not 0 <= token < size:
                    raise OutOfRange(f"{name} holds token {token}, outside 0 to {size - 1}; use the model's tokenizer.")


class Transformer(Model):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        # A pipeline stage sets the parts that it does not hold to None. Layers are in a dict to keep their numbers.
        self.embedding: Any = InputEmbedding(config)
        self.layers = nn.ModuleDict({str(number): self._make_layer(number) for number in range(config.layers)})
        self.norm = make_norm(config) if config.norm == "pre" else None
        self.distances = Embedding(DISTANCE_BUCKETS, config.heads, split=1) if config.relative_positions else None

    def _make_layer(self, number: int) -> nn.Module:
        return Layer(self.config, self.config.causal)

    def _finish(self, hidden: Tensor, cache: Cache | None) -> Tensor:
        if cache is not None:
            cache.length += hidden.shape[1]
        return hidden if self.norm is None else self.norm(hidden)

    def run_layers(self, hidden: Tensor, attention_mask: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        """Run this stage's layers and the final norm. With a cache, the mask covers the earlier tokens too."""
        real = None if attention_mask is None else attention_mask.bool()
        mask, turn = mask_and_rotation(self.config, hidden, real, cache.length if cache else 0)
        if self.distances is not None:
            bias = self.distances(distance_buckets(hidden.shape[1], hidden.device)).movedim(-1, 0)[None]
            mask = bias if mask is None else bias.masked_fill(~mask, -torch.inf)
        for layer in self.layers.values():
            hidden = layer(hidden, mask, turn, cache)
        return self._finish(hidden, cache)
