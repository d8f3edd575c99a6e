"""LSH beside exact search and faiss's own IVF search, at a recall@10 of 0.9, on one thread.

The vectors are the built-in embedder's, of runs of words from installed packages' source. The 500 queries come from
files that are not indexed. Each index gets its fastest setting that reaches the recall on them. LSH has as many
buckets as ``index="lsh"`` would take, and IVF twice the square root of the rows.
"""

import os
import tempfile
import time
from functools import partial
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import faiss
import numpy as np
from _measure import interleaved, source_files

import workbench as wb
from workbench.retrieval.indexes.buckets import buckets_for
from workbench.retrieval.indexes.exact import exact_search

SIZES = {110_000: 48, 1_000_000: 24}  # Rows, and the words in each.
QUERIES, RECALL = 500, 0.9


def embedded(rows: int, length: int, folder: Path) -> tuple[np.ndarray, np.ndarray]:
    def runs(texts, count):
        split = map(str.split, texts)
        pool = list({" ".join(w[at : at + length]): 0 for w in split for at in range(0, len(w) - length, length)})
        return [pool[n] for n in np.random.default_rng(0).choice(len(pool), count, replace=False)]

    files = source_files()
    embeddings = wb.IndexBuilder("tfidf", runs(files.iloc[400:], rows), folder, workers=1).build_and_save_index()
    queries = embeddings.embedder.embed(runs(files.iloc[:400], QUERIES))
    return np.asarray(embeddings.vectors), queries[queries.any(1)]


def compare(vectors: np.ndarray, queries: np.ndarray, folder: Path) -> None:
    least = exact_search(vectors, queries, 10)[0][:, -1:] - 1e-6
    lsh, lists = wb.LSHIndex.build(vectors, folder, buckets_for(len(vectors)), 4), round(2 * len(vectors) ** 0.5)
    ivf = faiss.index_factory(vectors.shape[1], f"IVF{lists},Flat", faiss.METRIC_INNER_PRODUCT)
    ivf.train(vectors[:: max(1, len(vectors) // (48 * lists))])
    ivf.add(vectors)

    def by_ivf(probes):
        return ivf.search(queries, 10, params=faiss.SearchParametersIVF(nprobe=probes))

    searches = {f"LSH, {n} tables": partial(lsh.search, queries, 10, tables=n) for n in (4, 3, 2)}
    works = {"exact": partial(exact_search, vectors, queries, 10)}
    for name, search in (searches | {f"faiss IVF{lists}": by_ivf}).items():
        probes = 1
        while (recall := (search(probes)[0] >= least).mean()) < RECALL:
            probes += 1
        works[f"{name}, {probes} probes, recall {recall:.3f}"] = partial(search, probes)
    times = interleaved(works, 5, time.process_time)
    print(f"{len(vectors):,} vectors; tune({RECALL}) chooses {lsh.tune(RECALL, queries=queries)}")
    for name, taken in times.items():
        print(f"  {name}: {1000 * taken / len(queries):.3f} ms, {times['exact'] / taken:.1f} times exact", flush=True)


if __name__ == "__main__":
    for rows, length in SIZES.items():
        with tempfile.TemporaryDirectory() as scratch:
            compare(*embedded(rows, length, Path(scratch) / "vectors"), Path(scratch) / "lsh")
