"""Watching, stopping and reading a training run, from any process."""

from __future__ import annotations

import asyncio
import math
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench.errors import WorkbenchError, WorkerFailed
from workbench.launch import Job, exiting_on_sigterm, progress
from workbench.launch.worker import GRACE_SECONDS
from workbench.models import ModelConfig
from workbench.store import StrPath, as_path, describe, flatten, open_folder, summary_table
from workbench.train import replacing
from workbench.train.config import TrainConfig
from workbench.train.folder import ACTIVE, KIND, VERSION, RunFolder
from workbench.train.layout import Layout

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = (
    *("step", "loss", "grad_norm", "lr", "val_loss", "bits_per_token", "perplexity"),
    *("tokens_per_step", "tokens_per_second", "seconds_per_step", "data_wait", "memory_gb", "utilisation"),
)
_MAIN_SETTINGS = (
    *("model.kind", "model.layers", "model.hidden", "model.heads"),
    *("train_steps", "global_batch_size", "seed", "lr"),
)
_POLL_SECONDS = 0.1
_STARTED: dict[Path, tuple[object, Run]] = {}  # For each folder, this kernel's last run there, and what was asked for.
# Each folder's latest dashboard. It is used again, because each one goes on drawing after its output has been replaced.
_DASHBOARDS: weakref.WeakValueDictionary[Path, Any] = weakref.WeakValueDictionary()


def started_here(path: Path, request: object) -> Run | None:
    """The run in ``path``, if this kernel started it for the same ``request`` and it has not been told to stop."""
    asked, run = _STARTED.get(path, (None, None))
    return run if run and asked == request and run.running and not run.folder.told_to_stop else None


class _Watcher(threading.Thread):
    """Waits on a job in the background, so that one rank's failure ends the others even if nobody is waiting."""

    def __init__(self, job: Job, folder: RunFolder, detached: bool) -> None:
        super().__init__(daemon=True)
        self.job, self.folder, self.detached = job, folder, detached
        self.error: BaseException | None = None
        self.killed = False
        self.done = threading.Event()

    def run(self) -> None:
        try:
            self.job.wait()
        except BaseException as error:
            if not self.killed:
                self.error = error
                self.folder.record_failure("job", str(error))
        finally:
            self.done.set()


class Run:
    """The run in the folder ``path``, running or not. Every attribute reads the folder again.

    A run can be passed wherever its path can.
    """

    def __init__(self, path: StrPath) -> None:
        self.path: Path = path.path if isinstance(path, Run) else as_path("path", path)
        replacing.recover(self.path)
        open_folder(self.path, KIND, VERSION)
        self.folder: RunFolder = path.folder if isinstance(path, Run) else replacing.current(self.path)
        self._watcher: _Watcher | None = None

    def __repr__(self) -> str:
        return f"Run({self.path.name!r}, {self.state}, step={self.step} of {self.config.train_steps})"

    def __fspath__(self) -> str:
        return str(self.folder.home)  # A run that is replacing another must not give the old run's weights.

    def watch(self, job: Job, folder: RunFolder, detached: bool, request: object = None) -> Run:
        self.folder = folder
        self._watcher = _Watcher(job, self.folder, detached)
        self._watcher.start()
        _STARTED[self.path] = request, self
        if dashboard := self._dashboard:
            dashboard.follow(self)
        return self

    @property
    def _dashboard(self) -> Any:
        """The folder's dashboard in this kernel, or None if there is none or it was closed."""
        dashboard = _DASHBOARDS.get(self.path)
        return dashboard if dashboard and dashboard.comm is not None else None

    @property
    def config(self) -> TrainConfig:
        return TrainConfig(**self.folder.summary["config"])

    def summary(self) -> pd.DataFrame:
        """How far the run is, what it was made from, its main settings, and the others that are not the default."""
        manifest, status = self.folder.manifest, self.folder.status()
        latest = manifest.summary  # It has the settings that may change when a run continues.
        rows = {"state": status["state"], "step": status["step"], **describe(manifest)}
        rows |= {**latest["config"], **latest["layout"], "device": latest["device"], "model.huggingface": None}
        defaults = flatten({"model": ModelConfig().to_dict()}) | asdict(Layout())
        defaults |= asdict(TrainConfig(freeze_base=False, precision="fp32"))
        return summary_table(rows, {name: value for name, value in defaults.items() if name not in _MAIN_SETTINGS})

    @property
    def layout(self) -> Layout:
        """The layout that it last ran on."""
        return Layout(**self.folder.summary["layout"])

    @property
    def state(self) -> str:
        """One of "starting", "running", "finished", "paused" (at ``until``), "stopped", "failed" and "killed"."""
        return str(self.folder.status()["state"])

    @property
    def running(self) -> bool:
        return self.has_workers or self.state in ACTIVE

    @property
    def has_workers(self) -> bool:
        """Whether workers that this object started are still alive. It does not read the folder."""
        return self._watcher is not None and not self._watcher.done.is_set()

    @property
    def step(self) -> int:
        return int(self.folder.status()["step"])

    @property
    def seconds_left(self) -> float | None:
        status = self.folder.status()
        return status.get("seconds_left") if status["state"] == "running" else None

    @property
    def error(self) -> str | None:
        """Why it failed, if it did."""
        return self.folder.failure() if self.state == "failed" else None

    @property
    def metrics(self) -> pd.DataFrame:
        """A table with a row for each logged step. A value that was not measured at that step is NaN."""
        import pandas as pd

        rows = self.folder.rows()
        columns = list(dict.fromkeys([*_COLUMNS, *(name for row in rows for name in row)]))
        return pd.DataFrame(rows, columns=columns, dtype=float).astype({"step": int, "tokens_per_step": int})

    @property
    def checkpoints(self) -> dict[int, Path]:
        """The complete checkpoints, by step."""
        return self.folder.checkpoints()

    @property
    def last(self) -> Path | None:
        return next(reversed(self.checkpoints.values()), None)

    @property
    def best(self) -> Path | None:
        """The checkpoint with the lowest validation loss, or None before the first validation."""
        rows = list(filter(None, self.folder.best_rows()))
        return self.folder.checkpoint_path(rows[-1]["step"]) if rows else None

    def wait(self) -> Run:
        """Block until the run ends, and raise its error if it fails.

        An interrupt stops a run that this kernel started, unless it is detached: the workers first save their step,
        or end at once on a second interrupt.
        """
        with self._waiting() as going:
            while going():
                time.sleep(_POLL_SECONDS)
        return self._outcome()

    def __await__(self) -> Generator[Any, None, Run]:
        """``await run`` in a cell is ``run.wait()``, except that all widgets keep working."""
        with self._waiting() as going:
            while going():
                yield from asyncio.sleep(_POLL_SECONDS).__await__()
        return self._outcome()

    def _glance(self) -> dict[str, Any]:
        """The status, or an empty dict if it cannot be read just now. That is no reason to stop the workers."""
        with suppress(WorkbenchError, OSError):
            return self.folder.status()
        return {}

    @contextmanager
    def _waiting(self) -> Iterator[Callable[[], bool]]:
        """Yield a function that updates a progress bar, and returns whether the run is still going."""
        owned = self._watcher is not None and not self._watcher.detached

        def going() -> bool:
            status = self._glance() if self._watcher else self.folder.status()
            if status.get("loss") is not None:
                bar.set_postfix(loss=f"{status['loss']:.3f}", refresh=False)
            bar.update(status.get("step", bar.n) - bar.n)
            return self.has_workers if self._watcher else status["state"] in ACTIVE

        try:
            with (
                exiting_on_sigterm() if owned else nullcontext(),
                progress(self.config.train_steps, "Training", "step", initial=self._glance().get("step", 0)) as bar,
            ):
                yield going
        except (KeyboardInterrupt, asyncio.CancelledError, SystemExit, GeneratorExit) as error:
            if owned:
                self.stop(timeout=GRACE_SECONDS)
            if isinstance(error, KeyboardInterrupt | asyncio.CancelledError):
                # It still ends the cell and those queued after it, but IPython prints this in place of a traceback.
                then = "Start it again to continue." if owned else "Only the waiting has ended."
                vars(error)["_render_traceback_"] = lambda: [f"Interrupted: {self!r}. {then}"]
            raise
        finally:
            if dashboard := self._dashboard:  # An unattended notebook may end before its next refresh.
                dashboard.refresh()

    def _outcome(self) -> Run:
        if self._watcher is not None:
            error = self._watcher.error
            # When a rank on another node fails, ours see only a closed connection. The folder has the real cause.
            if isinstance(error, WorkerFailed) and self.folder.summary["nodes"] > 1:
                raise WorkerFailed(self.folder.failure() or str(error))
            if error is not None:
                raise error
        elif self.state == "failed":
            raise WorkerFailed(f"The run in {self.path} failed:\n{self.error}")
        elif self.state == "killed":
            raise WorkerFailed(f"The run in {self.path} was killed at step {self.step}; fit() again to resume it.")
        return self

    def stop(self, *, wait: bool = True, timeout: float | None = None) -> Run:
        """Have the workers finish their step, save it and end. ``fit()`` continues from there.

        With ``wait``, block until they have ended. Workers that this kernel started are then killed after ``timeout``
        seconds, or when the wait is interrupted.
        """
        if not self.running:
            return self
        try:
            self.folder.stop_file.touch()
            deadline = math.inf if timeout is None else time.monotonic() + timeout
            # Workers that are still starting have nothing to save.
            while wait and self.running and not (self._watcher and self._glance().get("state") == "starting"):
                if time.monotonic() > deadline:
                    break
                time.sleep(_POLL_SECONDS)
        except OSError as error:
            raise WorkbenchError(
                f"{self.path} cannot be written ({error.strerror}), so it cannot be told to stop."
            ) from None
        finally:
            if wait and self._watcher is not None and self.has_workers:
                starting = self._glance().get("state") == "starting"
                self._watcher.killed = True
                self._watcher.job.kill()
                self._watcher.done.wait()
                if starting and self.state == "killed":
                    self.folder.write_status("stopped", self.step)
        return self

    def dashboard(self) -> Any:
        """A live widget: curves, throughput, time left and a stop button. Calls for one run give the same widget."""
        from workbench.views.dashboard import Dashboard

        dashboard = self._dashboard
        if dashboard and dashboard.run.has_workers:
            return dashboard
        if dashboard and dashboard.run.folder.home == self.folder.home:  # A replacement that failed is another run.
            dashboard.follow(self)
        else:
            dashboard = _DASHBOARDS[self.path] = Dashboard(self)
        return dashboard

    def plot(self, figure: Any = None) -> dict[str, Any]:
        """Draw the dashboard's curves on a matplotlib ``figure``, or on a new one, and return the axes by metric."""
        from workbench.views.curves import plot_run

        return plot_run(self, figure)

    def generate(self, prompt: str, max_tokens: int = 40, **options: Any) -> str:
        """Add up to ``max_tokens`` to ``prompt`` with the last checkpoint. ``options`` go to ``train.generate``."""
        from workbench.inference.text import generate

        return generate(self, prompt, max_tokens, **options)

    def fill_mask(self, text: str, k: int = 5, **options: Any) -> pd.DataFrame:
        """The last checkpoint's top ``k`` tokens for each mask in ``text``. ``options`` go to ``train.fill_mask``."""
        from workbench.inference.text import fill_mask

        return fill_mask(self, text, k, **options)
