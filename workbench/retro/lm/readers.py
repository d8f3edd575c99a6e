"""The two ways in which a model reads neighbours: by cross-attention, or in its context.

Row i of a sample scores ``text[i + 1]``. The neighbours of chunk u serve the rows that score chunk u + 1.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.errors import InvalidValue
from workbench.models import Cache
from workbench.retro.backend import Backend
from workbench.retro.lm.agreement import check_neighbor_count, neighbor_length
from workbench.retro.lm.networks import Network, evaluating, open_network

TEMPLATE = "{neighbor}\n\n"
_TOKENS_AT_ONCE, _LOGITS_AT_ONCE = 4096, 1 << 26
_REMEMBERED_PROMPTS = 256


@dataclass(frozen=True)
class Neighbors:
    """``tokens`` and ``mask`` are (..., chunk, neighbour, token)."""

    tokens: np.ndarray
    mask: np.ndarray

    def __getitem__(self, index: Any) -> Neighbors:
        return Neighbors(self.tokens[index], self.mask[index])

    def hidden(self) -> Neighbors:
        return Neighbors(self.tokens, np.zeros_like(self.mask))


@dataclass(frozen=True)
class Scores:
    losses: np.ndarray  # (batch, row), in nats; NaN where not wanted
    attention: np.ndarray | None  # (batch, row, neighbour, token): the largest weight that any head gives


Predictor = Callable[[list[int], Neighbors], Tensor]
"""The logits that follow a growing text, given the neighbours of its whole chunks. It keeps a key-value cache."""


def rows_of_chunk(chunk: int, chunk_length: int) -> slice:
    return slice(max(chunk * chunk_length - 1, 0), (chunk + 1) * chunk_length - 1)


class Reader(ABC):
    def __init__(self, network: Network, backend: Backend) -> None:
        self.network, self.backend, self.chunk_length = network, backend, backend.chunk_length

    def neighbor_count(self, asked: int | None) -> int:
        if asked is None:
            return min(self._usual_count(), self.backend.num_neighbors)
        return check_neighbor_count(self.backend, asked)

    def score(self, text: np.ndarray, neighbors: Neighbors, wanted: np.ndarray, attention: bool = False) -> Scores:
        """``text`` is (batch, row + 1), and ``wanted`` (batch, row). Neighbours that are all masked are "off"."""
        shape = (*wanted.shape, *neighbors.mask.shape[2:])
        scores = Scores(np.full(wanted.shape, np.nan, np.float32), np.zeros(shape, np.float32) if attention else None)
        with evaluating(self.network.module):
            self._score(text, neighbors, wanted, scores)
        return scores

    @abstractmethod
    def _usual_count(self) -> int: ...

    @abstractmethod
    def _score(self, text: np.ndarray, neighbors: Neighbors, wanted: np.ndarray, scores: Scores) -> None: ...

    @abstractmethod
    def predictor(self, length: int) -> Predictor:
        """For a text that will grow to at most ``length`` tokens."""


class CrossAttentionReader(Reader):
    def _usual_count(self) -> int:
        return int(self.network.module.config.num_neighbors)

    def _arguments(self, neighbors: Neighbors) -> dict[str, Tensor]:
        return {
            "neighbor_tokens": self.network.tensor(neighbors.tokens),
            "neighbor_mask": self.network.tensor(neighbors.mask),
        }

    def _score(self, text: np.ndarray, neighbors: Neighbors, wanted: np.ndarray, scores: Scores) -> None:
        if not wanted.any():
            return
        network, end = self.network, int(np.flatnonzero(wanted.any(0))[-1]) + 1
        step = max(1, min(_TOKENS_AT_ONCE, _LOGITS_AT_ONCE // network.vocab_rows) // end)
        for start in range(0, len(text), step):
            part = slice(start, start + step)
            ids, select = network.tensor(text[part, : end + 1]), network.tensor(wanted[part, :end])
            given = neighbors[part, : end // self.chunk_length]
            output = network.module(
                ids[:, :-1],
                select=select,
                return_attention=scores.attention is not None,
                **self._arguments(given) if given.mask.any() else {},
            )
            losses = F.cross_entropy(output.logits.float(), ids[:, 1:][select], reduction="none")
            scores.losses[part][wanted[part]] = losses.cpu().numpy()
            if scores.attention is not None and output.cross_attention:
                by_layer = torch.stack([weights.amax(1) for weights in output.cross_attention.values()])
                scores.attention[part, :end] = by_layer.amax(0).cpu().numpy()

    def predictor(self, length: int) -> Predictor:
        network, cache = self.network, Cache()
        if network.max_positions is not None and length > network.max_positions:
            raise InvalidValue(
                f"The prompt and max_tokens come to {length} tokens, which outrun the model's "
                f"{network.max_positions} positions; shorten either."
            )

        def predict(tokens: list[int], neighbors: Neighbors) -> Tensor:
            new = network.tensor([tokens[cache.length :]])
            last = network.tensor([np.arange(new.shape[1]) == new.shape[1] - 1])
            return network.module(new, select=last, cache=cache, **self._arguments(neighbors[None])).logits[0]

        return predict


class ContextReader(Reader):
    """To predict a chunk, an ordinary causal model reads the text so far, with the previous chunk's neighbours in it.

    Each is set in ``template``, the best last. They go where that chunk's document starts, because a model copies far
    less across an end token. Where the model's positions run out, the text loses its oldest chunks, whether or not the
    neighbours are masked, so that "on" and "off" see the same text.
    """

    def __init__(self, network: Network, backend: Backend, template: str) -> None:
        super().__init__(network, backend)
        if not isinstance(template, str) or template.count("{neighbor}") != 1:
            raise InvalidValue(f"template={template!r} is not valid; give a text that holds {{neighbor}} once.")
        self.template = template
        self._before, self._after = map(backend.tokenizer.encode, template.split("{neighbor}"))
        self._remembered = functools.lru_cache(_REMEMBERED_PROMPTS)(network.score)  # An edit changes one prompt.

    def _room(self, count: int) -> int:
        return count * (len(self._before) + neighbor_length(self.backend) + len(self._after))

    def _usual_count(self) -> int:
        limit = self.network.max_positions
        return 2 if limit is None or self._room(2) + 2 * self.chunk_length <= limit else 1

    def _history_start(self, chunk: int, count: int) -> int:
        """The first token of the text that is shown before ``chunk``, beside ``count`` neighbours."""
        limit, size, room = self.network.max_positions, self.chunk_length, self._room(count)
        if limit is None:
            return 0
        if (needed := room + 2 * size - 1) > limit:
            raise InvalidValue(
                f"{self.network.name} has {limit} positions, and two chunks with {count} neighbour(s) in the template "
                f"take {needed} tokens; use fewer neighbours, or shorter chunks."
            )
        return max(0, chunk + 1 - (limit + 1 - room) // size) * size

    def prompt(self, tokens: list[int], neighbors: Neighbors) -> tuple[list[int], np.ndarray]:
        """What the model reads to predict the token after these, and where each neighbour token is in it, or -1."""
        chunk, places = len(tokens) // self.chunk_length, np.full(neighbors.mask.shape[1:], -1)
        start, end_token = self._history_start(chunk, len(places)), self.backend.end_token
        if chunk == 0:
            return list(tokens), places
        ends = np.flatnonzero(np.equal(tokens[start : (chunk - 1) * self.chunk_length], end_token))
        document = start + int(ends.max(initial=-1)) + 1
        prompt, given = tokens[start:document], neighbors[chunk - 1]
        shown = given.mask & (given.tokens != end_token)
        for slot in np.flatnonzero(shown.any(-1))[::-1]:
            prompt += self._before
            places[slot, shown[slot]] = len(prompt) + np.arange(shown[slot].sum())
            prompt += given.tokens[slot, shown[slot]].tolist() + self._after
        return prompt + tokens[document:], places

    def _score(self, text: np.ndarray, neighbors: Neighbors, wanted: np.ndarray, scores: Scores) -> None:
        size, length = self.chunk_length, wanted.shape[1]
        for sample, tokens in enumerate(text.tolist()):
            plain = 0  # The rows up to here see nothing but the sample from its start, so one pass serves them all.
            prompted = []
            for chunk in range(length // size + 1):
                rows = range(length)[rows_of_chunk(chunk, size)]
                if wanted[sample, rows.start : rows.stop].any():
                    prompt, places = self.prompt(tokens[: rows.start + 1], neighbors[sample])
                    if prompt == tokens[: rows.start + 1]:
                        plain = rows.stop
                    else:
                        prompted.append((rows, prompt, places))
            if plain:
                first = int(wanted[sample].argmax())
                scores.losses[sample, first:plain] = self._remembered(tuple(tokens[: plain + 1]), plain - first, 0)[0]
            for rows, prompt, places in prompted:
                watched = 0 if scores.attention is None else int(places.max()) + 1
                losses, weights = self._remembered(
                    (*prompt, *tokens[rows.start + 1 : rows.stop + 1]), len(rows), watched
                )
                scores.losses[sample, rows.start : rows.stop] = losses
                if scores.attention is not None and watched:
                    # Idle heads rest on a prompt's first token, so its weight says nothing.
                    scores.attention[sample, rows.start : rows.stop] = weights[:, places] * (places > 0)
        scores.losses[~wanted] = np.nan

    def predictor(self, length: int) -> Predictor:
        seen: list[int] = []
        cache = None

        def predict(tokens: list[int], neighbors: Neighbors) -> Tensor:
            nonlocal seen, cache
            prompt, _ = self.prompt(tokens, neighbors)
            if len(prompt) <= len(seen) or prompt[: len(seen)] != seen:
                seen, cache = [], None
            logits, cache = self.network.step(prompt[len(seen) :], cache)
            seen = prompt
            return logits

        return predict


def open_reader(model: Any, backend: Backend, template: str | None, device: str) -> Reader:
    network = open_network(model, backend, device)
    if not network.is_retro:
        return ContextReader(network, backend, TEMPLATE if template is None else template)
    if template is not None:
        raise InvalidValue(f"template is for ordinary causal models, and {network.name} is a Retro; leave it out.")
    return CrossAttentionReader(network, backend)
