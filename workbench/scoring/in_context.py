"""Retrieval in context (In-Context RALM, arXiv 2302.00083), with reranking and REPLUG's ensemble (2301.12652)."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import log_softmax, logsumexp
from torch import Tensor

from workbench import store
from workbench.errors import InvalidValue, check_bool, check_float, check_int
from workbench.inference.readers import TEMPLATE, split_template
from workbench.scoring.method import TEMPERATURES, Evidence, Method, Passage, Prediction, Readable, losses_of
from workbench.scoring.model import CausalModel, Window
from workbench.scoring.sources import as_source
from workbench.scoring.text import Text

_RERANK_TOKENS = 16
_DISPLACEMENTS = 8  # Passages displace text in steps of this part of a window, so that many rows share one pass.

Prompt = tuple[int, ...]
"""The rows of the source that stand before the text, best first."""


class _Choice(NamedTuple):
    rows: Prompt
    scores: np.ndarray


class InContext(Method):
    """Puts retrieved passages before the text. Any causal model can read them, whatever its tokenizer.

    Args:
        retro: What is searched: a ``RetroInspector``, whose passages are chunks with their continuations, a
            ``Retriever``, or a function from a list of queries to their passages.
        stride: It searches again after this many tokens.
        query_length: The query is this many of the latest tokens.
        num_neighbors: How many passages the model reads. The best one comes last.
        rerank: Of this many candidates, keep those under which the model finds the last 16 known tokens likeliest.
        ensemble: Read each passage in a pass of its own, and mix the probabilities, as REPLUG does.
        temperature: The ensemble's weights are the softmax of the retrieval scores over this. ``tune`` chooses it.
        passage_length: A passage is cut to this many tokens. Together they take at most half of the window.
        template: How each passage is set.
    """

    _is_control = False

    def __init__(
        self,
        retro: Any,
        stride: int = 4,
        query_length: int = 32,
        num_neighbors: int = 1,
        rerank: int = 0,
        ensemble: bool = False,
        *,
        temperature: float = 1.0,
        passage_length: int = 256,
        template: str = TEMPLATE,
    ) -> None:
        self._source = as_source("retro", retro)
        self.tokenizer = self._source.tokenizer
        self.stride, self.query_length = check_int("stride", stride), check_int("query_length", query_length)
        self.num_neighbors, self.rerank = check_int("num_neighbors", num_neighbors), check_int("rerank", rerank, 0)
        if 0 < self.rerank < self.num_neighbors:
            raise InvalidValue(f"rerank={rerank} is below num_neighbors={num_neighbors}; give more candidates, or 0.")
        self.ensemble, self.temperature = (
            check_bool("ensemble", ensemble),
            check_float("temperature", temperature, 1e-9),
        )
        if self.temperature != 1 and not self.ensemble:
            raise InvalidValue(f"temperature={temperature} weighs an ensemble's passages; also pass ensemble=True.")
        self.passage_length, self.template = check_int("passage_length", passage_length), template
        split_template(template)
        if self.ensemble and self.num_neighbors > 1:
            self.grid = {"temperature": TEMPERATURES}

    @property
    def fingerprint(self) -> str:
        return store.fingerprint(repr(self), self.template, self._source.fingerprint)

    def readable(self, model: CausalModel, scored: Text) -> Iterator[Readable]:
        return self._source.readable(model.tokenizer, scored)

    def control(self, model: CausalModel) -> Method | None:
        """Random passages, which stay for a whole window. A function has none to draw from."""
        return self.replace(_is_control=True) if self._source.size else None

    def _frame(self, model: CausalModel) -> tuple[list[int], list[int], int]:
        """The tokens before and after each passage, and how many it may have itself."""
        before, after = map(model.tokenizer.encode, split_template(self.template))
        share = (model.window - len(model.lead)) // 2 // (1 if self.ensemble else self.num_neighbors)
        return before, after, min(self.passage_length, share - len(before) - len(after))

    def check(self, model: CausalModel) -> None:
        model.check_stride(self.stride)
        if self._frame(model)[2] < 1:
            raise InvalidValue(
                f"Half of the window of {model.window} tokens has no room for {self.num_neighbors} passage(s) in the "
                "template; use a longer window, fewer passages or a shorter template."
            )

    def _passage(self, window: Window, row: int) -> tuple[list[int], Passage]:
        """A passage's tokens in the template, and the passage as far as it is read."""
        if (key := (id(self), "passage", row)) not in window.memo:
            (passage,), tokenizer = self._source.passages(np.array([row])), window.model.tokenizer
            (before, after, room), shown = self._frame(window.model), self._source.shown(passage)
            if len(tokens := tokenizer.encode(shown)) > room:
                passage = passage._replace(text=tokenizer.decode(tokens[:room])[len(shown) - len(passage.text) :])
            window.memo[key] = before + tokens[:room] + after, passage
        return window.memo[key]

    def _read(
        self, window: Window, asked: Mapping[Prompt, Sequence[int]], keep: bool
    ) -> Iterator[tuple[Prompt, np.ndarray, Tensor]]:
        """The log-probabilities at some rows, with each prompt. All rows that see the same text share one pass."""
        model, text, start = window.model, window.text, window.start
        lead = 0 if start else window.lead  # A start token stays first.
        step = max(1, model.window // _DISPLACEMENTS)
        for prompt, wanted in asked.items():
            rows = np.unique(wanted)
            front = [token for row in reversed(prompt) for token in self._passage(window, row)[0]]
            displaced = -(np.maximum(len(front) + rows + 1 - start - model.window, 0) // -step) * step
            displaced = np.minimum(displaced, np.maximum(rows - start - lead, 0))
            for count in np.unique(displaced).tolist():
                own, first = rows[displaced == count], start + lead + count
                ids = np.concatenate([text[:lead], np.array(front, np.int64), text[first : own[-1] + 1]])
                yield prompt, own, model.run(ids, own - first + lead + len(front), keep)

    def _reranked(self, window: Window, found: dict[int, _Choice]) -> dict[int, _Choice]:
        """Each search's candidates in the order of the likelihood that they give to the tokens before it."""
        earliest = max(window.start, window.lead - 1)
        known = {at: range(max(at - 1 - _RERANK_TOKENS, earliest), at - 1) for at in found}
        asked: dict[Prompt, list[int]] = defaultdict(list)
        for at, choice in found.items():
            for row in choice.rows if known[at] else ():
                asked[row,] += known[at]
        losses: dict[tuple[int, int], float] = {}
        for (row,), rows, log_probs in self._read(window, asked, False):
            places = [(row, place) for place in rows.tolist()]
            losses.update(zip(places, losses_of(log_probs, window.text[rows + 1]).tolist(), strict=True))
        ranked = {}
        for at, choice in found.items():
            order = np.argsort([sum(losses[row, place] for place in known[at]) for row in choice.rows], kind="stable")
            ranked[at] = _Choice(tuple(choice.rows[place] for place in order), choice.scores[order])
        return ranked

    def _choices(self, window: Window) -> list[_Choice]:
        """For each row, the passages of the latest search. A search at ``at`` knows only the tokens before that."""
        count, lead = self.num_neighbors, window.lead
        anchor = max(window.prompt, lead)
        times = (anchor + (window.rows + 1 - anchor) // self.stride * self.stride).tolist()
        if self._is_control:
            drawn = np.random.default_rng(window.seed).integers(self._source.size or 0, size=count).tolist()
            return [_Choice(tuple(drawn) if at > lead else (), np.zeros(count * (at > lead))) for at in times]
        memo = window.memo.setdefault((id(self), "searches", window.start), {})
        new = sorted(set(times) - memo.keys())
        queries = [window.model.tokenizer.decode(window.text[max(at - self.query_length, lead) : at]) for at in new]
        searched = zip(new, *self._source.search(queries, self.rerank or count), strict=True)
        found = {at: _Choice(tuple(rows[rows >= 0].tolist()), scores[rows >= 0]) for at, scores, rows in searched}
        for at, choice in (self._reranked(window, found) if self.rerank else found).items():
            memo[at] = _Choice(choice.rows[:count], choice.scores[:count])
        return [memo[at] for at in times]

    def _passes(self, window: Window, choices: list[_Choice]) -> Iterator[tuple[np.ndarray, np.ndarray, Tensor]]:
        """Places among the window's rows, which member of the ensemble each is for, and their log-probabilities."""
        asked: dict[Prompt, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for row, choice in zip(window.rows.tolist(), choices, strict=True):
            prompts = [(each,) for each in choice.rows] if self.ensemble else [choice.rows]
            for member, prompt in enumerate(prompts or [()]):
                asked[prompt][row].append(member)
        if alone := list(asked.pop((), ())):
            places = np.array(alone) - window.first
            yield places, np.zeros_like(places), window.log_probs[places]
        for prompt, rows, log_probs in self._read(window, {k: list(v) for k, v in asked.items()}, window.keep):
            for members in zip(*(asked[prompt][row] for row in rows.tolist()), strict=True):  # A draw may repeat.
                yield rows - window.first, np.array(members), log_probs

    def _log_weights(self, choices: list[_Choice], temperature: Any) -> np.ndarray:
        """(..., row, member). Without an ensemble, or without a passage, the first member has all the weight."""
        scores = np.full((len(choices), self.num_neighbors), -np.inf)
        for place, choice in enumerate(choices):
            given = choice.scores if self.ensemble and choice.rows else [0.0]
            scores[place, : len(given)] = given
        return np.asarray(log_softmax(scores / temperature, axis=-1))

    def predict(self, window: Window) -> Prediction:
        choices = self._choices(window)
        weights, mixed = self._log_weights(choices, self.temperature), None
        for places, members, log_probs in self._passes(window, choices):
            if mixed is None:
                mixed = log_probs.new_full((len(choices), log_probs.shape[1]), -torch.inf)
            if self.ensemble:
                log_probs = mixed[places].logaddexp(log_probs + log_probs.new_tensor(weights[places, members, None]))
            mixed[places] = log_probs
        assert mixed is not None
        return Prediction(mixed, self._evidence(window, choices, weights))

    def _evidence(
        self, window: Window, choices: list[_Choice], weights: np.ndarray
    ) -> Callable[[np.ndarray], Evidence]:
        def passages(choice: _Choice, logs: np.ndarray) -> tuple[Passage, ...]:
            shares = np.exp(logs).tolist() if self.ensemble else [None] * len(logs)
            read = (self._passage(window, row)[1] for row in choice.rows)
            return tuple(passage._replace(weight=share) for passage, share in zip(read, shares, strict=False))

        return lambda _targets: list(map(passages, choices, weights))

    def trial_losses(self, window: Window, targets: np.ndarray) -> np.ndarray:
        """The model runs once for all temperatures."""
        choices = self._choices(window)
        losses = np.full((len(choices), self.num_neighbors), np.inf)
        for places, members, log_probs in self._passes(window, choices):
            losses[places, members] = losses_of(log_probs, targets[places])
        weights = self._log_weights(choices, np.array(self.grid["temperature"])[:, None, None])
        return np.asarray(-logsumexp(weights - losses, axis=-1).sum(-1))
