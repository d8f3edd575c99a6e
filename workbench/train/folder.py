"""The files of a run.

manifest.json     the settings and inputs that must match when the run is resumed
status.json       its state and step
metrics.jsonl     one line for each logged step
checkpoints/step-00000050/
tensorboard/  logs/

Only files that a run wrote are ever removed, and none through a link.
"""

import itertools
import json
import math
import re
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from workbench.errors import Conflict, Damaged, NotFound, WorkbenchError
from workbench.launch.rendezvous import NODE_WAIT_SECONDS
from workbench.launch.worker import is_alive
from workbench.store import (
    MANIFEST,
    STAGING,
    Folder,
    Plan,
    atomic_write,
    has_writer,
    open_folder,
    read_afresh,
    read_json,
    read_manifest,
    remove,
    unseal,
    write_json,
)

KIND, VERSION = "run", 1
ACTIVE = ("starting", "running")
_CONTENTS = ("checkpoints", "metrics.jsonl", "status.json", "tensorboard", "logs")


def _set_aside(path: Path) -> None:
    """Rename something that is in the way but may not be deleted. For a link, only the link is renamed."""
    names = (path.with_name(f"set-aside-{number}-{path.name}") for number in itertools.count(1))
    path.rename(next(name for name in names if not name.exists() and not name.is_symlink()))


def _was_saved(checkpoint: Path) -> bool:
    """Whether this was a whole checkpoint once, as opposed to a save or a removal that was interrupted."""
    lost_manifest = any(checkpoint.glob("*.safetensors")) and not (checkpoint / STAGING).exists()
    return checkpoint.is_symlink() or (checkpoint / MANIFEST).exists() or lost_manifest


@dataclass
class RunFolder:
    path: Path
    staging: Path | None = None  # Where the run works until it replaces the one in ``path``; see ``replacing``.
    first_step: float = math.inf  # The first step of the current attempt. Earlier attempts saved the steps before it.

    @property
    def is_staged(self) -> bool:
        return self.staging is not None and read_afresh((self.staging / MANIFEST).exists)

    @property
    def home(self) -> Path:
        """Where the run's files are. The lock, the stop request and the workers' output are always in ``path``."""
        return self.staging if self.staging and self.is_staged else self.path

    def _read(self, read: Callable[[Path], Any]) -> Any:
        """Read from the staging folder first, because a file can move from there to ``path`` at any moment."""
        if self.staging is not None:
            with suppress(NotFound, FileNotFoundError):
                return read(self.staging)
        return read(self.path)

    @property
    def manifest(self) -> Folder:
        """The manifest, under the path that a staged run will have too."""
        stored: Folder = self._read(lambda folder: read_manifest(folder / MANIFEST, VERSION, KIND))
        return replace(stored, path=self.path)

    @property
    def summary(self) -> dict[str, Any]:
        return self.manifest.summary

    @property
    def metrics_file(self) -> Path:
        return self.home / "metrics.jsonl"

    def event_files(self) -> list[Path]:
        """The run's TensorBoard files. Other programs' files have a host name after the time, and do not match."""
        files = self.home.glob("tensorboard/events.*")
        return [file for file in files if re.fullmatch(r"events\.out\.tfevents\.\d+", file.name)]

    @property
    def stop_file(self) -> Path:
        """Creating this file asks the workers to save and stop."""
        return self.path / ".stop"

    @property
    def told_to_stop(self) -> bool:
        return read_afresh(self.stop_file.exists)

    def parameters(self) -> dict[str, Any]:
        """The settings that identify the stored run, or an empty dict if there is no readable one."""
        with suppress(WorkbenchError):
            return (
                read_manifest(self.path / MANIFEST, VERSION, KIND).parameters if (self.path / MANIFEST).exists() else {}
            )
        return {}

    def differences(self, plan: Plan) -> list[str] | None:
        """How the stored run differs from ``plan``, or None if there is none."""
        if not (self.path / MANIFEST).exists():
            for name in _CONTENTS:
                if (self.path / name).exists() or (self.path / name).is_symlink():
                    raise Conflict(f"{self.path / name} belongs to no run, and is in the way; choose another folder.")
            return None
        stored = read_manifest(self.path / MANIFEST, VERSION, KIND)
        if stored.kind != KIND:
            raise Conflict(f"{self.path} holds a result of kind {stored.kind!r}, not a run; choose another folder.")
        return plan.differences(stored)

    def clear(self) -> None:
        """Remove the run's checkpoints, TensorBoard files and failures. Links and damaged checkpoints are set aside."""
        unseal(self.path)
        for name in ("checkpoints", "tensorboard", "metrics.jsonl"):
            if (self.path / name).is_symlink():
                _set_aside(self.path / name)
        whole = self.checkpoints()
        for step, path in self._checkpoint_folders().items():
            if path.is_symlink() or (step not in whole and _was_saved(path)):
                _set_aside(path)
            else:
                remove(path)
        for file in (*self.event_files(), *self._failure_files(), self.metrics_file):
            file.unlink(missing_ok=True)

    def write_manifest(self, plan: Plan, summary: dict[str, Any]) -> None:
        """Write the manifest. A staged run also gets empty metrics and a status, or the old run's would be read."""
        if self.staging is not None:
            self.staging.mkdir()
            (self.staging / "metrics.jsonl").touch()
        Folder(self.staging or self.path, **asdict(plan), summary=summary, files={}).write()
        if self.staging is not None:
            self.write_status("stopped", 0)

    def prepare(self, keep_checkpoints: int | None) -> None:
        """Remove what would confuse a new attempt: the last one's failures, stop request and unfinished saves."""
        for file in (*self._failure_files(), self.stop_file):
            file.unlink(missing_ok=True)
        last = max(self.checkpoints(), default=0)
        for step, path in self._checkpoint_folders().items():
            if step > last and _was_saved(path):  # It is damaged, and its step will be saved again.
                _set_aside(path)
        self.prune(keep_checkpoints)

    def has_checkpoints(self) -> bool:
        """Whether any was saved, even if it cannot be read."""
        return any(map(_was_saved, self._checkpoint_folders().values()))

    def has_results(self) -> bool:
        state = self.stored_status()["state"]
        return self.has_checkpoints() or state == "finished" or (state == "stopped" and bool(self.rows()))

    # ---- Status

    def write_status(self, state: str, step: int, **details: Any) -> None:
        write_json(self.home / "status.json", {"state": state, "step": step, **details})

    def write_starting(self, step: int, pid: int) -> None:
        """Record the first worker's process. It shows that the run is alive until that worker holds the lock."""
        with suppress(psutil.Error):
            self.write_status("starting", step, process=[socket.gethostname(), pid, psutil.Process(pid).create_time()])

    def stored_status(self) -> dict[str, Any]:
        try:
            status = self._read(lambda folder: read_json(folder / "status.json"))
        except NotFound:
            status = {"state": "stopped", "step": 0}
        if not (isinstance(status, dict) and isinstance(status.get("step"), int) and "state" in status):
            raise Damaged(f"{self.home / 'status.json'} is not a run's status; delete it, and fit() again.")
        return status

    def status(self) -> dict[str, Any]:
        """What the run last wrote, except that one whose workers have vanished is "failed" or "killed"."""
        status = self.stored_status()
        if status["state"] not in ACTIVE or self.is_launching() or has_writer(self.path):
            return status
        if "process" in status:
            host, _, created = status["process"]
            if host != socket.gethostname() and time.time() - created < NODE_WAIT_SECONDS:
                return status  # We cannot check a process on another machine, so assume that it is still starting.
        if (latest := self.stored_status()) != status:  # The status changed during these checks.
            return self.status() if latest["state"] != status["state"] else latest
        return status | {"state": "failed" if self.failure() else "killed"}

    def is_launching(self) -> bool:
        status = self.stored_status()
        if "process" not in status:
            return False
        host, pid, created = status["process"]
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            return host == socket.gethostname() and abs(process.create_time() - created) < 2 and is_alive(process)
        return False

    def record_failure(self, name: str, text: str) -> None:
        with suppress(OSError):  # The disk may be what failed.
            (self.home / "logs").mkdir(exist_ok=True)
            (self.home / "logs" / f"failure-{name}.txt").write_text(text, encoding="utf-8")

    def _failure_files(self) -> list[Path]:
        files = self.home.glob("logs/failure-*.txt")
        return [file for file in files if re.fullmatch(r"failure-(job|rank-\d+)", file.stem)]

    def failure(self) -> str | None:
        """The earliest failure of any rank on any node: the later ones only report closed connections."""
        files = sorted(self._failure_files(), key=lambda file: file.stat().st_mtime_ns)
        return files[0].read_text(encoding="utf-8", errors="replace") if files else None

    # ---- Metrics

    def rows(self) -> list[dict[str, Any]]:
        try:
            content = self._read(lambda folder: read_afresh((folder / "metrics.jsonl").read_bytes))
        except FileNotFoundError:
            return []
        rows = []
        # What follows the last line end is still being written, or was cut off by a kill.
        for number, line in enumerate(content.split(b"\n")[:-1], 1):
            try:
                rows.append(json.loads(line))
                rows[-1]["step"] + 0
            except (ValueError, TypeError, KeyError, RecursionError):
                raise Damaged(
                    f"Line {number} of {self.metrics_file} is not a row of metrics; delete that line."
                ) from None
        return rows

    def append_row(self, row: dict[str, Any]) -> None:
        with self.metrics_file.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def keep_rows(self, last_step: int) -> None:
        """Drop the rows of steps that are about to be repeated."""
        lines = [json.dumps(row) + "\n" for row in self.rows() if row["step"] <= last_step]
        with atomic_write(self.metrics_file) as temporary:
            temporary.write_text("".join(lines), encoding="utf-8")

    # ---- Checkpoints

    def checkpoint_path(self, step: int) -> Path:
        return self.home / "checkpoints" / f"step-{step:08d}"

    def _checkpoint_folders(self) -> dict[int, Path]:
        found = (re.fullmatch(r"step-(\d{8,})", path.name) for path in (self.home / "checkpoints").glob("step-*"))
        return {step: self.checkpoint_path(step) for step in sorted(int(match[1]) for match in found if match)}

    def checkpoints(self) -> dict[int, Path]:
        """The complete ones, oldest first."""
        return read_afresh(self._whole_checkpoints)

    def _whole_checkpoints(self) -> dict[int, Path]:
        whole = {}
        for step, path in self._checkpoint_folders().items():
            if (path / MANIFEST).exists() or ((path / STAGING / MANIFEST).exists() and not has_writer(path)):
                with suppress(WorkbenchError, OSError):
                    read_afresh(partial(open_folder, path))
                    whole[step] = path
        return whole

    def incomplete(self) -> list[Path]:
        """Damaged checkpoints and unfinished saves, but not folders in which only the user's files are left."""
        whole = self.checkpoints()
        others = [path for step, path in self._checkpoint_folders().items() if step not in whole]
        return [path for path in others if _was_saved(path) or (path / STAGING).exists()]

    def best_rows(self) -> list[dict[str, Any] | None]:
        """The row of the best saved step for each value of ``val_samples``. Losses on other samples do not compare."""
        saved = self.checkpoints()
        rows = [row for row in self.rows() if "val_loss" in row and row["step"] in saved]
        ends = [0, *self.summary.get("val_samples_changed_after", ()), math.inf]
        stretches = ([row for row in rows if start < row["step"] <= end] for start, end in itertools.pairwise(ends))
        return [min(stretch, key=lambda row: row["val_loss"], default=None) for stretch in stretches]

    def prune(self, keep: int | None) -> None:
        """Delete unfinished saves, and all complete checkpoints but the best and the ``keep`` newest.

        ``None`` takes ``keep`` from the manifest. Damaged checkpoints and links stay. Where ``checkpoints`` itself
        is a link, other runs may share its target, so only what this attempt saved there is deleted.
        """
        whole, keep = self.checkpoints(), keep or self.summary["config"]["keep_checkpoints"]
        kept = {*(row["step"] for row in self.best_rows() if row), *sorted(whole, reverse=True)[:keep]}
        for step, path in self._checkpoint_folders().items():
            linked = path.is_symlink() or (path.parent.is_symlink() and step < self.first_step)
            unfinished = not _was_saved(path) and not has_writer(path)
            if unfinished or (step in whole and step not in kept and not linked):
                remove(path.resolve())
