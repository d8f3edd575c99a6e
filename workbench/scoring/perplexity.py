"""Scoring a text with sliding windows, with the model alone, with each method and with each method's control."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from workbench import launch, store
from workbench.errors import InvalidValue, check_bool, check_int, check_labelled
from workbench.inference.networks import evaluating
from workbench.inference.tables import Frames, Tables, Work
from workbench.scoring.method import Evidence, Method, Passage, losses_of
from workbench.scoring.model import CausalModel, Window
from workbench.scoring.scores import KIND, NONE, RESERVED, Scores
from workbench.scoring.seen import seen_text
from workbench.scoring.text import Text

_STEP_TOKENS, _MOST_STEPS = 1024, 2000
_EVIDENCE_TYPES = {"method": str, "document": int, "start": int, "end": int} | dict(
    zip(Passage._fields, (str, str, float, str, str, "Int64", str), strict=True)
)


def named_methods(methods: Any) -> dict[str, Method]:
    if methods is None or (isinstance(methods, Mapping) and not methods):
        return {}
    named = check_labelled("methods", methods, Method, "a method, such as {'in context': wb.InContext(retro)}")
    if taken := [name for name in named if name in RESERVED]:
        raise InvalidValue(f"A method cannot be called {taken[0]!r}, which the tables use; choose another name.")
    return named


def evidence_table(found: list[tuple[str, int, int, Evidence]]) -> pd.DataFrame:
    """From (method, document, first position, each token's passages). Tokens in a row with equal evidence share it."""
    rows = []
    for method, document, first, evidence in found:
        edges = [place for place, shown in enumerate(evidence) if not place or shown != evidence[place - 1]]
        for start, end in zip(edges, [*edges[1:], len(evidence)], strict=False):
            rows += [(method, document, first + start, first + end, *passage) for passage in evidence[start]]
    table = pd.DataFrame(rows, columns=list(_EVIDENCE_TYPES))
    return table.assign(source_dataset=table["source_dataset"].fillna("")).astype(_EVIDENCE_TYPES)


def document_row(number: int, title: str, opening: str, string: str, tokens: int) -> dict[str, Any]:
    """``opening`` is the text before the first scored token."""
    sizes = {"tokens": tokens, "words": len(string.split()), "bytes": len(string.encode())}
    return {"document": number, "title": title, **sizes, "opening": opening, "hash": store.fingerprint(string.encode())}


class Session:
    """A model, the documents that are fair to score, and their windows in steps of bounded size."""

    def __init__(
        self,
        model: Any,
        text: Any,
        methods: dict[str, Method],
        window: int | None,
        stride: int | None,
        allow_seen: bool,
        tokenizer: Any,
        device: str,
        seed: int = 0,
    ) -> None:
        self.text, self.methods, self._seed = Text(text), methods, check_int("seed", seed, 0)
        self._allow_seen = check_bool("allow_seen", allow_seen)
        guesses = [self.text.tokenizer, *(method.tokenizer for method in methods.values())]
        self.model = CausalModel(model, tokenizer, window, stride, device, guesses)
        for method in methods.values():
            method.check(self.model)
        self._controls = {name: control for name, method in methods.items() if (control := method.control(self.model))}
        for name, control in self._controls.items():
            if not isinstance(control, Method):
                raise InvalidValue(f"The control of {name!r} is {control!r:.80}; return a wb.Method, or None.")
        self.text.read_with(self.model.tokenizer)
        self._tokens = self.text.tokens(self.model.tokenizer)
        self._lengths = np.diff(self._tokens.edges) + len(self.model.lead)
        long_enough = self._lengths > max(len(self.model.lead), 1)
        if not long_enough.any():
            raise InvalidValue("The text has no token to score; give a document of at least two tokens.")
        self._seen, self._overlap = seen_text(self.model, self.text, methods.values())
        self._left_out = np.flatnonzero(long_enough & (self._seen != "") & (not self._allow_seen))
        self._scored = np.setdiff1d(np.flatnonzero(long_enough), self._left_out).tolist()
        if len(self._left_out):
            self._report_seen()
        self._steps = self._cut()

    def _report_seen(self) -> None:
        counts = sorted(Counter(self._seen[self._left_out]).items())
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts)
        if not self._scored:
            raise InvalidValue(
                f"All of the text is seen text (documents: {reasons}), so its loss would be too low. Score text that "
                "was held out, or pass allow_seen=True."
            )
        warnings.warn(f"Left out {len(self._left_out):,} seen documents: {reasons}.", stacklevel=4)

    def _cut(self) -> list[list[tuple[int, int]]]:
        """The (document, start) of each step's windows."""
        steps: list[list[tuple[int, int]]] = []
        size, filled = max(_STEP_TOKENS, int(self._lengths[self._scored].sum()) // _MOST_STEPS), math.inf
        for number in self._scored:
            for start in self.model.starts(length := int(self._lengths[number])):
                if filled >= size:
                    steps.append([])
                    filled = 0
                steps[-1].append((number, start))
                filled += len(self.model.rows_of(start, length))
        return steps

    def _windows(self, step: int) -> Iterator[tuple[int, Window, np.ndarray]]:
        for number, start in self._steps[step]:
            text = self.model.with_lead(self._tokens[number][: start + self.model.window + 1])
            rows = self.model.rows_of(start, int(self._lengths[number]))
            for window, targets in self.model.windows(text, start, rows, seed=(self._seed, number, start), memo={}):
                yield number, window, targets

    def total(self, measure: Callable[[Window, np.ndarray], np.ndarray], description: str) -> np.ndarray:
        """The sum of ``measure(window, targets)`` over the text."""
        total: Any = 0
        with evaluating(self.model.network.module), launch.progress(len(self._steps), description, "step") as bar:
            for step in range(len(self._steps)):
                total += sum(measure(window, targets) for _, window, targets in self._windows(step))
                bar.update()
        return np.asarray(total)

    def _score(self, step: int) -> Frames:
        tokens, controls, evidence = [], [], []
        with evaluating(self.model.network.module):
            for number, window, targets in self._windows(step):
                positions = window.rows + 1 - len(self.model.lead)
                columns = {"document": number, "position": positions, "token_id": targets}
                columns[NONE] = losses_of(window.log_probs, targets)
                for name, method in self.methods.items():
                    prediction = method.predict(window)
                    columns[name] = prediction.losses(targets)
                    if np.isnan(columns[name]).any():
                        raise InvalidValue(f"{method!r:.120} gives losses that are not numbers; check its settings.")
                    evidence.append((name, number, int(positions[0]), prediction.evidence(targets)))
                tokens.append(pd.DataFrame(columns))
                drawn = {name: control.predict(window).losses(targets) for name, control in self._controls.items()}
                controls.append(pd.DataFrame({"document": number, "position": positions, **drawn}))
        return {"tokens": pd.concat(tokens), "controls": pd.concat(controls), "evidence": evidence_table(evidence)}

    def _finish(self, frames: Frames) -> Tables:
        model, text, rows, pieces = self.model, self.text, [], []
        for number in self._scored:
            own = model.tokenizer.pieces(self._tokens[number])
            opening = "" if model.lead else own.pop(0)
            rows.append(document_row(number, text.title(number), opening, text.string(number), len(own)))
            pieces += own
        documents = pd.DataFrame(rows).assign(overlap=self._overlap[self._scored], seen=self._seen[self._scored])
        frames["tokens"].insert(3, "token", pd.Series(pieces, dtype=str))
        left_out = pd.DataFrame({"document": self._left_out, "reason": self._seen[self._left_out]})
        frames |= {"documents": documents.astype({"seen": str}), "left_out": left_out.astype({"reason": str})}
        return scores_tables(model, self.methods, frames, self._seed, text.origin)

    def _identity(self) -> tuple[dict[str, Any], dict[str, Any]]:
        model = self.model
        parameters = {"window": model.window, "stride": model.stride, "methods": list(self.methods), "seed": self._seed}
        inputs = {"the model": model.fingerprint, "the text": self.text.fingerprint}
        inputs["the list of seen documents"] = store.fingerprint(self._scored, self._seen.tolist())
        return parameters, inputs | {f"the method {name!r}": each.fingerprint for name, each in self.methods.items()}

    def run(self, out: store.StrPath | None, overwrite: bool) -> Scores:
        return Scores(
            Work(KIND, "Scoring", len(self._steps), self._score, self._finish, self._identity).run(out, overwrite)
        )


def scores_tables(
    model: CausalModel, methods: dict[str, Method], frames: Frames, seed: int, origin: dict[str, Any]
) -> Tables:
    facts = {"model": model.label, "window": model.window, "stride": model.stride, "seed": seed}
    facts["methods"] = {name: repr(method) for name, method in methods.items()}
    return Tables(KIND, frames, facts, {"model": model.cited, **origin, "methods": list(methods)})


def perplexity(
    model: Any,
    text: Any,
    methods: Mapping[str, Method] | None = None,
    window: int | None = None,
    stride: int | None = None,
    allow_seen: bool = False,
    *,
    out: store.StrPath | None = None,
    overwrite: bool = False,
    seed: int = 0,
    tokenizer: Any = None,
    device: str = "auto",
) -> Scores:
    """Score a text with a model alone, and with each way of reading. Each token is scored once.

    Args:
        model: A run (its last checkpoint), a checkpoint, a hub name or a loaded model.
        text: One string, a list of strings or a ``Corpus``. Each is a document, scored on its own.
        methods: A name for each method, such as ``{"in context": wb.InContext(retro)}``.
        window: How many tokens the model reads at once. By default its limit.
        stride: How far apart the windows start. By default half a window.
        allow_seen: Also score the documents that the model trained on, that a method's database holds, or that a
            method was tuned on. By default they are left out.
        out: A folder for the scores. An interrupted call then resumes, and a finished one is not computed again.
        overwrite: Replace other scores in ``out``.
        seed: Chooses the controls' random evidence and the intervals' resamples.
        tokenizer: The model's tokenizer, if it holds none.
        device: Where the model runs. With ``"auto"`` a loaded model stays where it is.
    """
    session = Session(model, text, named_methods(methods), window, stride, allow_seen, tokenizer, device, seed)
    return session.run(out, overwrite)
