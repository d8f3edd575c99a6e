"""The two ways in which a model reads neighbors: by cross-attention, or in its context.

Row i of a sample scores ``text[i + 1]``. The neighbors of chunk u serve the rows that score chunk u + 1. ``real``
is false on the text's padding, which a model neither attends to nor counts, unless it did so in training.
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

from workbench import store
from workbench.analysis.seen import SeenLabels
from workbench.database import ChunkDatabase
from workbench.database.agreement import check_neighbor_count, neighbor_length
from workbench.database.padding import visible_neighbors, visible_text
from workbench.errors import InvalidValue
from workbench.inference.networks import Network, evaluating, open_network
from workbench.models import Cache

TEMPLATE = "{neighbor}\n\n"
_TOKENS_AT_ONCE, _LOGITS_AT_ONCE = 4096, 1 << 26
_REMEMBERED_PROMPTS = 256


@dataclass(frozen=True)
class Neighbors:
    """``tokens`` and ``mask`` are (..., chunk, neighbor, token)."""

    tokens: np.ndarray
    mask: np.ndarray

    def __getitem__(self, index: Any) -> Neighbors:
        return Neighbors(self.tokens[index], self.mask[index])

    def hidden(self) -> Neighbors:
        return Neighbors(self.tokens, np.zeros_like(self.mask))


@dataclass(frozen=True)
class Scores:
    losses: np.ndarray  # (batch, row), in nats; NaN where not wanted
    attention: np.ndarray | None  # (batch, row, neighbor, token): the largest weight that any head gives


Predictor = Callable[[np.ndarray, np.ndarray, Neighbors], Tensor]
"""The logits that follow a growing text, from its tokens, mask and whole chunks' neighbors. It keeps a KV cache."""


def split_template(template: str) -> list[str]:
    """The text before a neighbor, and the text after it."""
    if not isinstance(template, str) or template.count("{neighbor}") != 1:
        raise InvalidValue(f"template={template!r} is not valid; give a text that holds {{neighbor}} once.")
    return template.split("{neighbor}")


def rows_of_chunk(chunk: int, chunk_length: int) -> slice:
    return slice(max(chunk * chunk_length - 1, 0), (chunk + 1) * chunk_length - 1)


class Reader(ABC):
    def __init__(self, network: Network, database: ChunkDatabase) -> None:
        self.network, self.database, self.chunk_length = network, database, database.chunk_length
        self.seen = SeenLabels(network.history)

    @property
    def fingerprint(self) -> str:
        return store.fingerprint(self.network.fingerprint, getattr(self, "template", None))

    def neighbor_count(self, asked: int | None) -> int:
        if asked is None:
            return min(self._usual_count(), self.database.num_neighbors)
        return check_neighbor_count(self.database, asked)

    def score(
        self, text: np.ndarray, real: np.ndarray, neighbors: Neighbors, wanted: np.ndarray, attention: bool = False
    ) -> Scores:
        """``text`` and ``real`` are (batch, row + 1), ``wanted`` (batch, row). Neighbors all masked are "off"."""
        shape = (*wanted.shape, *neighbors.mask.shape[2:])
        scores = Scores(np.full(wanted.shape, np.nan, np.float32), np.zeros(shape, np.float32) if attention else None)
        with evaluating(self.network.module):
            self._score(text, visible_text(real, self.network.history.sees_padding), neighbors, wanted, scores)
        return scores

    @abstractmethod
    def _usual_count(self) -> int: ...

    @abstractmethod
    def _score(
        self, text: np.ndarray, real: np.ndarray, neighbors: Neighbors, wanted: np.ndarray, scores: Scores
    ) -> None: ...

    @abstractmethod
    def predictor(self, length: int) -> Predictor:
        """For a text that will grow to at most ``length`` real tokens."""


class CrossAttentionReader(Reader):
    def _usual_count(self) -> int:
        return int(self.network.module.config.num_neighbors)

    def _arguments(self, neighbors: Neighbors) -> dict[str, Tensor]:
        return {
            "neighbor_tokens": self.network.tensor(neighbors.tokens),
            "neighbor_mask": self.network.tensor(visible_neighbors(neighbors.mask, self.network.history.sees_padding)),
        }

    def _score(
        self, text: np.ndarray, real: np.ndarray, neighbors: Neighbors, wanted: np.ndarray, scores: Scores
    ) -> None:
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
                network.tensor(real[part, :end]),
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

        def predict(tokens: np.ndarray, real: np.ndarray, neighbors: Neighbors) -> Tensor:
            new, mask = network.tensor([tokens[cache.length :]]), network.tensor([real])
            last = network.tensor([np.arange(new.shape[1]) == new.shape[1] - 1])
            return network.module(new, mask, select=last, cache=cache, **self._arguments(neighbors[None])).logits[0]

        return predict


class ContextReader(Reader):
    """To predict a chunk, an ordinary causal model reads the text so far, with the previous chunk's neighbors in it.

    Each is set in ``template``, the best last. They go where that chunk's document starts, because a model copies far
    less across an end token. Where the model's positions run out, the text loses its oldest chunks, whether or not the
    neighbors are masked, so that "on" and "off" see the same text.
    """

    def __init__(self, network: Network, database: ChunkDatabase, template: str) -> None:
        super().__init__(network, database)
        self.template = template
        self._before, self._after = map(database.tokenizer.encode, split_template(template))
        self._remembered = functools.lru_cache(_REMEMBERED_PROMPTS)(network.score)  # An edit changes one prompt.

    def _room(self, count: int) -> int:
        return count * (len(self._before) + neighbor_length(self.database) + len(self._after))

    def _usual_count(self) -> int:
        limit = self.network.max_positions
        return 2 if limit is None or self._room(2) + 2 * self.chunk_length <= limit else 1

    def _history_start(self, real: np.ndarray, count: int) -> int:
        """Where the text that is shown beside ``count`` neighbors starts. ``real`` covers its whole chunks."""
        limit, size, room = self.network.max_positions, self.chunk_length, self._room(count)
        if limit is None:
            return 0
        if (needed := room + 2 * size - 1) > limit:
            raise InvalidValue(
                f"{self.network.name} has {limit} positions, and two chunks with {count} neighbor(s) in the template "
                f"take {needed} tokens; use fewer neighbors, or shorter chunks."
            )
        from_each_chunk = real.reshape(-1, size).sum(1)[::-1].cumsum()
        return int((from_each_chunk > limit - room - (size - 1)).sum()) * size

    def prompt(self, tokens: np.ndarray, real: np.ndarray, neighbors: Neighbors) -> tuple[list[int], np.ndarray]:
        """What the model reads to predict the token after these, and where each neighbor token is in it, or -1."""
        size, end_token = self.chunk_length, self.database.end_token
        chunk, places = len(tokens) // size, np.full(neighbors.mask.shape[1:], -1)
        start = self._history_start(real[: chunk * size], len(places))
        if chunk == 0:
            return tokens[real].tolist(), places
        ends = np.flatnonzero(tokens[start : (chunk - 1) * size] == end_token)
        document = start + int(ends.max(initial=-1)) + 1
        prompt, given = tokens[start:document][real[start:document]].tolist(), neighbors[chunk - 1]
        shown = given.mask & (given.tokens != end_token)
        for slot in np.flatnonzero(shown.any(-1))[::-1]:
            prompt += self._before
            places[slot, shown[slot]] = len(prompt) + np.arange(shown[slot].sum())
            prompt += given.tokens[slot, shown[slot]].tolist() + self._after
        return prompt + tokens[document:][real[document:]].tolist(), places

    def _score(
        self, text: np.ndarray, real: np.ndarray, neighbors: Neighbors, wanted: np.ndarray, scores: Scores
    ) -> None:
        for sample, (tokens, kept) in enumerate(zip(text, real, strict=True)):
            targets = np.flatnonzero(kept)[1:]
            plain = 0  # The tokens up to here see nothing but the sample from its start, so one pass scores them all.
            prompted = []
            for chunk in np.unique(targets[wanted[sample, targets - 1]] // self.chunk_length):
                own = targets[targets // self.chunk_length == chunk]
                prompt, places = self.prompt(tokens[: own[0]], kept[: own[0]], neighbors[sample])
                if prompt == tokens[: own[0]][kept[: own[0]]].tolist():
                    plain = own[-1] + 1
                else:
                    prompted.append((own, prompt, places))
            if plain:
                own = targets[(wanted[sample].argmax() < targets) & (targets < plain)]
                read = tuple(tokens[:plain][kept[:plain]].tolist())
                scores.losses[sample, own - 1] = self._remembered(read, len(own), 0)[0]
            for own, prompt, places in prompted:
                watched = 0 if scores.attention is None else int(places.max()) + 1
                losses, weights = self._remembered((*prompt, *tokens[own].tolist()), len(own), watched)
                scores.losses[sample, own - 1] = losses
                if scores.attention is not None and watched:
                    # The first token of a prompt is an attention sink, so its weight says nothing.
                    scores.attention[sample, own - 1] = weights[:, places] * (places > 0)
        scores.losses[~wanted] = np.nan

    def predictor(self, length: int) -> Predictor:
        predict = self.network.predictor()
        return lambda tokens, real, neighbors: predict(self.prompt(tokens, real, neighbors)[0])


def open_reader(model: Any, database: ChunkDatabase, template: str | None, device: str) -> Reader:
    network = open_network(model, database, device)
    if not network.is_retro:
        return ContextReader(network, database, TEMPLATE if template is None else template)
    if template is not None:
        raise InvalidValue(f"template is for ordinary causal models, and {network.name} is a Retro; leave it out.")
    return CrossAttentionReader(network, database)
