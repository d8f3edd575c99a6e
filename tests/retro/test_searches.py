"""What every index promises: the right neighbors, the recall that was asked for, and never a chunk's own document."""

import bm25s
import numpy as np
import pytest

import workbench as wb
from tests.retro.test_scale import stored_neighbors
from tests.support import corpus_of_ids, index_shards_of
from workbench.database import pipeline
from workbench.retrieval.indexes import bm25, postings
from workbench.retrieval.indexes.base import Schedule
from workbench.retrieval.indexes.exact import ExactIndex

OPTIONS = {"chunk_length": 16, "seq_length": 16, "embedder": "tfidf-32", "num_neighbors": 10, "workers": 1}


def on_topics(lengths, seed=0):
    """Half of a document's words are its topic's. With its end token, it fills ``lengths`` chunks."""
    random = np.random.default_rng(seed)
    topics = random.integers(1, 999, (40, 30))

    def document(size):
        anywhere = (998 ** random.random(size)).astype(int)
        return np.where(random.random(size) < 0.5, random.choice(random.choice(topics), size), anywhere)

    return [document(16 * length - 1) for length in lengths]


@pytest.fixture(scope="module")
def valid(tmp_path_factory):
    return corpus_of_ids(tmp_path_factory.mktemp("valid") / "corpus", [[1, 2]])


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return corpus_of_ids(tmp_path_factory.mktemp("short") / "corpus", on_topics([2] * 2000))


@pytest.fixture(scope="module")
def by_bm25s(short):
    """(chunk, chunk) scores. Those within a document are 0."""
    tokens = np.array([[*ids, -1] for ids in on_topics([2] * 2000)]).reshape(-1, 16)
    words, model = [[f"w{token}" for token in chunk if token >= 0] for chunk in tokens], bm25s.BM25()
    model.index(words, show_progress=False)
    owners = np.arange(len(words)) // 2
    return np.where(owners[:, None] == owners, 0, np.stack([model.get_scores(chunk) for chunk in words]))


@pytest.mark.parametrize("recall", [None, 1])
def test_bm25_finds_the_neighbors_of_bm25s(tmp_path, short, valid, by_bm25s, monkeypatch, recall):
    monkeypatch.setattr(postings, "_ROWS_AT_ONCE", 700)
    monkeypatch.setattr(bm25, "_EXACT_UP_TO_ROWS", 100 if recall else 4000)
    retro = wb.build_retro(short, tmp_path, valid=valid, index="bm25", recall=recall, **OPTIONS)
    rows, scores = stored_neighbors(retro), np.load(next(tmp_path.glob("query-*/train/scores.npy")))
    assert np.allclose(np.take_along_axis(by_bm25s, rows, 1), scores, 1e-5)
    assert np.allclose(-np.sort(-by_bm25s)[:, : rows.shape[1]], scores, 1e-5)
    tied = np.diff(scores) == 0
    assert tied.any() and (np.diff(rows)[tied] > 0).all()


@pytest.mark.parametrize("recall", [0.8, 0.9])
def test_a_large_bm25_index_prunes_to_its_recall_but_not_for_typed_text(
    tmp_path, short, valid, by_bm25s, monkeypatch, recall
):
    exact = wb.build_retro(short, tmp_path / "exact", valid=valid, index="bm25", stages=["chunk", "index"], **OPTIONS)
    monkeypatch.setattr(bm25, "_EXACT_UP_TO_ROWS", 100)
    retro = wb.build_retro(short, tmp_path / "pruned", valid=valid, index="bm25", recall=recall, **OPTIONS)
    rows, scores = stored_neighbors(retro), np.load(next(retro.path.glob("query-*/train/scores.npy")))
    assert np.allclose(np.take_along_axis(by_bm25s, rows, 1)[rows >= 0], scores[rows >= 0], 1e-5)
    assert all(len(set(found)) == len(found) for found in rows)
    reached = (scores[:, :10] >= np.sort(by_bm25s)[:, -10, None] * (1 - 1e-5)).mean()
    assert recall <= reached < recall + 0.09
    assert retro.summary().value["recall@10"] == pytest.approx(reached, abs=0.02)
    assert retro.search("w3 w20 w500 w77", 30).equals(exact.search("w3 w20 w500 w77", 30))


@pytest.mark.parametrize("length", [2, 100, 200])
@pytest.mark.parametrize("index", ["IVF128,SQ8", "HNSW8", "lsh"])
def test_a_tuned_index_meets_its_recall_on_all_chunks(tmp_path, valid, index, length):
    """The tuner's few queries and a shard's many take different paths, and so do a long document's."""
    corpus = corpus_of_ids(tmp_path / "corpus", on_topics([length] * (4000 // length)))
    retro = wb.build_retro(corpus, tmp_path / "retro", valid=valid, index=index, recall=0.9, **OPTIONS)
    vectors, owners = np.load(next(retro.path.glob("embed-*/train/vectors.npy"))), np.arange(4000) // length
    true = np.where(owners[:, None] == owners, -np.inf, vectors @ vectors.T)
    found = np.take_along_axis(true, stored_neighbors(retro)[:, :10], 1)
    reached = (found >= np.sort(true)[:, -10, None] - 1e-6).mean()
    assert reached >= max(0.9, retro.summary().value["recall@10"] - 0.02)


@pytest.mark.parametrize("index", ["exact", "IVF16,SQ8", "HNSW8", "lsh", "bm25", "pruned", "hybrid"])
def test_no_index_returns_a_chunks_own_book_or_group(tmp_path, valid, monkeypatch, index):
    lengths, groups = [500, 3, 200, *[2] * 100, 100], ["a", "b", "c", *[f"g{n % 30}" for n in range(100)], "a"]
    corpus = corpus_of_ids(tmp_path / "corpus", on_topics(lengths), group=groups)
    if index == "pruned":
        monkeypatch.setattr(bm25, "_EXACT_UP_TO_ROWS", 100)
    retro = wb.build_retro(corpus, tmp_path / "retro", valid=valid, index=index.replace("pruned", "bm25"), **OPTIONS)
    rows, owners = stored_neighbors(retro), np.repeat(groups, lengths)
    assert (rows[:, :10] >= 0).all() and not (owners[rows] == owners[:, None])[rows >= 0].any()


@pytest.mark.parametrize("index", ["IVF256,Flat", "OPQ4_16,IVF16_HNSW8,PQ4x4", "IVF16,PQ4x4"])
def test_faiss_prints_nothing(tmp_path, short, valid, capfd, index):
    """It warns of few training points for each centroid, and reports on the lists that it merges."""
    with index_shards_of(1500):
        wb.build_retro(short, tmp_path, valid=valid, index=index, recall=0.3, **OPTIONS)
    assert capfd.readouterr() == ("", "")


def test_a_build_that_resumes_with_shards_of_another_size_equals_a_whole_one(tmp_path, short, valid, monkeypatch):
    whole = wb.build_retro(short, tmp_path / "whole", valid=valid, **OPTIONS)
    monkeypatch.setattr(ExactIndex, "schedule", lambda *_: Schedule(shard_queries=1000))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(pipeline.Pipeline, "_warn_if_few", lambda *_: 1 / 0)
        wb.build_retro(short, tmp_path / "resumed", valid=valid, **OPTIONS)
    monkeypatch.setattr(ExactIndex, "schedule", lambda *_: Schedule(shard_queries=3000))
    resumed = wb.build_retro(short, tmp_path / "resumed", valid=valid, **OPTIONS)
    assert np.array_equal(stored_neighbors(resumed), stored_neighbors(whole))
