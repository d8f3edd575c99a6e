"""What the writers of all formats have in common."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from workbench.checkpoints.pieces import Piece, Shape
from workbench.checkpoints.source import Source
from workbench.models import ModelConfig, tensor_specs


@dataclass(frozen=True)
class Target:
    tp: int
    pp: int
    dtype: torch.dtype | None  # None keeps each tensor's.
    core: bool  # Megatron Core's tensor names.


class Scratch:
    """Memory that one tensor after another uses, which saves faulting in new pages for each."""

    def __init__(self) -> None:
        self._memory = np.empty(0, np.uint8)

    def empty(self, sizes: Shape, dtype: torch.dtype) -> torch.Tensor:
        if not (count := math.prod(sizes)):
            return torch.empty(sizes, dtype=dtype)
        if len(self._memory) < count * dtype.itemsize:
            self._memory = np.empty(count * dtype.itemsize, np.uint8)
        return torch.frombuffer(self._memory, dtype=dtype, count=count).view(sizes)


class Writer(ABC):
    """Its constructor refuses what the format cannot hold, so that nothing is written in vain."""

    def __init__(self, source: Source, config: ModelConfig, target: Target) -> None:
        self.source, self.config, self.target = source, config, target
        self.specs = tensor_specs(config)
        self.notes: list[str] = []  # What the user should know about the result.
        self.scratch = Scratch()

    @abstractmethod
    def shards(self) -> dict[str, Callable[[Path], None]]:
        """The path of each file of weights within the result, and a function that writes it to a given file."""

    @abstractmethod
    def finish(self, folder: Path) -> dict[str, Any]:
        """Write the remaining files, and return the manifest's summary."""

    def dtype(self, name: str) -> torch.dtype:
        stored = self.source.dtype(name)
        return (self.target.dtype or stored) if name in self.specs and stored.is_floating_point else stored

    def piece(self, name: str, offsets: Shape, sizes: Shape) -> Piece:
        """A box of a target tensor, which is read from the source when it is needed, and lasts until the next is."""
        dtype = self.dtype(name)

        def read() -> torch.Tensor:
            return self.source.read_into(name, self.scratch.empty(sizes, dtype), offsets, self.config)

        return Piece(offsets, sizes, dtype, read)

    def size(self) -> int:
        """About how many bytes the weights take."""
        return sum(math.prod(self.source.shape(name)) * self.dtype(name).itemsize for name in self.source.pieces)
