"""What a run reports: rows of metrics, TensorBoard events and its status."""

import math
import resource
import sys
import time
from contextlib import suppress
from typing import Any

import torch
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from workbench import store
from workbench.train import replacing
from workbench.train.folder import RunFolder

# Peak dense 16-bit TFLOP/s, for MFU. The whole name must match, because cards of one family can differ twofold.
_PEAKS = {
    **dict.fromkeys(("NVIDIA H100 80GB HBM3", "NVIDIA H200"), 989),
    "NVIDIA H100 PCIe": 756,
    **dict.fromkeys(("NVIDIA A100-SXM4-40GB", "NVIDIA A100-SXM4-80GB"), 312),
    **dict.fromkeys(("NVIDIA A100-PCIE-40GB", "NVIDIA A100 80GB PCIe"), 312),
}


def peak_flops(device_name: str, precision: str) -> float | None:
    return _PEAKS[device_name] * 1e12 if device_name in _PEAKS and precision != "fp32" else None


def peak_memory(device: torch.device) -> int:
    """This process's peak memory in bytes: allocated memory on an accelerator that counts it, or else resident."""
    if device.type not in ("cpu", "lazy"):
        with suppress(RuntimeError):
            return torch.accelerator.max_memory_allocated()
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with open("/proc/self/status") as status:  # On Linux, getrusage includes the peak of the process that forked us.
        return next((int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM")), 0)


def with_perplexity(row: dict[str, float], prefix: str = "") -> dict[str, float]:
    loss = row[f"{prefix}loss"]
    return row | {f"{prefix}bits_per_token": loss / math.log(2), f"{prefix}perplexity": math.exp(min(loss, 700))}


def end_run(folder: RunFolder, state: str, step: int, **details: Any) -> None:
    """Write the final status, replace the old run if that is due, and store the checksums of the logs."""
    folder.write_status(state, step, **details)
    replacing.swap(folder)
    store.seal(folder.home, "status.json", folder.metrics_file.name, "tensorboard/events.*")


class Log:
    """Writes the run's reports, on rank 0. Opening it at ``step`` discards what was logged after that step."""

    def __init__(self, folder: RunFolder, step: int) -> None:
        self._folder = folder
        self._latest: dict[str, Any] = {}
        self._status_time = -math.inf
        folder.keep_rows(step)
        (folder.home / "tensorboard").mkdir(exist_ok=True)
        self._events = f"tensorboard/events.out.tfevents.{time.time_ns()}"
        self._event(file_version="brain.Event:2")
        self._event(step=step + 1, session_log=SessionLog(status=SessionLog.START))

    def _event(self, **fields: Any) -> None:
        """Append a TensorBoard event. TensorBoard's own writer uses a thread, which would hide a full disk."""
        with (self._folder.home / self._events).open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())

    def row(self, step: int, values: dict[str, float], seconds_left: float) -> None:
        finite = {name: value for name, value in values.items() if math.isfinite(value)}
        self._folder.append_row({"step": step, **finite})
        summary = Summary(value=[Summary.Value(tag=name, simple_value=value) for name, value in finite.items()])
        self._event(step=step, summary=summary)
        self._latest = {"loss": finite.get("loss"), "seconds_left": seconds_left}

    def running(self, step: int) -> None:
        if time.monotonic() - self._status_time > 0.5:
            with suppress(OSError):  # Only watchers read it, and the next attempt follows soon.
                self._folder.write_status("running", step, **self._latest)
            self._status_time = time.monotonic()

    def end(self, state: str, step: int) -> None:
        end_run(self._folder, state, step, **self._latest)
