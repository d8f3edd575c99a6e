"""A work directory as a ``ChunkDatabase``. A "document" here is one of Megatron's sequences."""

from __future__ import annotations

import bisect
import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from workbench import store
from workbench.corpus import Tokenizer
from workbench.corpus.duplicates import Documents
from workbench.corpus.indexed import IndexedDataset, read_indexed
from workbench.database.base import ChunkDatabase, Chunks, Sample, Split, check_seq_length
from workbench.database.megatron.blending import BlendOrder
from workbench.database.megatron.samples import DatasetSamples, Window
from workbench.database.megatron.settings import SPLITS, Locator, Settings
from workbench.database.megatron.tables import Database, NeighborBlocks
from workbench.errors import Damaged, InvalidValue, NotFound, WorkbenchError, check_int


def sequence_spans(data: IndexedDataset, sequences: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return data.sequence_spans(sequences, sequences + 1)


class MegatronDatabase(ChunkDatabase):
    splits: dict[str, MegatronSplit]

    def __init__(
        self, path: Path, seq_length: int | None, relocate: Mapping[store.StrPath, store.StrPath] | None, tokenizer: Any
    ) -> None:
        self.path, self._arguments = path, (path, seq_length, relocate, tokenizer)
        self.settings = settings = Settings.read(path)
        self.locate = Locator(path, settings.values.get("retro_workdir"), relocate)
        self.chunk_length = settings.number("retro_gpt_chunk_length")
        self.seq_length = check_seq_length(settings.number("retro_gpt_seq_length"), self.chunk_length)
        if seq_length is not None and check_int("seq_length", seq_length) != self.seq_length:
            raise InvalidValue(
                f"seq_length={seq_length} cannot be used: Megatron's neighbors belong to its samples of "
                f"{self.seq_length} tokens; leave seq_length out."
            )
        self._retrieved = check_int("retro_num_retrieved_chunks", settings.values.get("retro_num_retrieved_chunks", 2))
        weights, saved = settings.blend
        self._prefixes = [self.locate(str(PurePosixPath("data" if settings.core else "", p)), ".idx") for p in saved]
        self.data = [read_indexed(prefix) for prefix in self._prefixes]
        store.expect_random_reads(*(array for data in self.data for array in (data.tokens, data.offsets)))
        self._read_infos(weights, saved)
        self._tokenizer = self._load_tokenizer() if tokenizer is None else Tokenizer.load(tokenizer)
        if self.tokenizer.eod_id is None:
            raise InvalidValue(f"The tokenizer of {path} has no end token; pass one that has, as tokenizer=.")
        self.end_token = self.tokenizer.eod_id
        self.splits, order = {}, BlendOrder(weights)
        for split in SPLITS:
            rows = zip(saved, self._prefixes, self.data, settings.shares(split), strict=True)
            parts = [DatasetSamples(settings, split, *row) for row in rows]
            if split == "train" or (all(part.documents for part in parts) and settings.target(split)):
                self.splits[split] = MegatronSplit(self, split, parts, order)

    def __reduce__(self) -> tuple[Any, ...]:
        return MegatronDatabase, self._arguments

    def _read_infos(self, weights: list[float], saved: list[str]) -> None:
        file = self.path / "db" / "indexed_dataset_infos.json"
        names = [prefix if self.settings.core else PurePosixPath(prefix).name for prefix in saved]
        infos = store.read_json(file) if file.exists() else [{"ratio": weight} for weight in weights]
        if not isinstance(infos, list) or [isinstance(i, dict) and "ratio" in i for i in infos] != [True] * len(saved):
            raise Damaged(f"{file} does not list the {len(saved)} datasets of {self.settings.file.name}; restore it.")
        for info, prefix, data in zip(infos, self._prefixes, self.data, strict=True):
            if info.get("n_docs", len(data.lengths)) != len(data.lengths):
                raise InvalidValue(
                    f"{prefix} has {len(data.lengths):,} documents, and the database was built from {info['n_docs']}; "
                    "point relocate= at the corpus that was used."
                )
        self.datasets = [(info["ratio"], info.get("name", name)) for info, name in zip(infos, names, strict=True)]
        self.document_counts = [info.get("n_docs_train") for info in infos]

    def _load_tokenizer(self) -> Tokenizer:
        settings = self.settings
        if (kind := settings.values.get("retro_gpt_tokenizer_type", "GPT2BPETokenizer")) != "GPT2BPETokenizer":
            raise InvalidValue(
                f"{self.path} was built with a {kind}, whose model file is not read; pass the same tokenizer in "
                "Hugging Face's format as tokenizer=."
            )
        return Tokenizer.load([self.locate(str(settings.required(f"retro_gpt_{n}_file"))) for n in ("vocab", "merge")])

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer

    @cached_property
    def table(self) -> Database:
        return Database(self.path / "db" / "merged" / "train.hdf5")

    def __len__(self) -> int:
        return len(self.table)

    @cached_property
    def num_neighbors(self) -> int:
        for split in self.splits.values():
            with suppress(WorkbenchError):
                return split.blocks.width
        return self.splits["train"].blocks.width  # No split can be read, so this raises the reason.

    @cached_property
    def fingerprint(self) -> str:
        return store.fingerprint(self.settings.values, [len(data.tokens) for data in self.data], len(self))

    def chunks(self, ids: np.ndarray) -> Chunks:
        real = ids >= 0
        dataset, document, start, end = np.moveaxis(self.table.rows(np.maximum(ids, 0)), -1, 0)
        mask = (np.arange(self.chunk_length) < (end - start)[..., None]) & real[..., None]
        tokens, read = np.full(mask.shape, self.end_token), np.zeros(ids.shape, bool)
        for number, data in enumerate(self.data):
            own = (dataset == number) & (document < len(data.lengths))
            first, last = sequence_spans(data, document[own])
            tokens[own] = data.tokens.take((first + start[own])[:, None] + np.arange(self.chunk_length), mode="clip")
            read[own] = (start[own] <= end[own]) & (end[own] <= last - first)
        if not read.all():
            raise Damaged(f"{self.table.path}: chunk {ids[~read][0]} lies outside the corpus; restore the file.")
        tokens = np.where(mask, tokens, self.end_token)
        return Chunks(tokens, mask, np.where(real, dataset, -1), np.where(real, document, -1), start)

    def with_continuation(self, ids: np.ndarray, count: int | None = None) -> np.ndarray:
        return (ids[..., None] + np.arange(count or self._retrieved)) % len(self)

    def document_chunks(self, chunk: int) -> range:
        dataset, document, start, _ = self.table.rows(np.array([chunk]))[0].tolist()
        first = max(0, chunk - start // self.chunk_length)
        most = int(self.data[dataset].lengths[document]) // self.chunk_length + 1
        rows = self.table.rows(np.arange(first, min(len(self), chunk + most)))
        same = np.flatnonzero((rows[:, 0] == dataset) & (rows[:, 1] == document))
        return range(first + same[0], first + same[-1] + 1)

    def first_chunk(self, dataset: int, document: int) -> int:
        def place(chunk: int) -> list[int]:
            return list(self.table.rows(np.array([chunk]))[0, :2])

        chunk = bisect.bisect_left(range(len(self)), [dataset, document], key=place)
        return chunk if chunk < len(self) and place(chunk) == [dataset, document] else -1

    def describe(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"layout": f"Megatron, {self.settings.file.name}"}
        found = {"db": "db/merged/train.hdf5", "index": "index/*/*/added*.faissindex", "query": "query/*/*.hdf5"}
        facts["stages"] = ", ".join(stage for stage, pattern in found.items() if any(self.path.glob(pattern)))
        with suppress(WorkbenchError):
            facts["num_neighbors"] = self.num_neighbors
        return facts


class MegatronSplit(Split):
    """Megatron's shuffled samples, and the blocks that hold their neighbors."""

    database: MegatronDatabase

    def __init__(self, database: MegatronDatabase, name: str, parts: list[DatasetSamples], order: BlendOrder) -> None:
        self.database, self.name, self._parts, self._order = database, name, parts, order
        self._settings = settings = database.settings
        self.datasets = [dataset for _, dataset in database.datasets]
        self.records = [None] * len(parts)
        alone = len(settings.required("retro_gpt_data_path")) == 1
        self.num_samples = len(parts[0]) if alone else sum(settings.shares(name))
        self.num_distinct = settings.target(name) if settings.core else self.num_samples
        self.sampling = [(range(self.num_distinct), 1.0)]
        self.num_files = -(-self.num_distinct * database.chunks_per_sample // settings.number("retro_block_size"))

    @cached_property
    def blocks(self) -> NeighborBlocks:
        settings, split, query = self._settings, self.name, self.database.path / "query"
        if settings.core:
            name = (settings.values.get("retro_neighbor_dirs") or {}).get(split)
            if not name:
                raise NotFound(f"{settings.file} names no {split} neighbors; run Megatron's 'query' stage.")
        else:
            hashes = [part.hash for part in self._parts]
            joined = hashlib.md5(",".join(hashes).encode(), usedforsecurity=False).hexdigest()
            alone = len(hashes) == 1 and (query / f"{split}_{hashes[0]}").is_dir()
            name = f"{split}_{hashes[0] if alone else joined}"
        per_sample, size = self.database.chunks_per_sample, settings.number("retro_block_size")
        return NeighborBlocks(query / Path(name).name, split, self.num_distinct * per_sample, size, per_sample)

    def _window(self, number: int) -> tuple[int, Window]:
        """A sample's dataset, and its tokens with those of one more chunk."""
        dataset, within = self._order[number % self.num_distinct]
        return dataset, self._parts[dataset].window(within, self.database.seq_length + self.database.chunk_length)

    def _read_one(self, number: int) -> Sample:
        database, length = self.database, self.database.chunk_length
        neighbors = self.blocks.of_sample(number % self.num_distinct, len(database))
        (dataset, window), size = self._window(number), database.seq_length + length
        tokens = np.pad(window.tokens, (0, size - len(window.tokens)), constant_values=database.end_token)
        mask = (np.arange(size) < len(window.tokens)).reshape(-1, length)
        text = tokens.reshape(-1, length), mask, window.documents[::length], window.offsets[::length]
        return Sample(np.array(number), dataset, *text, neighbors, np.full(neighbors.shape, np.nan, np.float32))

    def read(self, numbers: np.ndarray) -> Sample:
        return Sample.stack([self._read_one(number) for number in numbers.tolist()])

    def documents(self) -> list[Documents]:
        database, found = self.database, []
        for part, data, count in zip(self._parts, database.data, database.document_counts, strict=True):
            ids = range(count) if self.name == "train" and count is not None else part.documents
            found.append(Documents(data.tokens, ids, partial(sequence_spans, data), database.end_token))
        return found

    def title(self, dataset: int, document: int) -> str:
        return ""

    def doc_ids(self, sample: Sample) -> np.ndarray:
        return self._window(int(sample.number))[1].touched

    def chunk_documents(self, number: int) -> tuple[int, list[list[int]]]:
        (dataset, window), length = self._window(number), self.database.chunk_length
        starts = range(0, self.database.seq_length + 1, length)
        return dataset, [np.unique(window.documents[start : start + length]).tolist() for start in starts]

    @cached_property
    def text_fingerprint(self) -> str:
        database = self.database
        files = [file for data in database.data for file in (data.path, data.path.with_suffix(".bin"))]
        ranges = [repr(documents.ids) for documents in self.documents()]
        return store.fingerprint(list(map(store.fingerprint_file, files)), ranges, database.tokenizer.fingerprint)

    def find_token(self, dataset: int, document: int, offset: int) -> Iterator[tuple[int, int]]:
        for within, position in sorted(self._parts[dataset].find(document, offset)):
            if (number := self._order.find(dataset, within, self.num_distinct)) is not None:
                yield number, position

    def own_document_counts(self, samples: Sample) -> np.ndarray:
        rows = self.database.table.rows(np.maximum(samples.neighbors, 0))
        own = np.stack([np.isin(rows[n, ..., 1], self.doc_ids(samples[n])) for n in range(len(rows))])
        return np.asarray((own & (samples.neighbors >= 0) & (rows[..., 0] == samples.dataset[:, None, None])).sum(-1))

    def unreadable(self) -> Iterator[tuple[str, range]]:
        try:
            blocks = self.blocks
        except WorkbenchError as error:
            yield str(error), range(self.num_distinct)
            return
        for start in blocks.starts:
            try:
                blocks.block(start, np.arange(1), len(self.database))
            except WorkbenchError as error:
                yield str(error), blocks.samples(start)
