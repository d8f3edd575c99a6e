"""Neighbor search on real text: the automatic index beside exact search, on one thread.

The text is the source of installed packages, a file a document, with runs of white space collapsed. Both indexes
answer one shard of the query stage: 32 candidates for each chunk, none from its own document.
"""

import os
import tempfile
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")

import numpy as np
import pandas as pd
from _measure import interleaved, recall_at_10, seconds, source_files

import workbench as wb
from workbench.database.project import Searcher
from workbench.retrieval.indexes import Queries, as_index

PACKAGES, CHARACTERS, CANDIDATES = ("numpy", "pandas", "matplotlib", "scipy", "sklearn", "torch"), 44_000_000, 32


def sources() -> pd.DataFrame:
    texts = source_files(*PACKAGES)
    return pd.DataFrame({"text": texts[texts.str.len().cumsum() <= CHARACTERS]})


def main(folder: Path) -> None:
    corpus = wb.Corpus.build(sources(), folder / "corpus")
    wb.build_retro(corpus, folder / "retro", stages=["chunk", "embed"])
    indexing = seconds(lambda: wb.build_retro(corpus, folder / "retro", stages="index"))
    retro = wb.RetroInspector(folder / "retro")
    project, table, vectors = retro.database.project, retro.database.table, retro.searcher.embeddings.vectors
    assert len(table) >= 200_000
    searchers, found = (
        {name: Searcher(as_index(name, len(table)), project, asking=table) for name in ("auto", "exact")},
        {},
    )
    count = searchers["auto"].index.schedule(len(table), len(table), "cpu").shard_queries
    rows = np.random.default_rng(1).choice(np.flatnonzero(vectors.any(1)), count, replace=False)
    question = Queries(vectors[rows]), CANDIDATES, rows
    times = interleaved(
        {name: lambda name=name: found.update({name: searchers[name](*question)}) for name in searchers}
    )
    print(
        f"{len(table):,} chunks of {vectors.shape[1]} dimensions; {retro.summary().value['index']} in {indexing:.0f} s"
    )
    for name, time in times.items():
        recall = recall_at_10(retro, rows[:2000], found[name][1][:2000])
        print(f"{name}: {count / time:,.0f} queries/s, {times['exact'] / time:.1f} times exact; recall@10 {recall:.3f}")
    whole = {name: len(table) * time / count for name, time in times.items()}
    print(f"For every chunk, building included: {whole['exact'] / (whole['auto'] + indexing):.1f} times exact")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
