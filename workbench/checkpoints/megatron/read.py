"""Reading Megatron's GPT, BERT, bi-encoder and Retro checkpoints, of any layout."""

import dataclasses
import math
from functools import partial
from pathlib import Path

from workbench.checkpoints.files import reading
from workbench.checkpoints.megatron import names
from workbench.checkpoints.megatron.arguments import COUNTERS, ONLY_IN_CORE, check_readable, read_config
from workbench.checkpoints.megatron.distributed import is_distributed, read_distributed
from workbench.checkpoints.megatron.fusion import Fusion
from workbench.checkpoints.megatron.shards import ShardPiece, Stored, iteration_folder, read_rank_files
from workbench.checkpoints.pieces import Piece, Shape, check_cover, rank_box
from workbench.checkpoints.source import CheckpointInfo, Source, check_depth, check_shape
from workbench.errors import Damaged, check_int


def read_megatron(path: Path) -> Source:
    folder = iteration_folder(path)
    distributed = is_distributed(folder)
    stored = read_distributed(folder) if distributed else read_rank_files(folder)
    found = {part.file for parts in stored.parts.values() for part in parts}
    by_stage = sorted(found, key=lambda file: (file.parent.name.split("_")[::-1], file.name))
    files: dict[Path, dict[str, int]] = {file: {} for file in by_stage}
    pieces: dict[str, list[Piece]] = {}
    replicas = []

    def add_replica(what: str, first: ShardPiece, copy: ShardPiece) -> None:
        message = f"{what} differs between {first.file.parent.name} and {copy.file.parent.name} in {path}"
        replicas.append((message, first.piece, copy.piece))

    with reading(stored.file):
        info = _info(stored)
        check_depth(folder, info.config, len(stored.parts))
        for key, ours in names.stored_tensors(info.config).items():
            if key not in stored.parts:
                raise Damaged(f"{folder} lacks the tensor {key}; check that its files are whole and belong together.")
            parts = stored.parts.pop(key)
            fusion = Fusion.of(info.config, ours, 1 if distributed else stored.tp, stored.version)
            placed = [_placed(key, part, fusion.shape, fusion.split, stored.tp) for part in parts]
            copies = fusion.split is None and not distributed  # Every tensor-parallel rank has a copy of the whole.
            check_cover(folder, key, placed[:1] if copies else placed, fusion.shape)
            for part, fused in zip(parts, placed, strict=True):
                for name, piece in fusion.separate(fused).items():
                    files[part.file][name] = files[part.file].get(name, 0) + math.prod(piece.sizes)
                    if copies and part is not parts[0]:
                        add_replica(key, parts[0], part)
                    else:
                        pieces.setdefault(name, []).append(piece)
            if key == names.WORDS and info.config.tie_embeddings:  # The last pipeline stage has a copy.
                for original, copy in zip(parts, stored.parts.pop(names.OUTPUT, []), strict=False):
                    files[copy.file][ours[0]] = math.prod(copy.piece.sizes)
                    add_replica("The tied word table", original, copy)
    return Source(
        format="megatron-core" if distributed else "megatron",
        path=path,
        info=info,
        pieces=pieces,
        files=files,
        reopen=partial(read_megatron, path),
        unexpected=tuple(stored.parts),
        replicas=replicas,
        has_optimizer=stored.has_optimizer,
        megatron_names=stored.names,
    )


def _info(stored: Stored) -> CheckpointInfo:
    args, core = stored.args, stored.names != "nested"
    if not core:
        check_readable(stored.file, args, ONLY_IN_CORE, "in Megatron's older, nested checkpoints")
    return CheckpointInfo(
        read_config(stored.file, args, {key: parts[0].piece.sizes for key, parts in stored.parts.items()}, core),
        stored.iteration,
        {"tp": stored.tp, "pp": stored.pp, "dp": check_int("dp", args.get("data_parallel_size") or 1)},
        {name: check_int(name, args[name], 0) for name in COUNTERS if name in args},
        megatron=args,
    )


def _placed(key: str, part: ShardPiece, shape: Shape, axis: int | None, ranks: int) -> Piece:
    """Return the piece with its offsets in the whole tensor."""
    if part.rank is None:
        return part.piece
    offsets, sizes = rank_box(shape, axis, part.rank, ranks)
    check_shape(part.file, key, part.piece.sizes, sizes)
    return dataclasses.replace(part.piece, offsets=offsets)
