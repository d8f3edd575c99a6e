"""The ``Source`` that the reader of every format returns, and the checks that the readers share."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench import store
from workbench.checkpoints.files import tokenizer_folder
from workbench.checkpoints.history import History
from workbench.checkpoints.pieces import Piece, Shape, fill, local_part, same_bits
from workbench.errors import Damaged, InvalidValue
from workbench.models import ModelConfig, TensorSpec, initial_tensor, resize_positions, tensor_specs

# A head for another task only reads the model's output, so the model computes the same without it.
_OTHER_HEADS = re.compile(r"(^|\.)(\w*classifier|qa_outputs|seq_relationship|multiple_choice_head)\.")


@dataclass(frozen=True)
class CheckpointInfo:
    """Everything in a checkpoint except its tensors. The dicts hold JSON values."""

    config: ModelConfig
    step: int = 0
    layout: dict[str, int] = field(default_factory=lambda: {"tp": 1, "pp": 1, "dp": 1})
    counters: dict[str, int] = field(default_factory=dict)  # consumed_train_samples, consumed_valid_samples
    state: dict[str, Any] | None = None  # What the trainer needs to resume, or None if there are only weights.
    megatron: dict[str, Any] = field(default_factory=dict)  # The args of the Megatron checkpoint that it came from.


@dataclass(eq=False, repr=False, kw_only=True)
class Source:
    """An open checkpoint of any format. It reads a tensor only when asked, and can be sent to worker processes."""

    format: str
    path: Path
    info: CheckpointInfo
    pieces: dict[str, list[Piece]]  # The stored pieces of each weight, and of each readable optimizer tensor.
    files: dict[Path, dict[str, int]]  # How many values of each tensor each file holds, copies included.
    reopen: Callable[[], Source]  # Opens the checkpoint again. This is what gets pickled, in place of the tensors.
    unexpected: tuple[str, ...] = ()  # The stored tensors that the model has no place for.
    fresh: tuple[str, ...] = ()  # The weights that are not stored, and have initial values.
    replicas: Sequence[tuple[str, Piece, Piece]] = ()  # Each is an error message and two pieces that must be equal.
    has_optimizer: bool = False
    megatron_names: str | None = None  # How Megatron named the tensors: "nested", "local" or "transformer_engine".
    with_encoder: Callable[[], Source] | None = None  # If the user left a retrofit's form open, makes the other one.
    seed: int | None = None  # The seed of the fresh weights, if the user asked for them, as with ``retrofit``.

    def __post_init__(self) -> None:
        self.tokenizer = tokenizer_folder(self.path) or tokenizer_folder(self.root)
        if self.config.huggingface is None:  # A model that transformers runs may also store integer buffers.
            for name in self.specs:
                if not self.dtype(name).is_floating_point:
                    raise Damaged(f"{name} in {self.path} has type {self.dtype(name)}; weights must be floating point.")

    @property
    def config(self) -> ModelConfig:
        return self.info.config

    @property
    def specs(self) -> Mapping[str, TensorSpec]:
        return tensor_specs(self.config)

    @property
    def missing(self) -> tuple[str, ...]:
        """The fresh weights that the user did not ask for, such as the LM head of a published encoder."""
        return self.fresh if self.seed is None else ()

    @cached_property
    def history(self) -> History:
        """What the model was trained on. The folder of a Megatron iteration has this record in its parent."""
        return History.read(self.path) or History.read(self.root) or History.inferred(self.info)

    @property
    def root(self) -> Path:
        """The checkpoint's folder, also if it was opened as one of Megatron's iterations."""
        return self.path.parent if re.fullmatch(r"iter_\d+|release", self.path.name) else self.path

    @property
    def is_adapted(self) -> bool:
        """Whether this is another model than the one in ``path``, as after ``retrofit``."""
        return self.seed is not None

    def cite(self, label: str) -> dict[str, Any]:
        """The entries that name these weights as ``label`` in the origin of a result."""
        adapted = {f"{label}.adapted": f"to a {self.config.kind}, with seed {self.seed}"} if self.is_adapted else {}
        step = {f"{label}.step": self.info.step} if self.info.step else {}
        return {label: store.cite(self.root), **step, **adapted}

    def dtype(self, name: str | None = None) -> torch.dtype:
        """Return the stored type of a tensor, by default of the word embeddings."""
        return self._pieces_of(name or next(iter(self.specs)))[0].dtype

    def shape(self, name: str, config: ModelConfig | None = None) -> Shape:
        """Return the shape of a whole tensor as it is stored, or as a model of ``config`` needs it."""
        ends = ([a + n for a, n in zip(piece.offsets, piece.sizes, strict=True)] for piece in self._pieces_of(name))
        stored = tuple(max(axis) for axis in zip(*ends, strict=True))
        spec = self.specs.get(weight_name(name))
        if config is None or spec is None or spec.shape != stored:
            return stored
        return tensor_specs(config).get(weight_name(name), spec).shape

    def _pieces_of(self, name: str) -> list[Piece]:
        if name not in self.pieces:
            raise InvalidValue(f"{self.path} holds no tensor {name!r}; check that the model is the checkpoint's.")
        return self.pieces[name]

    def tensor(self, name: str, config: ModelConfig | None = None) -> Tensor:
        """Like ``read``, but refuse a checkpoint that fails ``check``."""
        self.check()
        return self.read(name, config)

    def read(self, name: str, config: ModelConfig | None = None) -> Tensor:
        """Return a copy of one whole tensor, as it is stored or resized for a model of ``config``."""
        whole = torch.empty(self.shape(name, config), dtype=self.dtype(name))
        return self.read_into(name, whole, (0,) * whole.dim(), config or self.config)

    def read_into(self, name: str, target: Tensor, offsets: Shape, config: ModelConfig) -> Tensor:
        """Fill ``target`` with the block of a tensor that starts at ``offsets``, and read only that block.

        The tensor is resized for a model of ``config``. The vocabulary is cut, or extended by repeating its last row as
        Megatron does. A position table is cut, or extended by repeating its rows. Any other difference is refused.
        """
        pieces, stored, wanted = self._pieces_of(name), self.shape(name), self.shape(name, config)
        if stored == wanted:
            return fill(target, offsets, pieces)
        if stored[1:] == wanted[1:] and self.specs[weight_name(name)].vocabulary:
            if len(padding := target[max(stored[0] - offsets[0], 0) :]):
                padding.copy_(fill(torch.empty_like(padding[:1]), (stored[0] - 1, *offsets[1:]), pieces))
            return fill(target, offsets, pieces)
        positions = name.endswith("embedding.positions.weight")
        if stored[1:] == wanted[1:] and positions and self.config.position_offset == config.position_offset:
            return fill(target, offsets, [Piece.of(resize_positions(self.read(name), config))])
        raise InvalidValue(
            f"{name} has shape {stored} in the checkpoint, but the model needs {wanted}; keep the checkpoint's sizes."
        )

    def load_into(self, weights: Mapping[str, Tensor], config: ModelConfig | None = None) -> None:
        """Fill the tensors or DTensors of a model of ``config``. Each rank reads its parts without communication."""
        config = config or self.config
        self.check()
        for name, weight in weights.items():
            if tuple(weight.shape) != (shape := self.shape(name, config)):
                raise InvalidValue(f"{name} has shape {tuple(weight.shape)}, not {shape}; pass the model's config.")
        for name, weight in weights.items():
            self.read_into(name, *local_part(weight), config)

    def replace(self, **changes: Any) -> Source:
        """Return a copy with some fields changed. It keeps the history, which may be inferred from the old fields."""
        changed = dataclasses.replace(self, **changes)
        changed.history = self.history
        return changed

    def without_optimizer(self) -> Source:
        weights = {name: self.pieces[name] for name in self.specs}
        return self.replace(pieces=weights, info=dataclasses.replace(self.info, state=None), has_optimizer=False)

    def as_model(self, info: CheckpointInfo, seed: int = 0, old_name: Callable[[str], str] = str) -> Source:
        """Return a source of another model. A weight is this one's ``old_name(name)`` if that is stored, else fresh."""
        specs, stored = tensor_specs(info.config), self.specs.keys() - self.fresh
        fresh = tuple(name for name in specs if old_name(name) not in stored)
        pieces = {
            name: [fresh_piece(info.config, name, self.dtype(), seed)] if name in fresh else self.pieces[old_name(name)]
            for name in specs
        }
        return self.replace(info=info, pieces=pieces, fresh=fresh, has_optimizer=False, seed=seed)

    @cached_property
    def disagreements(self) -> list[str]:
        """A message for each replica that differs from its original."""
        return [message for message, first, copy in self.replicas if not same_bits(first.read(), copy.read())]

    @property
    def faults(self) -> list[str]:
        """The reasons why a model with these weights may not compute what the saved model did, as sentences."""
        found = []
        if unused := [name for name in self.unexpected if not _OTHER_HEADS.search(name)]:
            found.append(f"{self.path} holds tensors that the model has no place for: {listed(unused)}.")
        if self.disagreements:
            found.append(f"{listed(self.disagreements, 3)}.")
        return found

    def check(self) -> None:
        """Refuse a checkpoint with unequal replicas, or with tensors that the model would leave out."""
        if self.faults:
            raise InvalidValue(
                f"{' '.join(self.faults)} To drop such tensors, and take the first of unequal copies, write a new "
                "checkpoint with wb.convert and checking=False (--no-checking)."
            )

    def fingerprint(self) -> str:
        """Return a hash of the content. This reads every file of weights."""
        described = {**vars(self.info), "config": self.config.to_dict()}
        with ThreadPoolExecutor(4) as threads:
            stored = store.fingerprint(described, list(threads.map(store.fingerprint_file, self.files)))
        return stored if self.seed is None else store.fingerprint(stored, self.seed)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.reopen, ()

    def __repr__(self) -> str:
        fresh = f", fresh=[{listed(self.fresh, 4)}]" if self.fresh else ""
        return f"Source(format={self.format!r}, step={self.info.step}, config={self.config}{fresh})"


class HasSource:
    """A base class of ``Checkpoint``, by which the modules that it imports can recognize one."""

    source: Source


def unwrapped(model: Any) -> Any:
    """A ``Checkpoint`` stands for its path, unless it describes an adapted model, which no path holds."""
    return model.source if isinstance(model, HasSource) and model.source.is_adapted else model


def moment_name(moment: str, name: str) -> str:
    """Return the stored name of an optimizer's tensor, such as Adam's ``"exp_avg"``, for the weight ``name``."""
    return f"{moment}/{name}"


def weight_name(stored: str) -> str:
    """Return the name of the weight to which a stored tensor belongs."""
    return stored.rpartition("/")[2]


def fresh_piece(config: ModelConfig, name: str, dtype: torch.dtype, seed: int = 0) -> Piece:
    shape = tensor_specs(config)[name].shape
    return Piece((0,) * len(shape), shape, dtype, lambda: initial_tensor(config, name, seed).to(dtype))


def check_shape(path: Path, name: str, found: Shape, expected: Shape) -> None:
    if tuple(found) != tuple(expected):
        raise Damaged(
            f"{name} in {path} has shape {tuple(found)}, but the checkpoint's settings need {tuple(expected)}; "
            "check that the files belong together."
        )


def listed(names: Sequence[str], limit: int = 5) -> str:
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def check_depth(path: Path, config: ModelConfig, stored: int) -> None:
    """Refuse settings with more layers than there are stored tensors. A damaged count could take hours to build."""
    if (layers := max(config.layers, config.encoder_layers)) > stored:
        raise Damaged(f"{path} claims {layers:,} layers but holds {stored} tensors; restore it from a copy.")
