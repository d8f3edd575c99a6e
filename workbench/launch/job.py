"""Starting, watching and stopping worker processes.

Workers are fresh interpreters, so the caller needs no ``__main__`` guard and may already have used a GPU. On one
machine their rendezvous is a file, and they listen on loopback only.
"""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

from workbench.errors import InvalidValue, WorkerFailed, check_int
from workbench.launch.devices import prepare_group
from workbench.launch.machines import Nodes, usable_cores
from workbench.launch.rendezvous import find_route
from workbench.launch.worker import COMMAND, is_alive
from workbench.store import naming_a_full_disk

OnMessage = Callable[[Any], object]
_POLL_SECONDS = 0.02


class Job:
    """The workers of one call on this machine."""

    def __init__(self, folder: Path, logs: Path, ranks: int) -> None:
        self._folder = folder
        self._logs = logs
        self._results = [folder / f"{rank}.result" for rank in range(ranks)]
        self._processes: list[subprocess.Popen[bytes]] = []

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def wait(self, on_message: OnMessage = lambda _: None) -> list[Any]:
        """Return each local rank's result. After an error or an interrupt no worker remains."""
        try:
            with (self._folder / "messages").open("rb") as messages:
                unread = b""
                while True:
                    codes = [process.poll() for process in self._processes]
                    *lines, unread = (unread + messages.read()).split(b"\n")
                    for line in lines:
                        on_message(json.loads(line))
                    missing = [rank for rank, file in enumerate(self._results) if not file.exists()]
                    if None not in codes and not missing:
                        return [pickle.loads(file.read_bytes()) for file in self._results]
                    left_early = any(code is not None and rank in missing for rank, code in enumerate(codes))
                    if left_early or None not in codes or any(self._folder.glob("*.error")):
                        raise self._failure()
                    time.sleep(_POLL_SECONDS)
        finally:
            self.kill()
            shutil.rmtree(self._folder, ignore_errors=True)

    def kill(self) -> None:
        """Kill the workers and all of their children, and return when they are gone."""
        family: list[psutil.Process] = []
        for process in self._processes:
            if process.poll() is None:
                with suppress(psutil.Error):  # killpg misses children that have process groups of their own.
                    family += psutil.Process(process.pid).children(recursive=True)
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        for member in family:
            with suppress(psutil.Error):
                member.kill()
        for process in self._processes:
            process.wait()
            if process.stdin is not None:
                process.stdin.close()
        while any(map(is_alive, family)):
            time.sleep(_POLL_SECONDS)

    def spawn(self, environment: dict[str, str], detached: bool) -> None:
        """Start one more process. Its standard input is a pipe whose end tells it that this process is gone."""
        with self._log(len(self._processes)).open("ab") as log:
            process = subprocess.Popen(
                [*COMMAND, str(self._folder)],
                env=environment,
                stdin=subprocess.DEVNULL if detached else subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._processes.append(process)

    def _log(self, index: int) -> Path:
        return self._logs / f"worker-{index}.log"

    def _failure(self) -> BaseException:
        """Return the error that came first. Once one rank is gone, the others only report closed connections."""
        silent = [  # These processes ended without an .error or a .result file.
            (index, process.returncode)
            for index, process in enumerate(self._processes)
            if process.poll() is not None and not any(self._folder.glob(f"{index}.[er]*"))
        ]
        errors = [pickle.loads(file.read_bytes()) for file in self._folder.glob("*.error")]
        if errors and not any(code < 0 for _, code in silent):
            _, rank, trace, error = min(errors, key=lambda report: report[:2])
            failure = WorkerFailed(f"Worker {rank} failed:\n{trace}")
            if error is None:
                return failure
            error.__cause__ = failure
            return error
        index, code = min(silent or [(0, self._processes[0].returncode or 0)], key=lambda entry: entry[1])
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        hint = " It may have run out of memory; use fewer workers or smaller batches." if code == -9 else ""
        output = self._log(index).read_bytes()[-4000:].decode(errors="replace").strip()
        return WorkerFailed(f"Worker {index} {how}.{hint}" + (f" Its last output:\n{output}" if output else ""))


def start(
    function: Callable[..., Any],
    *arguments: Any,
    ranks: int = 1,
    distributed: bool = False,
    device: str = "cpu",
    nodes: Nodes | None = None,
    detached: bool = False,
    logs: Path | None = None,
) -> Job:
    """Call ``function(worker, *arguments)`` in ``ranks`` processes on this machine, and return at once.

    With ``distributed`` the ranks of all ``nodes`` form a torch process group. Workers end with the calling process
    unless ``detached``. Their output is appended to files in ``logs``.
    """
    ranks = check_int("workers", ranks)
    nodes = nodes or Nodes()
    interface, for_devices = None, prepare_group(device, nodes.count, ranks) if distributed else {}
    if distributed and nodes.count > 1:
        address, interface = find_route(nodes)
        nodes = replace(nodes, master_addr=address)
    try:
        call = cloudpickle.dumps((function, arguments))
    except Exception as error:
        raise InvalidValue(
            f"An argument cannot be sent to worker processes ({error}); make it picklable, or use one worker."
        ) from error
    folder = Path(tempfile.mkdtemp(prefix="workbench-job-"))
    settings = {
        "device": device,
        "distributed": distributed,
        "nodes": asdict(nodes),
        "detached": detached,
        "parent": os.getpid(),
        "path": [os.path.abspath(entry) for entry in sys.path],
    }
    if logs is not None:
        logs.mkdir(parents=True, exist_ok=True)

    threads = str(max(1, usable_cores() // ranks))
    # Under an outer torchrun or srun wrapper, these would describe the caller and not our workers.
    inherited = ("LOCAL_RANK", "TORCHELASTIC_", "PET_")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(inherited)}
    environment.update({f"{pool}_NUM_THREADS": threads for pool in ("OMP", "MKL", "OPENBLAS", "RAYON")})
    # OpenMP's threads busy-wait after each operation. That is very slow when the notebook also needs a core.
    environment.setdefault("GOMP_SPINCOUNT", "1000")
    environment.update(for_devices, WORKBENCH_PROGRESS="0")
    if nodes.count == 1:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    elif interface:
        environment.setdefault("GLOO_SOCKET_IFNAME", interface)
    # The package may be importable only through the caller's sys.path, as in a checkout that is not installed.
    home = str(Path(__file__).parents[2])
    if not home.endswith("-packages"):
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [home, environment.get("PYTHONPATH")]))

    job = Job(folder, logs or folder, ranks)
    try:
        with naming_a_full_disk(folder.parent):
            (folder / "call.pickle").write_bytes(call)
            (folder / "settings.json").write_text(json.dumps(settings))
            (folder / "messages").touch()
        for local in range(ranks):
            place = {"RANK": nodes.rank * ranks + local, "WORLD_SIZE": nodes.count * ranks, "LOCAL_RANK": local}
            job.spawn(environment | {name: str(n) for name, n in place.items()}, detached)
    except BaseException:
        job.kill()
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return job


def run(function: Callable[..., Any], *arguments: Any, on_message: OnMessage = lambda _: None, **options: Any) -> Any:
    """``start`` the workers, and wait for the list of their results."""
    return start(function, *arguments, **options).wait(on_message)
