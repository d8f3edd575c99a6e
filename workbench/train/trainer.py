"""Checking a run's settings, and starting its workers."""

import sys
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import pandas as pd

from workbench import launch, store
from workbench.checkpoints import Source, open_checkpoint
from workbench.checkpoints.history import History
from workbench.checkpoints.source import listed
from workbench.database import HasDatabase
from workbench.database.agreement import known_tokenizer
from workbench.errors import Conflict, InvalidValue, OutOfRange, WorkbenchError, check_bool, check_float, check_int
from workbench.launch.rendezvous import NODE_WAIT_SECONDS
from workbench.models import ModelConfig
from workbench.train import replacing
from workbench.train.batches import Arrays, train_batch
from workbench.train.config import TrainConfig, fixed_settings
from workbench.train.defaults import automatic_precision, with_defaults
from workbench.train.folder import KIND, VERSION, RunFolder
from workbench.train.ict import InverseCloze
from workbench.train.language import CausalLM, MaskedLM
from workbench.train.layout import Layout, check_layout
from workbench.train.log import end_run
from workbench.train.loop import train
from workbench.train.memory import checkpoint_bytes, memory_plan
from workbench.train.objective import Objective, Task
from workbench.train.origin import Lineage, adjusted, completed, in_words
from workbench.train.retro import RetroLM
from workbench.train.run import Run, started_here
from workbench.train.state import Assignment, Origin

_KEEP_CHECKPOINTS = 2


def _default_objective(task: Task) -> Objective:
    if isinstance(task.data, HasDatabase):
        return RetroLM(task)
    return {"gpt": CausalLM, "bert": MaskedLM, "biencoder": InverseCloze, "retro": RetroLM}[task.model.kind](task)


def _checked(name: str, value: Any, kind: type, default: Callable[[], Any]) -> Any:
    if value is not None and not isinstance(value, kind):
        raise InvalidValue(f"{name}={value!r} is not valid; give a {kind.__name__}.")
    return default() if value is None else value


class Trainer:
    """Trains ``model`` on ``data`` in worker processes, and keeps the run in the folder ``out``.

    Args:
        model: A ``ModelConfig``, or a hub name or checkpoint of any format whose weights the run starts from.
        data: A ``Corpus`` or ``Blend``; a ``RetroInspector`` for a Retro, and for the GPT that is its baseline.
        out: The folder of the run.
        config: How to train. By default ``TrainConfig()``.
        layout: How the model is split over ranks. By default one process.
        valid: The validation data.
        valid_fraction: Without ``valid``, this share of ``data`` is held out. 0 holds out nothing.
        drop_leaks: Drop training documents that nearly copy a validation document, and validation documents that the
            starting weights were trained on. A resumed run keeps the documents that it began with.
        resume: A checkpoint of another run to continue from, with its step and its optimizer state.
        model_settings: Changes to the model, such as ``{"dropout": 0.0}`` or ``{"max_positions": 4096}``.
        objective: A subclass of ``Objective``. By default the model's kind decides.
        device: "auto" for the accelerator if one works, "cpu", or a kind such as "cuda", "mps" or "tpu".
        nodes: This machine's place among several; by default that in a SLURM step, or else alone.
        overwrite: Replace a run in ``out`` that has other settings, once the new run has a whole checkpoint.
            One with the same settings is continued.
    """

    config: TrainConfig

    def __init__(
        self,
        model: ModelConfig | store.StrPath | Source,
        data: Any,
        out: store.StrPath,
        config: TrainConfig | None = None,
        layout: Layout | None = None,
        *,
        valid: Any = None,
        valid_fraction: float = 0.05,
        drop_leaks: bool = True,
        resume: store.StrPath | None = None,
        model_settings: Mapping[str, Any] | None = None,
        objective: Callable[[Task], Objective] | None = None,
        device: str = "auto",
        nodes: launch.Nodes | None = None,
        overwrite: bool = False,
    ) -> None:
        self.out = store.as_path("out", out)
        self.layout: Layout = _checked("layout", layout, Layout, Layout)
        self.nodes: launch.Nodes = _checked("nodes", nodes, launch.Nodes, launch.Nodes.detect)
        config = _checked("config", config, TrainConfig, TrainConfig)
        self._folder, self._overwrite = RunFolder(self.out), check_bool("overwrite", overwrite)

        source = None if isinstance(model, ModelConfig) else open_checkpoint(model)
        resumed = None if resume is None else open_checkpoint(resume)
        if source and source.with_encoder and self._has_begun_as((other := source.with_encoder()).config, resumed):
            source = other
        settings = _checked("model_settings", model_settings, Mapping, dict)
        architecture = adjusted(source.config if source else cast(ModelConfig, model), settings, source is not None)
        for checkpoint in filter(None, (source, resumed)):
            checkpoint.check()
        start = resumed or source
        config = with_defaults(config, architecture, start)
        if config.freeze_base and (architecture.kind != "retro" or start is None):
            raise InvalidValue(
                "freeze_base=True needs a Retro whose base is already trained; give wb.retrofit(gpt) as the model."
            )
        tokenizer = known_tokenizer(start.tokenizer) if start else None
        task = Task(architecture, data, valid, check_float("valid_fraction", valid_fraction, 0, 1), config, tokenizer)
        make, drop_leaks = objective or _default_objective, check_bool("drop_leaks", drop_leaks)
        self._adopt(make(task), task)

        check_layout(self.layout, self.model, self.config)
        if self.layout.ranks % self.nodes.count:
            raise InvalidValue(
                f"{self.layout} has {self.layout.ranks} rank(s), which node_count={self.nodes.count} cannot share "
                "evenly; the layout counts the ranks of all nodes."
            )
        self.device = launch.resolve_device(device, self.layout.ranks // self.nodes.count)

        self.fresh_weights: tuple[str, ...] = source.fresh if source else ()
        if self.fresh_weights and not isinstance(model, Source):
            warnings.warn(f"{listed(self.fresh_weights)}: not in the checkpoint, so they start fresh.", stacklevel=2)

        # The plan identifies the run: a folder with the same plan is resumed.
        inputs = dict(self.objective.inputs)
        self._origin = Origin()
        if source is not None:
            if self._is_ours(source.path):
                raise InvalidValue(
                    f"model={source.path} lies in out={self.out}. To continue that run, give the model that it began "
                    "with; to start a new one from these weights, choose another folder."
                )
            inputs["the starting weights"] = source.fingerprint()
            self._origin = Origin(source)
        if resumed is not None and not self._is_ours(resumed.path):
            self._check_resumable(resumed)
            inputs["resume"] = resumed.fingerprint()
            self._origin = Origin(resumed, resumed.info.step)
        elif resumed is not None and resumed.path.resolve() != list(self._folder.checkpoints().values())[-1].resolve():
            raise InvalidValue(
                f"resume={resumed.path} is not its run's last checkpoint; to branch, choose another out."
            )
        described = {f"model.{name}": value for name, value in self.model.padded(1).to_dict().items()}
        parameters = {"objective": type(self.objective).__name__, **described, **fixed_settings(self.config)}
        parameters |= {} if drop_leaks else {"drop_leaks": False}
        words = in_words(task, self.objective, source, resumed if "resume" in inputs else None)
        self._plan = store.Plan(KIND, VERSION, parameters, inputs, words)
        if resumed is not None and "resume" not in inputs and (differences := self._folder.differences(self._plan)):
            raise Conflict(
                f"resume={resumed.path} belongs to the run in out, which has other settings: {'; '.join(differences)}. "
                "Replacing that run would delete the checkpoint that this one needs; choose another out."
            )

        # Create the objective again if documents must be dropped, or if the starting weights attended to padding.
        self._lineage = Lineage(source, so_far := self._own_checkpoint() or resumed)
        whole, sees_padding = self.objective, self._lineage.inherited.sees_padding
        left_out = self._lineage.left_out(whole, drop_leaks)
        if left_out or sees_padding != task.sees_padding:
            self._adopt(make(replace(task, left_out=left_out, sees_padding=sees_padding)), task)
            self.objective.inputs = whole.inputs  # The plan names the data before any documents are dropped.
            if len(whole.valid) and not len(self.objective.valid):
                warnings.warn("No validation text is left, so this run is not validated.", stacklevel=2)
        if self.config.precision == "auto":
            earlier = ((so_far and so_far.info.state) or {}).get("train_config", {}).get("precision")
            precision = automatic_precision(self.device, earlier)
            self.objective.config = self.config = self.config.replace(precision=precision)

    def _has_begun_as(self, model: ModelConfig, resumed: Source | None) -> bool:
        """Whether the run to be continued is a Retro of this form."""
        stored = store.flatten({"model": resumed.config.to_dict()}) if resumed else self._folder.parameters()
        names, settings = ("kind", "cross_attention", "retro_layers", "encoder_layers", "encoder_norm"), model.to_dict()
        return all(stored.get(f"model.{name}") == settings[name] for name in names)

    def _adopt(self, objective: Objective, task: Task) -> None:
        objective.model = completed(objective, task.tokenizer)
        if not len(objective.valid):
            objective.config = replace(objective.config, val_every=0)
        self.objective, self.model, self.config = objective, objective.model, objective.config

    def _own_checkpoint(self) -> Source | None:
        """The last checkpoint in ``out``, if that holds this run. Errors are ignored here; ``start`` reports them."""
        with suppress(WorkbenchError):
            if self._folder.differences(self._plan) == [] and (saved := self._folder.checkpoints()):
                return open_checkpoint(saved[max(saved)])
        return None

    @cached_property
    def _history(self) -> History | None:
        saving = self.nodes.rank == 0 and self.config.save_checkpoints
        return self._lineage.history(self.objective) if saving else None

    @property
    def starting_checkpoint(self) -> Source | None:
        """The checkpoint that the run starts from, or None if it starts from fresh weights."""
        return self._origin.checkpoint

    def __repr__(self) -> str:
        return f"Trainer({self.model}, {self.config}, {self.layout})"

    def _is_ours(self, checkpoint: Path) -> bool:
        checkpoint, saved = checkpoint.resolve(), self._folder.checkpoints().values()
        linked = checkpoint in [path.resolve() for path in saved]
        return linked or checkpoint == self.out or checkpoint.is_relative_to(self.out / "checkpoints")

    def _check_resumable(self, source: Source) -> None:
        step, consumed = source.info.step, source.info.counters.get("consumed_train_samples")
        if not source.has_optimizer or not step:
            raise InvalidValue(
                f"resume={source.path} holds weights only; pass it as the model to start a new run from it."
            )
        stored, ours = (
            vars(config.replace(vocab_size=self.model.vocab_size, padded_vocab_size=None))
            for config in (source.config, self.model)
        )
        for name in stored:
            if stored[name] != ours[name] and "dropout" not in name:
                raise InvalidValue(
                    f"resume={source.path} has {name}={stored[name]!r:.80}, and the model {ours[name]!r:.80}; give the "
                    "checkpoint as the model too."
                )
        if consumed and consumed != step * self.config.global_batch_size:
            raise InvalidValue(
                f"resume={source.path} has read {consumed:,} samples in {step:,} steps, so global_batch_size="
                f"{self.config.global_batch_size} would lose its place in the data; keep its batch size."
            )
        if step >= self.config.train_steps:
            raise InvalidValue(f"resume={source.path} is at step {step}; raise train_steps={self.config.train_steps}.")

    def fit(self, until: int | None = None) -> Run:
        """Train to the last step, or pause at step ``until``. It continues from the last checkpoint in ``out``."""
        return self.start(until).wait()

    def start(self, until: int | None = None, *, detached: bool = False) -> Run:
        """Start ``fit(until)`` in the background. The workers end with this kernel, unless they are ``detached``."""
        steps, detached = self.config.train_steps, check_bool("detached", detached)
        until = steps if until is None else min(check_int("until", until), steps)
        if until < steps and not self.config.save_checkpoints:
            raise InvalidValue(f"until={until} could not be continued with save_checkpoints=False; change either.")
        sys.audit("workbench.train", self.out)  # This is how a sweep learns of its notebook's runs.
        request = self._plan.identity, self.config, self.layout, self.device, until, detached
        if live := started_here(self.out, request):
            return live
        replacing.recover(self.out)
        if self._continues() and self._reached() >= until and not Run(self.out).running:
            self._finish_after_crash()
            return Run(self.out)
        if self.nodes.rank > 0:
            assignment = self._assignment(self._await_node_0(), until)
            return Run(self.out).watch(self._launch(assignment, detached), assignment.folder, detached, request)
        with store.writer_lock(self.out):
            assignment = self._prepare(until)
            job = self._launch(assignment, detached)
            try:
                assignment.folder.write_starting(assignment.origin.step, job.pids[0])
                return Run(self.out).watch(job, assignment.folder, detached, request)
            except BaseException:
                job.kill()
                raise

    def _finish_after_crash(self) -> None:
        """If the workers died after their last save, prune the checkpoints and write the final status for them."""
        if self._folder.status()["state"] in ("killed", "failed"):
            with store.writer_lock(self.out):
                step = self._reached()
                self._folder.keep_rows(step)
                self._folder.prepare(self.config.keep_checkpoints)
                end_run(self._folder, "finished" if step >= self.config.train_steps else "paused", step)

    def _prepare(self, until: int) -> Assignment:
        """Make ``out`` ready for the workers. The caller holds its lock."""
        folder = RunFolder(self.out)
        if replacing.current(self.out).is_launching():
            raise Conflict(f"Another process is starting {self.out}; attach with Run(path), or choose another folder.")
        replacing.clean_up(self.out)
        continues = self._continues()
        if self.config.save_checkpoints:
            store.require_space(self.out, checkpoint_bytes(self.objective), "A checkpoint")
        # Without a checkpoint, even the same run starts again from its first step, and so replaces its metrics.
        if folder.has_results() and not (continues and folder.has_checkpoints()):
            folder = replacing.staged(self.out, self._plan)
        elif not continues:
            folder.clear()
            (self.out / "status.json").unlink(missing_ok=True)
        else:
            store.unseal(self.out)
        assignment = self._assignment(folder, until)
        folder.write_manifest(self._plan, self._summary(folder, assignment.origin.step))
        folder.prepare(self.config.keep_checkpoints)
        return assignment

    def _summary(self, folder: RunFolder, step: int) -> dict[str, Any]:
        """The manifest's summary for the attempt that starts after ``step``. Some values come from the last attempt."""
        config, keep, changes = self.config, _KEEP_CHECKPOINTS, []
        if folder.staging is None and folder.differences(self._plan) == []:
            stored = folder.summary
            keep = stored["config"]["keep_checkpoints"]
            changes = [min(change, step) for change in stored.get("val_samples_changed_after", ())]
            if stored["config"]["val_samples"] != config.val_samples:
                changes.append(step)
        return {
            "config": asdict(replace(config, keep_checkpoints=config.keep_checkpoints or keep)),
            "layout": asdict(self.layout),
            "nodes": self.nodes.count,
            "device": self.device,
            "val_samples_changed_after": changes,
        }

    def _await_node_0(self) -> RunFolder:
        """Wait until node 0, which alone prepares the folder, has started this run."""
        deadline, staged = time.monotonic() + NODE_WAIT_SECONDS, replacing.staged(self.out, self._plan)
        while True:
            folder = staged if staged.is_staged else RunFolder(self.out)
            if (folder is staged or self._continues()) and folder.stored_status()["state"] == "starting":
                return folder
            if time.monotonic() > deadline:
                raise Conflict(
                    f"Node 0 has not started this run in {self.out}; run the same command on every node, with a "
                    "folder that they share."
                )
            time.sleep(0.2)

    def _continues(self) -> bool:
        """Whether ``out`` holds this run. Another is refused, unless it may be replaced or has nothing to lose."""
        differences = self._folder.differences(self._plan)
        if differences and not self._overwrite and self._folder.has_results():
            refusal = store.refuse_changed(self.out, differences, "a run")
            raise Conflict(f"{refusal} To carry its state into another folder, pass resume=.")
        return differences == []

    def _reached(self) -> int:
        """The last step that does not need to be trained again."""
        status = self._folder.status()
        if status["state"] == "finished" and not self.config.save_checkpoints:
            return int(status["step"])
        return max(self._folder.checkpoints(), default=0)

    def _latest_origin(self) -> Origin:
        saved, broken = self._folder.checkpoints(), self._folder.incomplete()
        step = max(saved, default=0)
        origin = Origin(open_checkpoint(saved[step]), step) if saved else self._origin
        for path in broken[::-1]:
            if not saved and self._folder.has_checkpoints():
                open_checkpoint(path)  # No checkpoint is usable. This raises an error that names the damage.
            if path > self._folder.checkpoint_path(step):
                whence = f"the last complete checkpoint, of step {step}" if saved else f"step {origin.step}"
                warnings.warn(f"The checkpoint {path.name} is incomplete; resuming from {whence}.", stacklevel=6)
        return origin

    def _assignment(self, folder: RunFolder, until: int) -> Assignment:
        origin = self._latest_origin() if folder.staging is None else self._origin
        folder.first_step = origin.step + 1
        identity = store.fingerprint(self._plan.identity, asdict(self.config), asdict(self.layout), origin.step, until)
        return Assignment(folder, self.objective, self.layout, origin, until, identity, self._history)

    def _launch(self, assignment: Assignment, detached: bool) -> launch.Job:
        return launch.start(
            train,
            assignment,
            ranks=self.layout.ranks // self.nodes.count,
            distributed=self.layout.ranks > 1,
            device=self.device,
            nodes=self.nodes,
            detached=detached,
            logs=self.out / "logs" / f"node-{self.nodes.rank}",
        )

    def batch(self, step: int) -> Arrays:
        """The global batch of ``step``, counted from 1, exactly as the workers read it. "sample" numbers its rows."""
        step = check_int("step", step, 0)
        if not 1 <= step <= self.config.train_steps:
            raise OutOfRange(f"step {step} does not exist; give a whole number from 1 to {self.config.train_steps}.")
        return train_batch(self.objective.train, self.config, step)

    def browse(self, step: int = 1) -> Any:
        """A widget that shows each batch with its masks, starting at ``step``."""
        from workbench.views.batch_stepper import BatchStepper

        return BatchStepper(self, step)

    def memory(self, layout: Layout | None = None) -> pd.DataFrame:
        """What each rank holds, and its estimated memory in GB, under ``layout`` or else this trainer's layout."""
        layout = _checked("layout", layout, Layout, lambda: self.layout)
        check_layout(layout, self.model, self.config)
        return pd.DataFrame(memory_plan(self.objective, layout, self.device, self.nodes.count)).rename_axis("rank")

    def plot_layout(self, layout: Layout | None = None, ax: Any = None) -> Any:
        """Draw the table of ``memory(layout)`` on the matplotlib axes ``ax``, or on a new figure."""
        from workbench.views.layout import plot_layout

        return plot_layout(self.memory(layout), layout or self.layout, ax)
