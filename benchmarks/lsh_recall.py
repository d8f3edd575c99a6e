"""LSH's recall against exact search, on the built-in embedder's vectors of installed packages' source.

The queries come from files that are not indexed. An argument names a picture to draw the curves into.
"""

import importlib.util
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np

import workbench as wb
from workbench.notebook.retrieval import faiss_baselines, occupancy, original_lsh
from workbench.retrieval.indexes.exact import exact_search

PACKAGES = ("numpy", "pandas", "matplotlib", "scipy", "sklearn", "torch")
ROWS, QUERIES, WORDS, TABLES = 110_000, 500, 48, 8


def passages() -> tuple[list[str], list[str]]:
    """Distinct runs of words: those to index, and those of every fiftieth file."""
    sides: tuple[dict[str, None], ...] = ({}, {})
    for package in PACKAGES:
        root = Path(importlib.util.find_spec(package).origin).parent
        for file in sorted(root.rglob("*.py")):
            words = file.read_text(errors="replace").split()
            side = sides[zlib.crc32(str(file.relative_to(root)).encode()) % 50 == 0]
            side |= dict.fromkeys(" ".join(words[at : at + WORDS]) for at in range(0, len(words) - WORDS, WORDS))
    rng, pools = np.random.default_rng(0), (list(sides[0]), [text for text in sides[1] if text not in sides[0]])
    return tuple(
        [pool[n] for n in rng.permutation(len(pool))[:size]] for pool, size in zip(pools, (ROWS, QUERIES), strict=True)
    )


def main(folder: Path) -> None:
    texts, asked = passages()
    embeddings = wb.IndexBuilder("tfidf", texts, folder / "vectors").build_and_save_index()
    vectors, queries = np.unique(embeddings.vectors, axis=0), embeddings.embedder.embed(asked)
    vectors, queries = vectors[vectors.any(1)], queries[queries.any(1)]
    assert len(vectors) >= 100_000
    print(f"{len(vectors):,} distinct vectors of {vectors.shape[1]} dimensions, {len(queries)} held-out queries")
    ours = wb.LSHIndex.build(vectors, folder / "ours", tables=TABLES)
    indexes = {
        f"ours, {TABLES} tables": ours,
        "ours, 1 table": wb.LSHIndex.build(vectors, folder / "one"),
        f"fit=False, {TABLES} tables": wb.LSHIndex.build(vectors, folder / "blind", tables=TABLES, fit=False),
        "uniform, uncentred, 1 table": original_lsh(vectors, folder / "original"),
    }
    print(occupancy(indexes).round(2))

    # Tuning sees one half of the queries, and the other half measures its choice.
    setting, rest = ours.tune(0.9, queries=queries[::2]), queries[1::2]
    recall = (ours.search(rest, 10)[0] >= exact_search(vectors, rest, 10)[0][:, -1:]).mean()
    print(f"tune(0.9) chose {setting}; on other queries: recall@10 {recall:.3f}, scanning {ours.scanned(rest):.2%}")

    result = wb.compare_indexes(indexes | faiss_baselines(len(vectors)), vectors, queries, max_scanned=0.06)
    print(result.recall_at(0.01, 0.02, 0.05).round(3))
    print(
        "The first setting to reach 0.9:", result.table[result.table.recall >= 0.9].groupby("index").first(), sep="\n"
    )
    if len(sys.argv) > 1:
        result.plot()[0].figure.savefig(sys.argv[1], dpi=110)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
