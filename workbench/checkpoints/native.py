"""The "workbench" format: a folder of safetensors shards with a manifest. Any parallel layout can read it."""

import dataclasses
import json
import re
import shutil
import uuid
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from workbench import store
from workbench.checkpoints.files import map_safetensors, reading, tokenizer_files, write_safetensors
from workbench.checkpoints.history import History
from workbench.checkpoints.pieces import Piece, check_cover, rank_box
from workbench.checkpoints.source import CheckpointInfo, Source, check_shape, listed, weight_name
from workbench.checkpoints.writer import Target, Writer
from workbench.errors import Conflict, Damaged, InvalidValue, NotFound, WorkbenchError
from workbench.models import ModelConfig, stage_of, tensor_specs

KIND, VERSION = "checkpoint", 1
_MODEL = "the model"  # Only save_sharded puts this input in a manifest, so it marks weights that training saved.
_PLACES = "DCP_SHARDING_INFO"  # Where Distributed Checkpoint records the offsets of a file's pieces.


def _summary(info: CheckpointInfo, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    """Return the description of a checkpoint that its manifest holds."""
    megatron = store.without_paths(info.megatron)
    return {**vars(info), "config": info.config.to_dict(), "megatron": megatron, "shapes": dict(shapes)}


def is_native(path: Path) -> bool:
    return any(path.glob("shard-*.safetensors"))


def is_run(path: Path) -> bool:
    return (path / store.MANIFEST).exists() and (path / "status.json").exists()


def check_not_trained(out: Path) -> None:
    """Refuse a folder that training wrote, or that a run would take for one of its own checkpoints."""
    manifest = out / store.MANIFEST
    saved = manifest.is_file() and f'"{_MODEL}":'.encode() in manifest.read_bytes()  # It may be too damaged to parse.
    if saved or (out.parent.name == "checkpoints" and is_run(out.parent.parent)):
        raise Conflict(
            f"{out} is where training keeps a checkpoint, which no conversion replaces; choose another folder."
        )


def last_of_run(run: Path) -> Path:
    """Return the latest checkpoint of a run that was saved completely."""
    steps = [path for path in run.glob("checkpoints/*") if re.fullmatch(r"step-\d+", path.name)]
    steps.sort(key=lambda path: int(path.name[5:]), reverse=True)
    unfinished: list[Path] = []
    for path in steps:
        if (path / store.MANIFEST).exists() or (path / store.STAGING / store.MANIFEST).exists():
            if unfinished:
                warnings.warn(f"{unfinished[0]} is unfinished, so {path.name} is used.", stacklevel=2)
            return path
        if (path / store.STAGING).exists():
            unfinished.append(path)
        elif path.is_symlink() or any(path.glob("*.safetensors")):
            raise Damaged(
                f"{path} is the run's last checkpoint, and its {store.MANIFEST} is missing; restore it, or give the "
                "folder of an earlier step."
            )
    raise NotFound(f"The run in {run} has no finished checkpoint; train until it has saved one.")


def read_native(path: Path) -> Source:
    folder = store.open_folder(path, KIND, VERSION)
    return _read(folder.path, folder.summary, [name for name in folder.files if name.endswith(".safetensors")])


def _read(path: Path, summary: dict[str, Any], shards: Iterable[str]) -> Source:
    pieces: dict[str, list[Piece]] = {}
    files = {}
    for file in (path / shard for shard in shards):
        tensors, metadata = map_safetensors(file)
        with reading(file):
            places = json.loads(metadata[_PLACES])
            for name, tensor in tensors.items():
                pieces.setdefault(name, []).append(Piece.of(tensor, tuple(map(int, places[name]["saved_offsets"]))))
        files[file] = {name: tensor.numel() for name, tensor in tensors.items()}
    with reading(path / store.MANIFEST):
        fields = {field.name: summary[field.name] for field in dataclasses.fields(CheckpointInfo)}
        info = CheckpointInfo(**{**fields, "config": ModelConfig.from_dict(fields["config"])})
        shapes = {name: tuple(shape) for name, shape in summary["shapes"].items()}
        for name in {**shapes, **pieces}:
            check_cover(path, name, pieces.get(name, []), shapes.get(name, (0,)))
        for name, spec in tensor_specs(info.config).items():
            check_shape(path, name, shapes[name], spec.shape)
    return Source(
        format="workbench",
        path=path,
        info=info,
        pieces=pieces,
        files=files,
        reopen=partial(read_native, path),
        has_optimizer=len(pieces) > len(tensor_specs(info.config)),
    )


class NativeWriter(Writer):
    """Writes, from one process, the files that a job of the target layout would have written."""

    keeps_optimizer = True

    def __init__(self, source: Source, config: ModelConfig, target: Target) -> None:
        super().__init__(source, config.padded(target.tp), target)
        info = dataclasses.replace(source.info, config=self.config, layout={"tp": target.tp, "pp": target.pp, "dp": 1})
        self.summary = _summary(info, {name: source.shape(name, self.config) for name in self.names})

    def shard_name(self, stage: int, rank: int) -> str:
        return f"shard-{stage * self.target.tp + rank + 1:05d}-model-00001-of-00001.safetensors"

    def write_shard(self, stage: int, rank: int, file: Path) -> None:
        pieces = {}
        for name in self.names:
            shape, spec = self.source.shape(name, self.config), self.specs.get(weight_name(name))
            axis = spec.split if spec and spec.shape == shape else None
            if stage_of(weight_name(name), self.config, self.target.pp) == stage and (axis is not None or rank == 0):
                pieces[name] = self.piece(name, *rank_box(shape, axis, rank, self.target.tp))
        places = {name: {"saved_offsets": piece.offsets} for name, piece in pieces.items()}
        write_safetensors(file, pieces, {_PLACES: json.dumps(places), "DCP_VERSION": "1.0"})

    def finish(self, folder: Path) -> Source:
        return _read(folder, self.summary, sorted(file.name for file in folder.glob("shard-*")))


def save_sharded(
    out: store.StrPath,
    tensors: Mapping[str, Tensor],
    info: CheckpointInfo,
    *,
    tokenizer: store.StrPath | None = None,
    history: History | None = None,
    origin: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    group: dist.ProcessGroup | None = None,
) -> Path:
    """Write one checkpoint from all ranks of ``group``, or from one process. Every rank returns when it is complete.

    ``tensors`` holds this rank's weights, and any optimizer tensors under their ``moment_name``. A tensor that several
    ranks pass is written once. ``tokenizer`` is a folder with its files. Only the first rank needs the ``history``,
    and the ``origin``, which says in words what the weights were made from.
    To save from a background thread, pass CPU copies of the tensors and a gloo ``group`` that nothing else uses.
    """
    import torch.distributed.checkpoint as dcp

    root, alone = store.as_path("out", out), not dist.is_initialized()
    gathered: list[Any] = [{name: tuple(tensor.shape) for name, tensor in tensors.items()}]
    if not alone:
        mine, gathered = gathered[0], [None] * dist.get_world_size(group)
        dist.all_gather_object(gathered, mine, group)
    shapes = {name: shape for part in gathered for name, shape in part.items()}
    if wrong := [name for name, spec in tensor_specs(info.config).items() if shapes.get(name) != spec.shape]:
        raise InvalidValue(f"{listed(wrong)}: missing, or not of the shape that the config gives; pass every weight.")

    def on_first_rank(work: Callable[[], object]) -> None:
        """Run ``work`` on the first rank, and raise its error on every rank, so that no rank waits forever."""
        failure: list[WorkbenchError | None] = [None]
        if alone or dist.get_rank(group) == 0:
            try:
                work()
            except WorkbenchError as error:
                failure = [error]
        if not alone:
            dist.broadcast_object_list(failure, group=group, group_src=0)
        if failure[0] is not None:
            raise failure[0]

    def describe() -> dict[str, Any]:
        for file in () if tokenizer is None else tokenizer_files(store.as_path("tokenizer", tokenizer)):
            shutil.copyfile(file, job.path / file.name)
        (history or History()).write(job.path)
        return _summary(info, shapes)

    # The random input makes this plan unique, so the store never takes an earlier checkpoint for this one.
    plan = store.Plan(KIND, VERSION, {"step": info.step}, {_MODEL: uuid.uuid4().hex}, dict(origin or {}))
    job = store.Build(root, plan)
    with ExitStack() as writing:
        on_first_rank(lambda: writing.enter_context(store.build(root, job.plan, overwrite=overwrite)))
        writer = dcp.HuggingFaceStorageWriter(str(job.path), save_distributed=True)
        writer.per_thread_copy_ahead = 0  # Otherwise it opens a stream on this thread's current GPU, which is GPU 0.
        state = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "torch.distributed is disabled")
                dcp.save(state, storage_writer=writer, process_group=group, no_dist=alone)
        except dcp.CheckpointException as error:  # It is not a subclass of Exception, so callers would miss it.
            rank, (cause, _) = min(error.failures.items())
            with store.naming_a_full_disk(root):
                raise WorkbenchError(f"Rank {rank} could not write to {root} ({cause}); check the disk.") from cause
        on_first_rank(lambda: job.finish(describe))
    return root
