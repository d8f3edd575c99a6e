"""One interface for our language models and for those that transformers runs."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.checkpoints import OpenedModel, open_model
from workbench.checkpoints.history import History
from workbench.corpus import Tokenizer
from workbench.database import ChunkDatabase
from workbench.database.agreement import check_chunks, check_tokenizer, known_tokenizer
from workbench.errors import InvalidValue
from workbench.models import Cache, Model
from workbench.models.layers import SelfAttention


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Without dropout or gradients. The caller's model gets its mode back."""
    training = module.training
    module.eval()
    try:
        with torch.inference_mode():
            yield
    finally:
        module.train(training)


class Network(ABC):
    is_retro = False
    vocab_rows: int
    max_positions: int | None
    size: tuple[int, int]  # The decoder's layers and width.

    def __init__(self, module: Any, name: str, history: History) -> None:
        self.module, self.name, self.history = module, name, history

    def tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(np.array(values), device=next(self.module.parameters()).device)

    def score(self, tokens: tuple[int, ...], count: int, watched: int) -> tuple[np.ndarray, np.ndarray]:
        """The losses of the last ``count`` tokens, and the largest weight that any head gives, while predicting each,
        to each of the first ``watched`` tokens."""
        ids = self.tensor([tokens])
        logits, layers = self._run(ids[:, :-1], count, watched > 0)
        weights = torch.zeros(count, watched)
        for layer in layers:
            weights = weights.maximum(layer[:, -count:, :watched].amax(0).float().cpu())
        return F.cross_entropy(logits.float(), ids[0, -count:], reduction="none").cpu().numpy(), weights.numpy()

    def predictor(self) -> Callable[[list[int]], Tensor]:
        """A function from a text to the logits that follow it. It keeps its KV cache while the text only grows."""
        read: list[int] = []
        cache = None

        def predict(tokens: list[int]) -> Tensor:
            nonlocal read, cache
            if len(tokens) <= len(read) or tokens[: len(read)] != read:
                read, cache = [], None
            logits, cache = self.step(tokens[len(read) :], cache)
            read = list(tokens)
            return logits

        return predict

    @abstractmethod
    def _run(self, ids: Tensor, count: int, attention: bool) -> tuple[Tensor, list[Tensor]]:
        """The last ``count`` logits of one row, and on request each layer's weights, (head, query, key)."""

    @abstractmethod
    def step(self, tokens: list[int], cache: Any) -> tuple[Tensor, Any]:
        """The logits after these new tokens, and the cache for the next call. The first call passes None."""


class OwnNetwork(Network):
    def __init__(self, module: Model, name: str, history: History) -> None:
        super().__init__(module, name, history)
        config = module.config
        self.is_retro, self.vocab_rows = config.kind == "retro", config.vocab_size or config.vocab_rows
        self.size = config.layers, config.hidden
        self.max_positions = config.context_length

    def _last(self, ids: Tensor, count: int, cache: Cache | None = None) -> Tensor:
        select = self.tensor([np.arange(ids.shape[1]) >= ids.shape[1] - count])
        return self.module(ids, select=select, cache=cache).logits

    def _run(self, ids: Tensor, count: int, attention: bool) -> tuple[Tensor, list[Tensor]]:
        layers = []

        def record(layer: Any, inputs: tuple[Any, ...]) -> None:
            """The fused kernel keeps no weights, so they are computed again."""
            x, _, turn, *_ = inputs
            query, key = (part[0].float() for part in layer.queries_and_keys(x, turn))
            key = key.repeat_interleave(layer.group, 1)
            scores = torch.einsum("qhd,khd->hqk", query[-count:], key) / layer.head_width**0.5
            later = torch.ones_like(scores[0], dtype=torch.bool).triu(len(key) - count + 1)
            layers.append(scores.masked_fill(later, -torch.inf).softmax(-1))

        with ExitStack() as hooks:
            for layer in self.module.modules() if attention else ():
                if isinstance(layer, SelfAttention):
                    hooks.enter_context(layer.register_forward_pre_hook(record))
            return self._last(ids, count), layers

    def step(self, tokens: list[int], cache: Any) -> tuple[Tensor, Any]:
        cache = cache or Cache()
        return self._last(self.tensor([tokens]), 1, cache)[0], cache


class TransformersNetwork(Network):
    def __init__(self, module: Any, name: str, history: History) -> None:
        super().__init__(module, name, history)
        config = module.config.get_text_config()
        self.vocab_rows, self.max_positions = config.vocab_size, getattr(config, "max_position_embeddings", None)
        self.size = config.num_hidden_layers, config.hidden_size
        keywords = inspect.signature(module.forward).parameters
        self._trims = "logits_to_keep" in keywords
        self._cache = "cache" if "cache" in keywords else "past_key_values"  # Its name in older versions.

    def _call(self, ids: Tensor, count: int, **options: Any) -> Any:
        return self.module(input_ids=ids, **options, **{"logits_to_keep": count} if self._trims else {})

    def _run(self, ids: Tensor, count: int, attention: bool) -> tuple[Tensor, list[Tensor]]:
        with ExitStack() as restore:
            if attention:  # Only this implementation reports its weights.
                before = self.module.config._attn_implementation  # noqa: SLF001 - transformers has no public getter
                restore.callback(self.module.set_attn_implementation, before)
                self.module.set_attn_implementation("eager")
            output = self._call(ids, count, use_cache=False, output_attentions=attention)
        layers = getattr(output, "attentions", None) or ()
        return output.logits[0, -count:], [layer[0] for layer in layers if layer is not None]

    def step(self, tokens: list[int], cache: Any) -> tuple[Tensor, Any]:
        output = self._call(self.tensor([tokens]), 1, use_cache=True, **{self._cache: cache})
        return output.logits[0, -1], output[self._cache]


def load_network(opened: OpenedModel, tokenizer: Tokenizer, device: str) -> Network:
    module = opened.load(device, tokenizer.vocab_size)
    return (OwnNetwork if opened.config else TransformersNetwork)(module, opened.name, opened.history)


def open_network(model: Any, database: ChunkDatabase, device: str) -> Network:
    """Load a causal model, and check that it can read the database's chunks."""
    opened = open_model(model)
    if config := opened.config:
        if not config.causal:
            raise InvalidValue(f"{opened.name} is a {config.kind!r} model; give a Retro, or a causal language model.")
        check_chunks(database, opened.name, config)
    trained_with = known_tokenizer(opened.tokenizer)
    if config:  # Checked before loading, which sizes a Megatron model's vocabulary by the database's tokenizer.
        check_tokenizer(database, opened.name, trained_with, config.vocab_size or config.vocab_rows)
    network = load_network(opened, database.tokenizer, device)
    check_tokenizer(database, opened.name, trained_with, network.vocab_rows)
    return network
