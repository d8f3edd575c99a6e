"""Embedding every block once, across workers."""

from __future__ import annotations

import shutil
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from workbench import launch, store
from workbench.errors import Damaged, InvalidValue, check_choice, check_int
from workbench.retrieval.blocks import Blocks, as_blocks, sample_rows
from workbench.retrieval.embedders import Embedder, as_embedder
from workbench.retrieval.embeddings import KIND, VERSION, Embeddings

_FITTING_ROWS = 20_000


class IndexBuilder:
    """Embeds ``blocks`` into the folder ``out``, in resumable shards. The result does not depend on ``workers``.

    Args:
        embedder: ``"tfidf"`` (or ``"tfidf-64"`` for 64 dimensions), a hub name or folder of an encoder, or a function
            from a list of texts to an array.
        workers: Processes on this machine; by default one per GPU.
        dtype: ``"float16"`` halves the disk space.
        seed: Chooses the sample on which the built-in embedder is fitted.
    """

    def __init__(
        self,
        embedder: Any,
        blocks: Any,
        out: store.StrPath,
        workers: int | None = None,
        batch_size: int = 128,
        *,
        device: str = "auto",
        dtype: str = "float32",
        seed: int = 0,
        nodes: launch.Nodes | None = None,
        overwrite: bool = False,
    ) -> None:
        self._blocks = as_blocks(blocks)
        self._embedder = as_embedder(embedder).probing(self._blocks.texts(sample_rows(len(self._blocks), 4, 0)))
        self._out = store.as_path("out", out)
        self._workers = None if workers is None else check_int("workers", workers)
        self._batch_size = check_int("batch_size", batch_size)
        self._device = check_choice("device", device, ("auto", "cpu", "cuda"))
        self._dtype = check_choice("dtype", dtype, ("float32", "float16"))
        self._seed = check_int("seed", seed, 0)
        self._nodes = nodes or launch.Nodes()
        self._overwrite = overwrite

    def build_and_save_index(self) -> Embeddings:
        embedder, blocks = self._embedder, self._blocks
        plan = store.Plan(
            KIND,
            VERSION,
            {"embedder": Path(embedder.name).name, "dtype": self._dtype, "seed": self._seed},
            {"the embedder": embedder.fingerprint, "the text": blocks.fingerprint},
        )
        with store.build(self._out, plan, overwrite=self._overwrite, assist=self._nodes.rank > 0) as job:
            if job.needed:
                count = -(-len(blocks) // embedder.shard_rows)
                device, workers = self._placement(count)

                def sample() -> list[str]:
                    return blocks.texts(sample_rows(len(blocks), _FITTING_ROWS, self._seed))

                job.step("embedder", lambda folder: embedder.save(folder, sample, self._seed))
                setup = partial(_ShardWriter, job, embedder, blocks, self._batch_size, self._dtype)
                launch.run_shards(job, count, setup, workers=workers, device=device, description="Embedding")
                job.finish(partial(self._merge, job, count))
        return Embeddings(self._out)

    def _placement(self, shards: int) -> tuple[str, int]:
        if not self._embedder.runs_model:
            if self._device == "cuda":
                launch.resolve_device("cuda")
            repays_start = self._embedder.type == "tfidf" and shards > 8
            return "cpu", self._workers or (launch.usable_cores() if repays_start else 1)
        if launch.resolve_device(self._device, self._workers or 1) == "cpu":
            return "cpu", self._workers or 1
        import torch

        return "cuda", self._workers or torch.cuda.device_count()

    def _merge(self, job: store.Build, count: int) -> dict[str, Any]:
        results = [job.result(launch.shard_name(index)) for index in range(count)]
        if len(dims := {result["dim"] for result in results}) > 1:
            raise InvalidValue(f"The embedder gave vectors of {sorted(dims)} dimensions; it must keep to one.")
        with store.ArrayWriter(job.path / "vectors.npy", self._dtype, (*dims,)) as writer:
            for index, result in enumerate(results):
                vectors = store.load_array(job.step_path(launch.shard_name(index)) / "vectors.npy")
                expected = min(self._embedder.shard_rows, len(self._blocks) - writer.rows)
                if (result["start"], len(vectors)) != (writer.rows, expected):
                    shard = job.step_path(launch.shard_name(index))
                    raise Damaged(f"{shard} does not hold the rows from {writer.rows:,}; delete it, and run again.")
                writer.append(vectors)
        shutil.copytree(job.step_path("embedder"), job.path, dirs_exist_ok=True)
        if truncated := sum(result["truncated"] for result in results):
            warnings.warn(f"{truncated:,} of {writer.rows:,} texts were cut to the embedder's length.", stacklevel=2)
        return {"rows": writer.rows, "truncated": truncated, "embedder": self._embedder.record()}


class _ShardWriter:
    def __init__(
        self, job: store.Build, embedder: Embedder, blocks: Blocks, batch_size: int, dtype: str, device: str
    ) -> None:
        self._embedder = embedder.on(device, job.step_path("embedder"))
        self._blocks, self._batch_size, self._dtype = blocks, batch_size, dtype
        dim = self._embedder.embed(blocks.texts(np.arange(1))).shape[1]
        rows = embedder.shard_rows
        done = sum(job.is_done(launch.shard_name(index)) for index in range(-(-len(blocks) // rows))) * rows
        # The vectors lie on disk twice while the shards are merged.
        store.require_space(job.root, (2 * len(blocks) - done) * dim * np.dtype(dtype).itemsize, "Embedding")

    def __call__(self, index: int, folder: Path) -> dict[str, int]:
        embedder, start = self._embedder, index * self._embedder.shard_rows
        texts = self._blocks.texts(np.arange(start, min(start + embedder.shard_rows, len(self._blocks))))
        embedder.truncated = 0
        with np.errstate(over="ignore"):
            vectors = embedder.embed(texts, batch_size=self._batch_size).astype(self._dtype)
        if not np.isfinite(vectors).all():
            row = start + int(np.flatnonzero(~np.isfinite(vectors).all(1))[0])
            raise InvalidValue(f"The vector of row {row:,} is not finite in {self._dtype}; use dtype='float32'.")
        np.save(folder / "vectors.npy", vectors)
        return {"start": start, "dim": vectors.shape[1], "truncated": embedder.truncated}
