"""A typed phrase is found wherever a search of the documents' strings finds it, whatever the tokenizer merges."""

import re

import numpy as np
import pytest
import tokenizers
from tokenizers import decoders, pre_tokenizers

import workbench as wb
from tests.matching.scan import PROSE
from tests.support import corpus_of_ids

TEXTS = [text for text in PROSE.values() if text.isascii()]
# Llama 3's and Qwen's pattern, which joins a sign to the word after it, and a line end to the signs before it.
MERGING = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def trained(kind, texts):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "gpt2")
    split = pre_tokenizers.Split(tokenizers.Regex(MERGING), "isolated")
    backend.pre_tokenizer, backend.decoder = {
        "gpt2": (byte_level, decoders.ByteLevel()),
        "llama3": (pre_tokenizers.Sequence([split, byte_level]), decoders.ByteLevel()),
        "sentencepiece": (
            pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Split("\n", "isolated")]),
            decoders.Metaspace(),
        ),
    }[kind]
    backend.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(special_tokens=["</s>"], show_progress=False))
    return backend


def occurrences(texts, phrase):
    """The documents that hold the phrase, once for each time that it does not start or end inside a word."""
    left, right = "(?<![A-Za-z])" * phrase[0].isalpha(), "(?![A-Za-z])" * phrase[-1].isalpha()
    return [n for n, text in enumerate(texts) for _ in re.finditer(f"(?={left}{re.escape(phrase)}{right})", text)]


@pytest.mark.parametrize("kind", ["gpt2", "llama3", "sentencepiece"])
def test_every_phrase_of_whole_words_and_signs_is_found(kind, tmp_path):
    texts = [*TEXTS, "It ended.\nIt ended.\n(The keeper) slept.\n\n>>> wake()\n\n>>> wake()"]
    corpus = wb.Corpus.from_texts(texts, tmp_path / "corpus", trained(kind, texts), 1)
    index = wb.SuffixIndex.build(corpus, tmp_path / "index", 1, shard_tokens=50)
    units = [re.findall(r"[A-Za-z]+|.", text, re.S) for text in texts]
    phrases = {"".join(each[at : at + n]).strip(" ") for each in units for at in range(len(each)) for n in (2, 3, 8)}
    phrases = sorted(phrase for phrase in phrases if re.search("[a-z]", phrase))
    assert len(phrases) > 250
    for phrase in phrases:
        assert [hit.document for hit in index.hits(phrase)] == occurrences(texts, phrase), phrase


def test_a_space_that_is_a_token_of_its_own_counts_no_occurrence_twice(tmp_path):
    corpus = wb.Corpus.from_texts(TEXTS, tmp_path / "corpus", None, 1, vocab_size=260)  # A token is a byte.
    index, joined = wb.SuffixIndex.build(corpus, tmp_path / "index", 1), "|".join(TEXTS)
    for phrase in ("tide", "he", "said (", "harbor f"):
        assert index.count(phrase) == index.next_tokens(phrase)["count"].sum() == joined.count(phrase)
    assert index.find("nine").offset.tolist() == [PROSE["Keeper"].index("nine")]


def test_a_phrase_in_a_script_without_spaces_is_found_inside_tokens(tmp_path):
    text = PROSE["海"]
    corpus = wb.Corpus.from_texts([text], tmp_path / "corpus", trained("sentencepiece", [*text.split("。"), "。"]), 1)
    assert len(corpus[0]) < len(text) / 2
    index = wb.SuffixIndex.build(corpus, tmp_path / "index", 1)
    for phrase in {text[at : at + size] for at in range(len(text)) for size in (2, 5)}:
        assert index.count(phrase) == text.count(phrase), phrase


def test_a_space_before_a_phrase_does_not_matter_to_text_and_does_to_ids(prose):
    corpus, index = prose
    assert [index.count(query) for query in ("the harbor froze", " the harbor froze", "the harbor froze ")] == [4] * 3
    assert [index.count(corpus.tokenizer.encode(text)) for text in ("the harbor froze", " the harbor froze")] == [2, 2]
    found = index.find("nine herons")
    assert found.drop(columns=["offset", "context"]).values.tolist() == [["corpus", 3, "Keeper"]]
    assert corpus.tokenizer.decode(corpus[3][found.offset[0] :]).startswith(" nine herons stood")
    assert "that nine herons stood" in found.context[0]
    missing = index.find("ten herons")
    assert missing.empty and missing.dtypes.equals(found.dtypes)


def test_next_tokens_of_a_text_add_up_its_spellings_and_back_off(prose):
    corpus, index = prose
    assert index.next_tokens("the harbor ")[["token", "count"]].values.tolist() == [[" froze", 4]]
    backed_off = index.next_tokens("Nobody saw that the tide")
    assert backed_off[["token", "count"]].values.tolist() == [[" turned", 3]]
    assert backed_off.context_length[0] == len(corpus.tokenizer.encode(" tide"))
    assert index.next_tokens("all night long.").token_id.tolist() == [corpus.tokenizer.eod_id]


def test_unknown_words_do_not_match_each_other(tmp_path):
    index = wb.SuffixIndex.build(corpus_of_ids(tmp_path / "corpus", [[5, 0, 7]]), tmp_path / "index", 1)
    assert (index.count("w5 w0 w7"), index.count("w5 walrus w7"), index.count(np.array([5, 0, 7]))) == (1, 0, 1)
