"""SIGTERM from a scheduler.

SLURM and Kubernetes signal only the first process of a job, and kill all others when it ends. So that process must pass
the signal on, and live until the workers have saved.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from workbench.launch.worker import COMMAND, GRACE_SECONDS, is_alive


def _is_worker(process: psutil.Process) -> bool:
    """A worker's data loaders have its command line too, but do not lead a session."""
    with suppress(psutil.Error, OSError):
        return COMMAND[-1] in process.cmdline() and os.getsid(process.pid) == process.pid
    return False


def _end_workers(started: set[psutil.Process]) -> None:
    """Send SIGTERM to these processes and to all workers under them, and wait for the workers."""
    family = set(started)
    for process in started:
        with suppress(psutil.Error):
            family.update(process.children(recursive=True))
    workers = set(filter(_is_worker, family))
    for process in (*started, *workers - started):
        with suppress(psutil.Error):
            process.terminate()
    deadline = time.monotonic() + GRACE_SECONDS
    while any(map(is_alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM, which would end this process at once, into ``SystemExit(143)``.

    The processes that the block has started get the signal first, and their workers may save. A handler that the
    program has installed stays in place. A Jupyter kernel needs none: it is never a job's first process, and its
    workers save without it.
    """
    is_kernel = os.environ.get("JPY_PARENT_PID") == str(os.getppid())
    is_main = threading.current_thread() is threading.main_thread()
    if is_kernel or not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    earlier = set(psutil.Process().children())

    def end(number: int, _: object) -> None:
        signal.signal(signal.SIGTERM, lambda *_: None)  # Some schedulers signal every process, so it may come again.
        _end_workers(set(psutil.Process().children()) - earlier)
        sys.exit(128 + number)

    signal.signal(signal.SIGTERM, end)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
