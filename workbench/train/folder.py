"""The files of a run.

manifest.json     the settings and inputs that the run keeps for life
status.json       its state and step
metrics.jsonl     a line a logged step
checkpoints/step-00000050/
tensorboard/  logs/
"""

from __future__ import annotations

import json
import re
import shutil
import socket
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from workbench.errors import Conflict, Damaged, WorkbenchError
from workbench.launch.worker import is_alive
from workbench.store import (
    MANIFEST,
    Folder,
    Plan,
    atomic_write,
    has_writer,
    open_folder,
    read_json,
    read_manifest,
    write_json,
)

KIND, VERSION = "run", 1
_CONTENTS = ("checkpoints", "metrics.jsonl", "status.json", "tensorboard", "logs")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def metrics_file(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def stop_file(self) -> Path:
        """Its presence asks the workers to save and stop."""
        return self.path / ".stop"

    def differences(self, plan: Plan) -> list[str] | None:
        """How the stored run differs from ``plan``, or None if there is none."""
        if not (self.path / MANIFEST).exists():
            for name in _CONTENTS:
                if (self.path / name).exists():
                    raise Conflict(f"{self.path / name} belongs to no run, and is in the way; choose another folder.")
            return None
        stored = read_manifest(self.path / MANIFEST, VERSION, KIND)
        if stored.kind != KIND:
            raise Conflict(f"{self.path} holds a result of kind {stored.kind!r}, not a run; choose another folder.")
        return plan.differences(stored)

    def clear(self) -> None:
        """Forget all progress. Manifests go first, so that a kill leaves no checkpoint that looks whole."""
        for path in self._checkpoint_folders().values():
            (path / MANIFEST).unlink(missing_ok=True)
        for name in ("status.json", "metrics.jsonl"):
            (self.path / name).unlink(missing_ok=True)
        self.prune(0)
        shutil.rmtree(self.path / "tensorboard", ignore_errors=True)

    def describe(self, plan: Plan, summary: dict[str, Any]) -> None:
        Folder(self.path, **asdict(plan), summary=summary, files={}).write()

    def prepare(self, keep_checkpoints: int) -> None:
        """Remove what would confuse a new attempt: the last one's failures, stop request and unfinished saves."""
        for file in (*self.logs.glob("failure-*.txt"), self.stop_file):
            file.unlink(missing_ok=True)
        self.prune(keep_checkpoints)

    def has_results(self) -> bool:
        saved = any((path / MANIFEST).exists() for path in self._checkpoint_folders().values())
        return saved or self.stored_status()["state"] == "finished"

    # ---- Status

    def write_status(self, state: str, step: int, **details: Any) -> None:
        write_json(self.path / "status.json", {"state": state, "step": step, **details})

    def write_starting(self, step: int, pid: int) -> None:
        """Until its first worker holds the lock, a run is known to be alive by that process."""
        with suppress(psutil.Error):
            self.write_status("starting", step, process=[socket.gethostname(), pid, psutil.Process(pid).create_time()])

    def stored_status(self) -> dict[str, Any]:
        file = self.path / "status.json"
        status = read_json(file) if file.exists() else {"state": "stopped", "step": 0}
        if not (isinstance(status, dict) and isinstance(status.get("step"), int) and "state" in status):
            raise Damaged(f"{file} is not a run's status; delete it, and fit() again.")
        return status

    def status(self) -> dict[str, Any]:
        """What the run last wrote, except that one whose workers have vanished is "failed" or "killed"."""
        status = self.stored_status()
        if status["state"] not in ("starting", "running") or self.is_launching() or has_writer(self.path):
            return status
        if (
            "process" in status
            and status["process"][0] != socket.gethostname()
            and time.time() - status["process"][2] < 900
        ):
            return status  # Its process is on another machine, where we cannot look.
        if (latest := self.stored_status()) != status:  # It moved on while we looked.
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
            (self.logs / f"failure-{name}.txt").write_text(text, encoding="utf-8")

    def failure(self) -> str | None:
        """The earliest failure of any rank on any node: the later ones only report closed connections."""
        files = sorted(self.logs.glob("failure-*.txt"), key=lambda file: file.stat().st_mtime_ns)
        return files[0].read_text(encoding="utf-8", errors="replace") if files else None

    # ---- Metrics

    def rows(self) -> list[dict[str, Any]]:
        if not self.metrics_file.exists():
            return []
        rows = []
        # What follows the last line end is still being written, or was cut off by a kill.
        for number, line in enumerate(self.metrics_file.read_bytes().split(b"\n")[:-1], 1):
            try:
                rows.append(json.loads(line))
                rows[-1]["step"] + 0
            except (ValueError, TypeError, KeyError, RecursionError):
                raise Damaged(f"Line {number} of {self.metrics_file} is not a row of metrics; delete it.") from None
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
        return self.path / "checkpoints" / f"step-{step:08d}"

    def _checkpoint_folders(self) -> dict[int, Path]:
        found = (re.fullmatch(r"step-(\d{8,})", path.name) for path in (self.path / "checkpoints").glob("step-*"))
        return {step: self.checkpoint_path(step) for step in sorted(int(match[1]) for match in found if match)}

    def checkpoints(self) -> dict[int, Path]:
        """The complete ones, oldest first."""
        whole = {}
        for step, path in self._checkpoint_folders().items():
            if (path / MANIFEST).exists():
                with suppress(WorkbenchError, OSError):
                    whole[step] = open_folder(path).path
        return whole

    def incomplete(self) -> list[Path]:
        whole = self.checkpoints()
        return [path for step, path in self._checkpoint_folders().items() if step not in whole]

    def best_step(self) -> int | None:
        saved = self.checkpoints()
        losses = {row["step"]: row["val_loss"] for row in self.rows() if "val_loss" in row and row["step"] in saved}
        return min(losses, key=losses.__getitem__, default=None)

    def prune(self, keep: int) -> None:
        """Delete all but the best and the ``keep`` newest complete checkpoints."""
        kept = {self.best_step(), *sorted(self.checkpoints(), reverse=True)[:keep]}
        for step, path in self._checkpoint_folders().items():
            if step not in kept:
                (path / MANIFEST).unlink(missing_ok=True)
                shutil.rmtree(path, ignore_errors=True)
