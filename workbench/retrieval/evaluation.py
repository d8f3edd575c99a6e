"""Scoring retrievers on labeled questions: top-k accuracy, mean reciprocal rank and nDCG, with bootstrap intervals."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.errors import InvalidValue, check_choice, check_int
from workbench.retrieval.blocks import row_ranges
from workbench.retrieval.functions import ReturnedBlocks, as_retrievers
from workbench.retrieval.questions import Questions
from workbench.retrieval.relevance import NDCG_DEPTH, ndcg
from workbench.retrieval.retriever import Retriever

if TYPE_CHECKING:
    from workbench.views.side_by_side import SideBySide

_RESAMPLES = 1000
_LONGEST_RUN = 1000  # As in TREC.


class _Hit(NamedTuple):
    score: float
    text: str
    id: str


def _results(retriever: Retriever, questions: Questions, numbers: np.ndarray, k: int) -> Iterator[list[_Hit]]:
    """The best ``k`` blocks for each of these questions, without the question itself."""
    blocks = retriever.blocks
    for part in row_ranges(len(numbers), max(1, (1 << 16) // k)):
        asked = numbers[part].tolist()
        scores, rows = retriever.search_many([questions.texts[n] for n in asked], k + (questions.ids is not None))
        wanted = np.unique(rows[rows >= 0])
        names = map(str, (wanted if blocks.ids is None else blocks.ids[wanted]).tolist())
        found = dict(zip(wanted.tolist(), zip(blocks.texts(wanted), names, strict=True), strict=True))
        for number, own_scores, own_rows in zip(asked, scores.tolist(), rows.tolist(), strict=True):
            hits = (_Hit(score, *found[row]) for score, row in zip(own_scores, own_rows, strict=True) if row >= 0)
            yield [hit for hit in hits if not questions.is_itself(number, hit.text, hit.id)][:k]


def _judge(retriever: Retriever, questions: Questions, depth: int) -> tuple[np.ndarray, np.ndarray]:
    """For each question, the rank of its first right block, and its nDCG if the questions are judged by relevance."""
    ranks, gains = np.zeros((2, len(questions)))
    relevance = questions.relevance if questions.match == "relevance" else None
    numbers, k, tied = np.arange(len(questions)), max(depth, 2 * NDCG_DEPTH) if relevance else depth, []
    for number, hits in enumerate(_results(retriever, questions, numbers, k)):
        right = questions.are_right(number, [hit.text for hit in hits[:depth]], [hit.id for hit in hits[:depth]])
        ranks[number] = next((rank for rank, is_right in enumerate(right, 1) if is_right), np.inf)
        if relevance:
            gains[number] = ndcg(relevance[number], [(hit.score, hit.id) for hit in hits])
            if len(hits) == k < _LONGEST_RUN and hits[-1].score == hits[NDCG_DEPTH - 1].score:
                tied.append(number)
    if relevance:  # nDCG orders equal scores by id, so it needs every block that ties with the last one that counts.
        for number, hits in zip(tied, _results(retriever, questions, numbers[tied], _LONGEST_RUN), strict=True):
            gains[number] = ndcg(relevance[number], [(hit.score, hit.id) for hit in hits])
    return ranks, gains


def _interval(values: np.ndarray, seed: int) -> np.ndarray:
    """The mean over questions, and the 95% bootstrap interval around it."""
    distinct, counts = np.unique(values, return_counts=True)
    draws = np.random.default_rng(seed).multinomial(len(values), counts / len(values), _RESAMPLES)
    return np.array([values.mean(), *np.percentile(draws @ distinct / len(values), [2.5, 97.5])])


@dataclass(frozen=True, repr=False, eq=False)
class RetrieverComparison:
    """The result of ``compare_retrievers``.

    ``ranks`` has a row for each question and a column for each retriever. It holds the rank of the first right block,
    counted from 1, or infinity if none was found. ``ndcg`` holds each question's nDCG@10 in the same way, if the
    questions are judged by relevance.
    """

    retrievers: dict[str, Retriever]
    questions: Questions
    ranks: pd.DataFrame
    ks: tuple[int, ...]
    seed: int
    ndcg: pd.DataFrame | None = None

    def _values(self, retriever: str) -> dict[str, np.ndarray]:
        ranks = self.ranks[check_choice("retriever", retriever, self.retrievers)].to_numpy()
        graded = {} if self.ndcg is None else {f"ndcg@{NDCG_DEPTH}": self.ndcg[retriever].to_numpy()}
        return {f"top{k}": (ranks <= k).astype(float) for k in self.ks} | {"mrr": 1 / ranks} | graded

    def _intervals(self, rows: dict[str, dict[str, np.ndarray]]) -> pd.DataFrame:
        table = {
            label: {
                metric + end: bound
                for metric, values in metrics.items()
                for end, bound in zip(("", "_low", "_high"), _interval(values, self.seed), strict=True)
            }
            for label, metrics in rows.items()
        }
        return pd.DataFrame.from_dict(table, orient="index").rename_axis("retriever")

    @property
    def table(self) -> pd.DataFrame:
        """Top-k accuracy, MRR and perhaps nDCG@10, each with the ``_low`` and ``_high`` end of a 95% interval."""
        return self._intervals({label: self._values(label) for label in self.retrievers})

    def gains(self, baseline: str) -> pd.DataFrame:
        """Each other retriever's gain over the one labeled ``baseline``, paired by question, laid out as ``table``."""
        base, others = self._values(baseline), [label for label in self.retrievers if label != baseline]
        return self._intervals({x: {m: values - base[m] for m, values in self._values(x).items()} for x in others})

    def summary(self) -> pd.DataFrame:
        """A short form of ``table``, in which each cell is a percentage with its interval."""
        table = 100 * self.table
        cells = {m: table[[m, f"{m}_low", f"{m}_high"]].to_numpy() for m in table.columns[::3]}
        return pd.DataFrame({m: [f"{a:.1f} ({b:.1f}–{c:.1f})" for a, b, c in v] for m, v in cells.items()}, table.index)

    def plot(self, ax: Any = None) -> Any:
        """Plot accuracy against k, with the intervals. ``ax`` is an optional matplotlib axes to draw on."""
        from workbench.views.retrieval_plots import plot_accuracy

        return plot_accuracy(self.table, self.ks, ax)

    def browse(self, left: str | None = None, right: str | None = None, question: int = 0) -> SideBySide:
        """A widget that shows what two retrievers return for each question, starting at number ``question``.

        ``left`` and ``right`` are their labels. By default the first retriever is shown beside another one.
        """
        from workbench.views.side_by_side import SideBySide

        return SideBySide(self.retrievers, self, left=left, right=right, question=question)

    def _repr_html_(self) -> str:
        from workbench.views.markup import table_html

        return table_html(self.summary())

    def __repr__(self) -> str:
        return str(self.summary().to_string())


def compare_retrievers(
    retrievers: Mapping[str, Any], questions: Any, ks: Sequence[int] = (1, 5, 20), *, seed: int = 0
) -> RetrieverComparison:
    """Score retrievers on the same questions.

    Args:
        retrievers: A label for each ``Retriever``, or for a function from a list of queries and ``k`` to a list of
            passages for each query. A passage is a string, or a dict with ``text`` and perhaps ``title``, ``id`` and
            ``score``.
        questions: ``Questions``, or a file or folder that ``Questions.read`` takes.
        ks: The depths at which accuracy is measured. The reciprocal rank counts as 0 beyond the largest.
        seed: Chooses the bootstrap samples for the intervals.
    """
    named = as_retrievers(retrievers)
    questions = questions if isinstance(questions, Questions) else Questions.read(questions)
    listed: Any = ks.strip("[]() ,").split(",") if isinstance(ks, str) else np.ravel(ks).tolist()
    if not (depths := tuple(sorted({check_int("ks", k) for k in listed}))):
        raise InvalidValue("ks is empty; give the depths to score, such as (1, 5, 20).")
    searched = (each.blocks for each in named.values() if not isinstance(each.blocks, ReturnedBlocks))
    for blocks in {blocks.fingerprint: blocks for blocks in searched}.values():
        questions.check_answerable(blocks)
    seed, judged = check_int("seed", seed, 0), [_judge(each, questions, depths[-1]) for each in named.values()]
    ranks, gains = (
        pd.DataFrame(dict(zip(named, columns, strict=True))).rename_axis("question")
        for columns in zip(*judged, strict=True)
    )
    for blocks in (each.blocks for each in named.values() if isinstance(each.blocks, ReturnedBlocks)):
        blocks.check_judgeable(questions)
    return RetrieverComparison(named, questions, ranks, depths, seed, gains if questions.match == "relevance" else None)


def side_by_side(retrievers: Mapping[str, Any], query: str = "") -> SideBySide:
    """A widget to compare ``retrievers``, a dict from label to ``Retriever``, on ``query`` or on one that you type."""
    from workbench.views.side_by_side import SideBySide

    return SideBySide(as_retrievers(retrievers), None, query=query)
