"""Megatron's folders, what their files say about the model, and the form with a file for each rank."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from workbench import store
from workbench.checkpoints.files import reading
from workbench.checkpoints.megatron import names
from workbench.checkpoints.megatron.arguments import EQUAL_STAGES, check_readable, plain_arguments, transformer_settings
from workbench.checkpoints.pickles import load_torch_file
from workbench.checkpoints.pieces import Piece
from workbench.errors import Damaged, InvalidValue, check_int
from workbench.models import stage_layers

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"


def is_megatron(path: Path) -> bool:
    """Whether this is a checkpoint's root, or the folder of one of its iterations."""
    core = (path / "common.pt").exists() or ((path / "metadata.json").exists() and any(path.glob("*.distcp")))
    return (path / TRACKER).exists() or core or any(path.glob("mp_rank_*"))


def iteration_name(label: int | str) -> str:
    return RELEASE if label == RELEASE else f"iter_{int(label):07d}"


def iteration_folder(path: Path) -> Path:
    if not (tracker := path / TRACKER).exists():
        return path
    label = store.read_text(tracker).strip()
    if not re.fullmatch(rf"[0-9]{{1,18}}|{RELEASE}", label):
        raise Damaged(f"{tracker} holds {label[:40]!r}; it must hold an iteration's number, or {RELEASE!r}.")
    if not (folder := path / iteration_name(label)).is_dir():
        raise Damaged(
            f"{tracker} points to {folder}, which is missing; restore it, or give another iteration's folder."
        )
    return folder


def rank_name(rank: int, stage: int, stages: int) -> str:
    return f"mp_rank_{rank:02d}" + (f"_{stage:03d}" if stages > 1 else "")


def _weights_file(rank_folder: Path) -> Path:
    """In 2022 and 2023, Megatron's distributed optimizer kept its state apart and named this file differently."""
    return rank_folder / ("model_rng.pt" if (rank_folder / "model_rng.pt").exists() else "model_optim_rng.pt")


@dataclass(frozen=True)
class ShardPiece:
    """A piece of one of Megatron's tensors. In a rank's file it has no offsets yet: they follow from ``rank``."""

    file: Path
    piece: Piece
    rank: int | None


@dataclass
class Stored:
    """What the files of one iteration hold, under Megatron's names."""

    file: Path  # The file that the settings were read from.
    args: dict[str, Any]
    version: float
    iteration: int
    tp: int
    pp: int
    has_optimizer: bool
    names: str = "nested"  # Or "local" or "transformer_engine", which are Megatron Core's.
    parts: dict[str, list[ShardPiece]] = field(default_factory=dict)

    def add(self, key: str, file: Path, piece: Piece, rank: int | None = None) -> None:
        self.parts.setdefault(key, []).append(ShardPiece(file, piece, rank))


def read_common(file: Path, content: Any) -> Stored:
    """Read what a file holds besides its tensors."""
    with reading(file):
        if "args" not in content:
            raise InvalidValue(f"{file} holds no 'args', so its architecture is unknown; save it with Megatron's args.")
        args = plain_arguments(content["args"])
        check_readable(file, args)
        version = float(content.get("checkpoint_version", 0))
        if version not in (0, 1, 2, 3):
            raise InvalidValue(f"{file} has checkpoint_version {version}; the workbench reads 0, 1, 2 and 3.")
        return Stored(
            file,
            args,
            version,
            check_int("iteration", content.get("iteration", 0), 0),
            check_int("tp", args.get("tensor_model_parallel_size") or args.get("model_parallel_size") or 1),
            check_int("pp", args.get("pipeline_model_parallel_size") or 1),
            "optimizer" in content or any(file.parent.glob("*optim.pt")),
        )


def _flatten(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor) and not key.endswith("_extra_state"):
            yield prefix + key, value


def _shared_by_ranks(stored: Stored) -> dict[str, Any]:
    with reading(stored.file):
        layout = {"iteration": stored.iteration, "version": stored.version, "tp": stored.tp, "pp": stored.pp}
        return {**layout, **transformer_settings(stored.args)}


def read_rank_files(folder: Path) -> Stored:
    """Read the form with one ``torch.save`` file for each rank."""
    ranks = sorted(folder.glob("mp_rank_*"))
    if not ranks:
        raise Damaged(f"{folder} holds no mp_rank_* folders; restore them from a copy of the checkpoint.")
    first = _weights_file(ranks[0])
    contents = {first: load_torch_file(first)}
    stored = read_common(first, contents[first])
    check_readable(first, stored.args, EQUAL_STAGES)
    expected = _shared_by_ranks(stored)
    for number in range(stored.tp * stored.pp):
        stage, rank = divmod(number, stored.tp)
        file = _weights_file(folder / rank_name(rank, stage, stored.pp))
        content = contents.pop(file, None) or load_torch_file(file)
        for name, value in _shared_by_ranks(read_common(file, content)).items():
            if value != expected[name]:
                raise Damaged(
                    f"{file} has {name} {value}, but {first} has {expected[name]}; check that they belong together."
                )
        with reading(file):
            # With an interleaved schedule, a rank holds several virtual stages, under model0, model1 and so on.
            virtual = sum(bool(re.fullmatch(r"model\d+", key)) for key in content)
            chunks = [content[f"model{index}"] for index in range(virtual)] or [content["model"]]
            count = check_int("num_layers", expected["layers"])
            for index, chunk in enumerate(chunks):
                layers = stage_layers(count, stored.pp * len(chunks), index * stored.pp + stage)
                for key, tensor in _flatten(chunk):
                    if re.match(r"decoder\.layers\.\d+\..*(input_layernorm\.|linear_qkv\.layer_norm_)", key):
                        stored.names = "local" if "input_layernorm" in key else "transformer_engine"
                    stored.add(names.shift_layer(names.usual_spelling(key), layers.start), file, Piece.of(tensor), rank)
    return stored
