"""A thin wrapper around one faiss index. This is the only place where the workbench creates one."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import faiss
import numpy as np
from faiss.contrib.inspect_tools import get_invlist

from workbench import launch
from workbench.errors import Damaged, InvalidValue
from workbench.retrieval.blocks import row_ranges, sample_rows
from workbench.retrieval.indexes import inverted
from workbench.retrieval.indexes.base import Found

_FILE, _LISTS = "index.faiss", "index.lists"
_ROWS_AT_ONCE = 1 << 16
_OPQ_CENTROIDS = 256  # An OPQ rotation trains a product quantizer of its own, with codes of 8 bits.


@dataclass(frozen=True)
class Structure:
    lists: int  # The number of inverted lists (IVF), or 0.
    centroids: int  # The size of the largest clustering. Training needs at least as many vectors.
    graph: bool  # Whether an HNSW graph finds the rows, or the lists.
    takes_ids: bool  # Whether it is a plain IVF index, to which rows can be added in any order.
    merges: bool  # Whether shards of it can be merged on disk.


def _layers(index: Any) -> Iterator[Any]:
    """The index and every index inside it. The inner ones are valid only while ``index`` is alive."""
    yield index
    holders = {
        "index": (faiss.IndexPreTransform, faiss.IndexIDMap, faiss.IndexRowwiseMinMaxBase),
        "base_index": faiss.IndexRefine,
        "refine_index": faiss.IndexRefine,
        "quantizer": faiss.IndexIVF,
        "storage": (faiss.IndexHNSW, faiss.IndexNSG, faiss.IndexNNDescent),
    }
    for attribute, classes in holders.items():
        if isinstance(index, classes):
            yield from _layers(faiss.downcast_index(getattr(index, attribute)))


def _create(factory: str, dim: int, *, by_distance: bool) -> Any:
    """An empty index. faiss raises a RuntimeError for a bad string, and ``IndexLSH`` has no inner product."""
    index = faiss.index_factory(dim, factory, faiss.METRIC_L2)
    if not by_distance and not any(isinstance(layer, faiss.IndexLSH) for layer in _layers(index)):
        index = faiss.index_factory(dim, factory, faiss.METRIC_INNER_PRODUCT)
    # faiss prints a warning for every small training set. We measure the recall instead, so the warning is turned off.
    lists = [layer for layer in _layers(index) if isinstance(layer, faiss.IndexIVF)]
    for clustering in (*lists, *_product_quantizers(index)):
        clustering.cp.min_points_per_centroid = 1
    return index


def _rotations(index: Any) -> list[Any]:
    steps = map(faiss.downcast_VectorTransform, inverted.split_transforms(index)[0])
    return [step for step in steps if isinstance(step, faiss.OPQMatrix)]


def _train(index: Any, sample: np.ndarray) -> None:
    """A rotation is lent the quantizer that it would make for itself, so that this one does not warn either."""
    lent = [(rotation, faiss.ProductQuantizer(rotation.d_out, rotation.M, 8)) for rotation in _rotations(index)]
    for rotation, quantizer in lent:
        quantizer.cp.min_points_per_centroid, rotation.pq = 1, quantizer
        quantizer.this.own(True)  # Assigning it gave up Python's ownership, and the rotation does not free it.
    index.train(sample)
    for rotation, _ in lent:
        rotation.pq = None


def _product_quantizers(index: Any) -> list[Any]:
    flat = faiss.IndexPQ, faiss.IndexPQFastScan, faiss.MultiIndexQuantizer
    two_level = faiss.IndexIVFPQ, faiss.IndexIVFPQFastScan, faiss.Index2Layer
    return [layer.pq for layer in _layers(index) if isinstance(layer, flat + two_level)]


def _structure(index: Any) -> Structure:
    layers, ivf = list(_layers(index)), faiss.try_extract_index_ivf(index)
    core = inverted.split_transforms(index)[1]
    centroids = [quantizer.ksub for quantizer in _product_quantizers(index)]
    if ivf is not None and not any(isinstance(layer, faiss.MultiIndexQuantizer) for layer in layers):
        centroids.append(ivf.nlist)
    if _rotations(index):
        centroids.append(_OPQ_CENTROIDS)
    takes_ids = isinstance(core, faiss.IndexIVF) and not isinstance(core, faiss.IndexIVFPQR)
    return Structure(
        lists=0 if ivf is None else ivf.nlist,
        centroids=max(centroids, default=0),
        graph=any(isinstance(layer, faiss.IndexHNSW) for layer in layers),
        takes_ids=takes_ids,
        merges=takes_ids and not isinstance(core, faiss.IndexIVFFastScan),
    )


def structure_of(factory: str, dim: int) -> Structure:
    return _structure(_create(factory, dim, by_distance=True))


def check_rows(factory: str, rows: int, dim: int) -> None:
    if rows < (least := structure_of(factory, dim).centroids):
        raise InvalidValue(
            f"index={factory!r} needs at least {least:,} vectors to train on, and there are {rows:,}; use fewer "
            "clusters or codes, or index='auto'."
        )


@contextmanager
def explaining_errors(factory: str) -> Iterator[None]:
    """Turn an error that faiss raises while it builds this index into one that gives the remedy."""
    try:
        yield
    except RuntimeError as error:
        reason = re.split(r":\d+: ", str(error))[-1].strip()
        raise InvalidValue(
            f"index={factory!r} cannot be built ({reason}); give a faiss factory string that suits the vectors, such "
            "as 'IVF256,Flat'."
        ) from None


class Faiss:
    """A faiss index with its ``Structure``."""

    def __init__(self, index: Any) -> None:
        self.index, self.structure = index, _structure(index)

    @classmethod
    def train(cls, factory: str, vectors: np.ndarray, seed: int, by_distance: bool = False) -> Self:
        """An empty index that is ready to take these vectors, and to rank them by inner product or by distance."""
        rows, dim = vectors.shape
        with explaining_errors(factory):
            check_rows(factory, rows, dim)
            empty = cls(_create(factory, dim, by_distance=True))
            if empty.index.is_trained:
                return cls(_create(factory, dim, by_distance=by_distance))
            size = max(20_000, 48 * empty.structure.centroids)
            sample = np.asarray(vectors[sample_rows(rows, size, seed)], np.float32)
            # Distance and inner product rank unit vectors alike, but compressed codes rank them better by distance.
            norms = np.linalg.norm(sample, axis=1)
            unit = bool(((norms == 0) | (np.abs(norms - 1) < 1e-3)).all())
            index = _create(factory, dim, by_distance=by_distance or (unit and empty.structure.takes_ids))
            _train(index, sample)
        return cls(index)

    @property
    def row_bytes(self) -> int:
        try:
            return int(self.index.sa_code_size()) + 8
        except RuntimeError:  # A graph index has no codes. It stores whole vectors and their links.
            return 4 * int(self.index.d) + 256

    def fill(self, vectors: np.ndarray, shard: range | None = None) -> None:
        """Add all of ``vectors``, or only the rows of one shard, which needs an index that takes ids."""
        todo = shard or range(len(vectors))
        with launch.progress(len(todo), "Indexing", "row", quiet=shard is not None) as bar:
            for offsets in row_ranges(len(todo), _ROWS_AT_ONCE):
                rows = todo.start + offsets
                block = np.asarray(vectors[rows], np.float32)
                if self.structure.takes_ids:
                    kept = block.any(1)  # Under L2, a zero vector would beat every unit vector that scores under 0.5.
                    self.index.add_with_ids(block[kept], rows[kept])
                else:
                    self.index.add(block)
                bar.update(len(rows))

    def set_effort(self, effort: int, count: int) -> None:
        """Set ``nprobe`` for an IVF index, and ``efSearch`` for an HNSW graph, to find ``count`` candidates."""
        lists = self.structure.lists
        settings = {"nprobe": min(effort, lists)} if lists else {}
        if self.structure.graph:
            settings |= {"quantizer_efSearch": max(32, 4 * effort)} if lists else {"efSearch": 2 * count + 4 * effort}
        for name, value in settings.items():
            faiss.ParameterSpace().set_index_parameter(self.index, name, value)

    def search(self, queries: np.ndarray, count: int, effort: int) -> Found:
        """The best ``count`` candidates. Their scores are approximate, and may be distances."""
        self.set_effort(effort, count)
        return self.index.search(queries, count)

    def write(self, folder: Path) -> None:
        with (folder / _FILE).open("wb") as file:  # Python does the writing, so that a full disk raises an OSError.
            faiss.write_index(self.index, faiss.PyCallbackIOWriter(file.write))

    def write_merged(self, shards: list[Path], folder: Path) -> None:
        """Join filled copies of this empty index. Their lists go into a file of their own, which is memory-mapped."""
        parts, ivf = [Faiss.read(shard, mapped=True) for shard in shards], faiss.extract_index_ivf(self.index)
        sources, sizes = [_inverted_lists(part.index) for part in parts], np.zeros(ivf.nlist, np.uint64)
        merged = faiss.OnDiskInvertedLists(ivf.nlist, ivf.code_size, _LISTS)  # A relative name lets the folder move.
        with (folder / _LISTS).open("wb") as file:  # faiss's own merge prints, and crashes on a full disk.
            for number in range(ivf.nlist):
                ids, codes = map(np.concatenate, zip(*(get_invlist(each, number) for each in sources), strict=True))
                file.write(codes.tobytes() + ids.tobytes())
                sizes[number] = len(ids)
            merged.totsize = file.tell()
        merged.set_all_lists_sizes(faiss.swig_ptr(sizes))
        ivf.replace_invlists(merged, True)
        merged.this.disown()
        self.index.ntotal = ivf.ntotal = int(sizes.sum())
        self.write(folder)

    @classmethod
    def read(cls, folder: Path, *, mapped: bool = False) -> Self:
        on_disk = (folder / _LISTS).exists()
        mapping = faiss.IO_FLAG_SKIP_IVF_DATA if on_disk else faiss.IO_FLAG_MMAP_IFC
        try:
            index = faiss.read_index(str(folder / _FILE), mapping | faiss.IO_FLAG_READ_ONLY if on_disk or mapped else 0)
            if on_disk:  # faiss can find this file by itself, but then it prints a message.
                lists = _inverted_lists(index)
                lists.filename, lists.read_only, lists.prefetch_nthread = str(folder / _LISTS), True, 0
                lists.do_mmap()
        except RuntimeError as error:
            raise Damaged(f"{folder / _FILE} cannot be read ({error}); build again with overwrite=True.") from None
        return cls(index)


def _inverted_lists(index: Any) -> Any:
    return faiss.downcast_InvertedLists(faiss.extract_index_ivf(index).invlists)
