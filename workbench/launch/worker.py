"""The code that runs in a worker process. It talks to its parent through files in the job's private folder."""

import json
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from workbench.errors import WorkbenchError
from workbench.launch import devices
from workbench.launch.machines import Nodes
from workbench.launch.rendezvous import meet

COMMAND = [sys.executable, "-P", "-c", "from workbench.launch.worker import main; main()"]  # The job's folder follows.
GRACE_SECONDS = 600  # How long a worker that has been told to end may take to save its work.
_deferred: list[threading.Event] = []
_orphaned = threading.Event()


@dataclass(frozen=True)
class Worker:
    """The first argument of a launched function. ``device`` is this rank's own, such as ``"cuda:1"``."""

    rank: int
    world_size: int
    local_rank: int
    device: str
    folder: Path

    def send(self, message: Any) -> None:
        """Pass a JSON value to the parent's ``on_message``."""
        with (self.folder / "messages").open("ab", buffering=0) as file:  # One write, so ranks' lines do not mix.
            file.write(json.dumps(message).encode() + b"\n")

    def defer_termination(self) -> threading.Event:
        """Return an event that SIGTERM, or the end of the parent, now sets instead of ending this process.

        The function can then save its work and return. Without a parent, it has ``GRACE_SECONDS`` for that.
        """
        terminating = threading.Event()
        signal.signal(signal.SIGTERM, lambda *_: terminating.set())
        _deferred.append(terminating)
        return terminating


def is_alive(process: psutil.Process) -> bool:
    """Whether any thread still runs. A process is a zombie once its main thread ends, but may still hold its locks."""
    try:
        return bool(process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1))
    except psutil.Error:
        return False


def _exit_with_parent(folder: Path) -> None:
    """Exit when standard input ends. It is a pipe from the parent, so it ends even if the parent gets ``kill -9``."""
    os.read(0, 1)
    _orphaned.set()
    for terminating in _deferred:
        terminating.set()
        time.sleep(GRACE_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)
    if os.getpgrp() == os.getpid():  # Kill this worker's child processes too.
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


@contextmanager
def _process_group(worker: Worker, nodes: Nodes) -> Iterator[None]:
    """Join the job's torch process group, and leave it if the block succeeds. After an error, leaving could hang."""
    import torch
    import torch.distributed as dist

    kind, place = torch.device(worker.device).type, (worker.rank, worker.world_size)
    store = meet(nodes, *place) if nodes.count > 1 else dist.FileStore(str(worker.folder / "rendezvous"), place[1])
    backend = "gloo" if kind == "cpu" else f"cpu:gloo,{kind}:{devices.collectives(kind)}"
    dist.init_process_group(backend, store=store, rank=worker.rank, world_size=worker.world_size)
    yield
    dist.all_reduce(torch.zeros(1))  # A barrier, so that no rank closes a socket that another still reads.
    dist.destroy_process_group()


def _report(path: Path, value: object) -> None:
    temporary = path.with_suffix(".tmp")
    content = cloudpickle.dumps(value)
    with suppress(FileNotFoundError):  # The folder is deleted when the parent is gone.
        temporary.write_bytes(content)
        temporary.replace(path)


def _portable(error: BaseException) -> BaseException | None:
    """Return the error if the parent should raise it unchanged and it can be pickled. Others become WorkerFailed."""
    if isinstance(error, WorkbenchError) or type(error) is OSError:
        with suppress(Exception):
            return pickle.loads(cloudpickle.dumps(error))
    return None


def main() -> None:
    folder = Path(sys.argv[1])
    settings = json.loads((folder / "settings.json").read_text())
    if not settings["detached"]:
        threading.Thread(target=_exit_with_parent, args=(folder,), daemon=True).start()
    sys.path[:] = settings["path"]
    rank, world_size, local_rank = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    worker = Worker(rank, world_size, local_rank, devices.device_of_rank(settings["device"], local_rank), folder)
    if not settings["distributed"]:  # With these set, libraries such as accelerate try to join a process group.
        del os.environ["RANK"], os.environ["WORLD_SIZE"], os.environ["LOCAL_RANK"]
    status = 0
    try:
        devices.start_device(worker.device)
        with _process_group(worker, Nodes(**settings["nodes"])) if settings["distributed"] else nullcontext():
            function, arguments = pickle.loads((folder / "call.pickle").read_bytes())
            result = function(worker, *arguments)
        _report(folder / f"{local_rank}.result", result)
    except BaseException as error:  # Distributed Checkpoint's errors are not Exceptions.
        status = 1
        failed_at, trace = time.time(), traceback.format_exc()
        with suppress(OSError):  # The log may lie on a full disk.
            print(trace, file=sys.stderr)
        _report(folder / f"{local_rank}.error", (failed_at, rank, trace, _portable(error)))
    if _orphaned.is_set() or not psutil.pid_exists(settings["parent"]):
        shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)  # A normal exit can hang on a broken process group, and takes seconds with torch loaded.
