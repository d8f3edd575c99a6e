"""What ``perplexity`` measured: each token's loss under each method, and the tables made from those."""

from __future__ import annotations

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from workbench import store
from workbench.errors import InvalidValue, check_choice
from workbench.inference.intervals import resampled_totals, with_intervals
from workbench.inference.tables import Tables

if TYPE_CHECKING:
    from workbench.views.token_view import TokenView

KIND, NONE, RANDOM = "scores", "none", "random"
RESERVED = (NONE, RANDOM, "document", "position", "token_id", "token")


class Scores:
    """The result of ``perplexity``. ``Scores.open`` reads a saved one, without the model.

    Attributes:
        tokens: A row for each scored token, with its loss in nats under ``"none"`` and under each method's name.
        controls: The same rows, with the loss of each method when its evidence is random.
        evidence: What each method read for the tokens from position ``start`` up to ``end`` of a document.
        documents: A row for each scored document. ``overlap`` is the share of it that a method's database quotes.
        left_out: The seen documents that were not scored, each with the reason.
        methods: Each method's settings, by name.
    """

    def __init__(self, tables: Tables) -> None:
        self._tables, frames = tables, tables.frames
        self.tokens, self.controls, self.evidence = frames["tokens"], frames["controls"], frames["evidence"]
        self.documents, self.left_out = frames["documents"], frames["left_out"]
        self.methods: dict[str, str] = tables.facts["methods"]
        self.model: str = tables.facts["model"]
        self.window: int = tables.facts["window"]
        self.stride: int = tables.facts["stride"]

    @classmethod
    def open(cls, path: store.StrPath) -> Scores:
        """The scores that were saved in the folder ``path``."""
        return cls(Tables.open(path, KIND))

    def save(self, out: store.StrPath, *, overwrite: bool = False) -> Path:
        """Write the scores to the folder ``out``. Other scores there are replaced only with ``overwrite``."""
        return self._tables.save(out, overwrite)

    def __repr__(self) -> str:
        left_out = f", left_out={len(self.left_out):_} seen documents" if len(self.left_out) else ""
        sizes = f"documents={len(self.documents):_}, tokens={len(self.tokens):_}"
        return f"Scores({sizes}, methods={list(self.methods)}{left_out})"

    def control(self, method: str, against: str | None = None) -> tuple[str, pd.Series]:
        """The name of the control of ``method``, and each token's loss under it. ``against`` is as in ``summary``."""
        known = {name: self.tokens[name] for name in (NONE, *self.methods)}
        if check_choice("method", method, known) in self.controls:
            known[RANDOM] = self.controls[method]
        if against is None:
            against = min((name for name in (NONE, RANDOM) if name in known), key=lambda name: math.fsum(known[name]))
        elif against == RANDOM and RANDOM not in known:  # The model alone reads nothing, and so has no random form.
            against = NONE
        return against, known[check_choice("against", against, dict.fromkeys([*known, RANDOM]))]

    def _by_document(self, losses: pd.Series) -> np.ndarray:
        lengths = self.documents["tokens"].to_numpy()
        return np.add.reduceat(losses.to_numpy(np.float64), np.cumsum(lengths) - lengths)

    def by_document(self) -> pd.DataFrame:
        """``documents``, with the mean loss of each under ``"none"`` and under each method."""
        nats = {name: self._by_document(self.tokens[name]) for name in (NONE, *self.methods)}
        losses = pd.DataFrame(nats).div(self.documents["tokens"], axis=0)
        return self.documents.drop(columns="opening").rename(columns={n: f"{n}_of_document" for n in nats}).join(losses)

    def _paired(self, against: Any) -> tuple[str, np.ndarray]:
        """The label of other scores, and their total loss on each of our documents, which is NaN if they lack it."""
        other, name = against if isinstance(against, tuple) and len(against) == 2 else (against, NONE)
        if not isinstance(other, Scores):
            raise InvalidValue(f"against={against!r:.80} is not valid; give a name, Scores, or (Scores, name).")
        theirs = other.control(NONE, check_choice("against", name, [NONE, *other.methods]))[1]
        totals = theirs.astype(np.float64).groupby(other.tokens["document"]).sum()
        nats = self.documents["hash"].map(dict(zip(other.documents["hash"], totals, strict=True))).to_numpy(float)
        if np.isnan(nats).all():
            raise InvalidValue(f"against={other!r} shares no document with these scores; score the same texts.")
        return f"{other.model}: {name}", nats

    def _row(self, method: str, against: Any) -> dict[str, Any]:
        if isinstance(against, str | None):
            label, losses = self.control(method, against)
            reference = self._by_document(losses)
        else:
            label, reference = self._paired(against)
        documents = self.documents[kept := ~np.isnan(reference)]
        nats = self._by_document(self.tokens[method])[kept], reference[kept]
        values = np.column_stack([documents[["tokens", "words", "bytes"]].to_numpy(float), *nats])
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            totals = resampled_totals(np.arange(len(values)), values, self._tables.facts["seed"])
            tokens, words, size, ours, theirs = totals.T
            metrics = {
                "loss": ours / tokens,
                "perplexity": np.exp(ours / tokens),
                "word_perplexity": np.exp(ours / words),
                "bits_per_byte": ours / size / math.log(2),
                "gain": (theirs - ours) / tokens,
                "gain_bits_per_byte": (theirs - ours) / size / math.log(2),
            }
            counts = {"documents": len(documents), "tokens": int(tokens[0]), "against": label}
            overlap = np.average(documents["overlap"], weights=documents["tokens"])
            return counts | with_intervals(metrics) | {"overlap": overlap, "left_out": len(self.left_out)}

    def summary(self, against: Any = None) -> pd.DataFrame:
        """A row for ``"none"``, the model alone, and then one for each method.

        ``loss`` and ``gain`` are in nats per token. Each measure has a 95% interval, ``_low`` and ``_high``, from a
        bootstrap over documents, if there are at least 5. ``gain`` is paired, and its control is named in the column
        ``against``: by default whichever of ``"none"`` and the method's ``"random"`` form has the lower loss.

        Args:
            against: Another control: ``"none"``, ``"random"`` or a method's name. It can also be the ``Scores`` of
                another model, tokenizer or window, or a pair of those and a method's name. The table then covers the
                documents that both have scored.
        """
        rows = {name: self._row(name, against) for name in (NONE, *self.methods)}
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")

    def plot(self, metric: str = "gain", ax: Any = None, *, against: Any = None) -> Any:
        """Draw a column of ``summary(against)``, named by ``metric``, with its intervals on the axes ``ax``."""
        from workbench.views.evaluation_plots import plot_scores

        return plot_scores(self, metric, ax, against)

    def browse(
        self, method: str | None = None, document: int | None = None, *, against: str | None = None
    ) -> TokenView:
        """A widget that shades each token by its gain, and shows the evidence for the token that you point at.

        It starts at ``method`` and ``document``, by default the first ones. ``against`` names a control.
        """
        from workbench.views.token_view import TokenView

        return TokenView(self, method, document, against)
