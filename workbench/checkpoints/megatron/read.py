"""Reading Megatron's GPT, BERT, bi-encoder and Retro checkpoints, of any layout."""

from __future__ import annotations

import dataclasses
import math
from functools import partial
from pathlib import Path

from torch import Tensor

from workbench.checkpoints.files import tokenizer_folder
from workbench.checkpoints.megatron import names
from workbench.checkpoints.megatron.arguments import COUNTERS, read_config
from workbench.checkpoints.megatron.folders import RELEASE, iteration_folder
from workbench.checkpoints.megatron.shards import Part, read_distributed, read_rank_files
from workbench.checkpoints.pieces import Piece, check_cover, rank_box, same_bits
from workbench.checkpoints.source import CheckpointInfo, Source, check_depth, check_shape, reading
from workbench.errors import Damaged, check_int


class MegatronSource(Source):
    format = "megatron"

    def __init__(self, path: Path) -> None:
        folder = iteration_folder(path)
        distributed = (folder / "common.pt").exists() or (folder / "metadata.json").exists()
        stored = read_distributed(folder) if distributed else read_rank_files(folder)
        self.path, self.tokenizer, self.is_release = path, tokenizer_folder(path), folder.name == RELEASE
        self.has_optimizer, self._version = stored.has_optimizer, stored.version
        files = {part.file for parts in stored.parts.values() for part in parts}
        by_stage = sorted(files, key=lambda file: (file.parent.name.split("_")[::-1], file.name))
        self.pieces, self.files = {}, {file: {} for file in by_stage}
        self._copies: list[tuple[str, Part, Part]] = []
        with reading(stored.file):
            args = stored.args
            self.info = CheckpointInfo(
                read_config(args, {key: parts[0].piece.sizes for key, parts in stored.parts.items()}),
                stored.iteration,
                {"tp": stored.tp, "pp": stored.pp, "dp": check_int("dp", args.get("data_parallel_size") or 1)},
                {name: check_int(name, args[name], 0) for name in COUNTERS if name in args},
                megatron=args,
            )
            check_depth(folder, self.config, len(stored.parts))
            for key, ours in names.stored_tensors(self.config).items():
                if key not in stored.parts:
                    raise Damaged(
                        f"{folder} lacks the tensor {key}; check that its files are whole and belong together."
                    )
                parts = stored.parts.pop(key)
                self._add(key, ours, parts, stored.tp)
                if key == names.WORDS:
                    self._add_tied_copy(parts, stored.parts.pop(names.TIED_COPY, []))
        self.unexpected = tuple(stored.parts)

    def _add(self, key: str, ours: tuple[str, ...], parts: list[Part], ranks: int) -> None:
        spec = self.specs[ours[0]]
        shape = (spec.shape[0] * len(ours), *spec.shape[1:])
        pieces = []
        for part in parts:
            self.files[part.file] |= dict.fromkeys(ours, math.prod(part.piece.sizes) // len(ours))
            if part.rank is None:
                pieces.append(part.piece)
                continue
            offsets, sizes = rank_box(shape, spec.split, part.rank, ranks)
            check_shape(part.file, key, part.piece.sizes, sizes)
            if spec.split is None and pieces:
                self._copies.append((key, parts[0], part))
            else:
                pieces.append(dataclasses.replace(part.piece, offsets=offsets))
        check_cover(parts[0].file.parent if parts[0].rank is None else self.path, key, pieces, shape)
        for index, name in enumerate(ours):
            self.pieces[name] = pieces if len(ours) == 1 else [self._unfused(one, index, len(ours)) for one in pieces]

    def _add_tied_copy(self, words: list[Part], copies: list[Part]) -> None:
        for original, copy in zip(words, copies, strict=False):
            self.files[copy.file]["embedding.words.weight"] = math.prod(copy.piece.sizes)
            self._copies.append(("The tied word table", original, copy))

    def _unfused(self, fused: Piece, index: int, count: int) -> Piece:
        rows = count * self.config.head_width
        if fused.offsets[0] % rows or fused.sizes[0] % rows:
            raise Damaged(f"The shards in {self.path} cut through an attention head; restore them from a copy.")
        offsets, sizes = ((first // count, *rest) for first, *rest in (fused.offsets, fused.sizes))
        return Piece(offsets, sizes, fused.dtype, partial(self._read_unfused, fused, index, count))

    def _read_unfused(self, fused: Piece, index: int, count: int) -> Tensor:
        """A shard's rows run over (projection, head, value) in version 0. Later versions moved the first axis."""
        axis = {0: 0, 1: 2}.get(int(self._version), 1)
        order = [-1, self.config.head_width]
        order.insert(axis, count)
        return fused.read().unflatten(0, order).select(axis, index).flatten(0, 1)

    def disagreements(self) -> list[str]:
        return [
            f"{key} differs between {first.file.parent.name} and {copy.file.parent.name} in {self.path}"
            for key, first, copy in self._copies
            if not same_bits(first.piece.read(), copy.piece.read())
        ]
