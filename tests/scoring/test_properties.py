"""No method reads the token that it scores or a later one, and each gives a distribution."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import workbench as wb
from tests.scoring.own import Cache
from workbench.inference.networks import evaluating
from workbench.scoring.method import Prediction
from workbench.scoring.model import CausalModel

NAMES = ["in context", "reranked", "ensemble", "kNN-LM", "∞-gram", "∞-gram as text", "Retro", "own"]


@pytest.fixture(scope="module")
def every(methods, sample_retro, texts, home):
    other = wb.Corpus.from_texts(texts, home / "other-tokenizer", None, 1, vocab_size=300)
    return methods | {
        "reranked": wb.InContext(sample_retro, 5, 8, rerank=2),
        "ensemble": wb.InContext(sample_retro, 3, num_neighbors=2, ensemble=True),
        "∞-gram as text": wb.InfiniGram(wb.SuffixIndex.build(other, home / "other-suffixes", workers=1)),
        "Retro": wb.CrossAttention(sample_retro),
        "own": Cache(),
    }


def distributions(model, method, ids):
    text = np.array(ids)
    with evaluating(model.network.module):
        rows = ((start, model.rows_of(start, len(ids))) for start in model.starts(len(ids)))
        windows = (pair[0] for start, own in rows for pair in model.windows(text, start, own, seed=(0, start)))
        return torch.cat([method.predict(window).log_probs for window in windows]).exp().numpy()


def assert_causal(model, method, ids, at, ending):
    """The distributions up to that of token ``at`` stay when the text from there on is replaced, or cut."""
    whole, changed = (distributions(model, method, each) for each in (ids, ids[:at] + ending))
    assert len(whole) == len(ids) - 1
    assert_allclose(np.concatenate([whole, changed]).sum(1, np.float64), 1, atol=1e-5)
    assert_allclose(changed[:at], whole[:at], atol=1e-5)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=4, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 2**32))
def test_a_method_and_its_control_read_only_the_past(ours, retro_model, every, train, name, seed):
    dice, method = np.random.default_rng(seed), every[name]
    window, at = int(dice.integers(32, 50)), int(dice.integers(1, 70))
    chosen = retro_model if name == "Retro" else ours
    model = CausalModel(chosen, train.tokenizer, window, int(dice.integers(window // 3, window + 1)))
    ids, other = (train[int(number)].tolist() for number in dice.choice(len(train), 2, replace=False))
    for each in filter(None, (method, method.control(model))):
        assert_causal(model, each, ids[:80], at, other[9:][: dice.integers(1, 12)])


def test_the_property_catches_a_method_that_looks_ahead(ours, train):
    class Peeking(wb.Method):
        def predict(self, window):
            boost = torch.nn.functional.one_hot(torch.tensor(np.roll(window.text, -1)), window.log_probs.shape[1])
            return Prediction((window.log_probs + boost[window.first :]).log_softmax(-1))

    with pytest.raises(AssertionError):
        assert_causal(CausalModel(ours), Peeking(), train[0][:30].tolist(), 10, [5, 6, 7])
