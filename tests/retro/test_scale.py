import shutil
import subprocess
import sys

import numpy as np
import pytest

import workbench as wb
from tests.launch.network import two_machines
from tests.support import corpus_of_ids, snapshot, texts_of, write_jsonl
from workbench.retrieval import indexes
from workbench.retrieval.indexes import approximate
from workbench.retrieval.indexes.exact import ExactIndex

SMALL = {"chunk_length": 16, "seq_length": 64, "embedder": "tfidf-32", "num_neighbors": 10}


def stored_neighbors(retro):
    return np.load(next(retro.path.glob("query-*/train/ids.npy")))


@pytest.mark.parametrize("index", ["auto", "OPQ8_32,IVF16_HNSW8,PQ8x4"])
def test_an_index_filled_by_shards_equals_one_filled_at_once(tmp_path, sample_corpus, monkeypatch, index):
    monkeypatch.setattr(indexes, "_EXACT_UP_TO_ROWS", 100)
    whole = wb.build_retro(sample_corpus, tmp_path / "whole", index=index, **SMALL)
    monkeypatch.setattr(approximate, "SHARD_ROWS", 900)
    wb.build_retro(sample_corpus, tmp_path / "shards", index=index, workers=1 + (index == "auto"), **SMALL)
    sharded = wb.RetroInspector(shutil.move(tmp_path / "shards", tmp_path / "moved é"))
    assert len(list(sharded.path.glob("index-*/index.lists"))) == 1
    assert np.array_equal(stored_neighbors(sharded), stored_neighbors(whole))
    assert sharded.search("smoked eel").equals(whole.search("smoked eel"))
    assert sharded.summary().value["index"] == ("IVF128,SQ8" if index == "auto" else index)
    recall = sharded.audit().set_index("check").loc["recall"]
    assert recall["count"] < 0.1 * recall.checked and wb.verify(sharded.path)


def test_the_automatic_choice_follows_size_and_memory():
    assert approximate.choose_factory(5_000_000, 64, 24e9) == "IVF4096,SQ8"
    assert approximate.choose_factory(5_000_000, 1024, 8e9) == "OPQ64_256,IVF4096_HNSW32,PQ64"
    assert approximate.choose_factory(68_000_000, 384, 512e9) == "OPQ64_256,IVF16384_HNSW32,PQ64"
    assert approximate.choose_factory(19_000_000_000, 1024, 1e12) == "OPQ32_128,IVF262144_HNSW32,PQ32"


def test_search_in_half_precision_equals_brute_force():
    random = np.random.default_rng(0)
    vectors, queries = (1000 * random.normal(size=(rows, 32)).astype(np.float32) for rows in (900, 40))
    index = ExactIndex(vectors)
    index.device = "cpu:0"  # Any name but "cpu" takes the path of a GPU.
    assert np.array_equal(index.search(indexes.Queries(queries), 5)[1], np.argsort(-queries @ vectors.T)[:, :5])


@pytest.mark.parametrize("index", ["exact", "IVF32,SQ8"])
def test_long_documents_do_not_crowd_out_their_neighbours(tmp_path, index):
    random = np.random.default_rng(0)
    books = [
        np.where(random.random(2400) < 0.9, 200 * book + 100, 0) + random.integers(1, 100, 2400) for book in range(4)
    ]
    corpus, valid = corpus_of_ids(tmp_path / "a", books), corpus_of_ids(tmp_path / "b", [[1, 2]])
    retro = wb.build_retro(corpus, tmp_path / "retro", 8, 8, embedder="tfidf-32", index=index, valid=valid)
    assert retro.summary().value["train chunks short of neighbours"] == 0
    recall = retro.audit().set_index("check").loc["recall"]
    assert recall["count"] <= (0 if index == "exact" else 0.06 * recall.checked)


BUILD = """
import sys, time, workbench as wb
from pathlib import Path
from tests.support import bag_of_words

node, folder = wb.Nodes(int(sys.argv[1]), int(sys.argv[2])), Path(sys.argv[3])

def embed(texts):
    if len(texts) > 4:  # A shard, not a probe: neither node goes on until both have taken one.
        (folder.parent / f"{folder.name}-{node.rank}").touch()
        while len(list(folder.parent.glob(f"{folder.name}-*"))) < node.count:
            time.sleep(0.05)
    return bag_of_words(texts)

corpus = wb.Corpus.build(sys.argv[4], folder / "corpus", None, 1, shard_bytes=9000, nodes=node)
retro = wb.build_retro(corpus, folder / "retro", 4, 8, embedder=embed, index="IVF16,Flat", nodes=node)
print(retro.neighbors(7, 1).chunk.tolist())
"""


@pytest.mark.slow
def test_a_build_across_two_machines_equals_one_process(tmp_path, sample_corpus):
    source = write_jsonl(tmp_path / "text.jsonl", texts_of(sample_corpus))
    command = [sys.executable, "-c", BUILD]
    alone = subprocess.run([*command, "1", "0", tmp_path / "one", source], check=True, capture_output=True, text=True)
    with two_machines() as start:
        nodes = [start(rank, [*command, 2, rank, tmp_path / "two", source]) for rank in (1, 0)]
        assert [node.communicate(timeout=300)[0] for node in nodes] == [alone.stdout] * 2
    assert snapshot(tmp_path / "two") == snapshot(tmp_path / "one")
