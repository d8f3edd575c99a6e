"""Exact search in a Retro folder, and the leaks that only exact matching finds."""

import html
import re
import shutil

import numpy as np
import pytest

import workbench as wb
from tests.retro.models import tiny_model
from tests.support import corpus_of_ids, snapshot, texts_of
from tests.train.support import fit_here, make_trainer, tiny
from workbench.analysis import seen
from workbench.cli import main
from workbench.database import exact

RANDOM = np.random.default_rng(0)
TRAIN, VALID = ([RANDOM.integers(1, 999, 120).tolist() for _ in range(count)] for count in (12, 5))


def words(ids):
    return " ".join(f"w{token}" for token in ids)


def build(folder, train=TRAIN, valid=VALID, chunk_length=16, **options):
    sides = {"train": train, "valid": valid}
    titles = {name: [f"{name} {n}" for n in range(len(texts))] for name, texts in sides.items()}
    corpus, held_out = (corpus_of_ids(folder / name, texts, title=titles[name]) for name, texts in sides.items())
    options = {"index": "bm25", "num_neighbors": 2, "valid": held_out} | options
    return wb.build_retro(corpus, folder / "retro", chunk_length, 64, **options)


def marked(page):
    return [html.unescape(re.sub("<[^>]*>", "", run)).strip() for run in re.findall("<mark.*?>(.*?)</mark>", page)]


def test_every_hit_of_both_splits_is_in_the_chunk_that_it_names(sample_corpus, sample_retro):
    texts, held_out = texts_of(sample_corpus), set(sample_corpus.split(0.1)[1].ids)
    found = sample_retro.find("first lit in", None)
    assert sorted(found.document) == [n for n, text in enumerate(texts) for _ in re.findall("first lit in", text)]
    assert (found.data_key == "valid").tolist() == [document in held_out for document in found.document]
    for row in found.itertuples():
        text = sample_retro.get_pt_sample(row.data_key, row.sample_id)["text"]
        assert sample_retro.tokenizer.decode(text[row.chunk_id * 32 + row.offset % 32 :]).startswith(" first")
        assert row.title == sample_corpus.title(row.document)
    assert sample_retro.find("the", 10).data_key.tolist() == ["train"] * 5 + ["valid"] * 5
    assert sample_retro.browse(examples=found).sample_id == found.sample_id[0]
    assert sample_retro.find("no such words").columns.equals(found.columns)


def test_megatrons_directory_is_searched_and_left_as_it_is(shared, tmp_path):
    home = shutil.copytree(shared / "megatron-data", tmp_path / "copy")
    before, retro = snapshot(home), wb.RetroInspector(home / "retro-workdir")
    found = retro.find("of the", None)
    assert set(found.data_key) == {"train", "valid"} and found.sample_id.isna().any()
    for row in found.dropna().itertuples():
        text = retro.get_pt_sample(row.data_key, row.sample_id)["text"]
        assert "of" in retro.tokenizer.decode(text[row.chunk_id * 64 :][:64])
    with pytest.raises(wb.WorkbenchError, match="never written to"):
        retro.index_text()
    browser = retro.browse()
    outside = found[found.sample_id.isna()].iloc[0]
    tokens = retro.database.data[retro.database.train.datasets.index(outside.dataset)].sequence(outside.document)
    browser.query = retro.tokenizer.decode(tokens[outside.offset :][:12])
    assert "1 exact hit" in browser._html and "embedder" in browser._html
    browser.open_hit(0)
    assert "in no sample" in browser._html and snapshot(home) == before


def test_a_large_folder_says_how_and_its_index_follows_the_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(exact, "BUILT_UNASKED", 1000)
    retro, phrase = build(tmp_path), words(VALID[2][30:34])
    with pytest.raises(wb.WorkbenchError, match=r"too many.*retro\.index_text\(\)"):
        retro.find(phrase)
    browser = retro.browse()
    browser.query = words(TRAIN[0][:9])
    assert "retro.index_text()" in browser._html and "wb-neighbor" in browser._html
    assert retro.index_text(workers=1)["valid"].count(phrase) == 1
    assert wb.RetroInspector(retro.path).find(phrase)[["document", "sample_id", "chunk_id"]].values.tolist() == [
        [2, 4, 1]
    ]
    assert main(["ls", str(retro.path)]) == 0 and len(capsys.readouterr().out.splitlines()) == 2
    rebuilt = build(tmp_path, chunk_length=32, overwrite=True)
    assert len(list(rebuilt.path.glob("chunk-*"))) == 1 and not list(rebuilt.path.rglob("suffixes*"))
    rebuilt.index_text(tmp_path / "elsewhere", workers=1)
    newer = rebuilt.update(tmp_path / "newer", corpus_of_ids(tmp_path / "more", [VALID[2][20:40]]), [0])
    with pytest.raises(wb.WorkbenchError, match="the text has changed"):
        newer.index_text(tmp_path / "elsewhere")
    newer.index_text(workers=1)
    assert newer.find(phrase).dataset.tolist() == ["added-1", "corpus"] and newer.find(words(TRAIN[0][:4])).empty


def test_quoted_and_joined_documents_are_leaks_that_name_both_sides(tmp_path):
    train = [*TRAIN, [*TRAIN[0][::-1], *VALID[1], *TRAIN[1][::-1]], [7, *VALID[3][40:100], 7]]
    retro = build(tmp_path, train, [*VALID, TRAIN[4][:55] + TRAIN[7][30:100], TRAIN[9][50:70]])
    report = retro.audit().set_index("check")
    leaks, (passage,) = report.examples["validation leaks"], report.examples["quoted passages"]
    assert report.severity[["validation leaks", "quoted passages"]].tolist() == ["error", "warning"]
    assert [(each.valid.document, each.source.document, each.valid.length) for each in (*leaks, passage)] == [
        *((1, 12, 120), (5, 7, 70), (6, 9, 20), (3, 13, 60))
    ]
    assert "'valid 1'" in report.detail["validation leaks"] and "'train 12'" in report.detail["validation leaks"]
    assert (passage.valid.offset, passage.source.offset, tuple(passage)) == (40, 1, (6, 2, "valid"))
    page = retro.browse(passage)._html
    assert marked(page)[:2] == [words(VALID[3][40:100])] * 2 and "valid 3" in page and "train 13" in page
    with pytest.warns(UserWarning, match="3 quoted in the training text"):
        assert retro.evaluate(tiny_model(retro)).left_out.document.tolist() == [1, 5, 6]


@pytest.mark.parametrize("large", [False, True])
def test_explain_labels_quoted_text(tmp_path, monkeypatch, large):
    monkeypatch.setattr(seen, "_MOST_CHUNKS_SEARCHED", 0 if large else 10**6)
    retro = build(tmp_path, [*TRAIN, [*TRAIN[0][::-1], *VALID[0]]])
    assert [retro.explain(tiny_model(retro), sample).seen[0] for sample in (0, 2)] == [True, False]


@pytest.mark.filterwarnings("ignore:Left out")
def test_text_that_is_quoted_in_what_only_the_model_read_is_seen(tmp_path):
    retro = build(tmp_path, valid=[*VALID, VALID[0][20:80]])
    read = corpus_of_ids(tmp_path / "read", VALID[:1])
    model = tiny(layers=1, hidden=8, heads=1, max_positions=128)
    run = fit_here(make_trainer(read, tmp_path / "run", model, None, {"valid_fraction": 0}, train_steps=1))
    left_out = retro.evaluate(run).left_out
    assert left_out[["document", "reason"]].values.tolist() == [[0, seen.TRAINED], [5, seen.QUOTED]]


def test_a_generation_is_traced_without_its_prompt(sample_retro):
    generation = sample_retro.generate(tiny_model(sample_retro), "The light on Elskholm", 30)
    trace = generation.trace()
    assert generation.text == "The light on Elskholm" + trace.text
    hits = [sample_retro.find(text, None).query("data_key == 'train'") for text in trace.spans.text]
    assert trace.spans["count"].tolist() == list(map(len, hits)) != []
    valid = sample_retro.index_text()["valid"]
    assert generation.trace(valid).documents.equals(valid.trace(trace.text).documents)
