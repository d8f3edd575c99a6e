"""BM25 neighbors for every chunk of installed packages' source, at three sizes, beside bm25s. All on one thread.

The baseline indexes the same words with bm25s, scores every row for each chunk, and takes the best 32 from other
documents. It answers a sample of the chunks, and its time is scaled to all. The sample also measures our recall.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import bm25s
import numpy as np
import pandas as pd
import psutil
from _measure import peak_memory, seconds, source_files

import workbench as wb
from workbench.retrieval.words import split_words

CHARACTERS, SAMPLE, STORED = (1_100_000, 11_000_000, 110_000_000), 2000, 32


def baseline(table, sample: np.ndarray, found: np.ndarray) -> tuple[float, float, float]:
    """Its seconds for every chunk. Then our recall@10, and the share of our ranks that score what its rank does."""
    began = time.process_time()
    words, owners = split_words(table.texts(np.arange(len(table))))
    encoded = words.dictionary_encode()
    ids = [row.tolist() for row in np.split(encoded.indices.to_numpy(), owners.searchsorted(np.arange(1, len(table))))]
    model = bm25s.BM25()
    model.index((ids, {n: n for n in range(len(encoded.dictionary))}), create_empty_token=False, show_progress=False)
    indexing, true, ours, began = time.process_time() - began, [], [], time.process_time()
    for row, (start, end), neighbors in zip(sample, table.document_spans(sample), found, strict=True):
        scores = model.get_scores_from_ids(ids[row])
        scores[start:end] = 0
        true.append(np.sort(scores[np.argpartition(-scores, STORED)[:STORED]])[::-1])
        ours.append(np.where(neighbors >= 0, scores[neighbors], 0))
    taken, true, ours = time.process_time() - began, np.array(true), np.array(ours)
    recall = (ours[:, :10] >= true[:, 9:10] * (1 - 1e-5)).mean()
    return indexing + taken * len(table) / len(sample), recall, np.isclose(ours, true, 1e-5).mean()


def build(corpus: Path, stages: str | None = None) -> None:
    wb.build_retro(wb.Corpus.open(corpus), corpus.parent / "retro", index="bm25", workers=1, stages=stages)


def measure(characters: int, folder: Path) -> float:
    texts = source_files()
    corpus = wb.Corpus.build(pd.DataFrame({"text": texts[texts.str.len().cumsum() <= characters]}), folder / "corpus")
    build(corpus.path, "chunk")
    child = subprocess.Popen([sys.executable, __file__, corpus.path], stdout=subprocess.PIPE)
    with peak_memory(psutil.Process(child.pid)) as peak:
        taken = float(child.communicate()[0].split()[-1])
    project = wb.RetroInspector(folder / "retro").database.project
    table, disk = project.table("train"), sum(file.stat().st_size for file in project.folder("index").rglob("*.*"))
    sample = np.random.default_rng(1).choice(len(table), SAMPLE, replace=False)  # Not those that tuned the index.
    theirs, recall, same = baseline(table, sample, project.neighbors("train").array("ids")[sample])
    print(
        f"{len(table):,} chunks: {taken:.1f} s, {theirs / taken:.1f} times as fast as bm25s; recall@10 {recall:.3f}, "
        f"{same:.1%} of ranks alike; {peak[0]:.0f} MB of memory, "
        f"index {disk / 1e6:.0f} MB",
        flush=True,
    )
    return taken


if __name__ == "__main__" and len(sys.argv) > 1:  # A fresh process, whose peak memory is this build's alone.
    print(seconds(lambda: build(Path(sys.argv[1])), time.process_time))
elif __name__ == "__main__":
    times = []
    for characters in CHARACTERS:
        with tempfile.TemporaryDirectory() as scratch:
            times.append(measure(characters, Path(scratch)))
    print(f"Ten times the text takes {times[1] / times[0]:.1f} and {times[2] / times[1]:.1f} times as long")
