"""Locality-sensitive hashing, in a folder of its own."""

from __future__ import annotations

import itertools
import os
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench import launch, store
from workbench.errors import Conflict, InvalidValue, WorkbenchError, check_bool, check_float, check_id, check_int
from workbench.retrieval.blocks import Blocks, find_repeat, row_ranges
from workbench.retrieval.embedders import Embedder
from workbench.retrieval.embeddings import Embeddings, link_or_copy
from workbench.retrieval.indexes.base import Found
from workbench.retrieval.indexes.buckets import Setting, Tables, write_tables
from workbench.retrieval.indexes.exact import exact_search
from workbench.retrieval.indexes.hashing import (
    CrossPolytope,
    as_vectors,
    check_finite,
    fitted_matrix,
    mean_of,
    random_matrix,
)

if TYPE_CHECKING:
    import pandas as pd

    from workbench.views.bucket_explorer import BucketExplorer

KIND, VERSION = "lsh", 1
_SOURCE, _ADDITION = "the set of vectors", "addition "
_TUNED = "tuned.json"
_SHARD_ROWS = 1 << 16
_UNTUNED_SHARE, _LEAST_ROWS = 0.02, 512


class _Vectors:
    """What is indexed or added: an array, or ``Embeddings`` or their folder."""

    def __init__(self, given: Any, dim: int | None = None) -> None:
        given = Embeddings(given) if isinstance(given, str | os.PathLike) else given
        self.embeddings = given if isinstance(given, Embeddings) else None
        self.array = as_vectors("vectors", self.embeddings.vectors if self.embeddings else given, dim)
        if not len(self.array):
            raise InvalidValue("vectors has no rows; give at least one vector.")
        self.ids = self.embeddings._optional("ids") if self.embeddings else None

    @property
    def fingerprint(self) -> str:
        if self.embeddings:
            return self.embeddings.fingerprint
        return store.fingerprint([store.fingerprint(self.array[rows]) for rows in row_ranges(len(self.array))])

    @property
    def space(self) -> str | None:
        """Identifies the embedder, if it is known."""
        return self.embeddings._space if self.embeddings else None


def _given_matrix(matrix: Any, dim: int, buckets: int | None, tables: int | None) -> np.ndarray:
    array = np.asarray(matrix)
    array = array[None] if array.ndim == 2 else array
    if array.ndim != 3 or array.dtype.kind not in "fiu" or not array.size or not np.isfinite(array).all():
        raise InvalidValue(
            f"matrix is {array.dtype} of shape {np.shape(matrix)}; give finite numbers, as (dimension, buckets / 2) or "
            "(tables, dimension, buckets / 2)."
        )
    expected = (tables or len(array), dim, buckets // 2 if buckets else array.shape[2])
    if array.shape != expected:
        raise InvalidValue(
            f"matrix has shape {np.shape(matrix)}, but {expected[0]} table(s) of {2 * expected[2]} buckets over {dim} "
            f"dimensions need {expected if expected[0] > 1 else expected[1:]}; change it, or leave those settings out."
        )
    return array


def _hash_shard(hasher: CrossPolytope, vectors: np.ndarray, index: int, folder: Path) -> None:
    rows = np.arange(index * _SHARD_ROWS, min((index + 1) * _SHARD_ROWS, len(vectors)))
    np.save(folder / "hashes.npy", hasher.hash(check_finite("vectors", vectors[rows], rows)).T.astype(np.int32))


def _start_hashing(staged: Path, _device: str) -> Any:
    return partial(_hash_shard, CrossPolytope.load(staged), store.load_array(staged / "vectors.npy"))


def _write_vectors(file: Path, *parts: np.ndarray) -> None:
    with store.ArrayWriter(file, np.result_type(*parts), parts[0].shape[1:]) as writer:
        for part in parts:
            for rows in row_ranges(len(part)):
                writer.append(part[rows])


class LSHIndex:
    """Vectors in the buckets of ``argmax [xR, -xR]``. Get one from ``LSHIndex.build`` or ``LSHIndex.open``."""

    def __init__(self, path: store.StrPath) -> None:
        self._load(path)

    def _load(self, path: store.StrPath) -> None:
        self._folder = store.open_folder(path, KIND, VERSION)
        self.path = self._folder.path
        self.vectors: np.ndarray = self._folder.array("vectors")
        self._tables = Tables(self.path, self.vectors)
        self._ids = self._folder.array("ids") if "ids.npy" in self._folder.files else None
        self.setting: Setting | None = None
        with suppress(WorkbenchError, KeyError, TypeError):  # Without a tuning of these very tables, defaults apply.
            self.setting = Setting(**store.read_json(self.path / _TUNED)[self._folder.fingerprint])

    def __reduce__(self) -> tuple[Any, ...]:
        return LSHIndex, (self.path,)

    @classmethod
    def build(
        cls,
        vectors: Any,
        out: store.StrPath,
        buckets: int | None = None,
        tables: int | None = None,
        seed: int = 0,
        *,
        matrix: Any = None,
        center: bool | None = None,
        fit: bool = True,
        workers: int = 1,
        nodes: launch.Nodes | None = None,
        overwrite: bool = False,
    ) -> LSHIndex:
        """Hash an array or ``Embeddings`` into the folder ``out``, which keeps the vectors too.

        Args:
            buckets: In each table, an even number; by default 2,048.
            tables: Independent hashes; by default one. More of them find more among fewer rows.
            matrix: Your own R, (dimension, buckets / 2), or one for each table. By default it is drawn from ``seed``.
            center: Subtract the vectors' mean before hashing. By default that is done unless ``matrix`` is given.
            fit: Draw R's columns near randomly chosen vectors, which finds far more for the same work. Without it, R
                depends on the seed alone.
        """
        source, seed, workers = _Vectors(vectors), check_int("seed", seed, 0), check_int("workers", workers)
        (count, dim), tables = source.array.shape, None if tables is None else check_int("tables", tables)
        if buckets is not None and (buckets := check_int("buckets", buckets, 2)) % 2:
            raise InvalidValue(f"buckets={buckets} is odd, and each column of R gives two; choose {buckets + 1}.")
        inputs = {_SOURCE: source.fingerprint}
        if matrix is not None:
            matrix = _given_matrix(matrix, dim, buckets, tables)
            inputs["the matrix"], tables, buckets = store.fingerprint(matrix), len(matrix), 2 * matrix.shape[2]
        buckets, tables = buckets or 2048, tables or 1
        centred = matrix is None if center is None else check_bool("center", center)
        plan = store.Plan(
            KIND, VERSION, {"buckets": buckets, "tables": tables, "seed": seed, "center": centred}, inputs
        )
        plan.parameters["fit"] = fitted = check_bool("fit", fit) and matrix is None
        with suppress(WorkbenchError):  # Later additions do not make it another index.
            found = cls(out)
            begun = {name: value for name, value in found._folder.inputs.items() if not name.startswith(_ADDITION)}
            if not check_bool("overwrite", overwrite) and not plan.differences(replace(found._folder, inputs=begun)):
                return found

        def stage(folder: Path) -> None:
            copied = 0 if source.embeddings else source.array.nbytes
            store.require_space(folder, copied + 8 * count * tables, "Hashing")
            mean, columns = mean_of(source.array, seed), matrix
            if matrix is None:
                draw = partial(fitted_matrix, source.array, mean) if fitted else partial(random_matrix, dim)
                columns = draw(buckets, tables, seed)
            CrossPolytope(columns, mean if centred else np.zeros(dim, source.array.dtype)).save(folder)
            if source.embeddings:
                link_or_copy(source.embeddings.path / "vectors.npy", folder / "vectors.npy")
            else:
                _write_vectors(folder / "vectors.npy", source.array)

        with store.build(out, plan, overwrite=overwrite, assist=bool(nodes and nodes.rank)) as job:
            shards, staged = -(-count // _SHARD_ROWS), job.step_path("input")

            def hashes(table: int) -> np.ndarray:
                files = (job.step_path(launch.shard_name(index)) / "hashes.npy" for index in range(shards))
                return np.concatenate([np.array(store.load_array(file)[table]) for file in files])

            def merge() -> dict[str, Any]:
                write_tables(job.path, CrossPolytope.load(staged), count, hashes)
                link_or_copy(staged / "vectors.npy", job.path / "vectors.npy")
                if source.ids is not None:
                    np.save(job.path / "ids.npy", source.ids)
                return {"space": source.space, "edges": [count]}

            if job.needed:
                job.step("input", stage)
                launch.run_shards(job, shards, partial(_start_hashing, staged), workers=workers, description="Hashing")
                job.finish(merge)
        return cls(out)

    @classmethod
    def open(cls, path: store.StrPath, embeddings: Any = None) -> LSHIndex:
        """Open an index. Given ``embeddings``, one that was built from others is refused."""
        index = cls(path)
        if embeddings is not None:
            index._check_source(embeddings)
        return index

    def _parts(self) -> dict[str, range]:
        """The rows of the first vectors and of each addition, by their fingerprints."""
        edges = itertools.pairwise([0, *self._folder.summary["edges"]])
        digests = [value for name, value in self._folder.inputs.items() if name.startswith((_SOURCE, _ADDITION))]
        return {digest: range(*edge) for digest, edge in zip(digests, edges, strict=True)}

    def _check_source(self, vectors: Any) -> None:
        """Refuse vectors that are neither all of ours, nor those that we began with, nor one addition."""
        given, parts = _Vectors(vectors), self._parts()

        def equal(rows: range) -> bool:
            ours, ids = self.vectors[rows.start : rows.stop], self.ids[rows.start : rows.stop]
            renamed = given.ids is not None and self._ids is not None and not np.array_equal(given.ids, ids)
            if renamed or given.array.shape != ours.shape:
                return False
            return all(np.array_equal(given.array[part], ours[part]) for part in row_ranges(len(ours)))

        if given.fingerprint not in parts and not any(map(equal, (range(len(self)), *parts.values()))):
            name = given.embeddings.path if given.embeddings else "this array"
            raise InvalidValue(
                f"The index in {self.path} was built from other embeddings, of shape {self.vectors.shape}, than "
                f"{name}, of shape {given.array.shape}; build one from these, or open the embeddings that it holds."
            )

    def _aligned(self, blocks: Blocks, embeddings: Embeddings | None) -> Blocks:
        """A block for each row. Once vectors are added, no ``Embeddings`` can vouch for all of the text."""
        grown = len(self._parts()) > 1
        if len(blocks) != len(self):
            remedy = "give the first blocks and then those of each add()" if grown else "give one for each"
            raise InvalidValue(f"There are {len(blocks):,} blocks for {len(self):,} rows; {remedy}.")
        return blocks if grown or embeddings is None else embeddings._aligned(blocks)

    def _check_embedder(self, embedder: Embedder) -> None:
        if self._folder.summary["space"] not in (None, embedder.fingerprint):
            raise InvalidValue(
                f"The vectors in {self.path} come from another embedder than this {embedder.name}; pass the "
                "Embeddings that it was built from."
            )

    def add(self, vectors: Any) -> np.ndarray:
        """Hash more vectors under the stored matrix and centre, and return their rows. A repeat adds nothing."""
        self._load(self.path)
        new = _Vectors(vectors, self.vectors.shape[1])
        stored, digest = self._folder, new.fingerprint
        edges = stored.summary["edges"]
        if digest in (parts := self._parts()):
            return np.array(parts[digest])
        if None not in (new.space, stored.summary["space"]) and new.space != stored.summary["space"]:
            raise InvalidValue(
                f"These vectors come from another embedder than those in {self.path}; embed the new text with "
                "IndexBuilder(embeddings.embedder, ...)."
            )
        ids = None
        if new.ids is not None or self._ids is not None:
            more = self.ids.max() + 1 + np.arange(len(new.array)) if new.ids is None else new.ids
            if repeat := find_repeat(ids := np.concatenate([self.ids, more])):
                raise InvalidValue(f"The id {ids[repeat[0]]} is in {self.path} already; give new blocks new ids.")
        hasher, total = self._tables.hasher, len(self) + len(new.array)
        pieces = row_ranges(len(new.array))
        hashes = np.concatenate([hasher.hash(check_finite("vectors", new.array[rows], rows)) for rows in pieces])
        plan = store.Plan(KIND, VERSION, stored.parameters, stored.inputs | {f"{_ADDITION}{len(edges)}": digest})
        with store.build(self.path, plan, overwrite=True) as job:
            if job.needed:
                if store.open_folder(self.path).fingerprint != stored.fingerprint:
                    raise Conflict(f"Another process has just changed {self.path}; add the vectors again.")
                store.require_space(self.path, total * (self.vectors[0].nbytes + 4 * self.tables), "Adding vectors")
                _write_vectors(job.path / "vectors.npy", self.vectors, new.array)
                write_tables(job.path, hasher, total, lambda t: np.append(self._tables.hashes(t), hashes[:, t]))
                if ids is not None:
                    np.save(job.path / "ids.npy", ids)
                job.finish(lambda: stored.summary | {"edges": [*edges, total]})
        setting = self.setting
        self._load(self.path)
        if setting is not None:
            self._keep(setting)
        return np.arange(edges[-1], total)

    def __len__(self) -> int:
        return len(self.vectors)

    @property
    def buckets(self) -> int:
        return self._tables.hasher.buckets

    @property
    def tables(self) -> int:
        return len(self._tables.rows)

    @property
    def matrix(self) -> np.ndarray:
        """(table, dimension, buckets / 2)."""
        return self._tables.hasher.matrix

    @property
    def center(self) -> np.ndarray:
        """What is subtracted from a vector before it is hashed."""
        return self._tables.hasher.center

    @property
    def ids(self) -> np.ndarray:
        """The id of each row: that of its block, or else the row itself."""
        return np.arange(len(self)) if self._ids is None else self._ids

    @property
    def occupancy(self) -> np.ndarray:
        """(table, bucket): how many rows each bucket holds."""
        return np.diff(self._tables.offsets)

    def bucket(self, bucket: int, table: int = 0) -> np.ndarray:
        """The rows in one bucket, ascending."""
        table, bucket = check_id("table", table, self.tables), check_id("bucket", bucket, self.buckets)
        start, end = self._tables.offsets[table, bucket : bucket + 2]
        return np.asarray(self._tables.rows[table, start:end], np.int64)

    def _checked(self, name: str, vectors: Any) -> np.ndarray:
        given = vectors.vectors if isinstance(vectors, Embeddings) else vectors
        return check_finite(name, as_vectors(name, given, self.vectors.shape[1]))

    def _width(self, probes: int | None, tables: int | None) -> tuple[int, int]:
        """Tables and probes. The tuned setting applies only if neither is given."""
        if probes is None and tables is None and self.setting is not None:
            return self.setting.tables, self.setting.probes
        tables = self.tables if tables is None else check_int("tables", tables)
        if tables > self.tables:
            raise InvalidValue(f"tables={tables}, and the index has {self.tables}; give fewer, or build it with more.")
        if probes is None:
            return tables, self._tables.probes_for(max(_UNTUNED_SHARE * len(self), _LEAST_ROWS * tables), tables)
        return tables, min(check_int("probes", probes), self.buckets)

    def hash(self, vectors: Any) -> np.ndarray:
        """(row, table): each vector's bucket."""
        return self._tables.hasher.hash(self._checked("vectors", vectors))

    def probe(self, queries: Any, probes: int | None = None, *, tables: int | None = None) -> np.ndarray:
        """(query, table, probe): the buckets that ``search`` reads, the query's own first."""
        return self._tables.hasher.probe(self._checked("queries", queries), *self._width(probes, tables))

    def search(self, queries: Any, k: int = 10, probes: int | None = None, *, tables: int | None = None) -> Found:
        """Scores and rows, (query, k), best first. Scores are exact inner products; a missing row is -1.

        ``probes`` buckets are read in each of the first ``tables``. By default both are what ``tune`` chose.
        """
        return self._tables.search(self._checked("queries", queries), check_int("k", k), *self._width(probes, tables))

    def scanned(self, queries: Any, probes: int | None = None, *, tables: int | None = None) -> float:
        """The share of rows that ``search`` scores for the mean query, over all tables."""
        if not len(checked := self._checked("queries", queries)):
            raise InvalidValue("queries has no rows; give at least one vector.")
        return self._tables.work(checked, *self._width(probes, tables))[0] / len(self)

    def tune(self, recall: float = 0.9, k: int = 10, queries: Any = None, *, seed: int = 0) -> Setting:
        """Choose the cheapest tables and probes that reach this recall@k on a sample, and keep them as the default.

        The sample is of ``queries``, or else of the index's own rows.
        """
        sample = None if queries is None else self._checked("queries", queries)
        recall, k, seed = check_float("recall", recall, 0, 1), check_int("k", k), check_int("seed", seed, 0)
        return self._keep(self._tables.tune(recall, k, sample, seed))

    def _keep(self, setting: Setting) -> Setting:
        self.setting = setting
        with suppress(OSError):  # On a read-only disk it lasts as long as this object.
            store.write_json(self.path / _TUNED, {self._folder.fingerprint: asdict(setting)})
        return setting

    def explain(self, query: Any, k: int = 10, probes: int | None = None, *, tables: int | None = None) -> pd.DataFrame:
        """One query vector's true neighbours: ``row``, ``score``, whether ``found``, and the ``probes_needed``."""
        import pandas as pd

        if len(vector := self._checked("query", query)) != 1:
            raise InvalidValue(f"query has {len(vector)} rows; give one vector.")
        tables, probes = self._width(probes, tables)
        scores, rows = exact_search(self.vectors, vector, min(check_int("k", k), len(self)))
        needed = self._tables.probes_needed(vector, rows)[0, :, tables - 1]
        return pd.DataFrame({"row": rows[0], "score": scores[0], "found": needed <= probes, "probes_needed": needed})

    def export(self, out: store.StrPath, *, overwrite: bool = False) -> Path:
        """Write ``buckets.parquet``, with a row of ``table``, ``bucket``, ``row`` and ``id`` for each block in each
        table, beside ``matrix.npy`` and ``center.npy``."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        plan = store.Plan("lsh-buckets", VERSION, {}, {"the index": self._folder.fingerprint})
        with store.build(out, plan, overwrite=overwrite) as job:
            if job.needed:
                self._tables.hasher.save(job.path)
                schema = pa.schema(dict.fromkeys(("table", "bucket", "row", "id"), pa.int64()))
                with pq.ParquetWriter(job.path / "buckets.parquet", schema) as writer:
                    for table, rows in enumerate(self._tables.rows):
                        buckets = np.repeat(np.arange(self.buckets), np.diff(self._tables.offsets[table]))
                        writer.write_table(pa.table([np.full(len(rows), table), buckets, rows, self.ids[rows]], schema))
                job.finish()
        return job.root

    def browse(self, blocks: Any = None, embedder: Any = None, query: str = "") -> BucketExplorer:
        """A widget of the buckets. With the ``blocks`` it shows their text, and with their ``Embeddings`` (or their
        embedder) it takes queries."""
        from workbench.views.bucket_explorer import BucketExplorer

        return BucketExplorer(self, blocks, embedder, query)

    def __repr__(self) -> str:
        return (
            f"LSHIndex(rows={len(self):_}, dim={self.vectors.shape[1]}, buckets={self.buckets:_}, tables={self.tables})"
        )
