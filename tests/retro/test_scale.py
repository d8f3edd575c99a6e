import shutil
import subprocess
import sys

import faiss
import numpy as np
import pytest

import workbench as wb
from tests.launch.network import two_machines
from tests.support import corpus_of_ids, snapshot, texts_of, write_jsonl
from workbench import store
from workbench.retrieval import indexes
from workbench.retrieval.indexes import Filter, Queries, approximate, inverted, kinds

SMALL = {"chunk_length": 16, "seq_length": 64, "embedder": "tfidf-32", "num_neighbors": 10}


def stored_neighbors(retro):
    return np.load(next(retro.path.glob("query-*/train/ids.npy")))


@pytest.mark.parametrize("index", ["auto", "OPQ8_32,IVF16_HNSW8,PQ8x4"])
@pytest.mark.slow
def test_an_index_filled_by_shards_equals_one_filled_at_once(tmp_path, sample_corpus, monkeypatch, index):
    monkeypatch.setattr(kinds, "_EXACT_UP_TO_ROWS", 100)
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


@pytest.mark.parametrize("metric", ["METRIC_L2", "METRIC_INNER_PRODUCT"])
@pytest.mark.parametrize("factory", ["IVF300,Flat", "IVF8,SQ8", "OPQ4_16,IVF8_HNSW8,PQ4x5"])
def test_searching_list_by_list_finds_what_faiss_finds(monkeypatch, factory, metric):
    monkeypatch.setattr(inverted, "_ROWS_AT_ONCE", 100)
    monkeypatch.setattr(inverted, "_SCORES_AT_ONCE", 5000)
    random = np.random.default_rng(0)
    vectors, queries = (random.normal(size=(rows, 24)).astype(np.float32) for rows in (2000, 3000))
    index = faiss.index_factory(24, factory, getattr(faiss, metric))
    if "OPQ" in factory:
        faiss.downcast_VectorTransform(index.chain.at(0)).niter = 1
    index.train(vectors)
    index.add(vectors)
    faiss.extract_index_ivf(index).nprobe = 3
    probes = inverted.Probes(index, queries)
    assert probes.are_shared and not inverted.Probes(index, queries[:10]).are_shared
    ours, theirs = probes.by_list(30, Filter())[1], index.search(queries, 30)[1]
    assert (theirs < 0).any() == (factory == "IVF300,Flat")
    assert np.array_equal(ours < 0, theirs < 0) and (ours == theirs).mean() > 0.995  # Near ties may swap.
    skipping = inverted.Probes(index, queries, skips=True)
    assert (skipping.by_list(30, Filter())[1] == skipping.by_query(np.arange(3000), 30)[1]).mean() > 0.995


@pytest.mark.parametrize(("unit", "factory"), [(True, "IVF16,SQ8"), (False, "IVF16,SQ8"), (True, "IVF16,PQ8x4")])
def test_tuning_reaches_its_recall_among_near_copies_without_reading_every_list(tmp_path, unit, factory):
    random = np.random.default_rng(0)
    vectors = (np.repeat(random.normal(size=(40, 16)), 100, 0) + 0.02 * random.normal(size=(4000, 16))).astype("f4")
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) if unit else 1
    vectors[::100] = 0
    search = indexes.build_and_open(approximate.FaissIndex(factory), indexes.Database(vectors, vectors), tmp_path)
    assert store.open_folder(tmp_path).summary["effort"] <= 8
    queries = vectors[1::50]
    scores, _ = search(Queries(queries), 10, Filter())
    assert (scores >= np.sort(queries @ vectors.T)[:, -10, None] - 1e-6).mean() >= 0.9
    assert vectors[search(Queries(queries), 300, Filter())[1]].any(-1).all()


@pytest.mark.parametrize("index", ["IVF64,Flat", "lsh"])
def test_the_recall_target_is_a_setting_of_the_index(tmp_path, index):
    corpus = corpus_of_ids(tmp_path / "corpus", np.random.default_rng(0).integers(1, 300, (300, 63)))

    def reached(recall, **options):
        retro = wb.build_retro(corpus, tmp_path / "retro", index=index, recall=recall, **SMALL, **options)
        return retro.summary().value["recall@10"]

    assert 0.3 <= reached(0.3) < 0.9
    with pytest.raises(wb.WorkbenchError, match=r"recall.*0\.3"):
        reached(0.99)
    assert reached(0.99, overwrite=True) >= 0.99
    with pytest.raises(wb.WorkbenchError, match="recall=95"):
        reached(95)


def test_the_automatic_choice_follows_size_and_memory():
    assert approximate.choose_factory(5_000_000, 64, 24e9) == "IVF4096,SQ8"
    assert approximate.choose_factory(5_000_000, 1024, 8e9) == "OPQ64_256,IVF4096_HNSW32,PQ64"
    assert approximate.choose_factory(68_000_000, 384, 512e9) == "OPQ64_256,IVF16384_HNSW32,PQ64"
    assert approximate.choose_factory(19_000_000_000, 1024, 1e12) == "OPQ32_128,IVF262144_HNSW32,PQ32"


@pytest.mark.parametrize("index", ["exact", "IVF32,SQ8"])
def test_long_documents_do_not_crowd_out_their_neighbors(tmp_path, index):
    random = np.random.default_rng(0)
    books = [
        np.where(random.random(2400) < 0.9, 200 * book + 100, 0) + random.integers(1, 100, 2400) for book in range(4)
    ]
    corpus, valid = corpus_of_ids(tmp_path / "a", books), corpus_of_ids(tmp_path / "b", [[1, 2]])
    retro = wb.build_retro(corpus, tmp_path / "retro", 8, 8, embedder="tfidf-32", index=index, valid=valid)
    assert retro.summary().value["train chunks short of neighbors"] == 0
    recall = retro.audit().set_index("check").loc["recall"]
    assert recall["count"] <= (0 if index == "exact" else 0.06 * recall.checked)


BUILD = """
import sys, time, workbench as wb
from pathlib import Path
from tests.support import bag_of_words
from workbench.retrieval.indexes import buckets

buckets.SHARD_ROWS = 2000
node, folder = wb.Nodes(int(sys.argv[1]), int(sys.argv[2])), Path(sys.argv[3])

def embed(texts):
    if len(texts) > 4:  # A shard, not a probe: neither node goes on until both have taken one.
        (folder.parent / f"{folder.name}-{node.rank}").touch()
        while len(list(folder.parent.glob(f"{folder.name}-*"))) < node.count:
            time.sleep(0.05)
    return bag_of_words(texts)

corpus = wb.Corpus.build(sys.argv[4], folder / "corpus", None, 1, shard_bytes=9000, nodes=node)
retro = wb.build_retro(corpus, folder / "retro", 4, 8, embedder=embed, index=sys.argv[5], nodes=node)
print(retro.neighbors(7, 1).chunk.tolist())
"""


@pytest.mark.slow
@pytest.mark.parametrize("index", ["IVF16,Flat", "lsh"])
def test_a_build_across_two_machines_equals_one_process(tmp_path, sample_corpus, index):
    source = write_jsonl(tmp_path / "text.jsonl", texts_of(sample_corpus))
    command = [sys.executable, "-c", BUILD]
    alone = subprocess.run(
        [*command, "1", "0", tmp_path / "one", source, index], check=True, capture_output=True, text=True
    )
    with two_machines() as start:
        nodes = [start(rank, [*command, 2, rank, tmp_path / "two", source, index]) for rank in (1, 0)]
        assert [node.communicate(timeout=300)[0] for node in nodes] == [alone.stdout] * 2
    assert snapshot(tmp_path / "two") == snapshot(tmp_path / "one")
