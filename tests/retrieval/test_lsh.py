import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.support import snapshot
from workbench.retrieval import LSHIndex
from workbench.retrieval.indexes import as_index, buckets


def clustered(count, dim=24, seed=0):
    """Unit vectors round 60 centres."""
    centres, rng = np.random.default_rng(99).normal(size=(60, dim)), np.random.default_rng(seed)
    vectors = centres[rng.integers(60, size=count)] + 0.6 * rng.normal(size=(count, dim))
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def nearest(vectors, queries, k):
    return np.argsort(-(queries.astype(float) @ vectors.astype(float).T), axis=1, kind="stable")[:, :k]


def recall(found, truth):
    return np.mean([np.isin(wanted, rows).mean() for wanted, rows in zip(truth, found, strict=True)])


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    return LSHIndex.build(clustered(3000), tmp_path_factory.mktemp("lsh"), 128, 6)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_given_matrix_gives_the_formulas_buckets(tmp_path, dtype):
    vectors, matrix = (clustered(500) + 0.1).astype(dtype), np.random.default_rng(1).random((24, 1024)) - 0.3
    vectors[3] = 0
    expected = np.argmax(np.concatenate([vectors @ matrix, -(vectors @ matrix)], axis=1), axis=1)
    index = LSHIndex.build(vectors, tmp_path / "index", matrix=matrix)
    assert index.buckets == 2048 and index.hash(vectors)[:, 0].tolist() == expected.tolist()
    exported = index.export(tmp_path / "table")
    assert pd.read_parquet(exported / "buckets.parquet").sort_values("id").bucket.tolist() == expected.tolist()
    np.testing.assert_array_equal(np.load(exported / "matrix.npy")[0], matrix)


def test_workers_share_one_stored_matrix_and_reading_needs_no_torch(tmp_path):
    vectors = clustered(buckets.SHARD_ROWS + 50, 8)
    one, two = (LSHIndex.build(vectors, tmp_path / str(n), 16, 2, workers=n) for n in (1, 2))
    assert snapshot(one.path) == snapshot(two.path)
    assert not np.array_equal(one.matrix, LSHIndex.build(vectors[:9], tmp_path / "other", 16, 2, seed=1).matrix)
    code = "import sys; from workbench.retrieval import *; i = LSHIndex.open(sys.argv[1]); i.search(i.vectors[:2], 3)"
    code += "; print(i.hash(i.vectors[-1:]).tolist(), 'torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code, two.path], text=True)
    assert printed.strip() == f"{one.hash(vectors[-1:]).tolist()} False"
    assert len(vectors) - 1 in two.bucket(one.hash(vectors[-1])[0, 1], table=1)


def test_a_shared_offset_leaves_the_buckets_spread(tmp_path):
    vectors = clustered(4000) + 20
    index = LSHIndex.build(vectors, tmp_path / "centred", 256)
    assert index.occupancy.max() < 0.03 * 4000 and abs(index.matrix.mean()) < 0.02
    assert LSHIndex.build(vectors, tmp_path / "raw", 256, center=False, fit=False).occupancy.max() > 0.5 * 4000
    assert 7 in index.bucket(LSHIndex.open(index.path).hash(vectors[7:8])[0, 0])


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_probing_everything_is_exact_search_on_unequal_lengths(tmp_path, dtype):
    vectors = (clustered(400) * np.random.default_rng(0).uniform(0.1, 9, (400, 1)) + 1).astype(dtype)
    vectors[100:140] = vectors[5] * 3
    queries = np.vstack([clustered(20, seed=1), vectors[5]])
    LSHIndex.build(vectors, tmp_path, 32, 2)
    scores, rows = LSHIndex.open(tmp_path).search(queries, 7, probes=32)
    np.testing.assert_array_equal(rows, nearest(vectors, queries, 7))
    np.testing.assert_allclose(scores, np.take_along_axis(queries @ vectors.T.astype(float), rows, 1), atol=1e-3)


@pytest.mark.parametrize("probes", [1, 3, 40])
def test_search_is_the_best_of_the_probed_buckets(index, monkeypatch, probes):
    monkeypatch.setattr(buckets, "_ENTRIES_AT_ONCE", 700)
    queries, vectors = np.vstack([clustered(15, seed=2), index.center]), np.asarray(index.vectors)
    projected = np.einsum("qd,tdb->qtb", queries - index.center, index.matrix)
    order = np.argsort(np.concatenate([-projected, projected], 2), axis=2, kind="stable")[..., :probes]
    np.testing.assert_array_equal(index.probe(queries, probes), order)
    hashes, found, shares = index.hash(vectors), index.search(queries, 5, probes)[1], []
    for query, probed, rows in zip(queries, order, found, strict=True):
        candidates = np.flatnonzero((hashes[:, :, None] == probed).any((1, 2)))
        assert rows.tolist() == candidates[nearest(vectors[candidates], query[None], 5)[0]].tolist()
        explained = index.explain(query, 5, probes)
        assert explained.found.tolist() == np.isin(explained.row, candidates).tolist()
        shares.append(len(candidates) / len(vectors))
    assert index.scanned(queries, probes) == pytest.approx(np.mean(shares))


def test_fitted_columns_find_more_and_unfitted_ones_follow_the_seed_alone(tmp_path):
    vectors, queries = clustered(4000, 96), clustered(100, 96, seed=1)
    fitted, blind = (LSHIndex.build(vectors, tmp_path / str(fit), 256, 2, fit=fit) for fit in (True, False))
    recalls = wb.compare_indexes({"fitted": fitted, "blind": blind}, vectors, queries).recall_at(0.03).iloc[:, 0]
    assert recalls["fitted"] > recalls["blind"] + 0.1
    np.testing.assert_array_equal(blind.matrix, LSHIndex.build(queries, tmp_path / "other", 256, 2, fit=False).matrix)


def test_missing_results_are_marked(tmp_path):
    index = LSHIndex.build(clustered(4), tmp_path)
    scores, rows = index.search(clustered(2, seed=1), 10)
    assert (np.sort(rows[:, :4]) == np.arange(4)).all() and (rows[:, 4:] == -1).all() and np.isinf(scores[:, 4:]).all()
    assert index.search(-index.vectors[:1], 3, probes=1)[1].tolist() == [[-1] * 3]
    assert index.search(np.empty((0, 24)), 3)[1].shape == (0, 3)


def test_tuning_holds_on_new_queries_and_is_kept(tmp_path):
    vectors, queries = clustered(6000), clustered(1000, seed=5)
    index = LSHIndex.build(vectors, tmp_path, 256, 8)
    low, high = index.tune(0.5), index.tune(recall=0.9)
    assert low.scanned < high.scanned < 0.1 and 0.9 <= high.recall < 0.97
    reopened = LSHIndex.open(tmp_path)
    assert reopened.setting == high and recall(reopened.search(queries, 10)[1], nearest(vectors, queries, 10)) >= 0.9
    on_these = index.tune(0.8, queries=queries)
    assert recall(index.search(queries, 10)[1], nearest(vectors, queries, 10)) == pytest.approx(
        on_these.recall, abs=0.002
    )
    assert LSHIndex.build(vectors[:50], tmp_path, 256, 8, overwrite=True).setting is None


def test_vectors_added_later_join_the_same_buckets(tmp_path):
    first, more = clustered(300), clustered(200, seed=3) + 0.2
    index = LSHIndex.build(first, tmp_path, 32, 3)
    before = index.hash(both := np.vstack([first, more]))
    assert index.add(more).tolist() == index.add(more).tolist() == list(range(300, 500))
    index = LSHIndex.build(first, tmp_path, 32, 3)
    for table in range(3):
        for bucket in range(32):
            assert index.bucket(bucket, table).tolist() == np.flatnonzero(before[:, table] == bucket).tolist()
    np.testing.assert_array_equal(index.search(more[:9], 4, 32)[1], nearest(both, more[:9], 4))
    assert wb.verify(tmp_path)


def test_many_additions_equal_one_build_and_write_little(tmp_path):
    rng, vectors, queries = np.random.default_rng(0), clustered(6000), clustered(20, seed=1)
    index = LSHIndex.build(vectors[:3000], tmp_path / "grown", 32, 3, center=False)
    setting, seen, written = index.tune(0.8), {}, 0

    def new_bytes():
        files = {file: file.stat() for file in index.path.rglob("*.npy")}
        size = sum(state.st_size for file, state in files.items() if seen.get(file) != state.st_mtime_ns)
        seen.update({file: state.st_mtime_ns for file, state in files.items()})
        return size

    new_bytes()
    for number, part in enumerate(np.split(vectors[3000:], np.sort(rng.choice(2999, 59, replace=False)) + 1)):
        index.add(part)
        written += (size := new_bytes())
        assert number >= 8 or size < 1.3 * part.nbytes + 400
    assert written < 5 * vectors[3000:].nbytes and len(list(index.path.glob("added/*"))) < 12
    grown, whole = LSHIndex.open(index.path, vectors), LSHIndex.build(vectors, tmp_path / "whole", matrix=index.matrix)
    assert grown.setting == setting and wb.verify(grown.path)
    np.testing.assert_array_equal(grown.vectors, vectors)
    np.testing.assert_array_equal(grown.occupancy, whole.occupancy)
    np.testing.assert_array_equal(grown.search(queries, 9, 2), whole.search(queries, 9, 2))
    np.testing.assert_array_equal(grown.search(queries, 9, 32)[1], nearest(vectors, queries, 9))
    assert grown.tune() == whole.tune() and grown.explain(queries[0]).equals(whole.explain(queries[0]))
    tables = [pd.read_parquet(x.export(tmp_path / f"{x.path.name}-out") / "buckets.parquet") for x in (grown, whole)]
    assert tables[0].equals(tables[1]) and "Bucket" in grown.browse()._html
    LSHIndex.build(vectors[:9], grown.path, 32, overwrite=True)
    assert not (grown.path / "added").exists()


def test_an_index_object_is_no_index_for_retro(index):
    with pytest.raises(wb.WorkbenchError, match="pass index='lsh'"):
        as_index(index, 100)


def test_other_embeddings_and_repeated_ids_are_refused(tmp_path):
    def embed(embedder, name, ids):
        frame = pd.DataFrame({"id": ids, "text": [f"{name} text {n} of {n % 3}" for n in ids]})
        return wb.IndexBuilder(embedder, frame, tmp_path / name).build_and_save_index()

    ours, other = embed("tfidf-8", "ours", range(10, 30)), embed("tfidf-8", "other", range(50, 70))
    index = LSHIndex.build(ours, tmp_path / "index", 8)
    assert len(LSHIndex.open(index.path, ours)) == len(LSHIndex.open(index.path, np.array(ours.vectors))) == 20
    for call, message in [
        (lambda: LSHIndex.open(index.path, other), "built from other embeddings"),
        (lambda: LSHIndex.build(other, index.path, 8), "the set of vectors has changed"),
        (lambda: index.add(other), "another embedder"),
        (lambda: index.add(embed(ours.embedder, "again", [99, 12])), "id 12 is in"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            call()
    rows = index.add(embed(ours.embedder, "new", [99, 7]))
    assert index.ids[rows].tolist() == [99, 7]
    assert index.add(ours.path).tolist() == list(range(20)) and len(LSHIndex.open(index.path, ours)) == 22
    texts = [f"block {n}" for n in range(22)]
    assert len(wb.Retriever(texts, ours, index).search("text", 22)) == 22
    with pytest.raises(wb.WorkbenchError, match="then those of each add"):
        index.browse(texts[:20], ours)
    with pytest.raises(wb.WorkbenchError, match="another embedder"):
        index.browse(texts, other.embedder)
    assert "true neighbors" in index.browse(texts, ours.path, "text")._html


def test_bad_values_are_refused(index, tmp_path):
    vectors = clustered(10)
    for call, message in [
        (lambda: index.search(np.ones((1, 5)), 3), "5 dimensions, and the index has 24"),
        (lambda: index.add(np.ones((1, 5))), "5 dimensions"),
        (lambda: index.search(vectors, 3, probes=0), "probes=0"),
        (lambda: index.search(vectors, 3, tables=7), "tables=7"),
        (lambda: index.tune(90), "from 0 to 1"),
        (lambda: LSHIndex.build(vectors, tmp_path, 7), "odd"),
        (lambda: LSHIndex.build(vectors[:0], tmp_path), "no rows"),
        (lambda: LSHIndex.build([[1, 2], [3]], tmp_path), "differ in length"),
        (lambda: LSHIndex.build(np.where(np.arange(10)[:, None] == 6, np.nan, vectors), tmp_path), "Row 6"),
        (lambda: LSHIndex.build(vectors * np.float32(1e20), tmp_path), "too large for float32"),
        (lambda: index.add(np.full((1, 24), 1e39)), "Row 0 of vectors"),
        (lambda: index.search(np.full((1, 24), 1e20, np.float32), 3), "too large for float32"),
        (lambda: LSHIndex.build(vectors, tmp_path, 64, matrix=np.ones((24, 64))), r"need \(24, 32\)"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            call()
    assert len(LSHIndex.build(vectors, tmp_path)) == 10


def test_a_missing_result_is_no_hit(tmp_path):
    """The last row is the query's true neighbor, and -1 would index it."""
    vectors, query = np.array([[1, 0.1], [1, 0.9]], np.float32), np.array([[0.1, 1]], np.float32)
    index = LSHIndex.build(vectors, tmp_path, matrix=np.eye(2))
    assert index.search(query, 1, probes=1)[1].tolist() == [[-1]]
    table = wb.compare_indexes({"lsh": index}, vectors, query, k=1).table.query("index == 'lsh'")
    assert table.recall.tolist() == [0, 1]
