"""Scoring one fixed set of chunks under many conditions."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from workbench import store
from workbench.analysis.seen import are_unseen, seen_chunks, seen_documents
from workbench.database import ChunkDatabase, Sample, Search, Split
from workbench.database.agreement import check_neighbor_count, neighbor_length
from workbench.database.retrieved import overlap_ratio, retrieve, source_columns, with_fields
from workbench.errors import InvalidValue, check_float, check_int
from workbench.inference.controls import baseline_label
from workbench.inference.evaluation import KIND, Condition, Evaluation
from workbench.inference.exclusion import Document, excluded_documents, random_chunks, without
from workbench.inference.live import search_chunks
from workbench.inference.readers import CrossAttentionReader, Neighbors, Reader
from workbench.inference.tables import Frames, Tables, Work
from workbench.retrieval.blocks import sample_rows

_OVERLAP_NEIGHBORS = 10  # As in the paper's r(C).
_CHUNKS_AT_ONCE, _PROMPTS_AT_ONCE = 256, 8
_ON = "condition", "on"


def _expanded(database: ChunkDatabase, ids: np.ndarray) -> Neighbors:
    found = retrieve(database, ids)
    return Neighbors(found.tokens, found.mask)


def _several(values: Any) -> list[Any]:
    if values is None:
        return []
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def _same_document(one: ChunkDatabase, other: ChunkDatabase, document: Document) -> bool:
    """Whether this document starts alike in both, or the other lacks it."""
    first, second = (each.chunks(np.array(each.first_chunk(*document))) for each in (one, other))
    return not second.mask.any() or np.array_equal(first.tokens, second.tokens)


class Experiment:
    """The conditions are "on" and "off", and those that the methods add."""

    def __init__(
        self, reader: Reader, search: Search, split: Split, num_neighbors: int | None, seed: int, exclude: Any = None
    ) -> None:
        self._reader, self._database, self._search, self._split = reader, reader.database, search, split
        self._count = self._deepest = count = reader.neighbor_count(num_neighbors)
        self._excluded = excluded_documents(self._database, exclude)
        self._seed = check_int("seed", seed, 0)
        if self._database.seq_length < 2 * self._database.chunk_length:
            raise InvalidValue(
                f"With seq_length={self._database.seq_length} no chunk follows a retrieval; open the folder with at "
                f"least {2 * self._database.chunk_length}."
            )
        self._conditions: dict[Condition, tuple[Reader, Callable[[Sample], Neighbors]]] = {
            ("condition", "on"): (reader, partial(self._stored, count)),
            ("condition", "off"): (reader, lambda samples: self._stored(count, samples).hidden()),
        }
        self._same: dict[Condition, Condition] = {}
        self._histories, self._splits, self._baseline = [reader.network.history], [split], "baseline"

    def _stored(self, count: int, samples: Sample) -> Neighbors:
        return _expanded(self._database, samples.neighbors[..., :count])

    def add_random(self) -> None:
        def draw(samples: Sample) -> Neighbors:
            shape = (samples.neighbors.shape[1], self._count)
            dice = (np.random.default_rng([self._seed, number]) for number in samples.number)
            return _expanded(
                self._database, np.stack([random_chunks(self._database, d, shape, self._excluded) for d in dice])
            )

        self._conditions["condition", "random"] = self._reader, draw

    def add_baseline(self, baseline: Reader) -> None:
        self._histories.append(baseline.network.history)
        self._baseline = baseline_label(self._reader.network, baseline.network)
        self._conditions["condition", "baseline"] = baseline, partial(self._stored, 0)

    def add_neighbor_counts(self, counts: Any) -> None:
        for count in sorted({check_neighbor_count(self._database, n, "neighbor_counts") for n in _several(counts)}):
            self._conditions["neighbors", count] = self._reader, partial(self._stored, count)
            self._deepest = max(self._deepest, count)
        self._same["neighbors", self._count] = ("condition", "on")

    def add_retrievers(self, retrievers: Mapping[str, Search]) -> None:
        ours, data_key = self._database, self._split.name

        def read(search: Search, samples: Sample) -> Neighbors:
            other = search.database
            theirs = other.split(data_key).read(samples.number)
            if not np.array_equal(theirs.tokens, samples.tokens):
                raise refusal(other)
            return _expanded(
                other, without(search, other.split(data_key), theirs, self._excluded, self._count).neighbors
            )

        def refusal(other: ChunkDatabase) -> InvalidValue:
            return InvalidValue(
                f"{other.path} and {ours.path} hold different {data_key} samples, so their losses do not compare; "
                "build both from one corpus, with the same chunk_length, seq_length, split and seed."
            )

        def shape(database: ChunkDatabase) -> tuple[Any, ...]:
            count = database.split(data_key).num_samples if data_key in database.splits else 0
            return count, database.seq_length, neighbor_length(database), database.tokenizer.fingerprint

        for name, search in retrievers.items():
            if shape(other := search.database) != shape(ours):
                raise refusal(other)
            if not all(_same_document(ours, other, document) for document in self._excluded):
                raise InvalidValue(
                    f"{other.path} numbers its documents otherwise than {ours.path}, so exclude cannot name them in "
                    "both; evaluate each folder by itself."
                )
            check_neighbor_count(other, self._count)
            self._conditions["retriever", name] = self._reader, partial(read, search)
            if other is ours:
                self._same["retriever", name] = ("condition", "on")
            else:
                self._splits.append(other.split(data_key))

    def add_database_shares(self, shares: Any) -> None:
        def find(share: float, samples: Sample) -> Neighbors:
            ids, size = np.full_like(samples.neighbors[..., : self._count], -1), self._database.chunk_length
            tokens, mask = (array[:, :-2].reshape(-1, size) for array in (samples.tokens, samples.mask))
            found = search_chunks(self._search, tokens, mask, self._count, share, self._seed, self._excluded)
            ids[:, :-1] = found.reshape(len(ids), -1, self._count)
            return _expanded(self._database, ids)

        for share in sorted({check_float("database_shares", share, 1e-6, 1) for share in _several(shares)}):
            if self._database.compares_with_query:
                raise InvalidValue(
                    "database_shares searches by text alone, so it cannot apply this folder's where=; compare folders "
                    "from update(remove=...) instead."
                )
            if self._split.name == "train":
                raise InvalidValue("database_shares would let training chunks find themselves; use data_key='valid'.")
            self._conditions["database_share", share] = self._reader, partial(find, share)

    def _describe(self, stored: Sample, samples: Sample) -> dict[str, np.ndarray]:
        """Columns, (sample, scored chunk). r(C) is of the ``stored`` neighbors, whatever is excluded."""
        database, tokens, mask = self._database, samples.tokens[:, 1:-1], samples.mask[:, 1:-1]
        own = retrieve(database, stored.neighbors[:, 1:, :_OVERLAP_NEIGHBORS])
        read = retrieve(database, samples.neighbors[:, :-1, : self._count]).overlap(tokens, mask).max(-1)
        pieces = (database.tokenizer.pieces(row.reshape(-1)) for row in samples.tokens)
        sizes = np.array([[len(piece.encode()) for piece in row] for row in pieces]).reshape(samples.tokens.shape)
        return {
            "sample_id": samples.number[:, None],
            "chunk_id": np.arange(1, tokens.shape[1] + 1),
            "data_key": np.array(self._split.name),
            "dataset": np.array(self._split.datasets)[samples.dataset, None],
            "document": samples.documents[:, 1:-1],
            "same_document": samples.documents[:, 1:-1] == samples.documents[:, :-2],
            "tokens": mask.sum(-1),
            "bytes": (np.where(tokens == database.end_token, 1, sizes[:, 1:-1]) * mask).sum(-1),
            "overlap_ratio": overlap_ratio(own.overlap(tokens, mask).max(-1), mask.sum(-1), own.ids),
            "read_overlap": read,
        }

    def _score(self, samples: Sample, kept: np.ndarray, only: Condition | None = None) -> dict[Condition, np.ndarray]:
        """Losses, (kept chunk, token), with zeros on padding."""
        size, length = self._database.chunk_length, self._database.seq_length
        text, real = (array[:, :-1].reshape(-1, length) for array in (samples.tokens, samples.mask))
        wanted = (real & np.pad(kept, ((0, 0), (1, 0))).repeat(size, 1))[:, 1:]
        losses: dict[Condition, np.ndarray] = {}
        for condition, (reader, neighbors) in self._conditions.items():
            if only not in (None, condition):
                continue
            if condition in self._same:
                losses[condition] = losses[self._same[condition]]
            else:
                rows = np.where(wanted, reader.score(text, real, neighbors(samples), wanted).losses, 0)
                losses[condition] = rows[:, size - 1 :].reshape(len(text), -1, size)[kept]
        return losses

    @cached_property
    def seen(self) -> dict[tuple[int, int], str]:
        """The documents that are not a fair test of the model or its baseline, with any of the databases."""
        found = (seen_documents(split, self._histories) for split in self._splits)
        return {document: reason for seen in found for document, reason in seen.items()}

    def _seen_chunks(self, number: int) -> list[bool]:
        """Which of the sample's chunks that follow a retrieval are seen text."""
        return list(map(bool, seen_chunks(self._split, number, self.seen)[1:-1]))

    def choose(self, limit: int | None, allow_seen: bool) -> np.ndarray:
        """Random samples that hold about ``limit`` chunks to score. There are none only if all the text is seen."""
        total, per_sample = self._split.num_distinct, self._database.chunks_per_sample - 1
        missing = total * per_sample if limit is None else check_int("limit", limit)
        if allow_seen or not self.seen:
            return sample_rows(total, -(-missing // per_sample), self._seed)
        chosen = []
        for number in np.random.default_rng(self._seed).permutation(total).tolist():
            dataset, chunks = self._split.chunk_documents(number)
            if fair := sum(are_unseen(dataset, chunk, self.seen) for chunk in chunks[1:-1]):
                chosen.append(number)
                if (missing := missing - fair) <= 0:
                    break
        return np.array(sorted(chosen), np.int64)

    def _seen_table(self) -> pd.DataFrame:
        rows = [(self._split.datasets[at[0]], at[1], self.seen[at]) for at in sorted(self.seen)]
        return pd.DataFrame(rows, columns=["dataset", "document", "reason"]).astype(
            {"dataset": str, "document": int, "reason": str}
        )

    def report_seen(self, numbers: np.ndarray, silent: bool) -> None:
        """Say what is left out, and refuse if no sample is left."""
        if silent or not self.seen:
            if not len(numbers):
                raise self._nothing_to_score()
            return
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in sorted(Counter(self.seen.values()).items()))
        if not len(numbers):
            raise InvalidValue(
                f"All the {self._split.name} text of {self._database.path} that follows a retrieval is seen text "
                f"(documents: {reasons}), so its loss would be too low. Build the folder with the model's "
                "valid_fraction and seed, score other text with neighbors_for, or pass allow_seen=True."
            )
        warnings.warn(f"Left out {len(self.seen):,} seen documents: {reasons}. See evaluation.left_out.", stacklevel=4)

    def _batch(self, numbers: np.ndarray, allow_seen: bool) -> tuple[Sample, np.ndarray, np.ndarray]:
        """The samples as stored, and which of their chunks after the first are seen text and are scored."""
        samples = self._split.read(numbers)
        seen = np.array([self._seen_chunks(number) for number in samples.number.tolist()])
        return samples, seen, samples.mask[:, 1:-1].any(-1) & (allow_seen | ~seen)

    def _read_table(self, samples: Sample, kept: np.ndarray) -> pd.DataFrame:
        """A row for each neighbor from which a scored chunk was predicted."""
        ids = samples.neighbors[:, :-1, : self._count]
        sample, chunk, slot = np.nonzero((ids >= 0) & kept[..., None])
        found = self._database.chunks(read := ids[sample, chunk, slot])
        place = {"sample_id": samples.number[sample], "chunk_id": chunk + 1, "neighbor": slot, "chunk": read}
        sources = source_columns(self._database, found.dataset, found.document)
        return pd.DataFrame(place | sources).astype({"dataset": str, "title": str})

    def _step(self, numbers: np.ndarray, allow_seen: bool) -> Frames:
        stored, seen, kept = self._batch(numbers, allow_seen)
        samples = without(self._search, self._split, stored, self._excluded, self._deepest)
        columns = self._describe(stored, samples) | {"seen": seen}
        losses = {str(place): each.ravel() for place, each in enumerate(self._score(samples, kept).values())}
        return {
            "chunks": pd.DataFrame({name: np.broadcast_to(c, kept.shape)[kept] for name, c in columns.items()}),
            "losses": pd.DataFrame({"scored": samples.mask[:, 1:-1][kept].ravel(), **losses}),
            "neighbors": self._read_table(samples, kept),
        }

    def _finish(self, allow_seen: bool, frames: Frames) -> Tables:
        database, chunks = self._database, frames["chunks"]
        if chunks.empty:
            raise self._nothing_to_score()
        owners = chunks["dataset"].map(self._split.datasets.index).to_numpy(), chunks["document"].to_numpy()
        frames["metadata"] = with_fields(chunks[[]], self._split, *owners)
        frames["left_out"] = self._seen_table().iloc[: 0 if allow_seen else None]
        facts = {
            "conditions": [list(condition) for condition in self._conditions],
            "data_key": self._split.name,
            "database_chunks": len(database),
            "overlap_neighbors": min(database.num_neighbors, _OVERLAP_NEIGHBORS),
            "seed": self._seed,
            "baseline": self._baseline,
            "excluded": [[database.train.datasets[dataset], document] for dataset, document in self._excluded],
        }
        return Tables(KIND, frames, facts, {"model": self._reader.network.cited, "data": store.cite(database.path)})

    def _nothing_to_score(self) -> InvalidValue:
        return InvalidValue(
            f"No {self._split.name} chunk of {self._database.path} follows a retrieval; give more text, or raise limit."
        )

    def _identity(self, numbers: np.ndarray, allow_seen: bool) -> tuple[dict[str, Any], dict[str, Any]]:
        settings = {"data_key": self._split.name, "seq_length": self._database.seq_length, "seed": self._seed}
        settings |= {"num_neighbors": self._count, "conditions": list(self._conditions), "allow_seen": allow_seen}
        databases = [split.database.fingerprint for split in self._splits]
        inputs = {"the model": self._reader.fingerprint}
        if baseline := self._conditions.get(("condition", "baseline")):
            inputs["the baseline"] = baseline[0].fingerprint
        inputs["the database"] = store.fingerprint(databases, self._search.fingerprint)
        inputs["the choice of samples"] = store.fingerprint(numbers, sorted(self.seen.items()), self._baseline)
        return settings, inputs | {"the list of excluded documents": store.fingerprint(self._excluded)}

    def run(
        self, numbers: np.ndarray, allow_seen: bool, *, quiet: bool = False, out: Any = None, overwrite: bool = False
    ) -> Evaluation:
        """Score the samples that ``choose`` gave."""
        self.report_seen(numbers, allow_seen or quiet)
        at_once = _CHUNKS_AT_ONCE if isinstance(self._reader, CrossAttentionReader) else _PROMPTS_AT_ONCE
        size = max(1, at_once // (self._database.chunks_per_sample - 1))
        parts = np.split(numbers, range(size, len(numbers), size))
        finish, identity = partial(self._finish, allow_seen), partial(self._identity, numbers, allow_seen)
        work = Work(KIND, "Evaluating", len(parts), lambda n: self._step(parts[n], allow_seen), finish, identity)
        return Evaluation(work.run(out, overwrite))

    def _reached(self, chunks: np.ndarray, kept: np.ndarray) -> np.ndarray:
        """The scored chunks whose loss depends on the neighbors of ``chunks``. A Retro passes on what it has read."""
        return kept & (np.logical_or.accumulate(chunks, -1) if self._reader.network.is_retro else chunks)

    def documents_read(self, number: int, allow_seen: bool) -> Counter[Document]:
        """How many neighbors from each document bear on a sample's scored chunks."""
        samples, _, (kept,) = self._batch(np.array([number]), allow_seen)
        ids = samples.neighbors[0, :-1, : self._count][self._reached(np.eye(len(kept), dtype=bool), kept).any(1)]
        found = self._database.chunks(ids[ids >= 0])
        return Counter(zip(found.dataset.tolist(), found.document.tolist(), strict=True))

    def rises(self, number: int, removals: Sequence[Collection[Document]], allow_seen: bool) -> list[float]:
        """By how many nats a sample's total loss rises without each of these sets of documents."""
        if not removals:
            return []
        stored, _, kept = self._batch(np.array([number]), allow_seen)
        variants = (without(self._search, self._split, stored, each, self._count) for each in ((), *removals))
        samples = Sample.stack([variant[0] for variant in variants])
        scored = self._reached((samples.neighbors != samples.neighbors[0]).any(-1)[:, :-1], kept)
        scored[0] = kept[0]
        totals = np.zeros(scored.shape)
        totals[scored] = self._score(samples, scored, _ON)[_ON].sum(1, np.float64)
        return list((totals - totals[0]).sum(1, where=scored)[1:])
