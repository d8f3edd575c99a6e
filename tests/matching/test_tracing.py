"""Traces and contamination, against plain searches."""

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.matching.scan import PROSE, longest_from, megatron_corpus, places, random_documents, random_query
from tests.support import corpus_of_ids, texts_of, write_jsonl
from workbench.corpus.duplicates import Documents
from workbench.matching import quoting


def covered(lengths, least):
    return len({at + step for at, length in enumerate(lengths) if length >= least for step in range(length)})


def test_a_trace_finds_each_planted_passage_to_the_character(prose):
    """The passages lose or gain a space, and end in a sign that their source joins to another."""
    planted = ["nine herons stood on the ice", PROSE["Markup"][:37], "明日の海は荒れます", 'We said ("never.']
    text = "{} zzq ☃ {}zz\n\n🦀{}xx qq {} qq".format(*planted).replace("zz\n", " zz\n")
    trace = prose[1].trace(text, max_spans=4)
    assert trace.spans.text.tolist() == planted
    assert [text[row.start : row.end] for row in trace.spans.itertuples()] == trace.spans.text.tolist()
    assert trace.documents[["span", "title"]].values.tolist() == [
        [0, "Keeper"],
        [1, "Markup"],
        [2, "海"],
        [3, "Quotes"],
    ]


def test_spans_are_maximal_and_counted_and_their_documents_hold_them(sample_corpus, tmp_path):
    train, valid = sample_corpus.split(0.1)
    index, texts = wb.SuffixIndex.build(train, tmp_path, 1, shard_tokens=9000), texts_of(train)
    for text in texts_of(valid)[:4]:
        trace = index.trace(text)
        assert 3 < len(trace.spans) <= -(-len(train.tokenizer.encode(text)) // 20)
        for number, row in zip(trace.spans.index, trace.spans.to_dict("records"), strict=True):
            assert row["count"] == sum(each.count(row["text"]) for each in texts)
            holders = [n for n, each in enumerate(texts) if row["text"] in each]
            assert trace.documents.document[trace.documents.span == number].tolist() == holders[:10]
            if word := text[row["end"] :].split()[:1]:
                longer = text[row["start"] : text.index(word[0], row["end"]) + len(word[0])]
                assert not any(f"{longer} " in f"{each} " for each in texts)


def test_rare_words_come_before_common_ones_and_one_passage_takes_one_place(tmp_path):
    common, rare, other = [1, 2, 3, 1, 2], list(range(10, 20)), [30, 31, 32]
    corpus = corpus_of_ids(tmp_path / "corpus", [*[common] * 30, rare, [*rare[1:], 1], other], 50)
    index = wb.SuffixIndex.build(corpus, tmp_path / "index", 1)
    text = corpus.tokenizer.decode([*common, 40, *rare, 1, 41, *other])
    assert index.trace(text, max_spans=2).documents.document.tolist() == [30, 32]
    assert index.trace("w40 w41 walrus").spans.empty and "No word" in index.trace("w40")._repr_html_()
    with pytest.raises(wb.WorkbenchError, match="cannot be traced"):
        index.trace(" ")


@pytest.mark.parametrize("seed", range(6))
def test_contamination_equals_a_plain_scan(seed, tmp_path):
    rng, alphabet = np.random.default_rng(seed), [0, 1, 255, 256]
    documents = random_documents(rng, alphabet)
    corpus = megatron_corpus(tmp_path / "ids", documents, ("<u2", "<i4")[seed % 2])
    index = wb.SuffixIndex.build(corpus, tmp_path / "index", 1, shard_tokens=100)
    items = [random_query(rng, documents, alphabet) + random_query(rng, documents, alphabet) for _ in range(15)]
    table = index.contamination([*items, [], [7]], min_tokens=9)
    for item, row in zip(items, table.itertuples(), strict=False):
        lengths = longest_from(documents, item)
        assert (row.longest, row.covered, row.tokens) == (lengths.max(), covered(lengths, 9) / len(item), len(item))
        assert (row.document, row.offset) == places(documents, item[lengths.argmax() :][: row.longest])[0]
    assert table.longest[15:].tolist() == [0, 0] and table.document[15:].isna().all()


def test_texts_corpora_and_questions_give_the_same_table(prose, tmp_path):
    (corpus, index), texts = prose, ["nine herons stood on the ice all night", "Who has seen a walrus?"]
    table = index.contamination(texts, 5)
    assert table.covered.tolist() == [1, 0] and (table.title[0], table.shared[0]) == ("Keeper", texts[0])
    file = write_jsonl(tmp_path / "questions.jsonl", [{"question": text, "answer": "a"} for text in texts])
    same = wb.Corpus.from_texts(texts, tmp_path / "same", corpus.tokenizer, 1)
    other = wb.Corpus.from_texts(texts, tmp_path / "other", None, 1)
    for items in (iter(texts), file, str(file), wb.Questions.read(file), same, other, str(other.path)):
        assert index.contamination(items, 5).equals(table)
    assert index.contamination(pd.Series(texts, [7, 3]), 5).covered.to_dict() == {7: 1, 3: 0}
    assert index.contamination(texts[0], 5).equals(table[:1])
    for items, message in (
        ([], "is empty"),
        (["a", None], r"items\[1\]"),
        ({"a": 1}, "list of texts"),
        ("x.json", "x"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            index.contamination(items)


@pytest.mark.parametrize("seed", range(4))
def test_quotes_equal_a_plain_scan_although_most_text_is_never_sorted(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(quoting, "_TOKENS_AT_ONCE", 100)
    monkeypatch.setattr(quoting, "SHARD_TOKENS", 400)
    rng = np.random.default_rng(seed)
    sources = [rng.integers(1, 999, size).tolist() for size in (0, 5, *rng.integers(60, 200, 20))]

    def piece(size):
        return sources[rng.integers(2, len(sources))][rng.integers(30) :][:size]

    texts = [[], *(piece(size) for size in (12, 13, 14, 30, 49, 50)), [*piece(13), 7, 7, 7], [*piece(13), 7, 7, 7, 7]]
    texts += [[*piece(size), *rng.integers(1, 999, 30)] for size in (49, 50, 50, 50, 51, 150)]
    texts += [[*piece(size), *piece(size), *piece(size)] for size in (45, 50, 60)]
    expected = []
    for number, text in enumerate(texts[1:], 1):
        lengths = longest_from(sources, text)
        if count := covered(lengths, min(50, max(13, 0.8 * len(text)))):
            source = places(sources, text[lengths.argmax() :][: lengths.max()])[0][0]
            expected.append(((0, number), (0, source), count >= 0.8 * len(text)))
    sides = [[Documents.of(megatron_corpus(tmp_path / name, ids))] for name, ids in (("a", texts), ("b", sources))]
    assert quoting.find_quotes(*sides, 1000) == expected
    assert {whole for *_, whole in expected} == {True, False} and len(expected) < len(texts) - 3


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("items.txt", "{0}\n{1}\n"),
        ("ITEMS.TXT", "{0}\r\n{1}"),
        ("items.csv", 'id,text\n0,"{0}"\n1,"{1}"\n'),
        ("items.csv", 'question\n"{0}"\n"{1}"\n'),
        ("items.tsv", "{0}\t['a']\n{1}\t[]\n"),
        ("items.jsonl", '{{"question": "{0}", "answer": ""}}\n{{"question": "{1}"}}\n'),
    ],
)
def test_every_item_of_a_file_is_checked_whole_with_or_without_an_answer(prose, tmp_path, name, content):
    texts = ["nine herons stood on the ice all night", "In 1999, who saw a walrus?"]
    (tmp_path / name).write_text(content.format(*texts))
    assert prose[1].contamination(tmp_path / name, 5).equals(prose[1].contamination(texts, 5))


def test_what_could_only_look_clean_is_refused(prose, tmp_path):
    (file := tmp_path / "items.csv").write_text("first,second\nsome words,more words\n")
    for items, message in ((file, "no field 'question'"), ([str(file)], "list of files"), ("no/such", "is no file")):
        with pytest.raises(wb.WorkbenchError, match=message):
            prose[1].contamination(items)


def test_a_quoted_item_is_found_whole(tmp_path):
    said = "the ferry leaves at nine."
    corpus = wb.Corpus.from_texts([f'She said "{said}" Then she went.'] * 9, tmp_path / "corpus", None, 1)
    index = wb.SuffixIndex.build(corpus, tmp_path / "index", 1)
    assert len(corpus.tokenizer.encode('."')) == 1
    assert index.contamination([said], 3).covered.tolist() == [1]
