"""``LSHIndex``: searching, tuning and looking inside a folder of hashed vectors."""

from __future__ import annotations

import errno
import math
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench import launch, store
from workbench.errors import Conflict, InvalidValue, WorkbenchError, check_bool, check_float, check_id, check_int
from workbench.retrieval.blocks import Blocks, row_ranges, sample_rows
from workbench.retrieval.embedders import Embedder
from workbench.retrieval.embeddings import Embeddings
from workbench.retrieval.ids import are_strings, as_strings
from workbench.retrieval.indexes.base import Filter, Found, Queries, Search
from workbench.retrieval.indexes.buckets import Setting
from workbench.retrieval.indexes.exact import exact_search
from workbench.retrieval.indexes.hashing import HashSettings
from workbench.retrieval.indexes.lsh_additions import Segments
from workbench.retrieval.indexes.lsh_folder import Vectors, build_folder, parts_of
from workbench.retrieval.indexes.ranking import Rescored
from workbench.retrieval.indexes.tuning import QUERIES, RecallTest
from workbench.retrieval.vectors import as_vectors, check_finite

if TYPE_CHECKING:
    import pandas as pd

    from workbench.views.bucket_explorer import BucketExplorer

_TUNED = "tuned.json"
_UNTUNED_SHARE, _LEAST_ROWS = 0.02, 512  # Before tuning, a search reads this share of the rows, or this many a table.


class LSHIndex:
    """Locality-sensitive hashing (LSH): each vector x goes into the bucket ``argmax [xR, -xR]`` of each table.

    Get one from ``LSHIndex.build`` or ``LSHIndex.open``. It has ``tables`` tables of ``buckets`` buckets. ``matrix``
    holds R as (table, dimension, buckets / 2), and ``center`` is subtracted from a vector before it is hashed.
    """

    def __init__(self, path: store.StrPath) -> None:
        self._load(path)

    def _load(self, path: store.StrPath) -> None:
        self._segments = Segments(path)
        self._folder, self._tables = self._segments.folder, self._segments.tables
        self.path, self.stored_vectors = self._folder.path, self._segments.vectors
        self.matrix, self.center = self._tables.hasher.matrix, self._tables.hasher.center
        self.tables, self.buckets = len(self.matrix), self._tables.hasher.buckets
        inherited = self._folder.summary.get("setting")  # The tuning from before the last addition.
        self.setting: Setting | None = Setting(**inherited) if inherited else None
        with suppress(WorkbenchError, KeyError, TypeError):  # A tuning made since then replaces it.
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
        """Hash vectors into a folder, which keeps the vectors too.

        Args:
            vectors: An array of shape (row, dimension), ``Embeddings``, or their folder.
            out: The folder to write. An interrupted build resumes there.
            buckets: The buckets in each table, an even number. The default is 2,048.
            tables: The number of independent hashes, one by default. More tables reach a recall with less scanning.
            seed: The seed for drawing R.
            matrix: Your own R, of shape (dimension, buckets / 2), or one such matrix for each table.
            center: Subtract the vectors' mean before hashing. By default that is done unless ``matrix`` is given.
            fit: Draw R's columns near randomly chosen vectors, which gives a higher recall for the same work.
                Without it, R depends on the seed alone.
            workers: The number of processes that hash.
            nodes: Share the work with other machines that make the same call on a shared folder.
            overwrite: Replace an index in ``out`` that has other vectors or settings.
        """
        source = Vectors(vectors)
        settings = HashSettings(source.array.shape[1], buckets, tables, seed, matrix, center, fit)
        workers, overwrite = check_int("workers", workers), check_bool("overwrite", overwrite)
        build_folder(source, out, settings, workers, overwrite, assist=bool(nodes and nodes.rank))
        return cls(out)

    @classmethod
    def open(cls, path: store.StrPath, embeddings: Any = None) -> LSHIndex:
        """Open the index in the folder ``path``. If you give ``embeddings``, it must have been built from them."""
        index = cls(path)
        if embeddings is not None:
            index.check_source(embeddings)
        return index

    def check_source(self, vectors: Any) -> None:
        """Refuse ``vectors`` unless they are all of the rows, the first vectors, or one addition."""
        given, parts = Vectors(vectors), parts_of(self._folder)

        def equal(rows: range) -> bool:
            if given.array.shape != (len(rows), self.stored_vectors.shape[1]):
                return False
            ids = given.ids if self._segments.has_ids else None
            if ids is not None and not np.array_equal(as_strings(ids), as_strings(self.ids[rows.start : rows.stop])):
                return False
            pieces = row_ranges(len(rows))
            return all(np.array_equal(given.array[part], self.stored_vectors[rows.start + part]) for part in pieces)

        if given.fingerprint not in parts and not any(map(equal, (range(len(self)), *parts.values()))):
            name = given.embeddings.path if given.embeddings else "this array"
            raise InvalidValue(
                f"The index in {self.path} was built from other embeddings, of shape {self.stored_vectors.shape}, than "
                f"{name}, of shape {given.array.shape}; build one from these, or open the embeddings that it holds."
            )

    def aligned(self, blocks: Blocks, embeddings: Embeddings | None) -> Blocks:
        """The blocks in row order. After an ``add``, no ``Embeddings`` cover all rows, so only the count is checked."""
        grown = len(parts_of(self._folder)) > 1
        if len(blocks) != len(self):
            remedy = "give the first blocks and then those of each add()" if grown else "give one for each"
            raise InvalidValue(f"There are {len(blocks):,} blocks for {len(self):,} rows; {remedy}.")
        return blocks if grown or embeddings is None else embeddings.aligned(blocks)

    def check_embedder(self, embedder: Embedder) -> None:
        if self._folder.summary["space"] not in (None, embedder.fingerprint):
            raise InvalidValue(
                f"The vectors in {self.path} come from another embedder than this {embedder.name}; pass the "
                "Embeddings that it was built from."
            )

    def add(self, vectors: Any) -> np.ndarray:
        """Add ``vectors``, in any form that ``build`` takes, and return their rows. Repeating a call adds nothing."""
        self._load(self.path)
        rows = self._segments.add(vectors, self.setting)
        self._load(self.path)
        return np.array(rows)

    def __len__(self) -> int:
        return len(self.stored_vectors)

    @property
    def vectors(self) -> np.ndarray:
        """(row, dimension). This is a memory map, but after an ``add`` it is a copy in memory."""
        return self._segments.array

    @property
    def ids(self) -> np.ndarray:
        """The id of each row: that of its block, or else the row itself."""
        return self._segments.ids

    @property
    def occupancy(self) -> np.ndarray:
        """(table, bucket): how many rows each bucket holds."""
        return self._tables.occupancy

    def bucket(self, bucket: int, table: int = 0) -> np.ndarray:
        """The rows in this ``bucket`` of this ``table``, in ascending order."""
        table, bucket = check_id("table", table, self.tables), check_id("bucket", bucket, self.buckets)
        return self._tables.bucket(table, bucket)

    def _checked(self, name: str, vectors: Any) -> np.ndarray:
        given = vectors.vectors if isinstance(vectors, Embeddings) else vectors
        return check_finite(name, as_vectors(name, given, self.stored_vectors.shape[1]))

    def width(self, probes: int | None = None, tables: int | None = None) -> tuple[int, int]:
        """The tables and probes that a search uses. The tuned setting applies only if neither is given."""
        if probes is None and tables is None and self.setting is not None:
            return self.setting.tables, self.setting.probes
        tables = self.tables if tables is None else check_int("tables", tables)
        if tables > self.tables:
            raise InvalidValue(f"tables={tables}, and the index has {self.tables}; give fewer, or build it with more.")
        if probes is None:
            rows = max(_UNTUNED_SHARE * len(self), _LEAST_ROWS * tables)
            probes = math.ceil(self.buckets * rows / len(self) / tables)
        return tables, min(check_int("probes", probes), self.buckets)

    def hash(self, vectors: Any) -> np.ndarray:
        """(row, table): the bucket of each of ``vectors``, which are not added."""
        return self._tables.hasher.hash(self._checked("vectors", vectors))

    def probe(self, queries: Any, probes: int | None = None, *, tables: int | None = None) -> np.ndarray:
        """(query, table, probe): the buckets that ``search`` reads for these ``queries``, ``probes`` and ``tables``."""
        return self._tables.hasher.probe(self._checked("queries", queries), *self.width(probes, tables))

    def search(self, queries: Any, k: int = 10, probes: int | None = None, *, tables: int | None = None) -> Found:
        """Scores and rows, (query, k), best first. Scores are exact inner products, and a missing row is -1.

        Args:
            queries: One vector, an array of them, or ``Embeddings``.
            k: The number of rows to return for each query.
            probes: The buckets to read in each table (multi-probe).
            tables: Use only this many of the tables. If you give neither, both are what ``tune`` chose.
        """
        return self._tables.search(self._checked("queries", queries), check_int("k", k), *self.width(probes, tables))

    def as_search(self) -> Search:
        """This index with its default setting, in the form that ``Retriever`` uses."""

        def propose(queries: Queries, k: int, only: Filter) -> Found:
            tables, probes = self.width()
            return self._tables.best(tables, queries, k, only, probes)

        return Rescored(propose, self.stored_vectors)

    def scanned(self, queries: Any, probes: int | None = None, *, tables: int | None = None) -> float:
        """The mean share of distinct rows that ``search`` scores for these ``queries``, ``probes`` and ``tables``."""
        if not len(checked := self._checked("queries", queries)):
            raise InvalidValue("queries has no rows; give at least one vector.")
        return self._tables.work(checked, *self.width(probes, tables))[0] / len(self)

    def tune(self, recall: float = 0.9, k: int = 10, queries: Any = None, *, seed: int = 0) -> Setting:
        """Choose the cheapest tables and probes that reach a recall, and store them as the default of ``search``.

        Args:
            recall: The share of each query's true neighbors to find.
            k: The number of neighbors for which recall is measured.
            queries: Vectors or ``Embeddings`` like those that you will search for. The default is the index's own.
            seed: The seed for sampling at most 1,000 of the queries.
        """
        recall, seed = check_float("recall", recall, 0, 1), check_int("seed", seed, 0)
        k = min(check_int("k", k), len(self))
        if queries is None:
            test = RecallTest.of_own_rows(self.stored_vectors, None, seed, k)
        else:
            given = self._checked("queries", queries)
            test = RecallTest(self.stored_vectors, given[sample_rows(len(given), QUERIES, seed)], k, Filter())
            if not test.queries.any():
                raise InvalidValue("queries holds only zero vectors, which have no nearest rows; give others.")
        setting = self._tables.tune(test, recall)
        if store.open_folder(self.path).fingerprint != self._folder.fingerprint:
            raise Conflict(f"{self.path} was rebuilt or added to after it was opened; open it again, and tune that.")
        self.setting = setting
        with store.naming_a_full_disk(self.path):
            try:
                store.unseal(self.path)
                store.write_json(self.path / _TUNED, {self._folder.fingerprint: asdict(setting)})
                store.seal(self.path, _TUNED)
            except OSError as error:  # On a read-only disk the setting lasts as long as this object.
                if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
                    raise
        return setting

    def explain(self, query: Any, k: int = 10, probes: int | None = None, *, tables: int | None = None) -> pd.DataFrame:
        """The ``k`` true neighbors of one ``query`` vector, with their ``row``, ``score`` and ``probes_needed``.

        The column ``found`` says whether ``search`` finds the neighbor with these ``probes`` and ``tables``.
        """
        import pandas as pd

        if len(vector := self._checked("query", query)) != 1:
            raise InvalidValue(f"query has {len(vector)} rows; give one vector.")
        tables, probes = self.width(probes, tables)
        scores, rows = exact_search(self.stored_vectors, vector, min(check_int("k", k), len(self)))
        needed = self._tables.probes_needed(vector, rows)[0, :, tables - 1]
        return pd.DataFrame({"row": rows[0], "score": scores[0], "found": needed <= probes, "probes_needed": needed})

    def export(self, out: store.StrPath, *, overwrite: bool = False) -> Path:
        """Write ``buckets.parquet`` (table, bucket, row, id), ``matrix.npy`` and ``center.npy`` to the folder ``out``.

        ``overwrite`` replaces the export of another index.
        """
        import pyarrow as pa
        import pyarrow.parquet as pq

        plan = store.Plan("lsh-buckets", 1, {}, {"the index": self._folder.fingerprint})
        with store.build(out, plan, overwrite=overwrite) as job:
            if job.needed:
                self._tables.hasher.save(job.path)
                id_type = pa.string() if are_strings(self.ids) else pa.int64()
                schema = pa.schema(dict.fromkeys(("table", "bucket", "row"), pa.int64()) | {"id": id_type})
                with pq.ParquetWriter(job.path / "buckets.parquet", schema) as writer:
                    for table, sizes in enumerate(self.occupancy):
                        rows = np.concatenate([self.bucket(bucket, table) for bucket in range(self.buckets)])
                        buckets = np.repeat(np.arange(self.buckets), sizes)
                        writer.write_table(pa.table([np.full(len(rows), table), buckets, rows, self.ids[rows]], schema))
                job.finish()
        return job.root

    def browse(self, blocks: Any = None, embedder: Any = None, query: str = "") -> BucketExplorer:
        """A widget for exploring the buckets, which starts at ``query``. ``blocks`` gives the text of the rows.

        To type queries, pass the blocks' ``Embeddings`` or their embedder as ``embedder``.
        """
        from workbench.views.bucket_explorer import BucketExplorer

        return BucketExplorer(self, blocks, embedder, query)

    def __repr__(self) -> str:
        rows, dim = self.stored_vectors.shape
        return f"LSHIndex(rows={rows:_}, dim={dim}, buckets={self.buckets:_}, tables={self.tables})"
