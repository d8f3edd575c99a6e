"""Loading a run's weights and optimizer state, and saving them asynchronously while training goes on."""

import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

from torch import Tensor

from workbench.checkpoints import CheckpointInfo, Source, save_sharded
from workbench.checkpoints.history import History
from workbench.checkpoints.source import weight_name
from workbench.models import initial_tensor, tensor_specs
from workbench.store import cite
from workbench.store.files import sync
from workbench.train.folder import RunFolder
from workbench.train.layout import Layout
from workbench.train.objective import Objective
from workbench.train.optimizer import Optimizer
from workbench.train.origin import text_files
from workbench.train.parallel import ModelPart, assign
from workbench.train.ranks import Ranks


@dataclass(frozen=True)
class Origin:
    """A checkpoint to start from, or None for fresh weights. If ``step`` > 0, its optimizer state is loaded too."""

    checkpoint: Source | None = None
    step: int = 0


@dataclass(frozen=True)
class Assignment:
    """Everything that the trainer sends to its workers."""

    folder: RunFolder
    objective: Objective
    layout: Layout
    origin: Origin
    until: int
    identity: str  # A fingerprint of the settings and the data. It must be the same on all nodes.
    history: History | None  # It is saved with the checkpoints. Only node 0 has it.


class State:
    """This rank's weights and optimizer state. Creating it loads or initializes them."""

    def __init__(self, assignment: Assignment, part: ModelPart, optimizer: Optimizer, ranks: Ranks) -> None:
        self._folder, self._objective, self._history = assignment.folder, assignment.objective, assignment.history
        self._part, self._optimizer, self._ranks = part, optimizer, ranks
        self._inherited = CheckpointInfo(part.config)
        self._writer = ThreadPoolExecutor(1)
        self._saving: Future[None] | None = None
        tensor_specs(part.config)  # Cached now, because building a model is not safe in the writer's thread.
        self._load(assignment.origin)
        self._text_files = (
            text_files(self._objective.tokenizer, assignment.origin.checkpoint) if ranks.rank == 0 else {}
        )

    def _load(self, origin: Origin) -> None:
        weights, config, source = self._part.weights(), self._part.config, origin.checkpoint
        if source is None:
            for name, weight in weights.items():
                assign(weight, initial_tensor(config, name, self._objective.config.seed))
            return
        self._inherited = source.info
        if origin.step:
            # A weight that was frozen until now has no moments.
            weights |= {name: value for name, value in self._optimizer.moments.items() if name in source.pieces}
            self._optimizer.restore_counters((source.info.state or {}).get("optimizer", {"updates": origin.step}))
        source.load_into(weights, config)

    def save(self, step: int) -> None:
        """Wait for the previous save, copy the state to CPU memory, and start writing it in a thread."""
        self.finish()
        objective = self._objective
        held = self._part.weights() | self._optimizer.moments
        tensors = {name: value for name, value in held.items() if weight_name(name) not in self._part.tied_copies}
        layout = self._ranks.layout
        info = CheckpointInfo(
            self._part.config,
            step,
            layout={"tp": layout.tp, "pp": layout.pp, "dp": layout.dp},
            counters={**self._inherited.counters, "consumed_train_samples": step * objective.config.global_batch_size},
            state={
                "optimizer": self._optimizer.counters(),
                "train_config": asdict(objective.config),
                "inputs": objective.inputs,
                "left_out": objective.left_out,
            },
            megatron=self._inherited.megatron,
        )
        copies = {name: value.detach().to("cpu", copy=True) for name, value in tensors.items()}
        self._saving = self._writer.submit(self._write, copies, info)

    def _write(self, tensors: dict[str, Tensor], info: CheckpointInfo) -> None:
        leading = self._ranks.rank == 0
        with tempfile.TemporaryDirectory() as files:
            if leading:
                sync(self._folder.metrics_file)  # The metrics up to this step must be on disk before the checkpoint.
            for name, content in self._text_files.items():
                Path(files, name).write_bytes(content)
            path = self._folder.checkpoint_path(info.step)
            try:
                save_sharded(
                    path,
                    tensors,
                    info,
                    tokenizer=files,
                    history=self._history and self._history.at_step(info.step),
                    origin={"run": cite(self._folder.manifest)} if leading else None,
                    group=self._ranks.saving_group,
                )
            finally:
                if leading:  # After a failure this deletes the unfinished save, which may have filled the disk.
                    self._folder.prune(self._objective.config.keep_checkpoints)

    def check(self) -> None:
        """Raise the error of a save that has failed."""
        if self._saving is not None and self._saving.done():
            self.finish()

    def finish(self) -> None:
        """Wait for the save in progress, and raise its error if it fails."""
        saving, self._saving = self._saving, None
        if saving is not None:
            saving.result()
