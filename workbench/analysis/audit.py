"""Checks of a set of neighbors, to make before training on it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.analysis.leaks import leak_between
from workbench.analysis.survey import Passages, Place, batches, choose_samples
from workbench.corpus.duplicates import Documents, Signatures
from workbench.database import ChunkDatabase, Sample, Split
from workbench.database.retrieved import retrieve
from workbench.matching.quoting import PASSAGE, find_quotes
from workbench.retrieval.blocks import sample_rows

if TYPE_CHECKING:
    import pandas as pd

_EXAMPLES = 50
_LEAST_RECALL = 0.9
# Each check: what it counts, and the share of what was checked above which it is a warning (None: always an error).
_CHECKS: dict[str, tuple[str, float | None]] = {
    "missing neighbours": ("neighbor slots that hold -1", 0.01),
    "own-document neighbours": ("stored neighbors from a document that should have been excluded", None),
    "crossing continuations": ("neighbors whose continuation is another document's", 0),
    "duplicate neighbours": ("neighbors with the same tokens as a better one of the same chunk", 0.1),
    "hub chunks": ("database chunks retrieved over 10 times as often as the average, and over 20 times", 0.001),
    "nearly all padding": ("database chunks of which at most a sixteenth is text", 0.1),
    "unreadable blocks": ("files of neighbors that are missing, short or corrupt", None),
    "validation leaks": ("validation documents that the database nearly copies, or quotes nearly whole", None),
    "near-duplicate documents": ("database documents that nearly copy an earlier one", 0.05),
    "recall": ("true nearest neighbors that are not among those stored", 1 - _LEAST_RECALL),
    "quoted passages": (f"other validation documents that share {PASSAGE} tokens in a row with the database", 0),
}


@dataclass
class _Finding:
    count: int = 0
    checked: int = 0
    examples: list[Place | Passages] = field(default_factory=list)
    detail: str = ""
    partial: bool = False  # Whether only a sample was read, so that a rare but serious fault may be missed.

    def add(self, count: int, checked: int, examples: list[Place] | list[Passages]) -> None:
        self.count, self.checked = self.count + int(count), self.checked + int(checked)
        self.examples += examples[: _EXAMPLES - len(self.examples)]

    def severity(self, warn_above: float | None) -> str:
        if self.count == 0:
            return "not checked" if not self.checked else "partly checked" if self.partial else "ok"
        return "error" if warn_above is None else "warning" if self.count > warn_above * self.checked else "info"

    def row(self, check: str) -> dict[str, Any]:
        meaning, warn_above = _CHECKS[check]
        return {
            "check": check,
            "count": self.count,
            "severity": self.severity(warn_above),
            "example": self.examples[0] if self.examples else None,
            "checked": self.checked,
            "detail": f"Counts {meaning}. {self.detail}".strip(),
            "examples": self.examples,
        }


def _sampled(documents: Documents, share: float, seed: int) -> Documents:
    ids = documents.ids
    rows = sample_rows(len(ids), max(1, round(share * len(ids))), seed)
    return documents.only(ids.start + rows if isinstance(ids, range) else np.asarray(ids)[rows])


def _named(signatures: Signatures, row: int) -> tuple[int, int]:
    return int(signatures.dataset[row]), int(signatures.document[row])


class _Audit:
    def __init__(self, database: ChunkDatabase, limit: int | None, seed: int) -> None:
        self._database, self._limit, self._seed = database, limit, seed
        self.findings: dict[str, _Finding] = defaultdict(_Finding)
        self._retrieved: list[np.ndarray] = [np.empty(0, np.int64)]

    def samples(self, split: Split) -> None:
        unread: dict[int, str] = {}
        for batch in batches(split, choose_samples(split, self._limit, self._seed), unread):
            self._batch(split, batch)
        faults = {message: number for number, message in reversed(unread.items())}
        if len(faults) < split.num_files:
            faults = {message: samples[0] for message, samples in split.unreadable()} | faults
        finding = self.findings["unreadable blocks"]
        finding.add(len(faults), split.num_files, [Place(number, 0, split.name) for number in faults.values()])
        finding.detail = " ".join([finding.detail, *list(faults)[:5]]).strip()

    def _batch(self, split: Split, batch: Sample) -> None:
        database, ids = self._database, batch.neighbors
        found, real = retrieve(database, ids), ids >= 0
        has_text = (batch.mask & (batch.tokens != database.end_token))[:, :-1].any(-1)
        # A random projection hashes each neighbor's tokens, so that equal neighbors get equal keys.
        weights = np.random.default_rng(0).integers(2**62, size=database.chunk_length)
        keys = np.where(real, found.tokens[..., : database.chunk_length] @ weights, np.arange(ids.shape[-1]))
        for check, counts, checked in (
            ("missing neighbours", (~real).sum(-1) * has_text, has_text.sum() * ids.shape[-1]),
            ("own-document neighbours", split.own_document_counts(batch), real.sum()),
            ("crossing continuations", found.crosses.sum(-1), real.sum()),
            ("duplicate neighbours", (np.diff(np.sort(keys), axis=-1) == 0).sum(-1), real.sum()),
        ):
            rows = np.argwhere(counts > 0)[:_EXAMPLES].tolist()
            places = [Place(int(batch.number[row]), chunk, split.name) for row, chunk in rows]
            self.findings[check].add(counts.sum(), checked, places)
        self._retrieved.append(ids[real])

    def hubs(self) -> None:
        retrieved = np.concatenate(self._retrieved)
        if len(retrieved):
            chunks, times = np.unique(retrieved, return_counts=True)
            hubs = times > max(20, 10 * len(retrieved) / len(self._database))
            order = np.argsort(-times, kind="stable")[: hubs.sum()]
            finding = self.findings["hub chunks"]
            finding.add(len(order), len(self._database), list(map(Passages, chunks[order].tolist())))
            finding.detail = f"They fill {times[order].sum() / len(retrieved):.1%} of all slots." if len(order) else ""

    def padding(self) -> None:
        database = self._database
        ids = sample_rows(len(database), self._limit or len(database), self._seed)
        for part in np.array_split(ids, -(-len(ids) // 8192)):
            chunks = database.chunks(part)
            thin = part[(chunks.mask & (chunks.tokens != database.end_token)).sum(1) * 16 <= database.chunk_length]
            self.findings["nearly all padding"].add(len(thin), len(part), list(map(Passages, thin.tolist())))

    def copies(self) -> None:
        database = self._database
        share = min(1.0, 4 * (self._limit or len(database)) / len(database))
        stored = Signatures(read := [_sampled(part, share, self._seed) for part in database.train.documents()])
        for check in ("near-duplicate documents", "validation leaks", "quoted passages") if share < 1 else ():
            self.findings[check].partial = True
            self.findings[check].detail = f"Only {share:.1%} of the database was read; pass limit=None to read all."

        def first_chunk(row: int) -> int:
            return database.first_chunk(*_named(stored, row))

        copies = stored.copies_in(stored)
        pairs = (Passages(first_chunk(row), first_chunk(other)) for row, other in list(copies.items())[:_EXAMPLES])
        self.findings["near-duplicate documents"].add(len(copies), len(stored), [p for p in pairs if p.chunk >= 0])
        if "valid" in database.splits:
            self._leaks(read, stored)

    def _leaks(self, read: list[Documents], stored: Signatures) -> None:
        database, parts = self._database, self._database.split("valid").documents()
        share = min(1.0, (self._limit or 2**62) / max(1, sum(len(part.ids) for part in parts)))
        valid = Signatures(asked := [_sampled(part, share, self._seed) for part in parts])
        quotes = find_quotes(asked, read, database.tokenizer.vocab_size)
        leaks = {quote.document: quote.source for quote in quotes if quote.whole}
        leaks |= {_named(valid, row): _named(stored, other) for row, other in valid.copies_in(stored).items()}
        passages = {quote.document: quote.source for quote in quotes if quote.document not in leaks}
        for check, pairs in (("validation leaks", leaks), ("quoted passages", passages)):
            finding = self.findings[check]
            examples: list[Place] = [leak_between(database, *pair) for pair in sorted(pairs.items())[:_EXAMPLES]]
            finding.add(len(pairs), len(valid), examples)
            finding.partial |= share < 1
            finding.detail = f"The first is {examples[0]!r}. {finding.detail}" if examples else finding.detail

    def recall(self) -> None:
        finding = self.findings["recall"]
        for split in self._database.splits.values():
            for sample_id, chunk_id, missed, wanted in split.missed_neighbors(self._seed):
                finding.add(missed, wanted, [Place(sample_id, chunk_id, split.name)] if missed else [])
        if finding.checked:
            finding.detail = f"Recall@10 against exact search is {1 - finding.count / finding.checked:.3f}."
        else:
            finding.detail = "It needs neighbors that were found by stored embeddings."


def audit(database: ChunkDatabase, limit: int | None, seed: int) -> pd.DataFrame:
    import pandas as pd

    run = _Audit(database, limit, seed)
    for split in database.splits.values():
        run.samples(split)
    for step in (run.hubs, run.padding, run.copies, run.recall):
        step()
    return pd.DataFrame([run.findings[check].row(check) for check in _CHECKS])
