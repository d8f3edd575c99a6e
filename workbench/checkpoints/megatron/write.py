"""Writing Megatron's checkpoints, version 3.0, at any layout: as a file for each rank, or as ``torch_dist``."""

import argparse
import dataclasses
import itertools
import math
import re
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench import store
from workbench.checkpoints.files import WeightsFile
from workbench.checkpoints.megatron import names
from workbench.checkpoints.megatron.arguments import check_writable, needs_core, vocabulary_multiple, write_arguments
from workbench.checkpoints.megatron.distributed import Entry, write_description, write_entries
from workbench.checkpoints.megatron.fusion import Fusion
from workbench.checkpoints.megatron.read import read_megatron
from workbench.checkpoints.megatron.shards import RELEASE, TRACKER, iteration_folder, iteration_name, rank_name
from workbench.checkpoints.pieces import Piece, Shape, rank_box
from workbench.checkpoints.source import Source
from workbench.checkpoints.writer import Target, Writer, with_context
from workbench.errors import Conflict, WorkbenchError
from workbench.models import ModelConfig, stage_layers, stage_of

_PIECE_VALUES = 1 << 22


def check_not_trained_since(out: Path) -> None:
    """Refuse the folder of an earlier conversion if Megatron has saved a newer iteration in it."""
    written: list[str] = []
    latest = out
    with suppress(WorkbenchError):
        written += store.read_manifest(out / store.MANIFEST).files
        latest = iteration_folder(out)
    if TRACKER in written and not any((out / name).is_relative_to(latest) for name in written):
        raise Conflict(f"Megatron has saved {latest} since, which a conversion would hide; choose another folder.")


def _save(content: dict[str, Any], file: Path, lasting: np.ndarray) -> None:
    """Like ``torch.save``, but a thread writes each tensor while torch computes the next CRC, which takes as long.

    Data inside the buffer ``lasting`` is not copied for the thread, because it does not change during this call.
    """
    writes: list[Future[int]] = []

    def write(data: Any) -> int:
        view = np.frombuffer(data, np.uint8)
        writes.append(thread.submit(stream.write, view if np.may_share_memory(view, lasting) else view.copy()))
        return len(view)

    with WeightsFile(file) as stream, ThreadPoolExecutor(1) as thread:
        torch.save(content, SimpleNamespace(write=write, flush=stream.flush))
    for done in writes:
        done.result()


class MegatronWriter(Writer):
    """Writes a file for each rank, which is in memory as a whole."""

    per_rank = True

    def __init__(self, source: Source, config: ModelConfig, target: Target) -> None:
        target = dataclasses.replace(target, core=target.core or needs_core(config) or not self.per_rank)
        check_writable(config, target)
        # Megatron accepts only a positive iteration number, or "release".
        release = source.megatron_names and iteration_folder(source.path).name == RELEASE
        self._label = RELEASE if release or not source.info.step else str(source.info.step)
        if config.kind == "bert" and config.token_types and not config.binary_head:
            # Megatron's BERT reads token types only if it has the binary head.
            source = source.as_model(dataclasses.replace(source.info, config=source.config.replace(binary_head=True)))
            config = config.replace(binary_head=True)
        multiple = vocabulary_multiple(source.info) if config.vocab_size else 1
        super().__init__(source, with_context(config, source).padded(multiple * target.tp), target)
        self._engine = not self.per_rank or source.megatron_names == "transformer_engine"
        self._tensors = names.stored_tensors(self.config)
        self._args = write_arguments(source.info, self.config, target, self.dtype(next(iter(self.specs))))
        if needs_core(config) or not self.per_rank:  # A guess would override the tokenizer in the user's flags.
            self._args["tokenizer_type"] = source.info.megatron.get("tokenizer_type")
        if not self.per_rank:
            self._args |= {"ckpt_format": "torch_dist", "use_dist_ckpt": True}
        elif target.core:
            self._args["transformer_impl"] = "transformer_engine" if self._engine else "local"
        elif source.megatron_names not in (None, "nested"):
            self.notes.append(
                "The source is a Megatron Core model, and the result has the older tensor names, from which Core 0.18 "
                "and later load no weights. For those versions, leave format out."
            )

    def shard_name(self, stage: int, rank: int) -> str:
        return f"{iteration_name(self._label)}/{rank_name(rank, stage, self.target.pp)}/model_optim_rng.pt"

    def _path(self, key: str) -> list[str]:
        """Return a tensor's keys in the nested dicts, as spelled by the Megatron that the arguments came from."""
        if self.target.core:
            return [names.core_spelling(key, self._engine)]
        if "layernorm_epsilon" not in self._args:
            key = key.replace("layernorm.", "norm.")
        if self.config.kind == "biencoder" and self.config.pooling == "pooler":
            key = re.sub(r"^query_model", "question_model", key).replace("projection_enc", "ict_head")
        return names.nesting(key)

    def _held(self, stage: int) -> dict[str, Fusion]:
        """Return the tensors of a pipeline stage, under Megatron's usual names."""
        tp, pp = self.target.tp if self.per_rank else 1, self.target.pp
        held = {key: ours for key, ours in self._tensors.items() if stage_of(ours[0], self.config, pp) == stage}
        if self.per_rank and self.config.tie_embeddings and 0 < stage == pp - 1:
            held[names.OUTPUT] = self._tensors[names.WORDS]
        return {key: Fusion.of(self.config, ours, tp) for key, ours in held.items()}

    def _content(self, rank: int) -> dict[str, Any]:
        args = argparse.Namespace(**{**self._args, "rank": rank})
        return {"args": args, "checkpoint_version": 3.0, "iteration": self.source.info.step}

    def write_shard(self, stage: int, rank: int, file: Path) -> None:
        tp, pp, held = self.target.tp, self.target.pp, self._held(stage)
        first_layer = stage_layers(self.config.layers, pp, stage).start
        boxes = {key: rank_box(fusion.shape, fusion.split, rank, tp) for key, fusion in held.items()}
        tensors = self.assembly.empty(*((boxes[key][1], self._dtype_of(fusion)) for key, fusion in held.items()))
        model: dict[str, Any] = {}
        for key, tensor in zip(held, tensors, strict=True):
            *parents, leaf = self._path(names.shift_layer(key, -first_layer))
            level = model
            for parent in parents:
                level = level.setdefault(parent, {})
            level[leaf] = self._fill(tensor, held[key], boxes[key][0])
            if self.target.core and (linear := re.fullmatch(r"(.*(linear_\w+|output_layer))\.weight", leaf)):
                model[f"{linear[1]}._extra_state"] = None
        if self.target.core and pp == 1:  # A tied output layer stores no weight, but Megatron expects this entry.
            model["output_layer._extra_state"] = None
        _save({**self._content(stage * tp + rank), "model": model}, file, self.assembly.memory)

    def _dtype_of(self, fusion: Fusion) -> torch.dtype:
        return self.dtype(next(iter(fusion.members)))

    def _fill(self, block: Tensor, fusion: Fusion, offsets: Shape) -> Tensor:
        """Fill the block of one of Megatron's tensors that starts at ``offsets`` from our tensors."""
        for name, starts, sizes, rows in fusion.parts(offsets, tuple(block.shape)):
            if isinstance(rows, slice):
                self.source.read_into(name, block[rows], starts, self.config)
            else:
                block.index_copy_(0, rows, self.read(name, starts, sizes).to(block.dtype))
        return block

    def finish(self, folder: Path) -> Source:
        (folder / TRACKER).write_text(self._label, encoding="utf-8")
        return read_megatron(folder)


class DistributedWriter(MegatronWriter):
    """Writes ``torch_dist``, which Megatron loads at any layout. Only one piece of a tensor is in memory at a time."""

    per_rank = False

    def shard_name(self, stage: int, rank: int) -> str:
        return f"{iteration_name(self._label)}/__{stage * self.target.tp + rank}_0.distcp"

    def _block(self, fusion: Fusion, offsets: Shape, sizes: Shape, stacked: Shape) -> Tensor:
        (block,) = self.assembly.empty((sizes, self._dtype_of(fusion)))
        return self._fill(block, fusion, offsets).view(stacked)

    def _entries(self, stage: int, rank: int) -> list[Entry]:
        entries, layers = [], self.config.layers
        for key, fusion in self._held(stage).items():
            if rank and fusion.split is None:
                continue
            (path,) = self._path(key)
            layer = [int(number) for number in re.findall(r"(?<=\.layers\.)\d+", path)]  # Empty outside the layers.
            name, dtype = re.sub(r"(?<=\.layers)\.\d+", "", path), self._dtype_of(fusion)
            (start, *offsets), (rows, *sizes) = rank_box(fusion.shape, fusion.split, rank, self.target.tp)
            step = max(_PIECE_VALUES // math.prod(sizes), 1)
            for row in range(0, rows, step):
                at, size = (start + row, *offsets), (min(step, rows - row), *sizes)
                stacked = (1,) * len(layer) + size
                piece = Piece((*layer, *at), stacked, dtype, partial(self._block, fusion, at, size, stacked))
                entries.append(Entry(name, (layers,) * len(layer) + fusion.shape, piece))
            if not rank and (linear := re.fullmatch(r"(.*\.linear_\w+)\.weight", name)):  # Loading fails without these.
                entries.append(Entry(f"{linear[1]}._extra_state/shard_{layer[0]}_{layers}"))
        return entries

    def write_shard(self, stage: int, rank: int, file: Path) -> None:
        write_entries(file, self._entries(stage, rank))

    def finish(self, folder: Path) -> Source:
        places = itertools.product(range(self.target.pp), range(self.target.tp))
        files = {Path(self.shard_name(*place)).name: self._entries(*place) for place in places}
        write_description(folder / iteration_name(self._label), files, self._content(0))
        return super().finish(folder)
