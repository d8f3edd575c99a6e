"""The training loop, as each rank runs it."""

import itertools
import math
import time
import traceback
from collections import defaultdict
from threading import Event

import torch

from workbench import store
from workbench.errors import InvalidValue, WorkbenchError
from workbench.launch import Worker, devices
from workbench.train import replacing
from workbench.train.batches import Loader, train_batch
from workbench.train.engine import Engine
from workbench.train.layout import micro_batch_size
from workbench.train.log import Log, peak_flops, peak_memory, with_perplexity
from workbench.train.memory import flops_per_token
from workbench.train.objective import Metrics
from workbench.train.optimizer import Optimizer
from workbench.train.parallel import ModelPart
from workbench.train.ranks import Ranks
from workbench.train.state import Assignment, State

_TRIAL_BATCHES = 2
_Report = dict[str, tuple[float, float]]  # One replica's Metrics, as plain numbers.


def train(worker: Worker, assignment: Assignment) -> None:
    folder = assignment.folder
    terminating = worker.defer_termination()
    with store.writer_lock(folder.path) if worker.rank == 0 else store.naming_a_full_disk(folder.path):
        try:
            _Loop(worker, assignment).run(terminating)
        except BaseException:
            folder.record_failure(f"rank-{worker.rank}", f"Worker {worker.rank} failed:\n{traceback.format_exc()}")
            raise


def _means(reports: list[_Report]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    counts: dict[str, float] = defaultdict(float)
    for report in reports:
        for name, (total, count) in report.items():
            totals[name] += total
            counts[name] += count
    return {name: total / (counts[name] or 1) for name, total in totals.items()}


class _Loop:
    def __init__(self, worker: Worker, assignment: Assignment) -> None:
        self.folder, self.objective, self.until = assignment.folder, assignment.objective, assignment.until
        self.config = config = self.objective.config
        layout = assignment.layout
        self.ranks = ranks = Ranks(layout, worker.rank, torch.device(worker.device))
        if len(set(ranks.gather(assignment.identity))) > 1:
            raise InvalidValue("The nodes were given different settings or data; run the same command on each.")

        self.objective.fixed_shapes = devices.compiles(ranks.device.type)
        part = ModelPart(self.objective, ranks)
        self.engine = Engine(self.objective, part, ranks)
        part.allocate()
        self.optimizer = Optimizer(part, self.objective, ranks)
        self.state = State(assignment, part, self.optimizer, ranks)
        devices.end_step(ranks.device.type)
        self.step = assignment.origin.step
        self.log = Log(self.folder, self.step) if ranks.rank == 0 else None
        best = self.folder.best_rows()[-1] if self.log else None
        self.best = min(ranks.gather(best["val_loss"] if best else math.inf))

        share = config.global_batch_size // layout.dp
        rows = slice(ranks.replica * share, (ranks.replica + 1) * share)
        self.loader = Loader(self.objective, rows, micro_batch_size(config, layout), ranks.device)
        self.peak = peak_flops(devices.device_name(ranks.device.type), config.precision)
        self.flops_per_token = flops_per_token(self.objective)
        self.unread: list[tuple[Metrics, torch.Tensor]] = []  # Metrics and gradient norms, still on the device.
        self.timed_steps, self.busy, self.waited = 0, 0.0, 0.0

    def run(self, terminating: Event) -> None:
        config = self.config
        if config.val_every:
            self._validate(_TRIAL_BATCHES)  # Find a bug in validation now, not after hours of training.
        # A run that was told to stop while it started takes no step, so it replaces no other run.
        stopping = self.ranks.any(self._told_to_stop)
        if self.log and not stopping:
            self.log.running(self.step)
        batches = self.loader.train(range(self.step + 1, self.until + 1))
        while self.step < self.until and not stopping:
            began = time.perf_counter()
            micro_batches = next(batches)
            self.waited += time.perf_counter() - began
            self.step += 1
            self.engine.begin(self.step, True, self.optimizer.loss_scale)
            metrics = self.objective.train_step(self.engine, micro_batches)
            self.unread.append((metrics, self.optimizer.step(config.learning_rate(self.step))))
            devices.end_step(self.ranks.device.type)
            stopping = self.ranks.any(terminating.is_set() or self._told_to_stop)

            validating = config.val_every > 0 and (self._every(config.val_every) or self.step == config.train_steps)
            logging = validating or self._every(config.log_every) or self.step == config.train_steps
            saving = stopping or self._every(config.save_every) or self.step == self.until
            row = self._read_steps() if logging or saving else {}
            self.timed_steps += 1
            self.busy += time.perf_counter() - began
            if validating:
                row |= self._validate()
                saving |= row["val_loss"] < self.best
                self.best = min(self.best, row["val_loss"])
            if logging:
                self._log(row)
            if saving and config.save_checkpoints:
                self.state.save(self.step)
                if self.folder.staging is not None:
                    self._replace_old_run()
            self.state.check()
            if self.log:
                self.log.running(self.step)
        self.state.finish()
        if self.log:
            ended = "finished" if self.step >= config.train_steps else "stopped" if stopping else "paused"
            self.log.end(ended, self.step)

    @property
    def _told_to_stop(self) -> bool:
        """Only rank 0 reads the request."""
        return self.log is not None and self.folder.told_to_stop

    def _replace_old_run(self) -> None:
        """Wait for the first checkpoint, and swap this run in. All ranks wait while rank 0 moves the files."""
        self.state.finish()
        if self.log:
            replacing.swap(self.folder)
        self.ranks.any(False)  # A barrier.
        self.folder.staging = None

    def _every(self, interval: int) -> bool:
        return interval > 0 and self.step % interval == 0

    def _collect(self, metrics: list[Metrics]) -> list[list[_Report]]:
        """For each entry of ``metrics``, the reports of all replicas."""
        mine = None
        if self.ranks.last and self.ranks.shard == 0:
            mine = [{name: (float(total), float(n)) for name, (total, n) in entry.items()} for entry in metrics]
        replicas = [reports for reports in self.ranks.gather(mine) if reports is not None]
        return [list(reports) for reports in zip(*replicas, strict=True)]

    def _read_steps(self) -> dict[str, float]:
        """Wait for the device, check every step since the last call, and return the latest one's metrics."""
        unread, self.unread = self.unread, []
        reports = self._collect([metrics for metrics, _ in unread])
        for step, report, (_, norm) in zip(itertools.count(self.step - len(unread) + 1), reports, unread):
            row = _means(report) | {"grad_norm": float(norm)}
            # In fp16 a gradient that overflows is routine: the step is skipped, and the loss scale lowered.
            for name in ("loss",) if self.config.precision == "fp16" else ("loss", "grad_norm"):
                if not math.isfinite(row[name]):
                    samples = train_batch(self.objective.train, self.config, step)["sample"].tolist()
                    raise self._diverged(
                        f"The {name} is {row[name]} at step {step}, on samples {samples}. "
                        f"Look at them with trainer.batch({step}), or lower lr={self.config.lr:g}."
                    )
        return row

    def _diverged(self, what: str) -> WorkbenchError:
        self.state.finish()
        self.ranks.any(False)  # A barrier: the first rank to raise ends the job, so all must finish saving.
        saved = list(self.folder.checkpoints().values())
        return WorkbenchError(
            f"{what} " + (f"The last good checkpoint is {saved[-1]}." if saved else "Nothing was saved.")
        )

    def _validate(self, limit: int | None = None) -> dict[str, float]:
        self.engine.begin(self.step, False)
        metrics = []
        for batches in self.loader.valid(limit):
            metrics.append(self.objective.evaluate(self.engine, batches))
            devices.end_step(self.ranks.device.type)
        means = _means([report for reports in self._collect(metrics) for report in reports])
        if not math.isfinite(means["loss"]):
            raise self._diverged(
                f"The validation loss is {means['loss']} after step {self.step}. Check the weights that the run "
                f"starts from, or lower lr={self.config.lr:g}."
            )
        return {f"val_{name}": value for name, value in means.items()}

    def _log(self, row: dict[str, float]) -> None:
        config = self.config
        tokens, seconds = self.objective.tokens_per_step, self.busy / self.timed_steps
        row = row | {
            "lr": config.learning_rate(self.step),
            "tokens_per_step": tokens,
            "tokens_per_second": tokens / seconds,
            "seconds_per_step": seconds,
            "data_wait": self.waited / self.busy,
            "memory_gb": max(self.ranks.gather(peak_memory(self.ranks.device))) / 1e9,
        }
        self.timed_steps, self.busy, self.waited = 0, 0.0, 0.0
        if self.objective.per_token:
            row = with_perplexity(row)
            row = with_perplexity(row, "val_") if "val_loss" in row else row
        if self.peak and self.flops_per_token:  # Model FLOPs utilization (MFU).
            row["utilisation"] = self.flops_per_token * tokens / seconds / (self.peak * self.ranks.layout.ranks)
        if config.precision == "fp16":
            row["loss_scale"] = float(self.optimizer.loss_scale)
        if self.log:
            self.log.row(self.step, row, (self.until - self.step) * seconds)
