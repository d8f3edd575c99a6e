import json
import pickle
import random
import shutil

import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.support import texts_of
from workbench.corpus import ICTBlocks
from workbench.corpus.indexed import read_indexed

SENTENCES = [
    "Dr. Smith paid 3.50 for it, e.g. Tea or milk.",
    'He said "Go away."',
    "Did J. R. Tolkien write\nit in the U.S. or not?",
    "It ended in 1999.",
    "Nobody knows!",
]


def build(out, texts, tokenizer=None, **options):
    frame = pd.DataFrame({"text": texts, "title": [f"Title {n}" for n in range(len(texts))]})
    return wb.Corpus.build(frame, out, tokenizer, workers=1, **options)


def stored_sentences(corpus):
    dataset = read_indexed(corpus.prefix)
    return [corpus.tokenizer.decode(dataset.sequence(n)) for n in range(len(dataset.lengths))]


@pytest.mark.parametrize("name", [None, "openai-community/gpt2", "google-bert/bert-base-uncased"])
def test_sentences_are_found_under_any_tokenizer(tmp_path, hub, name):
    texts = [" ".join(SENTENCES), "", "One only. "]
    with pytest.warns(UserWarning, match="empty"):
        corpus = build(tmp_path, texts, name and hub(name), split_sentences=True, append_eod=False)

    def letters(text):
        return "".join(filter(str.isalnum, text.lower()))

    assert list(map(letters, stored_sentences(corpus))) == list(map(letters, [*SENTENCES, "One only"]))
    assert read_indexed(corpus.prefix).boundaries.tolist() == [0, 5, 5, 6]


def test_paragraphs_wide_stops_and_endless_text(tmp_path):
    endless = " ".join(f"x{n}" for n in range(700))
    corpus = build(tmp_path, ["A heading\n\nthen text", "杜甫是诗人。他生于河南。", endless], split_sentences=True)
    found = [text.replace("<|endoftext|>", "").strip() for text in stored_sentences(corpus)]
    assert found[:4] == ["A heading", "then text", "杜甫是诗人。", "他生于河南。"]
    assert len(found) > 5 and read_indexed(corpus.prefix).lengths.max() <= 512


def test_a_stored_split_changes_no_token_and_no_block(tmp_path, sample_corpus):
    texts = texts_of(sample_corpus)[:40]
    plain = build(tmp_path / "plain", texts, sample_corpus.tokenizer)
    split = build(tmp_path / "split", texts, sample_corpus.tokenizer, split_sentences=True)
    assert texts_of(split) == texts and np.array_equal(plain.tokens, split.tokens)
    blocks, stored = ICTBlocks(plain, 64), pickle.loads(pickle.dumps(ICTBlocks(split, 64)))
    np.testing.assert_array_equal(blocks.mapping, stored.mapping)
    table = stored.table(0, len(stored))
    assert table.groupby("document").text.agg(" ".join).tolist() == texts
    assert (table.end_sentence - table.first_sentence).min() >= 2 and table.text.str.endswith(".").all()

    for file in split.path.glob("corpus*"):  # As Megatron's files, with their companion.
        shutil.copy(file, tmp_path / file.name.replace("corpus", "wiki"))
    foreign = wb.Corpus.open(tmp_path / "wiki", split.tokenizer)
    assert foreign.title(7) == "Title 7"
    np.testing.assert_array_equal(ICTBlocks(foreign, 64).mapping, blocks.mapping)


@pytest.mark.parametrize("number", range(3))
def test_megatrons_blocks_and_samples(shared, number):
    folder = shared / "megatron-data" / "indexed"
    case = json.loads((folder / "expected_ict.json").read_text())["cases"][number]
    corpus = wb.Corpus.open(
        folder / "ict_text_sentence", folder / "tokenizer" / "bert-vocab.txt", titles=folder / "ict_title_document"
    )
    options = {name: case[name] for name in ("query_in_block_prob", "use_titles", "use_one_sent_docs")}
    blocks = ICTBlocks(corpus, case["max_seq_length"], **options)
    assert blocks.mapping.tolist() == sorted(map(list, set(map(tuple, case["mapping"]))))
    dice = random.Random(case["seed"])
    for expected in case["samples"]:
        first, end, _, block = expected["block_data"]
        pair = blocks.pair(block, dice.randint(0, end - first - 1), dice.random() < case["query_in_block_prob"])
        for side in ("query", "context"):
            assert pair[f"{side}_ids"].tolist() == expected[f"{side}_tokens"]
            assert pair[f"{side}_mask"].tolist() == expected[f"{side}_pad_mask"]


def test_titles_of_another_corpus_are_refused(shared):
    folder = shared / "megatron-data" / "indexed"
    with pytest.raises(wb.WorkbenchError, match=r"titles for the \d+ documents"):
        wb.Corpus.open(folder / "ict_text_sentence", titles=folder / "int32_text_document")


def test_the_query_stays_in_a_tenth_of_the_contexts(sample_corpus):
    blocks, kept = ICTBlocks(sample_corpus, 400), 0
    for index in range(1000):
        sample = blocks.sample(index % len(blocks), np.random.default_rng(index))
        query = sample["query_ids"][sample["query_mask"]][1:-1]
        kept += query.tobytes() in sample["context_ids"].tobytes()
    assert 70 < kept < 130


def test_documents_of_one_sentence_are_refused_at_once(tmp_path):
    corpus = build(tmp_path, [f"This is sentence number {n}." for n in range(30)])
    with pytest.raises(wb.WorkbenchError, match="None of these 30 documents gives a block"):
        ICTBlocks(corpus)
    assert len(ICTBlocks(corpus, use_one_sent_docs=True)) == 30
