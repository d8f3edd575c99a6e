"""Building, opening and refusing a suffix index."""

import pickle
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from tests.matching.scan import megatron_corpus, places
from tests.support import corpus_of_ids, snapshot, word_tokenizer
from workbench.cli import main

DOCUMENTS = [np.random.default_rng(n).integers(1, 6, 30).tolist() for n in range(12)]


@pytest.fixture
def corpus(tmp_path):
    return corpus_of_ids(tmp_path / "home" / "corpus", DOCUMENTS, 10, title=[f"t{n}" for n in range(12)])


def test_workers_and_nodes_do_not_change_the_files(corpus, tmp_path):
    def build(name, workers=1, **options):
        return wb.SuffixIndex.build(corpus, tmp_path / name, workers, shard_tokens=70, **options)

    alone = build("alone")
    with ThreadPoolExecutor(2) as threads:
        nodes = list(threads.map(lambda rank: build("nodes", nodes=wb.Nodes(2, rank)), (1, 0)))
    assert len(alone.shards) == 5
    assert all(snapshot(index.path) == snapshot(alone.path) for index in (build("workers", 2), *nodes))


def test_a_build_resumes_and_a_finished_one_is_reused(corpus, tmp_path, monkeypatch, capsys):
    titled, title, out = [], wb.Corpus.title, tmp_path / "index"

    def interrupting(self, document):
        titled.append(document)
        if len(titled) == 7:
            raise KeyboardInterrupt
        return title(self, document)

    monkeypatch.setattr(wb.Corpus, "title", interrupting)
    with pytest.raises(KeyboardInterrupt):
        wb.SuffixIndex.build(corpus, out, 1, shard_tokens=62)
    with pytest.raises(wb.WorkbenchError, match="unfinished"):
        wb.SuffixIndex.open(out)
    assert main(["clean", str(tmp_path)]) == 0 and "index" in capsys.readouterr().out
    for _ in range(2):
        index = wb.SuffixIndex.build(corpus, out, 1, shard_tokens=62)
    assert titled == [*range(7), *range(6, 12)]
    assert index.find(DOCUMENTS[11]).title.tolist() == ["t11"] and wb.verify(out) > 0
    assert main(["ls", str(out)]) == 0 and {"suffixes", "finished"} <= set(capsys.readouterr().out.split())
    assert index.summary().value["tokens"] == 12 * 31


def test_a_blend_of_views_and_of_both_widths_names_each_document_as_it_was_given(corpus, tmp_path):
    wide = megatron_corpus(tmp_path / "wide", DOCUMENTS[:4], "<i4", corpus.tokenizer)
    parts = {"ours": corpus.select([9, 2, 5]), "theirs": wide}
    index = wb.SuffixIndex.build(wb.Blend({k: (v, 1) for k, v in parts.items()}), tmp_path / "index", 1)
    expected = [
        [name, document, part.title(document), offset]
        for name, part in parts.items()
        for document, offset in places([ids.tolist() for ids in part], [1, 2])
    ]
    assert index.find("w1 w2", None).drop(columns="context").values.tolist() == expected != []
    assert index.count([9]) == 3 and index.count([9, DOCUMENTS[2][0]]) == 0  # 9 is the end token.


def test_megatrons_own_files_are_indexed_in_place(shared, tmp_path):
    retro = wb.RetroInspector(shared / "megatron-data/retro-workdir")
    corpus = wb.Corpus.open(retro.database.data[0].path, retro.tokenizer)
    index = wb.SuffixIndex.build(corpus, tmp_path / "index", 1, shard_tokens=3000)
    assert index.count("Tang dynasty") == sum(corpus.text(n).count("Tang dynasty") for n in range(len(corpus))) > 0


def test_an_index_whose_corpus_changed_is_refused_also_after_both_moved(corpus, tmp_path):
    index = wb.SuffixIndex.build(corpus, tmp_path / "home" / "index", 1)
    moved, sent = shutil.copytree(tmp_path / "home", tmp_path / "moved"), pickle.dumps(index)
    alone = shutil.copytree(index.path, tmp_path / "alone")
    assert pickle.loads(sent).count(DOCUMENTS[0]) == 1
    for home, folder in ((moved, moved / "index"), (tmp_path / "home", alone)):
        assert wb.SuffixIndex.open(folder).count(DOCUMENTS[0]) == 1
        other = wb.Corpus.from_texts(["w1 w1"], home / "corpus", word_tokenizer(10), overwrite=True)
        with pytest.raises(wb.WorkbenchError, match=r"corpus has changed.*overwrite=True"):
            wb.SuffixIndex.open(folder)
    with pytest.raises(wb.WorkbenchError, match=r"the corpus has changed.*overwrite=True"):
        wb.SuffixIndex.build(other, index.path, 1)
    wb.SuffixIndex.build(other, index.path, 1, overwrite=True)
    shutil.rmtree(other.path)
    assert wb.SuffixIndex.open(index.path).count("w1") == 2
    with pytest.raises(wb.WorkbenchError, match="rebuilt after"):
        pickle.loads(sent)


def test_a_megatron_file_that_changed_is_refused_and_one_that_was_touched_is_not(tmp_path):
    index = wb.SuffixIndex.build(megatron_corpus(tmp_path / "ids", DOCUMENTS), tmp_path / "index", 1)
    (tmp_path / "ids.bin").touch()
    assert wb.SuffixIndex.open(index.path).count(DOCUMENTS[3]) == 1
    megatron_corpus(tmp_path / "ids", DOCUMENTS[::-1])
    with pytest.raises(wb.WorkbenchError, match=r"ids\.bin has changed"):
        wb.SuffixIndex.open(index.path)


@pytest.mark.parametrize(
    ("query", "message"),
    [
        *((empty, "is empty") for empty in ("", " \n", [], np.array([], int))),
        ([3, 10**6], "id 1000000, which is outside"),
        ([-1], "id -1, which is outside"),
        *((wrong, "one sequence of token ids") for wrong in (None, 7, [1.5], ["a"], [[1], [2]], [[1], [2, 3]], b"a")),
    ],
)
def test_bad_queries_are_refused(prose, query, message):
    for ask in (prose[1].count, prose[1].find, prose[1].next_tokens):
        with pytest.raises(wb.WorkbenchError, match=message):
            ask(query)


def test_what_cannot_be_indexed_or_read_is_refused(prose, tmp_path):
    with pytest.raises(wb.WorkbenchError, match="no Corpus or Blend"):
        wb.SuffixIndex.build(["a text"], tmp_path / "index")
    with pytest.raises(wb.WorkbenchError, match=r"holds the id 12.*tokenizer"):
        wb.SuffixIndex.build(megatron_corpus(tmp_path / "a", [[1, 12]], "<u2", word_tokenizer(10)), tmp_path / "index")
    bare = wb.SuffixIndex.build(megatron_corpus(tmp_path / "b", [[1, 12]]), tmp_path / "index", 1)
    for ask in (bare.count, bare.trace, bare.contamination):
        with pytest.raises(wb.WorkbenchError, match="no tokenizer"):
            ask("a text")
    with pytest.raises(wb.WorkbenchError, match="limit=0"):
        bare.find([1], 0)
    with pytest.raises(wb.WorkbenchError, match="kind 'corpus'"):
        wb.SuffixIndex.build(prose[0], prose[0].path)


def test_millions_of_hits_of_one_repeated_token(tmp_path):
    corpus = megatron_corpus(tmp_path / "same", [np.full(1_000_000, 7)] * 2)
    index = wb.SuffixIndex.build(corpus, tmp_path / "index", 1)
    assert (index.count([7]), index.count([7] * 1000)) == (2_000_000, 2 * 999_001)
    assert index.find([7, 7], 5).offset.tolist() == [0, 1, 2, 3, 4]
    assert index.next_tokens([7] * 10)["count"].tolist() == [2 * 999_990]
    assert index.contamination([[7] * 50_000]).longest.tolist() == [50_000]


def test_it_needs_no_torch(prose, tmp_path):
    code = f"""
import sys, workbench as wb
index = wb.SuffixIndex.build(wb.Corpus.open({str(prose[0].path)!r}), {str(tmp_path)!r}, 1)
assert len(index.find("tide")) == len(index.trace("the tide").spans) * 3 == len(index.contamination(["tide"] * 3))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
