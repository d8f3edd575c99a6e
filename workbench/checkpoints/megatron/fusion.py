"""Megatron's fused tensors, which hold several of ours: queries, keys and values, or SwiGLU's gate and its factor."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from workbench.checkpoints.pieces import Piece, Shape
from workbench.models import ModelConfig, tensor_specs


@dataclass(frozen=True)
class Fusion:
    """The rows of a fused tensor form ``groups`` equal groups, and each holds a share of every member in turn."""

    members: dict[str, int]  # Our name: its number of rows.
    groups: int
    shape: Shape
    split: int | None

    @classmethod
    def of(cls, config: ModelConfig, ours: tuple[str, ...], files: int = 1, version: float = 3) -> "Fusion":
        """``files`` is the number of rank files that the tensor is split over. In ``torch_dist``, it is whole."""
        specs = [tensor_specs(config)[name] for name in ours]
        rows = [spec.shape[0] for spec in specs]
        if len(ours) == 1:
            groups = 1
        elif ".mlp." in ours[0] or version == 0:  # Each rank holds its slice of one member after the other.
            groups = files
        else:  # Version 1 alternates channel by channel, and later ones by key-value head.
            groups = rows[-1] if version == 1 else rows[-1] // config.head_width
        return cls(dict(zip(ours, rows, strict=True)), groups, (sum(rows), *specs[0].shape[1:]), specs[0].split)

    def parts(self, offsets: Shape, sizes: Shape) -> list[tuple[str, Shape, Shape, slice | Tensor]]:
        """Return each member in a block: its name, its offsets and sizes in that member, and its rows in the block."""
        found, start, period = [], 0, self.shape[0] // self.groups
        for name, total in self.members.items():
            share = total // self.groups
            low, high = (
                edge // period * share + min(max(edge % period - start, 0), share)
                for edge in (offsets[0], offsets[0] + sizes[0])
            )
            if high > low:
                first = low // share * period + start + low % share - offsets[0]
                rows: slice | Tensor = slice(first, first + high - low)
                if low // share != (high - 1) // share:
                    own = torch.arange(low, high, device="cpu")
                    rows = own // share * period + own % share + (start - offsets[0])
                found.append((name, (low, *offsets[1:]), (high - low, *sizes[1:]), rows))
            start += share
        return found

    def separate(self, fused: Piece) -> dict[str, Piece]:
        """Return the pieces of our tensors that a piece of the fused tensor holds."""
        return {
            name: Piece(offsets, sizes, fused.dtype, partial(_rows_of, fused, rows))
            for name, offsets, sizes, rows in self.parts(fused.offsets, fused.sizes)
        }


def _rows_of(piece: Piece, rows: slice | Tensor) -> Tensor:
    return piece.read()[rows] if isinstance(rows, slice) else piece.read().index_select(0, rows)
