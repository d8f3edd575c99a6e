"""What the benchmarks share."""

import statistics
import sysconfig
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

CORPORA = Path(__file__).parents[2] / "shared" / "data" / "corpora"


def source_files(*packages: str) -> pd.Series:
    """Real text: the distinct Python files of these installed packages, or of all, shuffled, with spaces collapsed."""
    root = Path(sysconfig.get_path("purelib"))
    files = [file for package in packages or [""] for file in sorted((root / package).rglob("*.py"))]
    texts = pd.Series([" ".join(file.read_text(errors="replace").split()) for file in files]).drop_duplicates()
    return texts.sample(frac=1, random_state=0)


def seconds(work: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    start = clock()
    work()
    return clock() - start


def interleaved(
    works: dict[str, Callable[[], object]], repeats: int = 3, clock: Callable[[], float] = time.perf_counter
) -> dict[str, float]:
    """Each work's median seconds. They take turns, so that all meet the same load."""
    rounds = [{name: seconds(work, clock) for name, work in works.items()} for _ in range(repeats)]
    return {name: statistics.median(times[name] for times in rounds) for name in works}


@contextmanager
def peak_memory(process: psutil.Process | None = None) -> Iterator[list[float]]:
    """Yields a list whose one item ends as the peak anonymous MB of a process and all that it started."""
    root, peak, done = process or psutil.Process(), [0.0], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            with suppress(psutil.Error):
                memory = [member.memory_info() for member in (root, *root.children(recursive=True))]
                peak[0] = max(peak[0], sum(info.rss - info.shared for info in memory) / 1e6)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()


def recall_at_10(retro, rows: np.ndarray, found: np.ndarray) -> float:
    """Of the neighbors ``found`` for these database rows, against NumPy's brute force.

    A query's own document is forbidden, and a row that ties with the tenth true neighbor counts.
    """
    vectors, owners = retro.searcher.embeddings.vectors, retro.database.table.owners
    asked, found, best = vectors[rows], found[:, :10], np.full((len(rows), 10), -np.inf, np.float32)
    for start in range(0, len(vectors), 10_000):
        part = slice(start, start + 10_000)
        scores = np.where(owners[rows, None] == owners[part], -np.inf, asked @ vectors[part].T)
        best = np.partition(np.hstack([best, scores]), -10, axis=1)[:, -10:]
    good = np.einsum("qkd,qd->qk", vectors[found], asked) >= best.min(1, keepdims=True) - 1e-6
    return float((good & (found >= 0) & (owners[found] != owners[rows, None])).mean())
