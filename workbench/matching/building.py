"""Building a suffix index: documents are dealt into shards, workers sort those, and the files are joined."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from workbench import launch, store
from workbench.corpus import Tokenizer
from workbench.corpus.duplicates import Documents
from workbench.errors import Damaged, InvalidValue, NotFound
from workbench.matching.shard import DOCUMENT, WINDOW, Shard, id_type
from workbench.matching.sources import Source

KIND, VERSION = "suffixes", 1
SHARD_TOKENS = 10_000_000
ARRAYS = ("tokens", "suffixes", "documents")
_MOST_POSITIONS = 2**32 - WINDOW


class Layout:
    """The documents that have tokens, in order. A shard takes those that start within one stretch of tokens."""

    def __init__(self, datasets: Sequence[Documents], shard_tokens: int) -> None:
        self._tokens, columns = [np.asarray(documents.tokens) for documents in datasets], []
        for number, documents in enumerate(datasets):
            starts, ends = documents.spans(ids := np.asarray(documents.ids, np.int64))
            columns.append(np.stack([np.full(len(ids), number), ids, starts, ends])[:, ends > starts])
        self._table = np.concatenate([np.empty((4, 0), np.int64), *columns], axis=1)
        sizes = self._table[3] - self._table[2]
        self.num_tokens, self.num_documents = int(sizes.sum()), len(sizes)
        firsts = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // shard_tokens, prepend=-1))
        self._edges = [*firsts.tolist(), len(sizes)]

    def __len__(self) -> int:
        return len(self._edges) - 1

    def _texts(self, table: np.ndarray, vocab_size: int) -> Iterator[np.ndarray]:
        # Documents that follow each other in their file are checked together.
        joined = (table[0, 1:] == table[0, :-1]) & (table[2, 1:] == table[3, :-1])
        for first, end in itertools.pairwise([0, *(np.flatnonzero(~joined) + 1).tolist(), table.shape[1]]):
            tokens = self._tokens[table[0, first]]
            run = tokens[table[2, first] : table[3, end - 1]]
            if run.min() < 0 or run.max() >= vocab_size:
                raise InvalidValue(
                    f"The corpus holds the id {run.min() if run.min() < 0 else run.max()}, and its vocabulary has "
                    f"ids from 0 to {vocab_size - 1:,}; open it with the tokenizer and the dtype that wrote it."
                )
            yield from (tokens[start:stop] for start, stop in table[2:, first:end].T.tolist())

    def sort(self, index: int, vocab_size: int) -> Shard:
        table = self._table[:, self._edges[index] : self._edges[index + 1]]
        documents, size = np.zeros(table.shape[1], DOCUMENT), int((table[3] - table[2]).sum())
        if size + len(documents) > _MOST_POSITIONS:
            raise InvalidValue(
                f"A shard would have {size:,} tokens, and can hold {_MOST_POSITIONS:,}; lower shard_tokens, or cut "
                "the longest document."
            )
        documents["dataset"], documents["document"] = table[:2]
        return Shard.sort(self._texts(table, vocab_size), documents, size, vocab_size)


@dataclass(frozen=True)
class Indexing:
    """What to index. ``inputs`` and ``origin`` are those of the result's plan."""

    source: Source
    tokenizer: Tokenizer | None
    vocab_size: int
    inputs: dict[str, Any]
    origin: dict[str, Any]
    shard_tokens: int = SHARD_TOKENS

    @property
    def plan(self) -> store.Plan:
        parameters = {"datasets": self.source.datasets, "shard_tokens": self.shard_tokens}
        return store.Plan(KIND, VERSION, parameters, self.inputs, self.origin)

    def is_built(self, out: Path) -> bool:
        try:
            return not self.plan.differences(store.open_folder(out, KIND, VERSION))
        except (Damaged, NotFound):
            return False

    def build(self, out: Path, workers: int | None, nodes: launch.Nodes, overwrite: bool) -> None:
        store.check_not_in_megatron_directory(out)
        with store.build(out, self.plan, overwrite=overwrite, assist=nodes.rank > 0) as job:
            if not job.needed:
                return
            layout = Layout(self.source.documents(), self.shard_tokens)
            if not layout.num_tokens:
                raise InvalidValue("The corpus has no tokens; give one with at least one document that is not empty.")
            names = list(map(launch.shard_name, range(len(layout))))
            size = layout.num_tokens * (id_type(self.vocab_size).itemsize + 4) + layout.num_documents * 32
            if not job.assist:  # Everything lies on disk twice while the shards are joined.
                done = sum(map(job.is_done, names)) / len(names)
                store.require_space(job.root, int(size * (2 - done)), "The suffix index")
            start = partial(_start, self.source, self.shard_tokens, self.vocab_size)
            launch.run_shards(job, len(names), start, workers=workers or launch.usable_cores(), description="Sorting")
            job.finish(partial(self._join, job, names))

    def _join(self, job: store.Build, names: list[str]) -> dict[str, Any]:
        folders = list(map(job.step_path, names))
        for name in ARRAYS:
            parts = [folder / f"{name}.npy" for folder in folders]
            store.join_arrays(parts, job.path / f"{name}.npy", store.load_array(parts[0]).dtype)
        with store.StringsWriter(job.path, "titles") as titles:
            for folder in folders:
                titles.extend(store.Strings(folder, "titles"))
        edges = np.cumsum([[0] * len(ARRAYS), *map(job.result, names)], axis=0, dtype=np.int64)
        np.save(job.path / "edges.npy", edges)
        if self.tokenizer:
            self.tokenizer.save(job.path)
        return {"tokens": edges[-1, 1], "documents": edges[-1, 2], "shards": len(names), "vocab_size": self.vocab_size}


def _start(source: Source, shard_tokens: int, vocab_size: int, device: str) -> Any:
    layout = Layout(source.documents(), shard_tokens)

    def write(index: int, folder: Path) -> list[int]:
        shard = layout.sort(index, vocab_size)
        for name in ARRAYS:
            np.save(folder / f"{name}.npy", getattr(shard, name))
        with store.StringsWriter(folder, "titles") as titles:
            titles.extend(itertools.starmap(source.title, shard.documents[["dataset", "document"]].tolist()))
        return [len(getattr(shard, name)) for name in ARRAYS]

    return write
