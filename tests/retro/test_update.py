"""Updates, vectors that outlive a change of settings, and neighbors that kept fields restrict."""

import datetime
import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import workbench as wb
from tests.retro.models import tiny_model
from tests.support import bag_of_words, snapshot, word_tokenizer

SMALL = {"chunk_length": 4, "seq_length": 4, "valid_fraction": 0.2, "num_neighbors": 3}


def make_corpus(out, seed, count, keep=("year", "source", "score")):
    dice = np.random.default_rng(seed)
    texts = [" ".join(f"w{word}" for word in dice.integers(1, 900, dice.integers(0, 14))) for _ in range(count)]
    fields = {"year": dice.integers(2000, 2010, count), "source": dice.choice(["wiki", "<i>news"], count), "score": 7}
    table = pd.DataFrame({"text": texts, "title": [f"{seed}-{n}" for n in range(count)], **fields})
    return wb.Corpus.build(table[["text", "title", *keep]], out, word_tokenizer(1000), 1, keep=keep)


class Counting:
    def __init__(self, fingerprint="words"):
        self.texts, self.fingerprint = [], fingerprint

    def embed(self, texts):
        self.texts += texts
        return bag_of_words(texts)


def chunks_of(corpus, document):
    words = corpus.text(document).split()
    return [" ".join(words[start : start + 4]) for start in range(0, len(words), 4)]


def assert_brute_force(retro, corpora, held, allows=lambda query, neighbor: True):
    """``held`` has the (dataset, document) of the database. The texts come from the corpora, not from the folder."""
    chunks = [(place, text) for place in sorted(held) for text in chunks_of(corpora[place[0]], place[1])]
    vectors = bag_of_words([text for _, text in chunks])
    for name, split in retro.database.splits.items():
        for number in range(split.num_samples):
            sample = split.sample(number)
            own = split.datasets[sample.dataset], int(sample.documents[0])
            texts, table = chunks_of(corpora[own[0]], own[1]), retro.neighbors(number, 0, name)
            if sample.offsets[0] // 4 == len(texts):  # The chunk holds only the end token.
                assert table.empty
                continue
            scores = vectors @ bag_of_words([texts[sample.offsets[0] // 4]])[0]
            touched = {(own[0], document) for document in sample.documents.tolist()}
            best = sorted(s for s, (at, _) in zip(scores, chunks, strict=True) if at not in touched and allows(own, at))
            assert table.score.tolist() == pytest.approx(best[::-1][:3], abs=1e-3)
            for row in table.itertuples():
                assert ((row.dataset, row.document), row.text) in chunks
                assert row.title == corpora[row.dataset].title(row.document)


def documents_in(retro, name):
    split = retro.database.split(name)
    return {(split.datasets[n], int(each)) for n, documents in enumerate(split.documents()) for each in documents.ids}


@pytest.mark.parametrize("seed", range(3))
def test_any_updates_give_the_neighbors_of_a_brute_force(tmp_path, seed):
    dice, embedder = np.random.default_rng(seed), Counting()
    corpora = {"corpus": make_corpus(tmp_path / "corpus", seed, 40)}
    retro = wb.build_retro(corpora["corpus"], tmp_path / "0", embedder=embedder, **SMALL)
    train, valid = documents_in(retro, "train"), documents_in(retro, "valid")
    for step in range(1, 5):
        choices = sorted(train) + sorted(valid)[:1]
        remove = [choices[n] for n in dice.choice(len(choices), dice.choice([0, 1, 9]), replace=False)]
        add = make_corpus(tmp_path / f"more-{step}", 10 * seed + step + 5, 6, keep=["year"] * (step % 2))
        add = add if dice.random() < 0.7 else None
        before, embedder.texts = snapshot(retro.path), []
        newer = retro.update(tmp_path / str(step), add, remove)
        assert snapshot(retro.path) == before
        train, valid = train - set(remove), valid - set(remove)
        if add is not None:
            corpora[name := f"added-{len(corpora)}"] = add
            train |= {(name, n) for n in range(len(add))}
        new = {text for n in range(len(add or ())) for text in chunks_of(add, n)}
        assert set(embedder.texts) - {""} == new
        assert (documents_in(newer, "train"), documents_in(newer, "valid")) == (train, valid)
        assert_brute_force(retro := newer, corpora, train)
    table = retro.search("w1 w2 w3", 99)
    for row in table.itertuples():
        years = corpora[row.dataset].metadata.get("year")
        assert pd.isna(row.year) if years is None else row.year == years[row.document]
    assert sum(weight for weight, _ in retro.database.datasets) == pytest.approx(1)
    assert retro.audit().set_index("check").loc[["recall", "own-document neighbours"], "count"].sum() == 0


@pytest.mark.parametrize("index", ["exact", "bm25", "lsh", "IVF4,Flat"])
def test_an_update_keeps_the_fitted_embedder_and_the_kind_of_index(tmp_path, index):
    corpus, more = make_corpus(tmp_path / "corpus", 0, 150), make_corpus(tmp_path / "more", 1, 20)
    retro = wb.build_retro(corpus, tmp_path / "old", embedder="tfidf-16", index=index, **SMALL)
    gone = int(retro.neighbors(0, 0).document[0])
    newer = retro.update(tmp_path / "new", more, [gone], name="more")
    assert retro.update(tmp_path / "new", more, [gone], name="more").database.fingerprint == newer.database.fingerprint
    assert ("corpus", gone) not in documents_in(newer, "train")
    assert "more" in set(newer.search(max(map(more.text, range(20)), key=len), 5).dataset)
    facts = newer.summary().value
    assert facts["index"] == retro.summary().value["index"] and facts["updated from.corpus.source"] == "DataFrame"
    if index != "bm25":
        assert newer.searcher.embeddings.space == retro.searcher.embeddings.space
    assert not any(str(tmp_path) in file.read_text() for file in tmp_path.rglob("manifest.json"))
    with pytest.raises(wb.WorkbenchError, match="the list of removed documents has changed"):
        retro.update(tmp_path / "new", more, name="more")


def test_updates_that_could_remove_the_wrong_text_are_refused(tmp_path):
    corpus = make_corpus(tmp_path / "corpus", 0, 20)
    retro = wb.build_retro(corpus, tmp_path / "old", embedder=bag_of_words, drop_leaks=False, **SMALL)
    newer = retro.update(tmp_path / "new", make_corpus(tmp_path / "more", 1, 5))
    dated = wb.Corpus.build([{"text": "w1", "year": "last"}], tmp_path / "dated", corpus.tokenizer, keep=["year"])
    for base, arguments, message in (
        (retro, {"remove": [20]}, "no document 20"),
        (retro, {"remove": corpus.metadata.year > 2005}, "flatnonzero"),
        (retro, {"remove": range(20)}, "leaves no train text"),
        (retro, {"add": corpus, "name": "corpus"}, "already has a dataset"),
        (retro, {"add": dated}, "'year' is string, and before that it was int64"),
        (newer, {"remove": [3]}, r"any of the datasets \['corpus', 'added-1'\]"),
        (newer, {"remove": [("added-2", 3)]}, "'added-2' is not known"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            base.update(tmp_path / "refused", **arguments)
    with pytest.raises(wb.WorkbenchError, match="own folder"):
        retro.update(retro.path, remove=[1], overwrite=True)
    apart = retro.neighbors_for(make_corpus(tmp_path / "test", 2, 5), tmp_path / "apart")
    removed = min(documents_in(apart, "train"))
    assert documents_in(apart.update(tmp_path / "less", remove=[removed]), "valid") == documents_in(apart, "valid")


def test_an_added_copy_of_validation_text_counts_as_seen(tmp_path):
    corpus = make_corpus(tmp_path / "corpus", 0, 60)
    retro = wb.build_retro(corpus, tmp_path / "old", embedder=bag_of_words, **SMALL | {"seq_length": 16})
    copied = max((document for _, document in documents_in(retro, "valid")), key=lambda n: len(corpus[n]))
    newer = retro.update(
        tmp_path / "new", wb.Corpus.from_texts([corpus.text(copied)], tmp_path / "copy", corpus.tokenizer)
    )
    with pytest.warns(UserWarning, match="seen documents"):
        assert newer.evaluate(tiny_model(newer)).left_out.document.tolist() == [copied]


KILLED = """
import os, sys, workbench as wb
from tests.support import bag_of_words

class Counting:
    fingerprint, left = "words", 2500
    def embed(self, texts):
        if (left := self.left - len(texts)) < 0:
            os.kill(os.getpid(), 9)
        self.left = left
        return bag_of_words(texts)

wb.RetroInspector("old", embedder=Counting()).update("new", wb.Corpus.open("more"), [1])
"""


def test_a_killed_update_resumes(tmp_path):
    embedder, more = Counting(), make_corpus(tmp_path / "more", 1, 1700)
    retro = wb.build_retro(make_corpus(tmp_path / "corpus", 0, 30), tmp_path / "old", embedder=embedder, **SMALL)
    before, environment = snapshot(retro.path), os.environ | {"PYTHONPATH": os.getcwd()}
    assert subprocess.run([sys.executable, "-c", KILLED], cwd=tmp_path, env=environment).returncode == -signal.SIGKILL
    embedder.texts = []
    resumed = retro.update(tmp_path / "new", more, [1])
    count, whole = len(embedder.texts), retro.update(tmp_path / "whole", more, [1])
    assert 0 < count < (len(embedder.texts) - count) - 1500
    assert resumed.database.fingerprint == whole.database.fingerprint and snapshot(retro.path) == before


@pytest.mark.parametrize("fingerprint", ["words", None])
def test_vectors_outlive_another_index_split_or_leak_setting(tmp_path, fingerprint):
    texts = [" ".join(f"w{word}" for word in np.random.default_rng(n).integers(1, 900, 30)) for n in range(30)]
    corpus = wb.Corpus.from_texts(texts + [f"{text} w1" for text in texts], tmp_path / "corpus", word_tokenizer(1000))
    embedder = Counting(fingerprint)
    options = SMALL | {"embedder": embedder, "overwrite": True}
    wb.build_retro(corpus, tmp_path / "retro", drop_leaks=False, **options)
    changes = [{"index": "bm25"}, {"index": "bm25", "drop_leaks": True}, {"index": "lsh"}, {"drop_leaks": False}]
    seed = 1 if fingerprint else 0  # Without a fingerprint, an embedder is known by its vectors for training text.
    for number, change in enumerate([*changes, {"seed": seed, "drop_leaks": True}]):
        embedder.texts.clear()
        retro = wb.build_retro(corpus, tmp_path / "retro", **options | change)
        assert len(embedder.texts) < (150 if number == 3 else 20), change  # Leaks come back; the rest are probes.
    fresh = wb.build_retro(corpus, tmp_path / "fresh", embedder=bag_of_words, seed=seed, **SMALL)
    assert retro.summary().value["leaking documents dropped"] > 0
    assert np.array_equal(retro.searcher.embeddings.vectors, fresh.searcher.embeddings.vectors)
    assert len(list(retro.path.glob("embed-*"))) == 1
    embedder.texts.clear()
    wb.build_retro(corpus, tmp_path / "beside", index="lsh", vectors_from=retro, seed=seed, **options)
    assert len(embedder.texts) < 20
    with pytest.raises(wb.WorkbenchError, match="vectors_from"):
        wb.build_retro(corpus, tmp_path / "other", vectors_from=retro, embedder=Counting("other"), **SMALL)


@pytest.mark.parametrize(
    ("where", "allows"),
    [
        ("neighbor.year < query.year", lambda query, neighbor: neighbor.year < query.year),
        ("query.source == neighbor['source']", lambda query, neighbor: neighbor.source == query.source),
        (
            "2002 <= neighbor.year < 2008 and neighbor.source not in ['wiki']",
            lambda _, n: 2002 <= n.year < 2008 and n.source != "wiki",
        ),
    ],
)
def test_where_restricts_stored_and_updated_neighbors(tmp_path, where, allows):
    corpora = {"corpus": make_corpus(tmp_path / "corpus", 0, 40), "added-1": make_corpus(tmp_path / "more", 1, 9)}
    rows = {(name, row.Index): row for name, corpus in corpora.items() for row in corpus.metadata.itertuples()}
    retro = wb.build_retro(corpora["corpus"], tmp_path / "old", embedder=bag_of_words, where=where, **SMALL)
    for each in (retro, retro.update(tmp_path / "new", corpora["added-1"], [5])):
        assert_brute_force(each, corpora, documents_in(each, "train"), lambda a, b: allows(rows[a], rows[b]))
        assert each.audit().set_index("check").loc["recall", "count"] == 0
    assert set(retro.search("w1", 99).source) == ({"wiki", "<i>news"} if "query" in where else {"<i>news"})


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("year < 2005", "compare kept fields"),
        ("neighbor.year < 3 or neighbor.year > 4", "compare kept fields"),
        ("neighbor.year == __import__('os').getpid()", "compare kept fields"),
        ("neighbor.yaer < 2005", "needs the field 'yaer'"),
        ("neighbor.year < 'then'", "cannot compare 'year'"),
        ("neighbor.source == 'Wiki'", "allows no document"),
    ],
)
def test_a_where_that_cannot_work_is_refused_before_anything_is_embedded(tmp_path, where, message):
    embedder = Counting()
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.build_retro(
            make_corpus(tmp_path / "corpus", 0, 20), tmp_path / "retro", embedder=embedder, where=where, **SMALL
        )
    assert not embedder.texts


@pytest.mark.parametrize("keep", [(), ("year",), ("score",)])
def test_added_text_must_keep_the_fields_that_where_compares(tmp_path, keep):
    """Without them it would never be retrieved, or would get no neighbors."""
    corpus, where = make_corpus(tmp_path / "corpus", 0, 20), "neighbor.year > query.score"
    retro = wb.build_retro(corpus, tmp_path / "old", embedder=bag_of_words, where=where, **SMALL)
    with pytest.raises(wb.WorkbenchError, match=f"needs the field '{'score' if 'year' in keep else 'year'}'"):
        retro.update(tmp_path / "new", make_corpus(tmp_path / "more", 1, 5, keep))
    assert not (tmp_path / "new").exists()


def test_fields_appear_in_tables_cards_and_evaluations(tmp_path):
    corpus = make_corpus(tmp_path / "corpus", 0, 200).select(range(199, 20, -1))
    retro = wb.build_retro(corpus, tmp_path / "retro", embedder=lambda t: bag_of_words(t), **SMALL | {"seq_length": 16})
    table = pickle.loads(pickle.dumps(retro)).search("w1 w2", 30)
    assert table.year.tolist() == corpus.metadata.year[table.document].tolist() and set(table.score_field) == {7}
    page = retro.browse()._repr_html_()
    assert "&lt;i&gt;news" in page and "<i>news" not in page

    evaluation = retro.evaluate(tiny_model(retro), limit=None)
    chunks = evaluation.chunks
    assert chunks.year.tolist() == corpus.metadata.year[chunks.document].tolist()
    for groups, by in (
        (evaluation.by_field("source"), chunks.source),
        (evaluation.by_field("year", [2005]), chunks.year >= 2005),
    ):
        expected = (chunks.loss_on * chunks.tokens).groupby(by).sum() / chunks.tokens.groupby(by).sum()
        assert groups.xs("on", level=1).loss.tolist() == pytest.approx(expected.tolist())


def test_a_group_stays_one_group_in_added_text(tmp_path):
    def build(name, records):
        return wb.Corpus.build(records, tmp_path / name, word_tokenizer(1000), group_field="site", keep=["site"])

    dice = np.random.default_rng(0)
    texts = [" ".join(f"w{word}" for word in dice.integers(1, 900, 40)) for _ in range(42)]
    corpus = build("corpus", [{"text": text, "site": f"s{n // 2}"} for n, text in enumerate(texts[:40])])
    retro = wb.build_retro(corpus, tmp_path / "old", embedder=bag_of_words, **SMALL | {"seq_length": 8})
    sides = dict(zip(("train", "valid"), corpus.split(0.2), strict=True))
    sites = {name: side.metadata.site[0] for name, side in sides.items()}
    # Each added document starts with the first chunk of its side, so it would be that chunk's best neighbor.
    openings = {name: " ".join(side.text(0).split()[:4]) for name, side in sides.items()}
    records = [{"text": f"{openings[name]} {texts[40 + n]}", "site": sites[name]} for n, name in enumerate(sides)]
    newer = retro.update(tmp_path / "new", more := build("more", records))
    for name in sides:
        assert sites[name] in set(newer.search(openings[name], 2).query("dataset == 'added-1'").site)
        assert sites[name] not in set(newer.neighbors(0, 0, name).site)
    assert sites["train"] not in set(retro.neighbors_for(more, tmp_path / "for").neighbors(0, 0, "valid").site)
    with pytest.warns(UserWarning, match="seen documents"):
        left_out = newer.evaluate(tiny_model(newer)).left_out
    assert left_out.document.tolist() == np.flatnonzero(corpus.metadata.site == sites["valid"]).tolist()


def test_an_updated_folder_gets_another_index_without_embedding(tmp_path):
    corpora = {"corpus": make_corpus(tmp_path / "corpus", 0, 40), "added-1": make_corpus(tmp_path / "more", 1, 9)}
    retro = wb.build_retro(corpora["corpus"], tmp_path / "old", embedder=(embedder := Counting()), **SMALL)
    newer = retro.update(tmp_path / "new", corpora["added-1"], [5])
    embedder.texts.clear()
    words = newer.update(tmp_path / "words", index="bm25")
    exact = words.update(tmp_path / "exact", index="exact")
    assert not embedder.texts and words.summary().value["index"] == "bm25"
    assert words.search("w1000 nothing", 3).empty and documents_in(words, "train") == documents_in(newer, "train")
    assert_brute_force(exact, corpora, documents_in(newer, "train"))
    with pytest.raises(wb.WorkbenchError, match="would undo its additions"):
        wb.build_retro(corpora["corpus"], newer.path, index="bm25", **SMALL)
    with pytest.raises(wb.WorkbenchError, match="needs vectors"):
        wb.build_retro(corpora["corpus"], tmp_path / "plain", index="bm25", **SMALL).update(
            tmp_path / "no", index="lsh"
        )


@pytest.fixture(scope="module")
def typed(tmp_path_factory):
    """Document n has the n-th value of each field, in turns of four. The last one is missing."""
    days = pd.to_datetime(["2011-12-31", "2012-01-01", "2012-01-02", None])
    fields = {"share": np.float32([0.1, 0.7, 0.9, np.nan]), "day": days.date, "time": days.tz_localize("UTC")}
    table = pa.Table.from_pandas(pd.DataFrame(fields)).set_column(0, "share", pa.array(fields["share"]))
    table = pa.concat_tables([table] * 30).append_column("text", pa.array([f"w{n} w200 " * 8 for n in range(1, 121)]))
    return wb.Corpus.build(table, tmp_path_factory.mktemp("typed"), word_tokenizer(1000), keep=list(fields))


@pytest.mark.parametrize(
    ("where", "allowed"),
    [
        ("neighbor.share >= 0.7", {1, 2}),
        ("neighbor.share == 0.7", {1}),
        ("neighbor.share != 0.7", {0, 2}),
        ("neighbor.share not in (0.1,)", {1, 2}),
        ("neighbor.day < '2012-01-01'", {0}),
        ("neighbor.time >= '2012-01-01'", {1, 2}),
        ("neighbor.time > '2012-01-01T00:30+01:00'", {1, 2}),
    ],
)
def test_where_compares_in_the_type_of_the_field(tmp_path, typed, where, allowed):
    retro = wb.build_retro(typed, tmp_path / "retro", embedder=bag_of_words, where=where, **SMALL)
    assert set(retro.search("w200", 999).document % 4) == allowed


def test_edges_cut_numbers_and_dates(tmp_path, typed):
    retro = wb.build_retro(typed, tmp_path / "retro", embedder=bag_of_words, **SMALL | {"seq_length": 16})
    evaluation = retro.evaluate(tiny_model(retro), limit=None)
    tokens = evaluation.chunks.tokens.groupby(evaluation.chunks.document % 4).sum()
    for field, edges in (("share", 0.7), ("day", [datetime.date(2012, 1, 1)]), ("time", "2012-01-01")):
        groups = evaluation.by_field(field, edges).xs("on", level=1)
        assert groups.tokens.tolist() == [tokens[0], tokens[1] + tokens[2], tokens[3]], field
    for field, edges in (("share", "high"), ("day", ["soon"]), ("day", [])):
        with pytest.raises(wb.WorkbenchError, match=f"cannot cut '{field}'"):
            evaluation.by_field(field, edges)


class Farthest:
    def build(self, vectors):
        self.vectors = np.asarray(vectors)

    def search(self, queries, k):
        scores = -queries @ self.vectors.T
        rows = np.argsort(-scores, axis=1)[:, :k]
        return np.take_along_axis(scores, rows, axis=1), rows


def test_an_update_does_not_swap_your_own_index_for_another(tmp_path):
    corpus = make_corpus(tmp_path / "corpus", 0, 30)
    retro = wb.build_retro(corpus, tmp_path / "old", embedder=bag_of_words, index=Farthest(), **SMALL)
    for index, message in ((None, "your own Farthest, which is not stored"), (Farthest, "is a class")):
        with pytest.raises(wb.WorkbenchError, match=message):
            retro.update(tmp_path / "new", index=index)
    for _ in range(2):  # The second call finds the folder finished.
        pd.testing.assert_frame_equal(
            retro.update(tmp_path / "new", index=Farthest()).neighbors(0, 0), retro.neighbors(0, 0)
        )
