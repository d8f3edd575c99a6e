"""How good retrievers are on labelled questions, and how much of exact search an index finds for its work."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.errors import InvalidValue, check_choice, check_float, check_int
from workbench.retrieval.blocks import row_ranges, sample_rows
from workbench.retrieval.embeddings import Embeddings
from workbench.retrieval.indexes.base import Found, rerank
from workbench.retrieval.indexes.exact import exact_search
from workbench.retrieval.indexes.hashing import as_vectors, check_finite
from workbench.retrieval.indexes.lsh import LSHIndex
from workbench.retrieval.questions import Questions
from workbench.retrieval.retriever import Retriever

if TYPE_CHECKING:
    import pandas as pd

    from workbench.views.side_by_side import SideBySide

_RESAMPLES = 1000
_ENOUGH_RECALL = 0.995


def _named(name: str, given: Any, kinds: Any, what: str) -> dict[str, Any]:
    if not isinstance(given, Mapping) or not given or not all(isinstance(value, kinds) for value in given.values()):
        raise InvalidValue(f"{name}={given!r:.200} is not valid; give a dict from a label to {what}.")
    return {str(label): value for label, value in given.items()}


def _interval(values: np.ndarray, seed: int) -> np.ndarray:
    """The mean over questions, and the 95% bootstrap interval round it."""
    distinct, counts = np.unique(values, return_counts=True)
    draws = np.random.default_rng(seed).multinomial(len(values), counts / len(values), _RESAMPLES)
    return np.array([values.mean(), *np.percentile(draws @ distinct / len(values), [2.5, 97.5])])


@dataclass(frozen=True, repr=False, eq=False)
class RetrieverComparison:
    """``ranks`` has a row a question and a column a retriever: the place of the first right block, or infinity."""

    retrievers: dict[str, Retriever]
    questions: Questions
    ranks: pd.DataFrame
    ks: tuple[int, ...]
    seed: int

    def _values(self, retriever: str) -> dict[str, np.ndarray]:
        ranks = self.ranks[check_choice("retriever", retriever, self.retrievers)].to_numpy()
        return {f"top{k}": (ranks <= k).astype(float) for k in self.ks} | {"mrr": 1 / ranks}

    def _intervals(self, rows: dict[str, dict[str, np.ndarray]]) -> pd.DataFrame:
        import pandas as pd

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
        """Top-k accuracy and mean reciprocal rank, each with the ``_low`` and ``_high`` end of a 95% interval."""
        return self._intervals({label: self._values(label) for label in self.retrievers})

    def gains(self, baseline: str) -> pd.DataFrame:
        """The same columns for each other retriever less ``baseline``, paired by question."""
        base, others = self._values(baseline), [label for label in self.retrievers if label != baseline]
        return self._intervals({x: {m: values - base[m] for m, values in self._values(x).items()} for x in others})

    def summary(self) -> pd.DataFrame:
        """``table`` for reading: percentages with their intervals."""
        import pandas as pd

        table = 100 * self.table
        cells = {m: table[[m, f"{m}_low", f"{m}_high"]].to_numpy() for m in table.columns[::3]}
        return pd.DataFrame({m: [f"{a:.1f} ({b:.1f}–{c:.1f})" for a, b, c in v] for m, v in cells.items()}, table.index)

    def plot(self, ax: Any = None) -> Any:
        """Accuracy against k, with the intervals."""
        from workbench.views.retrieval_plots import plot_accuracy

        return plot_accuracy(self.table, self.ks, ax)

    def browse(self, left: str | None = None, right: str | None = None, question: int = 0) -> SideBySide:
        """A widget of what two of the retrievers return for each question."""
        from workbench.views.side_by_side import SideBySide

        return SideBySide(self.retrievers, self, left=left, right=right, question=question)

    def _repr_html_(self) -> str:
        from workbench.views.markup import NO_MATH, tag

        return tag("div", self.summary().to_html(), class_=NO_MATH)

    def __repr__(self) -> str:
        return str(self.summary().to_string())


def compare_retrievers(
    retrievers: Mapping[str, Retriever], questions: Any, ks: Sequence[int] = (1, 5, 20), *, seed: int = 0
) -> RetrieverComparison:
    """Score each retriever on ``Questions``, or on a file of them. The reciprocal rank is 0 beyond the largest k."""
    import pandas as pd

    named = _named("retrievers", retrievers, Retriever, "a Retriever")
    questions = questions if isinstance(questions, Questions) else Questions.read(questions)
    listed: Any = ks.strip("[]() ,").split(",") if isinstance(ks, str) else np.ravel(ks).tolist()
    if not (depths := tuple(sorted({check_int("ks", k) for k in listed}))):
        raise InvalidValue("ks is empty; give the depths to score, such as (1, 5, 20).")
    for blocks in {retriever.blocks.fingerprint: retriever.blocks for retriever in named.values()}.values():
        questions._check_answerable(blocks)
    ranks = {
        label: questions._ranks(retriever.blocks, retriever.search_many(questions.texts, depths[-1])[1])
        for label, retriever in named.items()
    }
    table = pd.DataFrame(ranks).rename_axis("question")
    return RetrieverComparison(named, questions, table, depths, check_int("seed", seed, 0))


def side_by_side(retrievers: Mapping[str, Retriever], query: str = "") -> SideBySide:
    """A widget of what two retrievers return for a query that you type."""
    from workbench.views.side_by_side import SideBySide

    return SideBySide(_named("retrievers", retrievers, Retriever, "a Retriever"), None, query=query)


@dataclass(frozen=True, repr=False, eq=False)
class IndexComparison:
    """``table`` has a row for each index and setting: ``recall``, the share of rows ``scanned``, and ``ms`` a query."""

    table: pd.DataFrame
    k: int

    def recall_at(self, *shares: float) -> pd.DataFrame:
        """Each index's best recall among the settings that scan at most these shares of the rows."""
        import pandas as pd

        table, labels = self.table, self.table["index"].unique()
        best = {
            f"{s:.1%}": table[table.scanned <= s].groupby("index").recall.max() for s in shares or (0.01, 0.05, 0.2)
        }
        return pd.DataFrame(best).reindex(labels).rename_axis(index="index", columns="scanning at most")

    def plot(self, axes: Any = None) -> Any:
        """Recall against the share of rows scanned, and against time, on a pair of axes."""
        from workbench.views.retrieval_plots import plot_recall

        return plot_recall(self.table, self.k, axes)

    def __repr__(self) -> str:
        return str(self.recall_at().round(2).to_string())


# A setting's name, its search, and the share of rows that it scores exactly.
_Sweep = Iterator[tuple[str, Callable[[], Found], float]]


def _widths(limit: int, start: int = 1) -> Iterator[int]:
    width = start
    while width < limit:
        yield width
        width = max(width + 1, round(width * 1.3))
    yield limit


def _sweep_lsh(index: LSHIndex, queries: np.ndarray, k: int) -> _Sweep:
    for probes in _widths(index.buckets):
        yield f"probes={probes}", partial(index.search, queries, k, probes), index.scanned(queries, probes)


def _sweep_faiss(factory: str, vectors: np.ndarray, queries: np.ndarray, k: int, seed: int) -> _Sweep:
    """An inverted file scans the lists that it probes. Any other index proposes rows, which are scored exactly."""
    import faiss

    try:
        metric = faiss.METRIC_L2 if "LSH" in factory else faiss.METRIC_INNER_PRODUCT
        index = faiss.index_factory(vectors.shape[1], factory, metric)
        if (lists := faiss.try_extract_index_ivf(index)) is not None:
            lists.cp.min_points_per_centroid = 1  # It would print a warning, and the recall says whether it matters.
        index.train(np.asarray(vectors[sample_rows(len(vectors), 100_000, seed)], np.float32))
        for rows in row_ranges(len(vectors)):
            index.add(np.asarray(vectors[rows], np.float32))
    except RuntimeError as error:
        reason = str(error).rpartition(": ")[2].strip()
        raise InvalidValue(
            f"{factory!r} cannot index {len(vectors):,} vectors ({reason}); give a factory string that suits them."
        ) from None

    def search(candidates: int) -> Found:
        return rerank(vectors, queries, index.search(queries, candidates)[1], k)

    if lists is None:
        for candidates in _widths(len(vectors), k):
            yield f"candidates={candidates}", partial(search, candidates), candidates / len(vectors)
        return
    for probes in _widths(lists.nlist):
        lists.nprobe = probes
        faiss.cvar.indexIVF_stats.reset()
        index.search(queries, k)
        yield f"nprobe={probes}", partial(search, k), faiss.cvar.indexIVF_stats.ndis / len(queries) / len(vectors)


def compare_indexes(
    indexes: Mapping[str, LSHIndex | str], vectors: Any, queries: Any, k: int = 10, *, most: float = 0.3, seed: int = 0
) -> IndexComparison:
    """Recall@k against exact search, as each index searches more widely, until it scans the share ``most``.

    An index is an ``LSHIndex`` of ``vectors``, or a faiss factory string such as ``"IVF256,Flat"`` or ``"LSHrt"``. A
    row that scores as well as the k-th true neighbour is a hit. Use queries that are not among the vectors.
    """
    import pandas as pd

    named = _named("indexes", indexes, LSHIndex | str, "an LSHIndex or a faiss factory string")
    array = as_vectors("vectors", vectors.vectors if isinstance(vectors, Embeddings) else vectors)
    asked = as_vectors("queries", queries.vectors if isinstance(queries, Embeddings) else queries, array.shape[1])
    asked = np.ascontiguousarray(check_finite("queries", asked)[asked.any(1)], np.float32)
    if not len(asked) or not len(array):
        raise InvalidValue("Recall needs vectors, and at least one query that is not all zeros.")
    for index in named.values():
        if isinstance(index, LSHIndex):
            index._check_source(vectors)
            if len(index) != len(array):
                raise InvalidValue(f"{index.path} has grown to {len(index):,} rows; compare on index.vectors.")
    k, most = min(check_int("k", k), len(array)), check_float("most", most, 0, 1)
    exact = partial(exact_search, array, asked, k)
    needed, rows = exact()[0][:, -1:], []
    sweeps: dict[str, _Sweep] = {
        label: _sweep_lsh(index, asked, k)
        if isinstance(index, LSHIndex)
        else _sweep_faiss(index, array, asked, k, seed)
        for label, index in named.items()
    }
    sweeps.setdefault("exact", iter([("", exact, 1.0)]))
    for label, sweep in sweeps.items():
        for setting, search, scanned in sweep:
            began = time.perf_counter()
            recall = float((search()[0] >= needed).mean())
            rows.append((label, setting, recall, scanned, 1000 * (time.perf_counter() - began) / len(asked)))
            if recall >= _ENOUGH_RECALL or scanned >= most:
                break
    return IndexComparison(pd.DataFrame(rows, columns=["index", "setting", "recall", "scanned", "ms"]), k)
