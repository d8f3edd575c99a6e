import numpy as np
import pandas as pd
import pytest

import workbench as wb
from tests.train.support import make_corpus
from workbench.corpus.masking import MaskedSamples, Masker
from workbench.corpus.samples import IGNORE, Mixture, PackedSamples, TokenStream, shuffled, training_order


def rng(seed=0):
    return np.random.default_rng(seed)


@pytest.mark.parametrize("append_eod", [True, False])
def test_a_stream_is_its_documents_with_one_separator_each(tmp_path, append_eod):
    view, _ = make_corpus(tmp_path, 40, append_eod=append_eod).split(0.4)
    end = view.tokenizer.eod_id
    expected = np.concatenate([document if append_eod else [*document, end] for document in view])
    stream = TokenStream(view, end)
    assert len(stream) == len(expected)
    for start in range(0, len(expected), 7):
        np.testing.assert_array_equal(stream.read(start, 150), expected[start : start + 150])


def test_packed_samples_score_every_token_but_the_first_once(corpus):
    stream = TokenStream(corpus, corpus.tokenizer.eod_id)
    samples = PackedSamples(stream, 37, partial=True)
    rows = [samples.sample(index, rng()) for index in range(len(samples))]
    inputs, labels = (np.concatenate([row[name] for row in rows]) for name in ("input_ids", "labels"))
    np.testing.assert_array_equal(labels[labels != IGNORE], corpus.tokens[1:])
    np.testing.assert_array_equal(inputs[labels != IGNORE], corpus.tokens[:-1])
    assert len(PackedSamples(stream, 37)) == (corpus.num_tokens - 1) // 37


@pytest.mark.parametrize("count", [1, 2, 5, 16, 17, 1000])
def test_each_epoch_is_a_permutation(count):
    epochs = shuffled(np.arange(3 * count), count, seed=1).reshape(3, count)
    assert (np.sort(epochs) == np.arange(count)).all()


def test_shuffling_depends_on_seed_and_epoch_and_needs_no_table():
    first, second = shuffled(np.arange(4000), 2000, seed=1).reshape(2, -1)
    for other in (second, shuffled(np.arange(2000), 2000, seed=2), np.arange(2000), np.roll(first, 1)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.08
    assert 0.45 < shuffled(np.arange(1000), 10**13, seed=0).mean() / 10**13 < 0.55


def test_a_mixture_keeps_its_proportions_and_each_part_its_epochs():
    order = training_order(Mixture([(range(10), 0.7), (range(100), 0.3)]), np.arange(200_000), seed=0)
    assert np.abs(np.convolve(order < 10, np.ones(100), "valid") - 70).max() <= 2
    large = order[order >= 10]
    assert (np.sort(large[: len(large) // 100 * 100].reshape(-1, 100)) == np.arange(10, 110)).all()


def test_masking_is_80_10_10_and_spares_special_tokens(corpus):
    tokenizer, tokens = corpus.tokenizer, np.tile(corpus.tokens, 10).astype(np.int64)
    shown, labels = Masker(tokenizer, 0.2)(tokens, rng())
    scored, special = labels != IGNORE, np.isin(tokens, tokenizer.special_ids)
    assert special.any() and not scored[special].any()
    assert (labels[scored] == tokens[scored]).all() and (shown[~scored] == tokens[~scored]).all()
    assert scored[~special].mean() == pytest.approx(0.2, abs=0.005)
    assert (shown == tokenizer.mask_id)[scored].mean() == pytest.approx(0.8, abs=0.01)
    assert (shown == tokens)[scored].mean() == pytest.approx(0.1, abs=0.01)
    assert set(shown[scored]) & set(tokenizer.special_ids) == {tokenizer.mask_id}


@pytest.mark.parametrize("name", [None, "google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_whole_words_are_masked_together(corpus, hub, name):
    tokenizer = wb.Tokenizer.load(hub(name)) if name else corpus.tokenizer
    encoded = tokenizer.backend.encode(
        "Unbelievably, tokenisation (of zygomorphic naïveté) works. " * 40, add_special_tokens=False
    )
    _, labels = Masker(tokenizer, 0.4, whole_words=True)(np.array(encoded.ids), rng())
    tokens = pd.DataFrame({"word": encoded.word_ids, "scored": labels != IGNORE, "piece": encoded.tokens})
    words = tokens.groupby("word").agg(share=("scored", "mean"), size=("scored", "size"), text=("piece", "sum"))
    words = words[words.text.str.contains("[a-z]")]
    assert words["size"].max() > 2
    assert set(words.share) == {0, 1} and 0.3 < words.share.mean() < 0.5


@pytest.mark.parametrize("length", [8, 50])
def test_a_headerless_bin_gives_the_windows_of_longformer(corpus, tmp_path, length):
    tokens, tokenizer = np.array(corpus.tokens[:1003], np.uint16), corpus.tokenizer
    tokens.tofile(tmp_path / "train.bin")
    stream = TokenStream(wb.Corpus.open(tmp_path / "train.bin", tokenizer), tokenizer.eod_id)
    samples = MaskedSamples(stream, length, tokenizer, Masker(tokenizer, 0.3))
    assert len(samples) == 1003 // (length - 2)
    for index in range(len(samples)):
        sample = samples.sample(index, rng(index))
        original = np.where(sample["labels"] == IGNORE, sample["input_ids"], sample["labels"])
        window = tokens[index * (length - 2) : (index + 1) * (length - 2)]
        assert original.tolist() == [tokenizer.bos_id, *window, tokenizer.eod_id]
