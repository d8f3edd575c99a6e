"""What ``answer`` measured: each prediction with its exact match and F1, and their means."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import pandas as pd

from workbench import store
from workbench.errors import check_choice
from workbench.inference.intervals import resampled_totals, with_intervals
from workbench.inference.tables import Tables

KIND, NONE = "answers", "none"
_METRICS = ["exact_match", "f1"]


class Answers:
    """The result of ``answer``. ``Answers.open`` reads a saved one, without the model.

    ``table`` has a row for each question and retriever: the ``prediction``, its ``exact_match`` and ``f1``, the right
    ``answers``, and the ``prompt`` that the model read. ``number`` is the question's place among the questions, and
    questions on one paragraph share a ``group``.
    """

    def __init__(self, tables: Tables) -> None:
        self._tables, self.table = tables, tables.frames["table"]

    @classmethod
    def open(cls, path: store.StrPath) -> Answers:
        """The answers that were saved in the folder ``path``."""
        return cls(Tables.open(path, KIND))

    def save(self, out: store.StrPath, *, overwrite: bool = False) -> Path:
        """Write the answers to the folder ``out``. Other answers there are replaced only with ``overwrite``."""
        return self._tables.save(out, overwrite)

    def summary(self, against: str = NONE) -> pd.DataFrame:
        """A row for ``"none"``, then one for each retriever: ``exact_match`` and ``f1``, as shares from 0 to 1.

        Their gains are paired, and measured over the row that ``against`` names. Each measure has a 95% interval,
        ``_low`` and ``_high``, from a bootstrap over the groups of questions, if there are at least 30 questions.
        """
        parts = dict(iter(self.table.groupby("retriever", sort=False)))
        control, rows = parts[check_choice("against", against, parts)][_METRICS].to_numpy(), {}
        for name, part in parts.items():
            values = np.column_stack([np.ones(len(part)), part[_METRICS], part[_METRICS].to_numpy() - control])
            totals = resampled_totals(part["group"].to_numpy(), values, self._tables.facts["seed"])
            names = [*_METRICS, *(f"{metric}_gain" for metric in _METRICS)]
            means = dict(zip(names, (totals[:, 1:] / totals[:, :1]).T, strict=True))
            rows[name] = {"questions": len(part), "against": against} | with_intervals(means)
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("retriever")

    def __repr__(self) -> str:
        names = self.table["retriever"].unique().tolist()
        return f"Answers(questions={len(self.table) // len(names):_}, retrievers={names})"
