"""Writing Megatron's format, version 3.0, at any layout. One rank's file is in memory at a time."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.checkpoints.adapting import Adapted
from workbench.checkpoints.files import WeightsFile
from workbench.checkpoints.megatron import names
from workbench.checkpoints.megatron.arguments import check_writable, vocabulary_multiple, write_arguments
from workbench.checkpoints.megatron.folders import RELEASE, TRACKER, iteration_name, rank_name
from workbench.checkpoints.megatron.read import MegatronSource
from workbench.checkpoints.pieces import Shape, rank_box
from workbench.checkpoints.source import CheckpointInfo, Source, stage_of
from workbench.checkpoints.writer import Target, Writer
from workbench.models import ModelConfig

_ALIGNMENT = 64


class _WriteBehind:
    """A stream that writes in a thread, while torch.save sums the next tensor's CRC, which takes as long.

    What lies in ``lasting`` must stay as it is until the block ends. Anything else is copied.
    """

    def __init__(self, file: Path, lasting: np.ndarray) -> None:
        self._file, self._lasting = WeightsFile(file), lasting
        self._thread = ThreadPoolExecutor(1)
        self._writes: list[Future[int]] = []

    def write(self, data: Any) -> int:
        view = np.frombuffer(data, np.uint8)
        kept = view if np.may_share_memory(view, self._lasting) else view.copy()
        self._writes.append(self._thread.submit(self._file.write, kept))
        return len(view)

    def flush(self) -> None:
        pass

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *_: object) -> None:
        with self._file:
            self._thread.shutdown()
        for write in self._writes:
            write.result()


class MegatronWriter(Writer):
    def __init__(self, source: Source, config: ModelConfig, target: Target) -> None:
        check_writable(config, target)
        # Megatron takes only a positive iteration, and calls anything else a release.
        release = (isinstance(source, MegatronSource) and source.is_release) or not source.info.step
        self._label = RELEASE if release else str(source.info.step)
        if config.kind == "bert" and config.token_types and not config.binary_head:
            # Megatron's BERT reads token types only if it has the binary head.
            info = {**vars(source.info), "config": source.config.replace(binary_head=True)}
            source, config = Adapted(source, CheckpointInfo(**info)), config.replace(binary_head=True)
        multiple = vocabulary_multiple(source.info) if config.vocab_size else 1
        super().__init__(source, config.padded(multiple * target.tp), target)
        self._args = write_arguments(source.info, self.config, target, self.dtype(next(iter(self.specs))))
        self._buffer = np.empty(0, np.uint8)
        if source.info.megatron.get("use_legacy_models") is False and not target.core:
            self.notes.append(
                "The source is a Megatron Core model, and the result has the older tensor names: load it with "
                "--use-legacy-models, or convert with core=True."
            )

    def shards(self) -> dict[str, Callable[[Path], None]]:
        folder, stages = iteration_name(self._label), self.target.pp
        return {
            f"{folder}/{rank_name(rank, stage, stages)}/model_optim_rng.pt": partial(self._write, stage, rank)
            for stage in range(stages)
            for rank in range(self.target.tp)
        }

    def _path(self, key: str) -> list[str]:
        """Where a tensor goes in a file, in the spelling of the Megatron that the arguments came from."""
        if self.target.core:
            return [names.core_spelling(key)]
        if "layernorm_epsilon" not in self._args:
            key = key.replace("layernorm.", "norm.")
        if self.config.kind == "biencoder" and self.config.pooling == "pooler":
            key = re.sub(r"^query_model", "question_model", key).replace("projection_enc", "ict_head")
        return names.nesting(key)

    def _write(self, stage: int, rank: int, file: Path) -> None:
        tp, pp = self.target.tp, self.target.pp
        entries = names.stored_tensors(self.config)
        held = {key: ours for key, ours in entries.items() if stage_of(ours[0], self.config, pp) == stage}
        if 0 < stage == pp - 1:
            held[names.TIED_COPY] = entries[names.WORDS]
        model: dict[str, Any] = {}
        for key, tensor in zip(held, self._allocate(held.values()), strict=True):
            spec = self.specs[held[key][0]]
            self._fill(tensor, held[key], rank_box(spec.shape, spec.split, rank, tp)[0])
            *parents, leaf = self._path(names.shift_layer(key, -stage * (self.config.layers // pp)))
            level = model
            for parent in parents:
                level = level.setdefault(parent, {})
            level[leaf] = tensor
            if self.target.core and (linear := re.fullmatch(r"(.*(linear_\w+|output_layer))\.weight", leaf)):
                model[f"{linear[1]}._extra_state"] = None
        if self.target.core and pp == 1:  # A tied output layer has no weight, but still this entry.
            model["output_layer._extra_state"] = None
        args = argparse.Namespace(**{**self._args, "rank": stage * tp + rank})
        with _WriteBehind(file, self._buffer) as stream:
            torch.save(
                {"args": args, "checkpoint_version": 3.0, "iteration": self.source.info.step, "model": model}, stream
            )

    def _allocate(self, entries: Iterable[tuple[str, ...]]) -> list[Tensor]:
        """Room for one rank's slices. All files use one buffer in turn, which saves faulting in new pages for each."""
        kinds, ends = [], [0]
        for name, *fused in entries:
            _, (rows, *rest) = rank_box(self.specs[name].shape, self.specs[name].split, 0, self.target.tp)
            shape, dtype = (rows * (1 + len(fused)), *rest), self.dtype(name)
            kinds.append((shape, dtype))
            ends.append(ends[-1] + -(-math.prod(shape) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT)
        if len(self._buffer) < ends[-1]:
            self._buffer = np.empty(ends[-1], np.uint8)
        # Each gets a storage of its own, since torch.save writes whole storages.
        return [
            torch.frombuffer(self._buffer, dtype=dtype, count=math.prod(shape), offset=start).view(shape)
            for (shape, dtype), start in zip(kinds, ends, strict=False)
        ]

    def _fill(self, tensor: Tensor, ours: tuple[str, ...], offsets: Shape) -> None:
        if len(ours) == 1:
            self.source.read_into(ours[0], tensor, offsets, self.config)
            return
        by_head = tensor.unflatten(0, (-1, len(ours), self.config.head_width))
        part = self.scratch.empty((len(tensor) // len(ours), *tensor.shape[1:]), tensor.dtype)
        for index, name in enumerate(ours):
            by_head[:, index] = self.source.read_into(name, part, offsets, self.config).view_as(by_head[:, index])

    def finish(self, folder: Path) -> dict[str, Any]:
        self._buffer = np.empty(0, np.uint8)
        (folder / TRACKER).write_text(self._label, encoding="utf-8")
        return {}
