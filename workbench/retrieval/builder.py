"""Embedding every block once, across workers."""

import copy
import math
import shutil
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from workbench import launch, store
from workbench.corpus import ICTBlocks
from workbench.errors import Damaged, InvalidValue, check_bool, check_choice, check_int
from workbench.retrieval.blocks import (
    Blocks,
    SpooledBlocks,
    TextBlocks,
    as_blocks,
    row_ranges,
    sample_texts,
    titled_texts,
)
from workbench.retrieval.embedders import Embedder, OwnEmbedder, load_embedder
from workbench.retrieval.embedders.base import TOKENIZING, ModelEmbedder, pad_rows
from workbench.retrieval.embeddings import KIND, VERSION, Embeddings, as_known_in, stored_vectors
from workbench.retrieval.ids import save_ids
from workbench.retrieval.own_state import digest_state
from workbench.retrieval.own_vectors import confirm_vectors, has_noted_state, require_same_vectors, write_note

_FITTING_ROWS = 20_000
_SHARDS_IN_HAND = 3  # On an accelerator, one shard is tokenized and one is written while a third is embedded.
_REPLACES = "the vectors that it replaces"


class StoredVectors(Protocol):
    """Vectors that the same embedder has already made for some of the blocks. It must be picklable."""

    @property
    def truncated(self) -> bool:
        """Whether any of their texts was cut to the embedder's length."""

    def __call__(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A vector for each row, and a mask of the rows whose vector is stored."""


class IndexBuilder:
    """Embeds ``blocks`` into the folder ``out``, in resumable shards. The result does not depend on ``workers``.

    Args:
        embedder: ``"tfidf"`` (or ``"tfidf-64"`` for 64 dimensions), a hub name or folder of an encoder, a bi-encoder's
            checkpoint or run, or a function from a list of texts to an array. See also ``load_embedder``.
        blocks: A list of strings, a DataFrame or the path of a TSV with ``id``, ``text`` and ``title``, ``ICTBlocks``,
            or a ``RetroInspector`` for its database.
        out: The folder for the vectors.
        batch_size: The most texts that the embedder is given at once.
        device: Where a model runs: ``"auto"``, ``"cpu"``, or a kind such as ``"cuda"``.
        workers: Processes on this machine; by default one per GPU.
        dump: Also write ``query_tokens``, ``query_logits``, ``block_tokens`` and ``block_logits``, a row a block. An
            ICT block's query is one of its sentences; any other block is its own.
        queries: A text for each block, to dump as its query instead.
        dtype: ``"float16"`` halves the disk space.
        seed: Chooses the sample on which the built-in embedder is fitted.
        nodes: Share the work with other machines that make the same call on a shared folder.
        overwrite: Replace vectors of other settings or text. Your own embedder runs again in any case, unless it has a
            ``fingerprint``.
    """

    _always_reruns = True  # Whether ``overwrite`` runs a user's embedder even if its state is unchanged.
    stored: StoredVectors | None = None

    def __init__(
        self,
        embedder: Any,
        blocks: Any,
        out: store.StrPath,
        workers: int | None = None,
        batch_size: int = 128,
        *,
        dump: bool = False,
        queries: Any = None,
        device: str = "auto",
        dtype: str = "float32",
        seed: int = 0,
        nodes: launch.Nodes | None = None,
        overwrite: bool = False,
    ) -> None:
        self._blocks = as_blocks(blocks)
        self._embedder = load_embedder(embedder)
        if self._embedder.type == "own":
            self._embedder = self._embedder.probing(sample_texts(self._blocks, 4))
        self._queries = None if queries is None else as_blocks(queries, "queries")
        if self._queries is not None and len(self._queries) != len(self._blocks):
            raise InvalidValue(
                f"There are {len(self._queries):,} queries for {len(self._blocks):,} blocks; give one for each."
            )
        self._dump = check_bool("dump", dump) or queries is not None
        self._out = store.as_path("out", out)
        self._workers = None if workers is None else check_int("workers", workers)
        self._batch_size = check_int("batch_size", batch_size)
        self._device = launch.check_device(device)
        self._dtype = check_choice("dtype", dtype, ("float32", "float16"))
        self._seed = check_int("seed", seed, 0)
        self._nodes = nodes or launch.Nodes()
        self._overwrite = check_bool("overwrite", overwrite)

    def build_and_save_index(self) -> Embeddings:
        """Embed whatever an earlier call has not, and open the result."""
        stored, blocks, leads = stored_vectors(self._out), self._blocks, self._nodes.rank == 0
        embedder = self._embedder = as_known_in(self._out, self._embedder)
        own = embedder if isinstance(embedder, OwnEmbedder) and embedder.opaque else None
        parameters = {"embedder": Path(embedder.name).name, "dtype": self._dtype, "seed": self._seed}
        inputs = {"the embedder": embedder.fingerprint, "the text": blocks.fingerprint}
        if self._dump:
            parameters["dump"] = True
        if self._queries is not None:
            inputs["the text of the queries"] = self._queries.fingerprint
        plan = store.Plan(KIND, VERSION, parameters, inputs, {"source": _cited(blocks), **embedder.origin})
        if stored is not None and not plan.differences(replace(stored, inputs=stored.inputs | {_REPLACES: None})):
            # A user's embedder may have changed although the plan has not. To force a new build, the plan then gets
            # the fingerprint of the old vectors as another input. Later calls repeat that input, to find the result.
            stale = own and self._overwrite and (self._always_reruns or (leads and not has_noted_state(own, self._out)))
            if replaces := stored.fingerprint if stale else stored.inputs.get(_REPLACES):
                plan.inputs[_REPLACES] = replaces
        with store.build(self._out, plan, overwrite=self._overwrite, assist=not leads) as job:
            if job.needed:
                self._build(job, own)
        if own and leads:
            if job.needed:
                write_note(own, self._out)
            elif not self._overwrite:
                confirm_vectors(own, blocks, self._out, self._batch_size)
        if leads:
            embedder.note_location(self._out)
        return Embeddings(self._out)

    def _build(self, job: store.Build, own: OwnEmbedder | None) -> None:
        blocks, embedder, size = self._blocks, self._embedder, self._embedder.shard_rows
        shards = [launch.shard_name(index) for index in range(math.ceil(len(blocks) / size))]
        device, workers = self._placement(len(shards))
        if own and not job.assist:
            self._review_shards(own, job, list(filter(job.is_done, shards)))
        sample = partial(sample_texts, blocks, _FITTING_ROWS, self._seed)
        job.step("embedder", lambda folder: embedder.save(folder, sample, self._seed))
        sides = {"block": blocks} | ({"query": self._queries or blocks} if self._dump else {})
        for name, side in sides.items():
            if min(workers, len(shards)) > 1 and isinstance(side, TextBlocks):
                job.step(f"{name}-text", side.spool)
                sides[name] = SpooledBlocks(job.step_path(f"{name}-text"))
        work = _Work(
            job, embedder.saved_in(job.step_path("embedder")), sides, size, self._batch_size, self._dtype, self.stored
        )
        threads = _SHARDS_IN_HAND if device != "cpu" and isinstance(embedder, ModelEmbedder) else 1
        launch.run_shards(
            job, len(shards), work.start, workers=workers, device=device, threads=threads, description="Embedding"
        )
        job.finish(partial(self._merge, job, shards))

    def _review_shards(self, own: OwnEmbedder, job: store.Build, done: list[str]) -> None:
        """Deal with the shards of an earlier attempt whose embedder was in another state.

        With ``overwrite`` they are dropped. Otherwise a few rows of each must come out the same again.
        """
        state = digest_state(own.source)
        if job.is_done("state") and state is not None and job.result("state") == state:
            return
        for name in done:
            if self._overwrite:
                job.step_path(f"{name}.json").unlink()
                continue
            rows, vectors = (store.load_array(job.step_path(name) / f"{x}.npy") for x in ("rows", "block_logits"))
            lengths = list(map(len, titled_texts(self._blocks, rows)))
            tried = np.unique([0, len(rows) // 2, np.argmin(lengths), np.argmax(lengths)])
            require_same_vectors(own, self._blocks, rows[tried], vectors[tried], job.root, self._batch_size)
        job.step_path("state.json").unlink(missing_ok=True)
        job.step("state", lambda _: state if self._overwrite or not done else None)

    def _placement(self, shards: int) -> tuple[str, int]:
        if not self._embedder.runs_model:
            if self._device != "auto":
                launch.resolve_device(self._device)
            many_shards = self._embedder.type == "tfidf" and shards > 8
            return "cpu", self._workers or (launch.usable_cores() if many_shards else 1)
        device = launch.resolve_device(self._device, self._workers or 1)
        return device, self._workers or launch.independent_workers(device)

    def _checked_shards(self, job: store.Build, shards: list[str]) -> list[dict[str, Any]]:
        """Each shard's result, after checking that they hold every row exactly once."""
        results = []
        for name, rows in zip(shards, row_ranges(len(self._blocks), self._embedder.shard_rows), strict=True):
            folder = job.step_path(name)
            if not job.is_done(name):
                raise Damaged(f"{folder} is missing or cut short; run again, to embed the rows from {rows[0]:,}.")
            results.append(job.result(name))
            if not np.array_equal(store.load_array(folder / "rows.npy"), rows):
                raise Damaged(f"{folder} does not hold rows {rows[0]:,} to {rows[-1]:,}; delete it, and run again.")
            if store.fingerprint(store.load_array(folder / "block_logits.npy")) != results[-1]["checksum"]:
                raise Damaged(f"{folder} holds other vectors than were written to it; delete it, and run again.")
        if len(dims := {result["dim"] for result in results}) > 1:
            raise InvalidValue(f"The embedder gave vectors of {sorted(dims)} dimensions; it must keep to one.")
        return results

    def _merge(self, job: store.Build, shards: list[str]) -> dict[str, Any]:
        results, blocks = self._checked_shards(job, shards), self._blocks
        folders = [job.step_path(name) for name in shards]

        def join(name: str, out: str, dtype: Any, row_shape: tuple[int, ...] = ()) -> None:
            store.join_arrays((folder / f"{name}.npy" for folder in folders), job.path / f"{out}.npy", dtype, row_shape)

        join("block_logits", "vectors", self._dtype, (results[0]["dim"],))
        if self._dump:
            store.link_or_copy(job.path / "vectors.npy", job.path / "block_logits.npy")
            join("query_logits", "query_logits", self._dtype, (results[0]["dim"],))
            for side in ("block", "query"):
                join(f"{side}_lengths", f"{side}_lengths", np.int32)
                width = max(1, int(store.load_array(job.path / f"{side}_lengths.npy").max()))
                with store.ArrayWriter(job.path / f"{side}_tokens.npy", np.int32, (width,)) as writer:
                    for folder in folders:
                        part = store.load_array(folder / f"{side}_tokens.npy")
                        missing = ((0, 0), (0, width - part.shape[1]))
                        writer.append(np.pad(part, missing, constant_values=results[0]["pad_id"]))
        if (ids := blocks.ids) is not None:
            save_ids(job.path, ids)
        if isinstance(blocks, ICTBlocks):
            np.save(job.path / "block_data.npy", blocks.mapping)
        shutil.copytree(job.step_path("embedder"), job.path, dirs_exist_ok=True)
        if truncated := sum(result["truncated"] for result in results):
            warnings.warn(f"{truncated:,} of {len(blocks):,} texts were cut to the embedder's length.", stacklevel=2)
        return {"rows": len(blocks), "truncated": truncated, "embedder": self._embedder.record()}


def _cited(blocks: Any) -> Any:
    """Where the blocks come from, for the origin of their vectors."""
    if isinstance(blocks, ICTBlocks):
        return blocks.corpus.cited
    return f"{len(blocks):,} texts" if isinstance(blocks, TextBlocks) else store.cite(blocks.path)


class StageBuilder(IndexBuilder):
    """For the embed stage of a Retro folder. A stage that must run again has been given a new folder."""

    _always_reruns = False


@dataclass(frozen=True)
class _Work:
    """The input of each worker. ``sides`` holds the blocks, and for a dump those that give the queries."""

    job: store.Build
    embedder: Embedder
    sides: dict[str, Blocks]
    shard_rows: int
    batch_size: int
    dtype: str
    stored: StoredVectors | None

    def start(self, device: str) -> Any:
        job, blocks, size = self.job, self.sides["block"], self.shard_rows
        loaded = cache(partial(self.embedder.on, device))  # If all vectors are stored, the model is never loaded.
        first = self.stored(np.arange(1))[0] if self.stored else loaded().embed_blocks(blocks, np.arange(1), 1)
        row_bytes = first.shape[1] * np.dtype(self.dtype).itemsize
        if len(self.sides) > 1:
            tokens = loaded().block_tokens(blocks, np.arange(min(len(blocks), 64)))
            row_bytes = 2 * (row_bytes + 4 * max(map(len, tokens)))
        done = sum(job.is_done(launch.shard_name(index)) for index in range(math.ceil(len(blocks) / size))) * size
        # Everything lies on disk twice while the shards are merged.
        store.require_space(job.root, (2 * len(blocks) - done) * row_bytes, "Embedding")
        return partial(self._write_shard, loaded)

    def _embed(self, loaded: Callable[[], Embedder], side: str, rows: np.ndarray) -> tuple[np.ndarray, int]:
        """The vectors, and how many texts were cut."""
        blocks = self.sides[side]
        vectors, known = self.stored(rows) if self.stored else (np.empty(0), np.zeros(len(rows), bool))
        recount = self.stored is not None and self.stored.truncated and known.any()
        if known.all() and not recount:
            return vectors, 0
        with TOKENIZING:
            (embedder := copy.copy(loaded())).truncated = 0  # Each shard counts on a copy of its own.
            if recount:
                embedder.block_tokens(blocks, rows[known])
        if not known.any():
            vectors = embedder.embed_blocks(blocks, rows, self.batch_size, side == "query")
        elif not known.all():
            vectors[~known] = embedder.embed_blocks(blocks, rows[~known], self.batch_size)
        return vectors, embedder.truncated

    def _write_shard(self, loaded: Callable[[], Embedder], index: int, folder: Path) -> dict[str, Any]:
        start = index * self.shard_rows
        rows = np.arange(start, min(start + self.shard_rows, len(self.sides["block"])))
        np.save(folder / "rows.npy", rows)
        result: dict[str, Any] = {}
        for side, blocks in self.sides.items():
            (vectors, truncated), queries = self._embed(loaded, side, rows), side == "query"
            with np.errstate(over="ignore"):
                vectors = vectors.astype(self.dtype)
            if not (finite := np.isfinite(vectors).all(1)).all():
                remedy = "use dtype='float32'" if self.dtype == "float16" else "check the model, or use device='cpu'"
                raise InvalidValue(f"The vector of row {rows[~finite][0]:,} is not finite in {self.dtype}; {remedy}.")
            np.save(folder / f"{side}_logits.npy", vectors)
            if not queries:
                result |= {"dim": vectors.shape[1], "truncated": truncated}
                result["checksum"] = store.fingerprint(vectors)
            if len(self.sides) > 1:
                with TOKENIZING:
                    result["pad_id"] = loaded().pad_id
                    tokens, lengths = pad_rows(loaded().block_tokens(blocks, rows, queries), result["pad_id"])
                np.save(folder / f"{side}_tokens.npy", tokens.astype(np.int32))
                np.save(folder / f"{side}_lengths.npy", lengths)
        return result
