"""Generating with any method. Each token is drawn from the distribution by which ``perplexity`` would score it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from workbench.errors import InvalidValue
from workbench.inference.networks import evaluating
from workbench.inference.sampling import Sampler
from workbench.matching import SuffixIndex, Trace
from workbench.scoring.method import Method, Prediction, losses_of
from workbench.scoring.model import CausalModel, Window
from workbench.scoring.perplexity import document_row, evidence_table, scores_tables
from workbench.scoring.scores import NONE, Scores


def continue_tokens(
    model: CausalModel,
    method: Method | None,
    prompt: Sequence[int],
    sampler: Sampler,
    stops: Sequence[str] = (),
    observe: Callable[[Window, Prediction], None] = lambda _window, _prediction: None,
) -> list[int]:
    """The new tokens. The first window holds as much of the prompt as fits, and later ones move on by the stride."""
    memo: dict[Hashable, Any] = {}
    skipped = max(len(prompt) - model.window, 0)

    def predict(tokens: list[int]) -> Tensor:
        row = len(tokens) - 1
        start = skipped + model.start_of(row - skipped)
        window = Window(model, np.array(tokens), start, row, keep=True, prompt=len(prompt), memo=memo)
        prediction = method.predict(window) if method else Prediction(window.log_probs)
        observe(window, prediction)
        return prediction.log_probs[0]

    try:
        with evaluating(model.network.module):
            return sampler.continuation(predict, list(prompt), model.tokenizer, model.network.end_ids, stops)
    finally:
        model.forget()


@dataclass(frozen=True, repr=False, eq=False)
class Continuation:
    """``text`` is the prompt and what followed it, and ``continuation`` only the latter.

    ``scores`` has each new token's loss with the method and without, and its evidence. ``scores.browse()`` shows them.
    """

    text: str
    continuation: str
    scores: Scores

    def trace(self, suffixes: SuffixIndex) -> Trace:
        """``suffixes.trace`` of the continuation: its spans that occur in that corpus."""
        return suffixes.trace(self.continuation)

    def __repr__(self) -> str:
        return f"Continuation({self.continuation!r})"

    def _ipython_display_(self) -> None:
        from IPython.display import display

        display(self.scores.browse() if len(self.scores.tokens) else self.text)


def generate(model: CausalModel, method: Method, prompt: str, sampler: Sampler) -> Continuation:
    if not isinstance(prompt, str):
        raise InvalidValue(f"prompt={prompt!r:.80} is not text; give a str.")
    method.check(model)
    tokenizer, name = model.tokenizer, type(method).__name__
    given, steps = tokenizer.encode(prompt), []
    opening = model.with_lead(given).tolist() or [tokenizer.eod_id or 0]
    new = continue_tokens(model, method, opening, sampler, observe=lambda w, p: steps.append((w.log_probs, p)))
    drawn = list(zip(steps, np.array(new, np.int64)[:, None], strict=False))
    pieces, text = tokenizer.pieces(given + new), tokenizer.decode(given + new)
    places = pd.DataFrame({"document": 0, "position": np.arange(len(given), len(pieces))})
    losses = {
        NONE: [losses_of(own, token)[0] for (own, _), token in drawn],
        name: [prediction.losses(token)[0] for (_, prediction), token in drawn],
    }
    evidence = [prediction.evidence(token)[0] for (_, prediction), token in drawn]
    continuation = "".join(pieces[len(given) :])
    document = document_row(0, "", "".join(pieces[: len(given)]), continuation, len(new))
    frames = {
        "tokens": places.assign(token_id=new, token=pieces[len(given) :]).assign(**losses),
        "controls": places,
        "evidence": evidence_table([(name, 0, len(given), evidence)]),
        "documents": pd.DataFrame([document]).assign(overlap=np.nan, seen=""),
        "left_out": pd.DataFrame({"document": [], "reason": []}),
    }
    return Continuation(text, continuation, Scores(scores_tables(model, {name: method}, frames, 0, {})))
