"""The cross-polytope hash: a vector's bucket is ``argmax [xR, -xR]``, under one matrix R for each table."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from workbench import store
from workbench.errors import InvalidValue, check_bool, check_int
from workbench.retrieval.blocks import sample_rows
from workbench.retrieval.vectors import check_finite, normalize

_VALUES_AT_ONCE = 1 << 20
_FEW_PROBES = 24  # Up to here, taking the maximum again and again is faster than a partition.
_CENTER_ROWS = 100_000
_RANDOM_SHARE, _NOISE_LEFT, _KMEANS_STEPS = 0.5, 0.6, 2
_ROWS_PER_COLUMN, _CROWDED, _BALANCING_TURNS = 8, 4, 3


def _random_matrix(dim: int, buckets: int, tables: int, seed: int) -> np.ndarray:
    """(table, dimension, buckets / 2). Its columns are random orthonormal bases, which spread better than Gaussians."""
    matrix = np.empty((tables, dim, buckets // 2), np.float32)
    for table in range(tables):  # Each table has its own seed, so it does not depend on the number of tables.
        rng = np.random.default_rng([seed, table])
        for start in range(0, buckets // 2, dim):
            basis, triangle = np.linalg.qr(rng.standard_normal((dim, min(dim, buckets // 2 - start))))
            matrix[table, :, start : start + dim] = basis * np.sign(np.diag(triangle))
    return matrix


def _hash(columns: np.ndarray, centered: np.ndarray) -> np.ndarray:
    return CrossPolytope(columns[None], np.zeros_like(centered[0])).hash(centered)[:, 0]


def _fit_columns(matrix: np.ndarray, vectors: np.ndarray, mean: np.ndarray, seed: int) -> None:
    """Fit a random matrix to the data, in place, so that the buckets lie where the vectors do.

    Each column becomes a centered vector (its anchor) plus noise. A random sign keeps the columns' mean at zero.
    A few rounds of balancing then give the least used columns new anchors, which are taken from the fullest buckets.
    Two steps of k-means move the columns to the middle of their buckets, which halves the rows that one table scans.
    """
    from scipy.sparse import csr_array

    half = matrix.shape[2]
    for table, columns in enumerate(matrix):
        rng = np.random.default_rng([seed, table, 1])
        rows = rng.permutation(sample_rows(len(vectors), 2 * _ROWS_PER_COLUMN * half, int(rng.integers(2**32))))
        sample = normalize((check_finite("vectors", vectors[rows], rows) - mean).astype(np.float32))
        noise, signs = _RANDOM_SHARE * columns.T, rng.choice(np.array([-1, 1], np.float32), (half, 1))
        anchors = np.arange(half) % len(sample)
        for turns_left in reversed(range(_BALANCING_TURNS + 1)):
            columns[:] = normalize(signs * sample[anchors] + noise).T
            if not turns_left:
                break
            owners = _hash(columns, sample[: _ROWS_PER_COLUMN * half]) % half
            counts = np.bincount(owners, minlength=half)
            crowded = rng.permutation(np.flatnonzero(counts[owners] > _CROWDED * _ROWS_PER_COLUMN))
            crowded = crowded[: len(crowded) // _ROWS_PER_COLUMN]
            anchors[np.argsort(counts, kind="stable")[: len(crowded)]] = crowded
        for _ in range(_KMEANS_STEPS):
            sides, owners = np.divmod(_hash(columns, sample), half)
            members = csr_array((1 - 2 * sides, (owners, np.arange(len(sample)))), (half, len(sample)))
            columns[:] = normalize(normalize(members @ sample + columns.T) + _NOISE_LEFT * noise).T


def _largest(values: np.ndarray, count: int) -> np.ndarray:
    """The columns of each row's ``count`` largest values, which are not negative and may be overwritten."""
    if count > _FEW_PROBES:
        return np.argpartition(values, -count, axis=1)[:, -count:]
    found, rows = np.empty((len(values), count), np.int64), np.arange(len(values))
    for column in found.T:
        column[:] = values.argmax(1)
        values[rows, column] = -1
    return found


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


class HashSettings:
    """The checked arguments of ``LSHIndex.build``, for vectors of dimension ``dim``. They go into its stored plan."""

    def __init__(
        self, dim: int, buckets: Any, tables: Any, seed: Any, matrix: Any = None, center: Any = None, fit: Any = True
    ) -> None:
        tables = None if tables is None else check_int("tables", tables)
        if buckets is not None and (buckets := check_int("buckets", buckets, 2)) % 2:
            raise InvalidValue(f"buckets={buckets} is odd, and each column of R gives two; choose {buckets + 1}.")
        if matrix is not None:
            matrix = _given_matrix(matrix, dim, buckets, tables)
            tables, buckets = len(matrix), 2 * matrix.shape[2]
        self.buckets, self.tables, self.seed = buckets or 2048, tables or 1, check_int("seed", seed, 0)
        self.center = matrix is None if center is None else check_bool("center", center)
        self.fit = check_bool("fit", fit) and matrix is None
        self.matrix = matrix

    def draw(self, vectors: np.ndarray) -> CrossPolytope:
        rows, matrix, dim = sample_rows(len(vectors), _CENTER_ROWS, self.seed), self.matrix, vectors.shape[1]
        mean = check_finite("vectors", vectors[rows], rows).mean(0, np.float64)
        mean = mean.astype(np.float64 if vectors.dtype == np.float64 else np.float32)
        if matrix is None:
            matrix = _random_matrix(dim, self.buckets, self.tables, self.seed)
        if self.fit:
            _fit_columns(matrix, vectors, mean, self.seed)
        return CrossPolytope(matrix, mean if self.center else np.zeros(dim, vectors.dtype))


@dataclass(frozen=True)
class CrossPolytope:
    matrix: np.ndarray  # (table, dimension, buckets / 2)
    center: np.ndarray  # (dimension,), which is zero if the data is not centered

    def save(self, folder: Path) -> None:
        np.save(folder / "matrix.npy", self.matrix)
        np.save(folder / "center.npy", self.center)

    @classmethod
    def load(cls, folder: Path) -> CrossPolytope:
        return cls(*(np.asarray(store.load_array(folder / f"{name}.npy")) for name in ("matrix", "center")))

    @property
    def buckets(self) -> int:
        return 2 * int(self.matrix.shape[2])

    def _projections(self, vectors: np.ndarray, tables: int) -> Iterator[tuple[slice, int, np.ndarray]]:
        step = max(1, _VALUES_AT_ONCE // self.matrix.shape[2])
        for start in range(0, len(vectors), step):
            part = slice(start, start + step)
            centered = vectors[part] - self.center
            for table in range(tables):
                yield part, table, centered @ self.matrix[table]

    def hash(self, vectors: np.ndarray, tables: int | None = None) -> np.ndarray:
        """(row, table): the bucket of each vector."""
        found = np.empty((len(vectors), tables or len(self.matrix)), np.int64)
        for part, table, values in self._projections(vectors, found.shape[1]):
            rows, high, low = np.arange(len(values)), values.argmax(1), values.argmin(1)
            found[part, table] = np.where(values[rows, high] >= -values[rows, low], high, low + values.shape[1])
        return found

    def probe(self, vectors: np.ndarray, tables: int, probes: int) -> np.ndarray:
        """(row, table, probe): multi-probe order, by descending ``[xR, -xR]``. A vector's own bucket is first."""
        if probes == 1:
            return self.hash(vectors, tables)[..., None]
        found = np.empty((len(vectors), tables, probes), np.int64)
        for part, table, values in self._projections(vectors, tables):
            half = values.shape[1]
            if probes < half // 4:  # With few probes, it is faster to sort only the largest magnitudes.
                axes = _largest(np.abs(values), probes)
                chosen = np.take_along_axis(values, axes, 1)
                buckets, costs = axes + half * (chosen < 0), -np.abs(chosen)
                best = np.take_along_axis(buckets, np.lexsort((buckets, costs), axis=1), 1)
                flat = costs.min(1) == 0  # For a vector at the center, all buckets tie.
                best[flat] = np.arange(probes)
            else:
                best = np.argsort(np.hstack([-values, values]), axis=1, kind="stable")[:, :probes]
            found[part, table] = best
        return found

    def probes_needed(self, queries: np.ndarray, buckets: np.ndarray) -> np.ndarray:
        """For ``buckets`` of shape (query, target, table): how many probes of that table reach that bucket."""
        needed = np.empty(buckets.shape, np.int64)
        for part, table, values in self._projections(queries, buckets.shape[2]):
            both = np.hstack([values, -values])
            for target in range(buckets.shape[1]):
                bucket = buckets[part, target, table, None]
                value = np.take_along_axis(both, bucket, 1)
                before = (both > value) | ((both == value) & (np.arange(both.shape[1]) < bucket))
                needed[part, target, table] = before.sum(1) + 1
        return needed
