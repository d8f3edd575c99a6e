"""The inside of a worker process. It talks to its parent through files in the job's private folder."""

from __future__ import annotations

import json
import os
import pickle
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from workbench.errors import WorkbenchError


@dataclass(frozen=True)
class Worker:
    """The first argument of a launched function. ``device`` is ``"cpu"`` or ``"cuda:N"``."""

    rank: int
    world_size: int
    local_rank: int
    device: str
    folder: Path

    def send(self, message: Any) -> None:
        """Pass a JSON value to the parent's ``on_message``."""
        with (self.folder / f"{self.local_rank}.messages").open("a", encoding="utf-8") as file:
            file.write(json.dumps(message) + "\n")


def _exit_with_parent() -> None:
    """Standard input is a pipe from the parent, and ends when the parent does, even by ``kill -9``."""
    os.read(0, 1)
    os._exit(1)


def _join_group(worker: Worker, over_network: bool) -> None:
    import torch
    import torch.distributed as dist

    cuda = worker.device != "cpu"
    if cuda:
        torch.cuda.set_device(worker.device)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if cuda else "gloo",
        init_method="env://" if over_network else f"file://{worker.folder / 'rendezvous'}",
        rank=worker.rank,
        world_size=worker.world_size,
    )


def _report(path: Path, value: object) -> None:
    temporary = path.with_suffix(".tmp")
    temporary.write_bytes(cloudpickle.dumps(value))
    temporary.replace(path)


def main(folder: Path) -> None:
    settings = json.loads((folder / "settings.json").read_text())
    if not settings["detached"]:
        threading.Thread(target=_exit_with_parent, daemon=True).start()
    sys.path[:] = settings["path"]
    rank, world_size, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    worker = Worker(
        rank, world_size, local_rank, "cpu" if settings["device"] == "cpu" else f"cuda:{local_rank}", folder
    )
    status = 0
    try:
        if settings["distributed"]:
            _join_group(worker, settings["over_network"])
        function, arguments = pickle.loads((folder / "call.pickle").read_bytes())
        result = function(worker, *arguments)
        if settings["distributed"]:
            import torch
            import torch.distributed as dist

            dist.all_reduce(torch.zeros(1))  # No rank closes its sockets while another still reads from them.
            dist.destroy_process_group()
        _report(folder / f"{local_rank}.result", result)
    except BaseException as error:  # Distributed Checkpoint's errors are not Exceptions.
        status = 1
        failed_at, trace = time.time(), traceback.format_exc()
        print(trace, file=sys.stderr)
        known = isinstance(error, WorkbenchError) or type(error) is OSError
        _report(folder / f"{local_rank}.error", (failed_at, rank, trace, error if known else None))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)  # A normal exit can hang on a broken process group, and takes seconds after torch.
