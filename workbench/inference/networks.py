"""One interface for our language models and for those that transformers runs."""

import dataclasses
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench import store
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
    end_ids: frozenset[int] = frozenset()  # The tokens at which the model's own settings stop generation.
    vocab_rows: int
    max_positions: int | None
    size: tuple[int, int]  # The decoder's layers and width.

    def __init__(self, module: Any, name: str, history: History) -> None:
        self.module, self.name, self.history = module, name, history

    @property
    def source(self) -> str:
        """The hub name or the folder that it came from, if any."""
        source = self.name.removeprefix("The model ")
        return "a model in memory" if source.startswith("ModelConfig(") else source

    @property
    def cited(self) -> Any:
        return store.cite(self.source)

    @property
    def fingerprint(self) -> str:
        """A digest of the weights, whatever folder they came from, and of the settings with which they are run."""
        weights = (each.detach().cpu().reshape(-1) for each in self.module.state_dict().values())
        digests = [store.fingerprint(each.view(torch.uint8).numpy()) for each in weights]
        return store.fingerprint(digests, self.history.sees_padding, repr(sorted(self._settings().items())))

    @property
    def weight_sum(self) -> int:
        """The sum of the weights' bits. It is the same in our transformer and in transformers, which fuse otherwise."""
        bits = (each.detach().float().view(torch.int32) for each in self.module.parameters())
        return sum(int(each.sum(dtype=torch.int64)) for each in bits)

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """Those that are not at their default."""

    def continues(self, cache: Any) -> bool:
        """Whether this cache can take several new tokens at once, and not only one."""
        return True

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
            new = np.array(tokens[len(read) :])
            logits, cache = self.run(new, np.array([len(new) - 1]), cache, keep=True)
            read = list(tokens)
            return logits[0]

        return predict

    @abstractmethod
    def _run(self, ids: Tensor, count: int, attention: bool) -> tuple[Tensor, list[Tensor]]:
        """The last ``count`` logits of one row, and on request each layer's weights, (head, query, key)."""

    @abstractmethod
    def run(self, tokens: np.ndarray, rows: np.ndarray, cache: Any, keep: bool, **inputs: Tensor) -> tuple[Tensor, Any]:
        """The logits after these ascending ``rows`` of the new ``tokens``, and with ``keep`` the next call's KV cache.

        The first call passes None as the cache.
        """


class OwnNetwork(Network):
    def __init__(self, module: Model, name: str, history: History) -> None:
        super().__init__(module, name, history)
        config = module.config
        self.is_retro, self.vocab_rows = config.kind == "retro", config.vocab_size or config.vocab_rows
        self.size = config.layers, config.hidden
        self.max_positions = config.context_length

    def _settings(self) -> dict[str, Any]:
        pairs = ((field, getattr(self.module.config, field.name)) for field in dataclasses.fields(self.module.config))
        return {field.name: value for field, value in pairs if value != field.default}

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
            return self.module(ids, select=self.tensor([np.arange(-ids.shape[1], 0) >= -count])).logits, layers

    def run(self, tokens: np.ndarray, rows: np.ndarray, cache: Any, keep: bool, **inputs: Tensor) -> tuple[Tensor, Any]:
        cache, select = cache or (Cache() if keep else None), self.tensor([np.isin(np.arange(len(tokens)), rows)])

        def spread(_layer: Any, _inputs: Any, output: Tensor) -> Tensor:
            return output.new_zeros(*select.shape, output.shape[-1]).index_put_((select,), output)

        last = [*self.module.layers.values()][-1].mlp  # Nothing reads its output at the other rows.
        with last.register_forward_pre_hook(lambda _, given: given[0][select]), last.register_forward_hook(spread):
            return self.module(self.tensor([tokens]), select=select, cache=cache, **inputs).logits, cache


class TransformersNetwork(Network):
    def __init__(self, module: Any, name: str, history: History) -> None:
        super().__init__(module, name, history)
        config = module.config.get_text_config()
        self.vocab_rows, self.max_positions = config.vocab_size, getattr(config, "max_position_embeddings", None)
        self.size = config.num_hidden_layers, config.hidden_size
        keywords = inspect.signature(module.forward).parameters
        self._trims = "logits_to_keep" in keywords
        self._cache = "cache" if "cache" in keywords else "past_key_values"  # Its name in older versions.

    def _settings(self) -> dict[str, Any]:
        return self.module.config.to_diff_dict() | {"_name_or_path": None, "transformers_version": None}

    def continues(self, cache: Any) -> bool:
        """A recurrent layer, such as Mamba's, would silently start again."""
        kinds = {type(layer).__name__ for layer in getattr(cache, "layers", [None])}
        return kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"}

    def _call(self, ids: Tensor, kept: int | Tensor, **options: Any) -> Any:
        return self.module(input_ids=ids, **options, **{"logits_to_keep": kept} if self._trims else {})

    def _run(self, ids: Tensor, count: int, attention: bool) -> tuple[Tensor, list[Tensor]]:
        with ExitStack() as restore:
            if attention:  # Only this implementation reports its weights.
                before = self.module.config._attn_implementation  # noqa: SLF001 - transformers has no public getter
                restore.callback(self.module.set_attn_implementation, before)
                self.module.set_attn_implementation("eager")
            output = self._call(ids, count, use_cache=False, output_attentions=attention)
        layers = getattr(output, "attentions", None) or ()
        return output.logits[0, -count:], [layer[0] for layer in layers if layer is not None]

    def run(self, tokens: np.ndarray, rows: np.ndarray, cache: Any, keep: bool, **inputs: Tensor) -> tuple[Tensor, Any]:
        kept, cached = self.tensor(rows), keep or cache is not None
        output = self._call(self.tensor([tokens]), kept, use_cache=cached, **{self._cache: cache}, **inputs)
        return output.logits[0] if self._trims else output.logits[0, kept], output[self._cache] if keep else None


def load_network(opened: OpenedModel, tokenizer: Tokenizer, device: str) -> Network:
    module = opened.load(device, tokenizer.vocab_size)
    network = (OwnNetwork if opened.config else TransformersNetwork)(module, opened.name, opened.history)
    ends = (opened.generation_settings() or {}).get("eos_token_id")
    network.end_ids = frozenset(ends if isinstance(ends, list) else [] if ends is None else [ends])
    return network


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
