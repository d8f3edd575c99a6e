"""Indexing and querying the same 19,000 chunks as short documents, as three long ones, and as one. On one thread.

The text is the source of three packages. So a long document's chunks are mostly nearest to each other, like a book's.
"""

import os
import statistics
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

from _measure import seconds, source_files

import workbench as wb

PACKAGES, CHARACTERS, SHORT = ("pandas", "sklearn", "torch"), 1_200_000, 6000
INDEXES = sys.argv[1:] or ("exact", "IVF256,SQ8", "HNSW32", "lsh", "bm25", "hybrid")


def main(folder: Path) -> None:
    books = [" ".join(source_files(package))[:CHARACTERS] for package in PACKAGES]
    short = [book[start : start + SHORT] for book in books for start in range(0, CHARACTERS, SHORT)]
    cuts = {"short": short, "three": books, "one": [" ".join(books)]}
    valid = wb.Corpus.from_texts(["No chunk is like this one."], folder / "valid", "openai-community/gpt2")
    corpora = {name: wb.Corpus.from_texts(texts, folder / name, valid.tokenizer) for name, texts in cuts.items()}
    for index in INDEXES:
        rounds = {name: [] for name in corpora}
        for name, corpus in list(corpora.items()) * 3:
            build = partial(wb.build_retro, corpus, tempfile.mkdtemp(dir=folder), valid=valid, index=index, workers=1)
            build(stages=["chunk", "embed"])
            rounds[name].append(seconds(build, time.process_time))
        times = {name: statistics.median(taken) for name, taken in rounds.items()}
        found = ", ".join(f"{name} {taken:.1f} s ({taken / times['short']:.2f})" for name, taken in times.items())
        print(f"{index}, {len(build().database):,} chunks: {found}", flush=True)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*have no neighbor")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
