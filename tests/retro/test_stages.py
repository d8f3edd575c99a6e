import shutil

import numpy as np
import pytest

import workbench as wb
from tests.support import bag_of_words, corpus_of_ids, snapshot

SMALL = {"chunk_length": 32, "seq_length": 128, "valid_fraction": 0.1, "num_neighbors": 6}


def stages_of(folder):
    """Without a suffix index, which the shared folder gains once another test searches it for exact text."""
    return {name: content for name, content in snapshot(folder).items() if "/suffixes-" not in name}


def test_stages_run_one_by_one_and_name_what_is_missing(tmp_path, sample_corpus, sample_retro):
    with pytest.raises(wb.WorkbenchError, match="'chunk' stage"):
        wb.RetroInspector(tmp_path)
    with pytest.raises(wb.WorkbenchError, match="lacks the 'chunk' stage"):
        wb.build_retro(sample_corpus, tmp_path, stages="embed", **SMALL)
    retro = wb.build_retro(sample_corpus, tmp_path, stages="chunk", **SMALL)
    assert retro.get_db_num_chunks() == sample_retro.get_db_num_chunks()
    with pytest.raises(wb.WorkbenchError, match="no finished 'query' stage"):
        retro.neighbors(0, 0)
    with pytest.raises(wb.WorkbenchError, match="lacks the 'embed' stage"):
        wb.build_retro(sample_corpus, tmp_path, stages=["index", "query"], **SMALL)
    for stage in ("embed", "index", "query", "chunk"):
        wb.build_retro(sample_corpus, tmp_path, stages=stage, **SMALL)
    assert stages_of(tmp_path) == stages_of(sample_retro.path)


@pytest.fixture
def copy(tmp_path, sample_retro):
    return shutil.copytree(sample_retro.path, tmp_path / "moved")


@pytest.mark.parametrize(
    "change", [{"chunk_length": 16}, {"embedder": "tfidf-8"}, {"index": "bm25"}, {"seed": 1}, {"num_neighbors": 3}]
)
def test_a_changed_setting_is_named(copy, sample_corpus, change):
    before = snapshot(copy)
    with pytest.raises(wb.WorkbenchError, match=f"{next(iter(change))} was .*overwrite=True"):
        wb.build_retro(sample_corpus, copy, **SMALL | change)
    assert snapshot(copy) == before


def test_overwriting_keeps_shared_stages_and_the_old_result_until_the_new_is_whole(copy, sample_corpus, sample_retro):
    class Failing:
        def build(self, vectors):
            raise KeyboardInterrupt

        search = build

    with pytest.raises(KeyboardInterrupt):
        wb.build_retro(sample_corpus, copy, index=Failing(), overwrite=True, **SMALL | {"chunk_length": 16})
    assert wb.RetroInspector(copy).neighbors(2, 1).equals(sample_retro.neighbors(2, 1))
    vectors = next(copy.glob(f"{next(sample_retro.path.glob('embed-*')).name}/train/vectors.npy"))
    written = vectors.stat().st_mtime_ns
    retro = wb.build_retro(sample_corpus, copy, index="IVF8,Flat", overwrite=True, **SMALL)
    assert vectors.stat().st_mtime_ns == written and len(list(copy.glob("*-*"))) == 4
    assert 0.9 < retro.summary().value["recall@10"] <= 1
    assert wb.build_retro(sample_corpus, copy, index="IVF8,Flat", **SMALL | {"seq_length": 64}).seq_length == 64


def test_a_corrupt_neighbor_file_is_an_error(copy, sample_corpus, sample_retro):
    file = next(copy.glob("query-*/train/ids.npy"))
    size = file.stat().st_size
    file.write_bytes(file.read_bytes()[:128] + b"\xff" * (size - 128))
    with pytest.raises(wb.WorkbenchError, match="train holds corrupt neighbors"):
        wb.RetroInspector(copy).neighbors(0, 0)
    file.write_bytes(b"")
    with pytest.raises(wb.WorkbenchError, match=r"ids\.npy has 0 bytes"):
        wb.RetroInspector(copy)
    wb.build_retro(sample_corpus, copy, **SMALL)
    assert stages_of(copy) == stages_of(sample_retro.path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seq_length": 100}, "seq_length=100 is not a multiple of chunk_length=64; choose 64 or 128"),
        ({"index": "IVF4096,Flat"}, "at least 4,096 vectors"),
        ({"index": "nonsense"}, "index='nonsense' cannot be built"),
        ({"embedder": 3}, "embedder=3"),
        ({"embedder": lambda texts: np.ones(len(texts))}, "a row for each text"),
        ({"embedder": lambda texts: np.full((len(texts), 2), np.nan)}, "NaN"),
        ({"num_neighbors": 0}, "num_neighbors=0"),
        ({"stages": "embedd"}, "stages='embedd'"),
    ],
)
def test_bad_settings_are_refused_before_any_work(tmp_path, sample_corpus, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.build_retro(sample_corpus, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_validation_text_cannot_be_in_the_database(tmp_path, sample_corpus):
    train, valid = sample_corpus.split(0.1)
    with pytest.raises(wb.WorkbenchError, match="would retrieve themselves"):
        wb.build_retro(sample_corpus, tmp_path, valid=valid)
    retro = wb.build_retro(train, tmp_path, valid=valid)
    assert all(row.text in train.text(row.document) for row in retro.neighbors(0, 0, "valid").itertuples())


def test_defaults_work_on_ten_chunks(tmp_path):
    corpus = corpus_of_ids(tmp_path / "corpus", [[n, n + 1, n + 2] for n in range(1, 11)])
    retro = wb.build_retro(corpus, tmp_path / "retro")
    document = retro.get_pt_sample("valid", 0)["doc_ids"][0]
    assert abs(retro.neighbors(0, 0, "valid").document[0] - document) == 1


def test_own_embedder_and_index(tmp_path, sample_corpus):
    class Brute:
        def build(self, vectors):
            self.vectors = vectors

        def search(self, queries, k):
            scores = queries @ self.vectors.T
            rows = np.argsort(-scores, axis=1)[:, :k]
            return np.take_along_axis(scores, rows, 1), rows

    own = wb.build_retro(sample_corpus, tmp_path / "a", embedder=bag_of_words, index=Brute())
    exact = wb.build_retro(sample_corpus, tmp_path / "b", embedder=bag_of_words)
    np.testing.assert_allclose(own.neighbors(4, 2).score, exact.neighbors(4, 2).score, rtol=1e-5)
    assert own.summary().value["recall@10"] > 0.99
    with pytest.raises(wb.WorkbenchError, match="pass embedder="):
        wb.RetroInspector(own.path).search("island")
    assert wb.RetroInspector(own.path, embedder=bag_of_words).search("island").equals(exact.search("island"))
    with pytest.raises(wb.WorkbenchError, match="gives other vectors"):
        wb.RetroInspector(own.path, embedder=lambda texts: -bag_of_words(texts)).search("island")
    Brute.build = lambda self, vectors: setattr(self, "vectors", -vectors)
    for overwrite in (True, False):
        changed = wb.build_retro(sample_corpus, own.path, embedder=bag_of_words, index=Brute(), overwrite=overwrite)
        assert not set(changed.neighbors(4, 2).chunk) & set(exact.neighbors(4, 2).chunk)
    with pytest.raises(wb.WorkbenchError, match="the embedder has changed"):
        wb.build_retro(sample_corpus, tmp_path / "b", embedder=lambda texts: bag_of_words(texts)[:, ::-1])


def test_workers_do_not_change_the_neighbors(tmp_path, sample_corpus):
    one, two = (wb.build_retro(sample_corpus, tmp_path / str(n), 4, 8, embedder="tfidf-16", workers=n) for n in (1, 2))
    assert one.get_db_num_chunks() > 8192 and snapshot(one.path) == snapshot(two.path)


def test_bm25_equals_the_formula(tmp_path):
    random = np.random.default_rng(1)
    documents = [random.integers(1, 60, random.integers(2, 8)) for _ in range(40)]
    corpus, valid = corpus_of_ids(tmp_path / "a", documents), corpus_of_ids(tmp_path / "b", [[3, 9, 27]])
    retro = wb.build_retro(corpus, tmp_path / "retro", 8, 8, index="bm25", num_neighbors=40, valid=valid)
    counts = np.array([[list(document).count(word) for word in (3, 9, 27)] for document in documents])
    lengths, frequency = np.array([[len(document)] for document in documents]), (counts > 0).sum(0)
    idf = np.log(1 + (40 - frequency + 0.5) / (frequency + 0.5))
    scores = (idf * counts / (counts + 1.5 * (0.25 + 0.75 * lengths / lengths.mean()))).sum(1)
    for found in (retro.neighbors(0, 0, "valid"), wb.RetroInspector(retro.path).search("W3, w9 w27", 40)):
        assert set(found.document) == set(np.flatnonzero(scores))
        np.testing.assert_allclose(found.score, scores[found.document], rtol=1e-5)


@pytest.mark.parametrize("index", ["exact", "bm25"])
def test_new_text_gets_the_neighbors_that_a_build_would_give_it(tmp_path, sample_corpus, index):
    train, rest = sample_corpus.split(0.2)
    old, new = rest.split(0.5)
    base = wb.build_retro(train, tmp_path / "base", index=index, valid=old)
    expected = wb.build_retro(train, tmp_path / "whole", index=index, valid=new)
    base.neighbors_for(new, tmp_path / "new")
    with pytest.raises(wb.WorkbenchError, match="validation corpus has changed"):
        base.neighbors_for(old, tmp_path / "new")
    with pytest.raises(wb.WorkbenchError, match="another tokenizer"):
        base.neighbors_for(corpus_of_ids(tmp_path / "other", [[1]]), tmp_path / "x")
    shutil.rmtree(base.path)
    retro = wb.RetroInspector(tmp_path / "new")
    for key in ("train", "valid"):
        assert retro.overlaps(key).equals(expected.overlaps(key))
    assert retro.search("the light").equals(expected.search("the light")) and wb.verify(retro.path)
