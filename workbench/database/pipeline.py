"""The one pipeline from documents to neighbors: chunk, embed, index and query. Each stage resumes where it stopped."""

import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from workbench import launch, store
from workbench.database.chunking import Chunking
from workbench.database.project import INDEX, NEIGHBORS, VERSION, Project, Searcher
from workbench.database.resources import Resources
from workbench.database.restriction import Restriction
from workbench.database.reuse import StoredNeighbors, StoredVectors
from workbench.retrieval import Embeddings
from workbench.retrieval.builder import StageBuilder
from workbench.retrieval.embedders import Embedder
from workbench.retrieval.indexes import Found, Index, Queries, build_into
from workbench.retrieval.indexes.ranking import best_first

_LEAST_SPARES = 12


@dataclass(frozen=True)
class Pipeline:
    """It builds the splits that ``chunking`` has text for. ``embedder`` is None if the index uses no vectors."""

    chunking: Chunking
    embedder: Embedder | None
    index: Index
    num_neighbors: int
    resources: Resources
    where: Restriction | None = None
    earlier_vectors: Project | None = None  # Stages whose vectors this embedder would give again.
    earlier_neighbors: Project | None = None  # The folder before an update, if both search exactly.

    @property
    def query_parameters(self) -> dict[str, Any]:
        return {"num_neighbors": self.num_neighbors} | ({"where": self.where.text} if self.where else {})

    def run(self, stage: str, project: Project) -> None:
        """Write one stage into the folders that ``project`` names for it."""
        if stage == "index":
            return self._index(project)
        for split in self.chunking.parts:
            if stage == "chunk":
                self.chunking.build(split, project.folder(stage, split), self.resources)
                if self.where:  # Its errors should not wait for the embedding.
                    self.where.compile(project.table("train"), project.table(split))
            elif stage == "embed":
                self._embed(project, split)
            else:
                self._query(project, split)

    def _embed(self, project: Project, split: str) -> None:
        embedder, resources = self.embedder, self.resources
        if split == "valid" and embedder is not None and embedder.type == "tfidf":
            embedder = Embeddings(project.folder("embed", "train")).embedder  # It is fitted on training text alone.
        options: dict[str, Any] = {**vars(resources), "seed": self.chunking.seed}
        builder = StageBuilder(embedder, table := project.table(split), project.folder("embed", split), **options)
        builder.stored = StoredVectors(self.earlier_vectors, table) if self.earlier_vectors else None
        builder.build_and_save_index()

    def _index(self, project: Project) -> None:
        parameters = {"index": self.index.name, "recall": self.index.recall, "seed": self.chunking.seed}
        plan = store.Plan(INDEX, VERSION, parameters, {"the chunks": project.table("train").fingerprint})
        with self.resources.build(project.folder("index"), plan) as job:
            if job.needed:
                build_into(job, self.index, project.database, self.chunking.seed, self.resources.workers)

    def _query(self, project: Project, split: str) -> None:
        """Spare neighbors are stored too, because reading a sample removes those from any of its own documents."""
        train, chunks = project.table("train"), project.table(split)
        stored = self.num_neighbors + max(_LEAST_SPARES, self.num_neighbors // 2)
        inputs = {"the database": train.fingerprint, "the chunks": chunks.fingerprint}
        plan = store.Plan(NEIGHBORS, VERSION, self.query_parameters | {"stored": stored}, inputs)
        with self.resources.build(project.folder("query", split), plan) as job:
            if not job.needed:
                return
            device, default_workers, step = self.index.schedule(len(train), len(chunks), self.resources.device)
            prefix = f"shard-of-{step}"  # Shards of another size, from an interrupted build, must not be joined.
            shards = [launch.shard_name(shard, prefix) for shard in range(-(-len(chunks) // step))]
            dtype = np.dtype(np.int32 if len(train) < 2**31 else np.int64)
            size, left = len(chunks) * stored * (4 + dtype.itemsize), sum(not job.is_done(name) for name in shards)
            store.require_space(job.root, int(size * (1 + left / len(shards))), "Finding neighbors")
            setup = partial(_shard_writer, self.index, project, self.earlier_neighbors, split, stored, dtype, step)
            workers = self.resources.workers or default_workers
            launch.resolve_device(device, workers)
            launch.run_shards(
                job, len(shards), setup, workers=workers, device=device, description="Finding neighbors", prefix=prefix
            )

            def merge() -> dict[str, Any]:
                for file, kind in (("ids.npy", dtype), ("scores.npy", np.float32)):
                    store.join_arrays((job.step_path(name) / file for name in shards), job.path / file, kind, (stored,))
                counts = np.sum([job.result(name) for name in shards], 0)
                self._warn_if_few(split, counts)
                return {"chunks_by_neighbors_found": counts}

            job.finish(merge)

    def _warn_if_few(self, split: str, counts: np.ndarray) -> None:
        """``counts[n]`` chunks found ``n`` neighbors."""
        if 2 * counts[0] > counts.sum():
            only = f", and only documents that where={self.where.text!r} allows" if self.where else ""
            warnings.warn(
                f"{counts[0]:,} of {counts.sum():,} {split} chunks have no neighbor. A chunk retrieves only from "
                f"other documents and other groups{only}; add text, or choose a group_field with more values.",
                stacklevel=2,
            )


def _shard_writer(
    index: Index, project: Project, earlier: Project | None, split: str, k: int, dtype: np.dtype, step: int, device: str
) -> Any:
    """Load the index in a worker, and return the function that finds the neighbors of one shard of ``step`` chunks."""
    chunks, vectors = project.table(split), project.vectors(split)
    everywhere = Searcher(index, project, device, chunks)
    stored = StoredNeighbors(earlier, project, split) if earlier else None
    has_new = stored is not None and stored.first_new < len(project.table("train"))
    among_new = Searcher(index, project, device, chunks, stored.first_new) if stored and has_new else None

    def find(search: Searcher, rows: np.ndarray) -> Found:
        texts = chunks.texts(rows) if index.uses_texts else None
        return search(Queries(np.asarray(vectors[rows], np.float32) if index.uses_vectors else None, texts), k, rows)

    def write(shard: int, folder: Path) -> list[int]:
        rows = np.arange(shard * step, min((shard + 1) * step, len(chunks)))
        todo = has_text = chunks.has_text(rows)
        scores, ids = np.full((len(rows), k), -np.inf, np.float32), np.full((len(rows), k), -1, dtype)
        if stored is not None:  # A chunk that has lost no neighbor can only gain some among the new chunks.
            (old_scores, old_ids), intact = stored(rows)
            intact, todo = has_text & intact, has_text & ~intact
            found = [(old_scores[intact], old_ids[intact]), *([find(among_new, rows[intact])] if among_new else [])]
            all_scores, all_ids = map(np.hstack, zip(*found, strict=True))
            scores[intact], ids[intact] = best_first(all_scores, all_ids, k)
        scores[todo], ids[todo] = find(everywhere, rows[todo])
        np.save(folder / "ids.npy", ids)
        np.save(folder / "scores.npy", scores)
        return np.bincount((ids[has_text] >= 0).sum(1), minlength=k + 1).tolist()

    return write
