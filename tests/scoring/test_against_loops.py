"""Every method gives the losses of a plain loop, on text that needs several windows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import workbench as wb
from tests.retro.models import transformers_model
from tests.scoring import loops
from workbench.scoring import model as scoring_model


@pytest.fixture(scope="module")
def ids(texts, sample_retro):
    return sample_retro.tokenizer.encode(" ".join(texts))[:130]


def scored(model, retro, ids, method=None, window=None, stride=None, **options):
    text, methods = retro.tokenizer.decode(ids), method and {"it": method}
    tokens = wb.perplexity(model, text, methods, window, stride, allow_seen=True, **options).tokens
    assert tokens.token_id.tolist() == ids[1:] and tokens.position.tolist() == list(range(1, len(ids)))
    return tokens["it" if method else "none"]


@pytest.mark.parametrize(("window", "stride"), [(None, None), (43, 43), (20, 7), (5, 1), (1, 1)])
def test_the_model_alone(ours, theirs, sample_retro, ids, window, stride):
    ids = ids[:12] if stride == 1 else ids
    expected = loops.losses(loops.alone(theirs, ids, window or 96, stride or 48), ids)
    for model in (ours, theirs):
        assert_allclose(scored(model, sample_retro, ids, None, window, stride), expected, atol=1e-4)


def test_logits_in_parts_change_nothing(ours, theirs, sample_retro, retro_model, ids, methods, monkeypatch):
    """A large vocabulary makes the window go through the KV cache, a few rows at a time."""
    llama = transformers_model(sample_retro, "llama", 96)
    cases = [(ours, methods["kNN-LM"]), (theirs, methods["in context"]), (llama, None)]
    cases += [(retro_model, wb.CrossAttention(sample_retro)), (ours, methods["∞-gram"])]
    options = {"window": 96, "tokenizer": sample_retro.tokenizer}
    whole = [scored(model, sample_retro, ids, method, **options) for model, method in cases]
    monkeypatch.setattr(scoring_model, "_LOGITS_AT_ONCE", 13 * sample_retro.tokenizer.vocab_size)
    for (model, method), expected in zip(cases, whole, strict=True):
        assert_allclose(scored(model, sample_retro, ids, method, **options), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "loop"),
    [
        ({}, {"every": 4}),
        ({"stride": 7, "num_neighbors": 2}, {"every": 7, "count": 2}),
        ({"num_neighbors": 3, "ensemble": True, "temperature": 0.1}, {"every": 4, "count": 3, "temperature": 0.1}),
    ],
)
def test_in_context(ours, theirs, sample_retro, ids, settings, loop):
    expected = loops.losses(loops.in_context(theirs, sample_retro, ids, 96, 30, **loop), ids)
    found = scored(ours, sample_retro, ids, wb.InContext(sample_retro, **settings), stride=30)
    assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
def test_in_context_with_reranking(ours, theirs, sample_retro, ids):
    ids = ids[:36]
    expected = loops.losses(loops.in_context(theirs, sample_retro, ids, 32, 16, 6, rerank=3), ids)
    found, plain = (scored(ours, sample_retro, ids, wb.InContext(sample_retro, 6, rerank=n), 32) for n in (3, 0))
    assert_allclose(found, expected, atol=1e-4)
    assert np.abs(found - plain).max() > 0.1


def test_the_datastore_and_knn(ours, theirs, sample_retro, train, datastore, ids):
    assert datastore.values.tolist() == [token for document in train for token in document[1:].tolist()]
    assert datastore.keys.dtype == np.float16 and isinstance(datastore.keys, np.memmap)
    last = train[-1].tolist()
    assert len(last) > 96
    assert_allclose(datastore.keys[1 - len(last) :], loops.keys(theirs, last, 96, 48), atol=4e-3)
    expected = loops.losses(loops.knn(theirs, datastore.keys, datastore.values, ids, 96, 48, 50, 0.3, 6), ids)
    assert_allclose(scored(ours, sample_retro, ids, wb.KNNLM(datastore, 50, 0.3, 6)), expected, atol=1e-4)


def test_infinigram(ours, theirs, sample_retro, train, suffixes, ids):
    expected = loops.infinigram(theirs, [document.tolist() for document in train], ids, 96, 48, 0.2, 0.6)
    found = scored(ours, sample_retro, ids, wb.InfiniGram(suffixes, 0.2, 0.6))
    assert_allclose(found, loops.losses(expected, ids), atol=1e-4)


def test_cross_attention(retro_model, sample_retro, ids):
    expected = loops.losses(loops.cross_attention(retro_model, sample_retro, ids, 80, 40, 2), ids)
    found = scored(retro_model, sample_retro, ids, wb.CrossAttention(sample_retro), 80)
    assert_allclose(found, expected, atol=1e-4)
    assert (
        np.abs(found - scored(retro_model, sample_retro, ids, None, 80, tokenizer=sample_retro.tokenizer)).max() > 0.1
    )


def test_cross_attention_agrees_with_explain(retro_model, sample_retro, sample_corpus):
    explained = sample_retro.explain(retro_model, 0)
    first = sample_corpus.split(0.1)[1].select([0])
    tokens = wb.perplexity(retro_model, first, {"it": wb.CrossAttention(sample_retro)}, allow_seen=True).tokens[:95]
    assert len(tokens) == 95
    assert_allclose(tokens[["it", "none"]], explained[["loss_on", "loss_off"]][:95], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma2", {"sliding_window": 8, "head_dim": 8, "num_key_value_heads": 2, "final_logit_softcapping": 2.0}),
        ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 32}),
        ("gpt_neox", {}),
        ("mamba", {}),
    ],
)
def test_other_families_in_parts(sample_retro, ids, family, settings, monkeypatch):
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
    sizes |= {"vocab_size": sample_retro.tokenizer.vocab_size, "initializer_range": 0.3}
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes | settings))
    monkeypatch.setattr(scoring_model, "_LOGITS_AT_ONCE", 7 * sample_retro.tokenizer.vocab_size)
    found = scored(model, sample_retro, ids[:40], None, 22, tokenizer=sample_retro.tokenizer)
    assert_allclose(found, loops.losses(loops.alone(model.eval(), ids[:40], 22, 11), ids[:40]), atol=1e-3)
