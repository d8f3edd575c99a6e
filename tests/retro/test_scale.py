import shutil

import numpy as np
import pytest

import workbench as wb
from tests.support import corpus_of_ids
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
