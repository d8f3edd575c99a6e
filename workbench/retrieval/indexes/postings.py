"""BM25's weights on disk, as sparse matrices: the rows of each word, and for pruning also the words of each row."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from workbench import store
from workbench.errors import InvalidValue
from workbench.retrieval.blocks import Blocks, row_ranges, spanned, titled_texts

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_K1, _B = 1.5, 0.75
_WORDS = "bm25_words.json"
_BY_WORD, _BY_ROW = "bm25/{}.csc.index.npy", "bm25/{}.csr.index.npy"
_ARRAYS = "data", "indices", "indptr"
_ROWS_AT_ONCE = 1 << 14


def _counts(rows: np.ndarray, words: np.ndarray, shape: tuple[int, int]) -> csr_array:
    from scipy.sparse import csr_array

    return csr_array((np.ones(len(words), np.float32), (rows.astype(np.int32), words.astype(np.int32))), shape)


def _count_words(blocks: Blocks, folder: Path, scratch: Path) -> tuple[np.ndarray, int]:
    """Write the vocabulary, and each block's counts into ``scratch``. Returns each word's rows, and the total words."""
    import pyarrow as pa
    from scipy.sparse import save_npz

    from workbench.retrieval.words import split_words, write_vocabulary

    vocabulary: dict[str, int] = {}
    frequency, total = np.zeros(0, np.int64), 0
    for number, rows in enumerate(row_ranges(len(blocks), _ROWS_AT_ONCE)):
        words, owners = split_words(titled_texts(blocks, rows))
        encoded = words.dictionary_encode()
        ids = np.array([vocabulary.setdefault(word, len(vocabulary)) for word in encoded.dictionary.to_pylist()], int)
        counts = _counts(owners, ids[encoded.indices.to_numpy()], (len(rows), len(vocabulary)))
        save_npz(scratch / f"{number}.npz", counts, compressed=False)
        found = np.bincount(counts.indices, minlength=len(vocabulary))
        found[: len(frequency)] += frequency
        frequency, total = found, total + len(words)
    if not total:
        raise InvalidValue("BM25 found no word in the text; check it, or use another index.")
    write_vocabulary(folder / _WORDS, pa.array(list(vocabulary), pa.large_string()))
    return frequency, total


def rarity(frequency: np.ndarray, size: int) -> np.ndarray:
    """The inverse document frequency of words that are in so many of ``size`` rows."""
    return np.log(1 + (size - frequency + 0.5) / (frequency + 0.5)).astype(np.float32)


def _weights(scratch: Path, frequency: np.ndarray, total: int, size: int) -> Iterator[tuple[int, csr_array]]:
    """Each block's first row and weights, by Lucene's formula."""
    from scipy.sparse import load_npz

    idf = rarity(frequency, size)
    for number, start in enumerate(range(0, size, _ROWS_AT_ONCE)):
        block = load_npz(file := scratch / f"{number}.npz")
        file.unlink()
        lengths = np.repeat(block.sum(1).astype(np.float64), np.diff(block.indptr))
        saturated = block.data / (_K1 * (1 - _B + _B * lengths / (total / size)) + block.data)
        block.data = (idf[block.indices] * saturated).astype(np.float32)
        yield start, block


def write_postings(blocks: Blocks, folder: Path, by_row: bool) -> None:
    """Two passes, each of which holds only the vocabulary and a block of rows in memory."""
    (scratch := folder / "bm25").mkdir(exist_ok=True)
    frequency, total = _count_words(blocks, folder, scratch)
    ends, entries = np.concatenate([[0], frequency.cumsum()]), int(frequency.sum())
    dtype = np.dtype(np.int32 if max(entries, len(blocks)) < 2**31 else np.int64)
    store.require_space(folder, entries * (4 + dtype.itemsize) * (1 + by_row), "Indexing")

    def create(pattern: str, lines: int) -> list[np.ndarray]:
        kinds = zip(_ARRAYS, (np.dtype(np.float32), dtype, dtype), (entries, entries, lines + 1), strict=True)
        return [np.lib.format.open_memmap(folder / pattern.format(name), "w+", kind, (n,)) for name, kind, n in kinds]

    data, rows, starts = create(_BY_WORD, len(frequency))
    starts[:], forward, done = ends, create(_BY_ROW, len(blocks)) if by_row else None, 0
    for first, block in _weights(scratch, frequency, total, len(blocks)):
        columns = block.tocsc()
        sizes = np.diff(columns.indptr)
        places = spanned(ends[: len(sizes)], sizes)
        data[places], rows[places] = columns.data, columns.indices.astype(dtype) + first
        ends[: len(sizes)] += sizes
        if forward:
            forward[0][done : done + block.nnz], forward[1][done : done + block.nnz] = block.data, block.indices
            forward[2][first : first + len(block.indptr)] = block.indptr.astype(dtype) + done
        done += block.nnz
    store.write_json(scratch / "params.index.json", {"k1": _K1, "b": _B, "method": "lucene", "num_docs": len(blocks)})


class Postings:
    """A stored BM25 index, read through memory maps."""

    def __init__(self, folder: Path) -> None:
        from workbench.retrieval.words import Vocabulary

        self._folder, self.vocabulary = folder, Vocabulary(folder / _WORDS)
        self.size: int = store.read_json(folder / "bm25/params.index.json")["num_docs"]
        self.by_word = self._matrix(_BY_WORD, self.size)

    def _matrix(self, pattern: str, width: int) -> csr_array:
        from scipy.sparse import csr_array

        data, indices, starts = (np.asarray(store.load_array(self._folder / pattern.format(name))) for name in _ARRAYS)
        return csr_array((data, indices, starts.astype(indices.dtype, copy=False)), (len(starts) - 1, width))

    @cached_property
    def by_row(self) -> csr_array:
        return self._matrix(_BY_ROW, self.by_word.shape[0])

    def counts(self, texts: list[str] | None) -> csr_array:
        """(text, word): how often each text has each word."""
        assert texts is not None
        words, rows = self.vocabulary.look_up(texts)
        return _counts(rows, words, (len(texts), self.by_word.shape[0]))

    def frequency(self, words: np.ndarray) -> np.ndarray:
        """How many rows have each word."""
        return np.asarray(self.by_word.indptr[words + 1] - self.by_word.indptr[words], np.int64)

    def scores(self, counts: csr_array) -> np.ndarray:
        """(text, row). Words are summed in the order of their ids, so a score does not depend on the other texts."""
        words, places = np.unique(counts.indices, return_inverse=True)
        table = np.zeros((len(words), counts.shape[0]), np.float32)
        table[places, np.repeat(np.arange(counts.shape[0]), np.diff(counts.indptr))] = counts.data
        return np.asarray(self.by_word[words].T @ table).T
