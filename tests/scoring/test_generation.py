import pytest
from numpy.testing import assert_allclose

import workbench as wb
from tests.scoring.own import Cache


@pytest.mark.parametrize("name", ["in context", "ensemble", "kNN-LM", "∞-gram", "Retro", "own"])
def test_each_token_is_drawn_as_it_would_be_scored(ours, retro_model, sample_retro, methods, texts, name, tmp_path):
    """The prompt ends where a search is due in scoring too, and the text outgrows the window."""
    more = {"Retro": wb.CrossAttention(sample_retro), "own": Cache()}
    more["ensemble"] = wb.InContext(sample_retro, 8, num_neighbors=2, rerank=3, ensemble=True)
    method, model, tokenizer = (methods | more)[name], retro_model if name == "Retro" else ours, sample_retro.tokenizer
    prompt = tokenizer.encode(texts[0])[:56]
    result = method.generate(model, tokenizer.decode(prompt), 20, window=64, temperature=0.5)
    drawn = result.scores.tokens
    assert len(drawn) == 20 and result.text == tokenizer.decode([*prompt, *drawn.token_id])
    assert result.text.endswith(result.continuation) and "wb-token" in result.scores.browse()._html
    (tmp_path / "ids.bin").write_bytes(b"".join(int(each).to_bytes(2, "little") for each in [*prompt, *drawn.token_id]))
    text = wb.Corpus.open(tmp_path / "ids.bin", tokenizer, dtype="uint16")
    scored = wb.perplexity(model, text, {"it": method}, 64, allow_seen=True).tokens[55:]
    assert_allclose(drawn[["none", type(method).__name__]], scored[["none", "it"]], atol=1e-4)


def test_a_heavy_weight_copies_the_source(ours, datastore, suffixes, train):
    ids = train[5].tolist()
    for method in (wb.KNNLM(datastore, 1, 0.9), wb.InfiniGram(suffixes, 0.9)):
        result = method.generate(ours, train.tokenizer.decode(ids[:40]), 15, temperature=0)
        assert result.text == train.tokenizer.decode(ids[:55])
        assert set(result.scores.evidence.title) == {train.title(5)}
        assert result.trace(suffixes).spans.text.iloc[0] in train.text(5)


def test_a_short_prompt_retrieves_at_once(ours, retro_model, sample_retro):
    best = sample_retro.search("tide race", 1).title[0]
    for model, method in ((ours, wb.InContext(sample_retro, 16)), (retro_model, wb.CrossAttention(sample_retro, 1))):
        first = method.generate(model, "tide race", 2).scores.evidence.iloc[0]
        assert (first.title, first.start) == (best, len(sample_retro.tokenizer.encode("tide race")))
        assert len(method.generate(model, "", 3).scores.tokens) == 3
    ours_text = wb.CrossAttention(sample_retro).generate(retro_model, "tide race", 12, temperature=0).text
    assert ours_text == sample_retro.generate(retro_model, "tide race", 12, temperature=0).text
