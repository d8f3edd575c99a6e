"""The texts to embed or index, read by row so that no worker needs all of them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Protocol, runtime_checkable

import numpy as np

from workbench import store
from workbench.errors import InvalidValue


@runtime_checkable
class Blocks(Protocol):
    """Must be picklable."""

    @property
    def fingerprint(self) -> str: ...

    def __len__(self) -> int: ...

    def texts(self, rows: np.ndarray) -> list[str]: ...


class TextBlocks:
    def __init__(self, texts: Sequence[str]) -> None:
        for row, text in enumerate(texts):
            if not isinstance(text, str):
                raise InvalidValue(f"blocks[{row}] is {text!r:.80}, not a string; correct or remove it.")
        self._texts = texts

    @cached_property
    def fingerprint(self) -> str:
        return store.fingerprint(self._texts)

    def __len__(self) -> int:
        return len(self._texts)

    def texts(self, rows: np.ndarray) -> list[str]:
        return [self._texts[row] for row in rows]


def as_blocks(blocks: Any) -> Blocks:
    if isinstance(blocks, list | tuple) or getattr(blocks, "ndim", None) == 1:
        blocks = TextBlocks(list(blocks))
    if not isinstance(blocks, Blocks):
        raise InvalidValue(f"blocks={blocks!r:.200} is not valid; give a list of strings.")
    if len(blocks) == 0:
        raise InvalidValue("blocks is empty; give at least one text.")
    return blocks


def sample_rows(count: int, size: int, seed: int) -> np.ndarray:
    """At most ``size`` of ``count`` rows, ascending."""
    return np.sort(np.random.default_rng(seed).choice(count, size, replace=False)) if size < count else np.arange(count)
