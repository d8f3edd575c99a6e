"""The texts to embed or index, read by row so that no worker needs all of them."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np

from workbench import store
from workbench._lazy import is_instance
from workbench.corpus import Corpus
from workbench.errors import InvalidValue
from workbench.retrieval.ids import are_strings, check_ids

_SURROGATE = re.compile("[\ud800-\udfff]")  # UTF-8 cannot encode these.


@runtime_checkable
class Blocks(Protocol):
    """Rows of text. It must be picklable. ``ids`` are the rows' own ids, or None if their numbers serve."""

    @property
    def ids(self) -> np.ndarray | None: ...

    @property
    def fingerprint(self) -> str: ...

    def __len__(self) -> int: ...

    def texts(self, rows: np.ndarray) -> list[str]: ...

    def titles(self, rows: np.ndarray) -> list[str] | None: ...


class HasBlocks:
    """An object that stands for the blocks in its ``database``, as a ``RetroInspector`` does."""

    database: Blocks


def row_ranges(count: int, size: int = 8192) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


def spanned(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The numbers in each ``range(start, start + size)``, one range after the other."""
    places = np.repeat(starts - np.cumsum(sizes) + sizes, sizes)
    places += np.arange(len(places))
    return places


def sample_rows(count: int, size: int, seed: int) -> np.ndarray:
    """At most ``size`` of ``count`` rows, ascending."""
    return np.sort(np.random.default_rng(seed).choice(count, size, replace=False)) if size < count else np.arange(count)


def titled_texts(blocks: Blocks, rows: np.ndarray) -> list[str]:
    """Each title and text as one string, for a retriever that has no input for titles."""
    texts, titles = blocks.texts(rows), blocks.titles(rows)
    return texts if titles is None else [f"{a} {b}" if a else b for a, b in zip(titles, texts, strict=True)]


def sample_texts(blocks: Blocks, size: int, seed: int = 0) -> list[str]:
    return titled_texts(blocks, sample_rows(len(blocks), size, seed))


def _checked_strings(name: str, values: Sequence[Any]) -> Sequence[str]:
    for row, text in enumerate(values):
        if not isinstance(text, str):
            raise InvalidValue(f"{name}[{row}] is {text!r:.80}, not a string; correct or remove it.")
        if not text.isascii() and (half := _SURROGATE.search(text)):
            raise InvalidValue(f"{name}[{row}] holds {half[0]!r}, half a character; correct it.")
    return values


class TextBlocks:
    """Texts in memory. ``name`` is the parameter that gave them, for error messages."""

    def __init__(
        self, texts: Sequence[str], titles: Sequence[str] | None = None, ids: Any = None, name: str = "blocks"
    ) -> None:
        self._texts = _checked_strings(name, texts)
        self._titles = titles and _checked_strings(f"{name}.title", titles)
        self.ids = None if ids is None else check_ids(ids)

    @cached_property
    def fingerprint(self) -> str:
        parts = [store.fingerprint(self.texts(rows), self.titles(rows)) for rows in row_ranges(len(self))]
        ids = self.ids
        return store.fingerprint(parts, ids.tolist() if ids is not None and are_strings(ids) else ids)

    def __len__(self) -> int:
        return len(self._texts)

    def texts(self, rows: np.ndarray) -> list[str]:
        return [self._texts[row] for row in rows]

    def titles(self, rows: np.ndarray) -> list[str] | None:
        return [self._titles[row] for row in rows] if self._titles else None

    def spool(self, folder: Path) -> None:
        """Write the text where ``SpooledBlocks`` reads it."""
        for name, column in (("texts", self._texts), ("titles", self._titles or ())):
            with store.StringsWriter(folder, name) as writer:
                writer.extend(column)


class SpooledBlocks(TextBlocks):
    """A list of texts on disk, which workers map instead of each receiving a copy."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.ids = folder, None
        self._texts, self._titles = (store.Strings(folder, name) for name in ("texts", "titles"))  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return SpooledBlocks, (self._folder,)


class ReorderedBlocks:
    """Row ``i`` is row ``order[i]`` of other blocks."""

    def __init__(self, blocks: Blocks, order: np.ndarray, ids: np.ndarray) -> None:
        self._blocks, self._order, self.ids = blocks, order, ids

    @property
    def fingerprint(self) -> str:
        return store.fingerprint(self._blocks.fingerprint, self._order)

    def __len__(self) -> int:
        return len(self._order)

    def texts(self, rows: np.ndarray) -> list[str]:
        return self._blocks.texts(self._order[rows])

    def titles(self, rows: np.ndarray) -> list[str] | None:
        return self._blocks.titles(self._order[rows])


def _from_frame(frame: Any, name: str) -> TextBlocks:
    if "text" not in frame.columns:
        raise InvalidValue(f"{name} has the columns {list(frame.columns)[:12]}; call the one with the text 'text'.")
    titles = frame["title"].fillna("").astype(str).tolist() if "title" in frame.columns else None
    return TextBlocks(frame["text"].tolist(), titles, frame["id"].to_numpy() if "id" in frame.columns else None, name)


def as_blocks(blocks: Any, name: str = "blocks") -> Blocks:
    if isinstance(blocks, str | os.PathLike):
        from workbench.retrieval.evidence import Evidence

        return Evidence(blocks)
    if isinstance(blocks, list | tuple) or getattr(blocks, "ndim", None) == 1:
        blocks = TextBlocks(list(blocks), name=name)
    elif is_instance(blocks, "pandas", "DataFrame"):
        blocks = _from_frame(blocks, name)
    elif isinstance(blocks, HasBlocks):
        blocks = blocks.database
    elif isinstance(blocks, Corpus):
        raise InvalidValue(f"{name} is a whole corpus; cut it into blocks first, with ICTBlocks(corpus).")
    if not isinstance(blocks, Blocks):
        raise InvalidValue(
            f"{name}={blocks!r:.200} is not valid; give a list of strings, a DataFrame, the path of an evidence TSV, "
            "ICTBlocks or a RetroInspector."
        )
    if isinstance(blocks, TextBlocks) and len(blocks) == 0:
        raise InvalidValue(f"{name} is empty; give at least one text.")
    return blocks
