"""The bucket explorer: how full an LSH index's buckets are, what they hold, and what a query finds and misses."""

import os
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.errors import InvalidValue, check_id, check_int
from workbench.retrieval import Embeddings, LSHIndex
from workbench.retrieval.blocks import as_blocks, sample_rows
from workbench.retrieval.embedders import load_embedder
from workbench.retrieval.retriever import QueryEmbedder, block_table
from workbench.views import markup
from workbench.views.markup import bars, caption, div, heading, note, number_box, pager, pill, span, tag, title
from workbench.views.page import PagedPage, State, sets
from workbench.views.side_by_side import STYLE, check_query, search_box, snippet

_POINTS, _WIDTH, _HEIGHT, _MARGIN = 600, 560, 330, 12
_PAGE_ROWS, _MOST_MEMBERS, _MOST_CHIPS = 10, 150, 40
_RADII = {"": 2.4, "wb-probed": 2.8, "wb-member": 4.5, "wb-good": 6, "wb-bad": 6}


class _Map:
    """The plane of a sample's first two principal components, scaled to the picture."""

    def __init__(self, sample: np.ndarray) -> None:
        self._mean = sample.mean(0, np.float64)
        axes = np.linalg.svd(sample - self._mean, full_matrices=False)[2][:2]
        axes *= np.sign(axes.sum(1, keepdims=True))  # Their signs are arbitrary.
        self._axes = np.pad(axes, ((0, 2 - len(axes)), (0, 0))).T
        places = (sample - self._mean) @ self._axes
        self._low, self._span = places.min(0), np.maximum(np.ptp(places, axis=0), 1e-12)

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        shares = np.clip(((vectors - self._mean) @ self._axes - self._low) / self._span, 0, 1)
        places: np.ndarray = (_MARGIN + shares * (np.array([_WIDTH, _HEIGHT]) - 2 * _MARGIN)).round().astype(int)
        return places


def _cross(x: int, y: int) -> str:
    return tag("path", d=f"M{x - 6} {y - 6}l12 12m0-12l-12 12")


class BucketExplorer(PagedPage):
    """Read or set ``table``, ``bucket``, ``page``, ``query`` and ``probes``. ``row`` is the point that was clicked."""

    _style = STYLE
    _subject = ("table", "bucket")
    table = State(0, lambda self, value: check_id("table", value, self._index.tables))
    bucket = State(0, lambda self, value: check_id("bucket", value, self._index.buckets))
    row = State(None, lambda self, value: None if value is None else check_id("row", value, len(self._index)))
    query = State("", check_query)
    probes = State(1, lambda self, value: min(check_int("probes", value), self._index.buckets))
    _on_table = sets("table", number=True)
    _on_bucket = sets("bucket", number=True)
    _on_row = sets("row", number=True)
    _on_query = sets("query")
    _on_probes = sets("probes")

    def __init__(self, index: LSHIndex, blocks: Any, embedder: Any, query: str) -> None:
        if isinstance(embedder, str | os.PathLike) and (Path(embedder) / "vectors.npy").is_file():
            embedder = Embeddings(embedder)
        embeddings = embedder if isinstance(embedder, Embeddings) else None
        if embeddings is not None:
            index.check_source(embeddings)
        elif embedder is not None:
            index.check_embedder(embedder := load_embedder(embedder))
        self._index, self._blocks = index, None if blocks is None else index.aligned(as_blocks(blocks), embeddings)
        self._embed = None if embedder is None else QueryEmbedder(embedder, index.stored_vectors.shape[1])
        self._sample = sample_rows(len(index), _POINTS, 0)
        sample = index.stored_vectors[self._sample]
        self._map, self._sample_buckets = _Map(sample), index.hash(sample)
        self._tables, probes = index.width()
        self._vector = lru_cache(4)(self._embedded)
        self._neighbors = lru_cache(4)(lambda q, p: index.explain(self._vector(q), 10, p, tables=self._tables))
        super().__init__(probes=probes, bucket=index.occupancy[0].argmax(), query=query)

    def _embedded(self, query: str) -> np.ndarray:
        if self._embed is None:
            raise InvalidValue("A query needs an embedder; call browse(blocks, embeddings).")
        if not (vector := self._embed([query])).any():
            raise InvalidValue(f"The embedder knows no word of {query[:80]!r}; try other words.")
        return vector

    def _follow(self, name: str) -> None:
        """The bucket follows the clicked row, or else the query, into each table."""
        if name in ("page", "probes"):
            return
        if name in ("row", "table") and self.row is not None:
            self.bucket = self._index.hash(self._index.stored_vectors[self.row])[0, self.table]
        elif name in ("query", "table") and self.query:
            self.row, self.bucket = None, self._index.hash(self._vector(self.query))[0, self.table]
        members = self._members
        self.row = self.row if self.row is not None and self.row in members else None
        self.page = 0 if self.row is None else int(members.searchsorted(self.row)) // _PAGE_ROWS

    @property
    def _members(self) -> np.ndarray:
        return self._index.bucket(self.bucket, self.table)

    def _page_count(self) -> int:
        return max(1, -(-len(self._members) // _PAGE_ROWS))

    def _bins(self) -> tuple[np.ndarray, np.ndarray]:
        """The edges of the histogram of bucket sizes, and the bin of each bucket."""
        sizes = self._index.occupancy[self.table]
        width = -(-(int(sizes.max()) + 1) // 40)
        return np.arange(0, sizes.max() + width + 1, width), sizes // width

    def _on_step(self, value: str) -> None:
        """To the next smaller or larger bucket that holds anything."""
        sizes = self._index.occupancy[self.table]
        order = np.argsort(-sizes, kind="stable")
        self.bucket = order[(np.flatnonzero(order == self.bucket)[0] + int(value)) % np.count_nonzero(sizes)]

    def _on_bar(self, value: str) -> None:
        inside = np.flatnonzero(self._bins()[1] == int(value))
        self.bucket = inside[inside.searchsorted(self.bucket, "right") % len(inside)]

    def _toolbar(self) -> str:
        index = self._index
        directions: dict[str, Any] = {"back": "Larger bucket", "on": "Smaller bucket"}
        buckets = markup.stepper("Bucket", "bucket", self.bucket, index.buckets, **directions)
        asking = number_box("Probes", "probes", self.probes) + search_box(self.query) if self._embed else ""
        return number_box("Table", "table", self.table, markup.span_of(index.tables)) + buckets + asking

    def _body(self) -> str:
        neighbors = self._neighbors(self.query, self.probes) if self.query else None
        left = div("wb-stack", self._histogram(), self._picture(neighbors))
        top = div("wb-columns", left, div("wb-stack", self._contents()))
        return top if neighbors is None else top + self._answer(neighbors)

    def _histogram(self) -> str:
        sizes, (edges, bins) = self._index.occupancy[self.table], self._bins()
        counts = np.bincount(bins, minlength=len(edges) - 1)
        tips = [f"{count:,} buckets of {edges[n]:,} to {edges[n + 1] - 1:,} rows" for n, count in enumerate(counts)]
        facts = f"{(sizes == 0).sum():,} empty · the largest has {sizes.max() / sizes.sum():.1%} of all · log heights"
        chart = bars(np.log1p(counts), tips, ["0", f"{edges[-1] - 1:,}"], "bar", int(bins[self.bucket]))
        return caption("Buckets by their number of rows", facts) + chart

    def _picture(self, neighbors: pd.DataFrame | None) -> str:
        layers = {"": self._sample}
        key, extra = {"wb-member": "this bucket"}, ""
        if neighbors is not None:
            vector = self._vector(self.query)
            probed = self._index.probe(vector, self.probes, tables=self._tables)[0]
            scanned = np.any([np.isin(self._sample_buckets[:, t], chosen) for t, chosen in enumerate(probed)], 0)
            layers = {"": self._sample[~scanned], "wb-probed": self._sample[scanned]}
            key |= {"wb-probed": "scanned", "wb-good": "true neighbor", "wb-bad": "missed"}
            extra = _cross(*self._map(vector)[0])
        layers["wb-member"] = self._members[sample_rows(len(self._members), _MOST_MEMBERS, 0)]
        if neighbors is not None:
            rows, found = neighbors.row.to_numpy(), neighbors.found.to_numpy()
            layers |= {"wb-good": rows[found], "wb-bad": rows[~found]}
        points = [
            tag("circle", cx=x, cy=y, r=_RADII[kind], class_=kind or None, data_action="row", data_value=row)
            for kind, rows in layers.items()
            for row, (x, y) in zip(rows, self._map(self._index.stored_vectors[rows]), strict=True)
        ]
        signs: dict[str, str] = {label: tag("circle", cx=8, cy=8, r=5, class_=kind) for kind, label in key.items()}
        signs |= {"the query": _cross(8, 8)} if extra else {}
        icons = (tag("span", tag("svg", x, viewBox="0 0 16 16", class_="wb-map"), note(n)) for n, x in signs.items())
        return (
            caption("Map", f"{len(self._sample):,} rows on their two principal components")
            + tag("svg", *points, extra, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", class_="wb-map wb-points")
            + div("wb-key", *icons)
        )

    def _cards(self, rows: np.ndarray, marks: list[str]) -> list[str]:
        blocks = [None] * len(rows) if self._blocks is None else block_table(self._blocks, rows).itertuples()
        cards: list[str] = []
        for row, id_, block, mark in zip(rows, self._index.ids[rows], blocks, marks, strict=True):
            top = heading(title(block.title) if block else "", note(f"id {id_}"), span("wb-push", mark))
            body = snippet(block.text, self.query) if block else ""
            cards.append(div("wb-card" + " wb-here" * bool(row == self.row), top, body))
        return cards

    def _contents(self) -> str:
        members = self._members
        rows = members[self.page * _PAGE_ROWS :][:_PAGE_ROWS]
        cards = self._cards(rows, [""] * len(rows)) or [div("wb-card wb-missing", note("It is empty."))]
        pages = pager(self.page, self._page_count())
        head = caption(f"Bucket {self.bucket} of table {self.table}", f"{len(members):,} rows", pages)
        return head + div("wb-stack wb-scroll wb-members", *cards)

    def _answer(self, neighbors: pd.DataFrame) -> str:
        index, vector = self._index, self._vector(self.query)
        share = index.scanned(vector, self.probes, tables=self._tables)
        found = f"finds {neighbors.found.sum()} of its {len(neighbors)} true neighbors"
        work = f"scanning {share:.1%} of the rows, with {self.probes:,} probe(s) in each of {self._tables} table(s)"
        chips = [note(f"Table {self.table} is not searched.")]
        if self.table < self._tables:
            sizes, probed = index.occupancy[self.table], index.probe(vector, self.probes)[0, self.table]
            chips = [note(f"Probed in table {self.table}, with sizes:")]
            for bucket in probed[:_MOST_CHIPS]:
                size = tag("small", f"{sizes[bucket]:,}")
                chips.append(markup.toggle(str(bucket), "bucket", bucket, bucket == self.bucket, size))
            chips += [note(f"and {len(probed) - _MOST_CHIPS:,} more")] * (len(probed) > _MOST_CHIPS)
        marks = [
            (pill("found", "wb-good") if row.found else pill(f"missed: needs {row.probes_needed:,} probes", "wb-bad"))
            + note(f"{row.score:.3g}")
            for row in neighbors.itertuples()
        ]
        return (
            caption(f"“{self.query[:200]}” {found}", work)
            + div("wb-chips", *chips)
            + div("wb-columns wb-neighbors", *self._cards(neighbors.row.to_numpy(), marks))
        )

    def __repr__(self) -> str:
        return f"BucketExplorer(table={self.table}, query={self.query!r})"
