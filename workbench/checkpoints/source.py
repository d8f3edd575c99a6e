"""What every reader gives: a description, and whole tensors by name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench.errors import Damaged, InvalidValue, WorkbenchError
from workbench.models import ModelConfig, TensorSpec, fit_tensor, tensor_specs


@dataclass(frozen=True)
class CheckpointInfo:
    """All that a checkpoint holds beside tensors. The dicts hold JSON values."""

    config: ModelConfig
    step: int = 0
    layout: dict[str, int] = field(default_factory=lambda: {"tp": 1, "pp": 1, "dp": 1})
    counters: dict[str, int] = field(default_factory=dict)  # consumed_train_samples, consumed_valid_samples
    state: dict[str, Any] | None = None  # What the trainer needs to resume. None: weights only.
    megatron: dict[str, Any] = field(default_factory=dict)  # The args of the Megatron checkpoint that it came from.


@dataclass(frozen=True)
class Shard:
    """One file of weights, and the stored tensors of which it holds all or a part."""

    file: Path
    names: tuple[str, ...]


class Source(ABC):
    """An open checkpoint. Its tensors may be views of its files: copy them before changing them."""

    format: str
    path: Path
    info: CheckpointInfo
    dtypes: dict[str, torch.dtype]  # Of every tensor that can be read, an optimiser's included.
    shards: list[Shard]
    tokenizer: Path | None = None
    unexpected: tuple[str, ...] = ()  # Stored tensors for which the model has no place.
    fresh: tuple[str, ...] = ()  # The model's tensors that are not stored, and get initial values.
    has_optimizer = False

    @property
    def config(self) -> ModelConfig:
        return self.info.config

    @property
    def specs(self) -> Mapping[str, TensorSpec]:
        return tensor_specs(self.config)

    @abstractmethod
    def _read(self, name: str) -> Tensor: ...

    def tensor(self, name: str, config: ModelConfig | None = None) -> Tensor:
        """One whole tensor; with ``config``, fitted to that model's vocabulary padding and position table."""
        if name not in self.dtypes:
            raise InvalidValue(f"{self.path} holds no tensor {name!r}; check that the model is the checkpoint's.")
        tensor = self._read(name)
        return tensor if config is None else fit_tensor(name, tensor, self.config, config)

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.tensor(name)) for name in self.specs)

    def load_into(self, weights: Mapping[str, Tensor], config: ModelConfig | None = None) -> None:
        """Fill the weights of a model of ``config``. Each rank reads by itself, one whole tensor at a time."""
        for name, weight in weights.items():
            local, offsets = local_part(weight)
            local.copy_(self.tensor(name, config or self.config)[region(offsets, tuple(local.shape))])

    def __repr__(self) -> str:
        return f"Source(format={self.format!r}, step={self.info.step}, config={self.config})"


def region(offsets: tuple[int, ...], sizes: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))


def local_part(tensor: Any) -> tuple[Tensor, tuple[int, ...]]:
    """The values that this rank holds of a tensor or DTensor, and where they start in the whole."""
    if not hasattr(tensor, "__create_chunk_list__"):
        return tensor.detach(), (0,) * tensor.dim()
    with torch.no_grad():
        return tensor.to_local().detach(), tuple(tensor.__create_chunk_list__()[0].offsets)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Name the file when parsing it fails. Damage can surface as any exception, from any library."""
    try:
        yield
    except WorkbenchError:
        raise
    except FileNotFoundError:
        raise Damaged(f"{path} is missing; restore it from a copy of the checkpoint.") from None
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        raise Damaged(f"{path} is truncated or damaged ({reason}); restore it from a copy.") from error


def check_shape(path: Path, name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if tuple(found) != tuple(expected):
        raise Damaged(
            f"{name} in {path} has shape {tuple(found)}, but the checkpoint's settings need {tuple(expected)}; "
            "check that the files belong together."
        )


def listed(names: tuple[str, ...] | list[str], limit: int = 5) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def check_depth(path: Path, config: ModelConfig, stored: int) -> None:
    """Refuse, before a model is laid out for them, settings that claim more layers than there are tensors."""
    if (layers := max(config.layers, config.encoder_layers)) > stored:
        raise Damaged(f"{path} claims {layers:,} layers but holds {stored} tensors; restore it from a copy.")
