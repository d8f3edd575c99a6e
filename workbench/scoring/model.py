"""A causal model as a method sees it, and the sliding windows in which it reads a document."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from workbench import store
from workbench.checkpoints import open_model
from workbench.corpus import Tokenizer
from workbench.database.agreement import known_tokenizer
from workbench.errors import InvalidValue, check_int
from workbench.inference.networks import evaluating, load_network
from workbench.inference.sampling import start_ids

_LOGITS_AT_ONCE = 1 << 26
_KEPT_CACHES = 8
_USUAL_WINDOW = 1024  # For a model that states no limit.
_FEED_FORWARD = re.compile(r".*\.\d+\.(mlp|feed_forward|ffn|block_sparse_moe|fc1)")


class CausalModel:
    """A loaded model with its ``tokenizer``. It reads ``window`` tokens at once, and windows start ``stride`` apart.

    ``tokenizer`` is for a model that holds none, and ``guesses`` are tried after that: those of the text and methods.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any = None,
        window: int | None = None,
        stride: int | None = None,
        device: str = "auto",
        guesses: Iterable[Tokenizer | None] = (),
    ) -> None:
        opened = open_model(model)
        if opened.config and not opened.config.causal:
            raise InvalidValue(f"{opened.name} is a {opened.config.kind!r} model; give a causal language model.")
        own = known_tokenizer(opened.tokenizer) if tokenizer is None else Tokenizer.load(tokenizer)
        if (found := own or next(filter(None, guesses), None)) is None:
            raise InvalidValue(f"{opened.name} holds no tokenizer; pass tokenizer=.")
        self.tokenizer, self.network = found, load_network(opened, found, device)
        self.name, rows = opened.name, self.network.vocab_rows
        if rows < found.vocab_size or (own is None and rows >= found.vocab_size + 1024):
            raise InvalidValue(f"{self.name} has a vocabulary of {rows:,}, which is not {found}'s; pass tokenizer=.")
        limit = self.network.max_positions
        trained = opened.config.max_positions if opened.config else None
        self.window = check_int("window", (limit or trained or _USUAL_WINDOW) if window is None else window)
        if limit and self.window > limit:
            raise InvalidValue(f"window={self.window} outruns the {limit} positions of the model; give at most that.")
        self.stride = check_int("stride", max(self.window // 2, 1) if stride is None else stride)
        self.check_stride(self.stride)
        self.lead = start_ids(found)
        self.label, self.cited = store.short_name(self.network.source), self.network.cited
        self._caches: list[tuple[Hashable, np.ndarray, Any]] = []

    def check_stride(self, stride: int) -> None:
        if stride > self.window:
            raise InvalidValue(f"stride={stride} is above the window of {self.window} tokens; give at most that.")

    @functools.cached_property
    def fingerprint(self) -> str:
        return store.fingerprint(self.network.fingerprint, self.tokenizer.fingerprint, self.lead)

    def log_probs(self, tokens: Sequence[int] | np.ndarray) -> Tensor:
        """The log-probability of each token of the vocabulary after ``tokens``, of which the last window is read."""
        ids = np.asarray(tokens, np.int64)[-self.window :]
        with evaluating(self.network.module):
            return self.run(ids, np.array([len(ids) - 1]), keep=True)[0]

    def run(self, ids: np.ndarray, rows: np.ndarray, keep: bool, reader: Hashable = None, **inputs: Tensor) -> Tensor:
        """Log-probabilities, (row, vocabulary), after these ascending ``rows`` of ``ids``.

        With ``keep``, the KV cache is kept for a later call of the same ``reader`` whose ids start with these.
        """
        done, cache = 0, None
        for place, (owner, read, held) in enumerate(self._caches):
            fits = len(read) <= rows[0] and (len(read) == len(ids) - 1 or self.network.continues(held))
            if owner == reader and fits and np.array_equal(read, ids[: len(read)]):
                done, cache = len(read), held
                del self._caches[place]
                break
        logits, cache = self.network.run(ids[done:], rows - done, cache, keep, **inputs)
        if keep:
            self._caches = [(reader, ids, cache), *self._caches[: _KEPT_CACHES - 1]]
        for block in (logits := logits.float()).split(16):  # In place: fresh memory costs more than the arithmetic.
            block.copy_(block.log_softmax(-1))
        return logits

    def forget(self) -> None:
        """Free the KV caches."""
        self._caches = []

    @contextmanager
    def recording_keys(self) -> Iterator[list[Tensor]]:
        """Yields a list that receives the inputs of the last block's feed-forward layer, (token, width)."""
        keys: list[Tensor] = []

        def record(_layer: Any, arguments: tuple[Tensor, ...], named: dict[str, Tensor]) -> None:
            keys.append((*arguments, *named.values())[0].flatten(0, -2))

        named = self.network.module.named_modules()
        layers = [layer for name, layer in named if _FEED_FORWARD.fullmatch(name) and ".encoder." not in name]
        hooks = [layer.register_forward_pre_hook(record, with_kwargs=True) for layer in layers[-1:]]
        try:
            yield keys
        finally:
            for hook in hooks:
                hook.remove()

    def with_lead(self, tokens: Sequence[int] | np.ndarray) -> np.ndarray:
        return np.concatenate([np.array(self.lead, np.int64), np.asarray(tokens, np.int64)])

    def start_of(self, row: int) -> int:
        """Where the first window starts that holds this input position."""
        return max(0, (row - self.window) // self.stride + 1) * self.stride

    def rows_of(self, start: int, length: int) -> range:
        """The input positions whose next token the window at ``start`` scores, in a text of ``length`` tokens."""
        first = start + self.window - self.stride if start else max(len(self.lead) - 1, 0)
        return range(first, min(start + self.window, length - 1))

    def starts(self, length: int) -> range:
        """Where the windows start that score a text of ``length`` tokens."""
        return range(0, self.start_of(length - 2) + 1 if self.rows_of(0, length) else 0, self.stride)

    def windows(self, text: np.ndarray, start: int, rows: range, **more: Any) -> Iterator[tuple[Window, np.ndarray]]:
        """The window at ``start`` with the targets of its ``rows``, in as many parts as their logits need."""
        step = max(1, _LOGITS_AT_ONCE // self.network.vocab_rows)
        for first in rows[::step]:
            end = min(first + step, rows.stop)
            yield Window(self, text[:end], start, first, keep=end < rows.stop, **more), text[first + 1 : end + 1]
        self.forget()


@dataclass
class Window:
    """What a method is asked: the distribution of the token after each of ``text[first:]``.

    ``text`` is the document so far, with its start token. The model reads it from ``start``.
    """

    model: CausalModel
    text: np.ndarray
    start: int
    first: int
    keep: bool = False  # Whether the next window will continue this one, so that a KV cache is worth keeping.
    prompt: int = 0  # How many tokens of `text` were given as a prompt. Retrieval is timed to use all of them.
    seed: tuple[int, ...] = (0,)  # For a control's random draws. It depends on no token.
    memo: dict[Hashable, Any] = field(default_factory=dict)  # What methods remember from earlier windows of a text.

    @property
    def rows(self) -> np.ndarray:
        return np.arange(self.first, len(self.text))

    @property
    def lead(self) -> int:
        """How many tokens only mark the start of the text. An end token does so for an empty prompt."""
        tokenizer = self.model.tokenizer
        return len(self.model.lead) or int(self.text[0] in (tokenizer.bos_id, tokenizer.eod_id))

    @functools.cached_property
    def _own(self) -> tuple[Tensor, list[Tensor]]:
        with self.model.recording_keys() as keys:
            return self.model.run(self.text[self.start :], self.rows - self.start, self.keep), keys

    @property
    def log_probs(self) -> Tensor:
        """The model's own prediction, (row, vocabulary). All methods share it, so none may change it in place."""
        return self._own[0]

    @property
    def keys(self) -> np.ndarray:
        """kNN-LM's key at each row."""
        return keys_of(self.model, self._own[1], len(self.rows))


def keys_of(model: CausalModel, recorded: list[Tensor], count: int) -> np.ndarray:
    if not recorded:
        raise InvalidValue(f"{model.name} has no feed-forward layer of a known name to take keys from; use another.")
    return recorded[-1][-count:].float().cpu().numpy()
