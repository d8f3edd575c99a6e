"""Tensors that are stored as boxes cut from the whole, as Distributed Checkpoint stores them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from workbench.checkpoints.source import region
from workbench.errors import Damaged


@dataclass(frozen=True)
class Piece:
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    read: Callable[[], Tensor]

    def overlap(self, offsets: tuple[int, ...], sizes: tuple[int, ...]) -> tuple[list[int], tuple[int, ...]]:
        """Where the part that this piece shares with a box starts, and its sizes."""
        starts = [max(pair) for pair in zip(self.offsets, offsets, strict=True)]
        ends = [min(a + m, b + n) for a, m, b, n in zip(self.offsets, self.sizes, offsets, sizes, strict=True)]
        return starts, tuple(max(end - start, 0) for start, end in zip(starts, ends, strict=True))


def check_cover(path: Path, name: str, pieces: list[Piece], shape: tuple[int, ...]) -> None:
    """Refuse pieces that do not hold every value of the tensor exactly once."""
    inside = all(piece.overlap((0,) * len(shape), shape)[1] == piece.sizes for piece in pieces)
    apart = not any(all(a.overlap(b.offsets, b.sizes)[1]) for a, b in itertools.combinations(pieces, 2))
    if not (inside and apart and sum(math.prod(piece.sizes) for piece in pieces) == math.prod(shape)):
        raise Damaged(f"The shards in {path} do not add up to {name}, of shape {shape}; restore them from a copy.")


def fill(target: Tensor, offsets: tuple[int, ...], pieces: list[Piece]) -> Tensor:
    """Copy into ``target``, the box of the whole that starts at ``offsets``, what the pieces hold of it."""
    for piece in pieces:
        starts, sizes = piece.overlap(offsets, tuple(target.shape))
        if all(sizes):
            here, there = (
                region(tuple(start - at for start, at in zip(starts, origin, strict=True)), sizes)
                for origin in (offsets, piece.offsets)
            )
            target[here].copy_(piece.read()[there])
    return target
