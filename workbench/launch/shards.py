"""Spreading the shards of a build over workers, and the progress bar.

Each worker takes the next free shard, so any number of workers can resume a job.
"""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from workbench.errors import check_int
from workbench.launch.job import run
from workbench.store import Build

ShardWork = Callable[[int, Path], Any]
Setup = Callable[[str], ShardWork]
_QUEUED = 1000  # A pool holds a future for each shard that it is given, and a build can have millions.


def progress(total: int | None, description: str, unit: str = "it", initial: int = 0, *, quiet: bool = False) -> Any:
    """A tqdm bar that disappears when it closes: a widget in a notebook, text on a terminal, and nothing in a log.

    ``WORKBENCH_PROGRESS=0`` hides it everywhere, and ``1`` shows it.
    """
    from tqdm.auto import tqdm

    setting = os.environ.get("WORKBENCH_PROGRESS")
    shown = setting != "0" if setting else "ipykernel" in sys.modules or sys.stderr.isatty()
    style = {"unit": unit, "unit_scale": total is not None and total >= 10_000, "leave": False}
    options = {"total": total, "desc": description, "initial": initial, "disable": quiet or not shown, **style}
    if options["disable"] or not any(base.__module__ == "tqdm.notebook" for base in tqdm.__mro__):
        return tqdm(**options)
    from workbench.launch.notebook_bar import NotebookBar

    return NotebookBar(**options)


def shard_name(index: int, prefix: str = "shard") -> str:
    return f"{prefix}-{index:06d}"


@contextmanager
def _mapping(threads: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Yield ``map``, on several threads if they are asked for. An error or an interrupt cancels what has not begun."""
    pool = ThreadPoolExecutor(threads)
    try:
        yield map if threads == 1 else pool.map
    finally:
        pool.shutdown(cancel_futures=True)


def _take(job: Build, todo: dict[int, str], work: ShardWork, done: Callable[[int], object], threads: int) -> None:
    """Do every shard that is free. Then wait for those that other workers hold, and redo them if a worker has died."""

    def attempt(wait: bool, index: int) -> bool:
        return job.step(todo[index], partial(work, index), wait=wait)

    left = list(todo)
    with _mapping(threads) as each:
        for wait in (False, True):
            held: list[int] = []
            for part in (left[at : at + _QUEUED] for at in range(0, len(left), _QUEUED)):
                for index, finished in zip(part, each(partial(attempt, wait), part), strict=True):
                    (done if finished else held.append)(index)
            left = held


def run_shards(
    job: Build,
    count: int,
    setup: Setup,
    *,
    workers: int,
    description: str,
    device: str = "cpu",
    prefix: str = "shard",
    threads: int = 1,
) -> None:
    """Finish ``count`` shards. ``setup(device)`` runs once per worker and returns ``work(index, folder)``.

    With one worker or one remaining shard, the work runs in the calling process. Each worker has ``threads`` shards in
    hand at once.
    """
    names = {index: shard_name(index, prefix) for index in range(count)}
    todo = {index: name for index, name in names.items() if not job.is_done(name)}
    ranks = min(check_int("workers", workers), len(todo))
    if not todo:
        return
    waiting = set(todo)
    with progress(count, description, "shard", initial=count - len(todo)) as bar:

        def done(index: int) -> None:
            if index in waiting:
                waiting.remove(index)
                bar.update()

        if ranks == 1:
            _take(job, todo, setup(device), done, threads)
        else:
            run(
                lambda w: _take(job, todo, setup(w.device), w.send, threads),
                ranks=ranks,
                device=device,
                on_message=done,
            )
