import numpy as np
import pytest
import torch

import workbench as wb
from tests.retro.models import tiny_model, transformers_model
from workbench.database.retrieved import retrieve
from workbench.inference.generation import Generation
from workbench.inference.sampling import Sampler

SIZE = 32


@torch.no_grad()
def uncached(retro, model, prompt, steps, count):
    """Search afresh and run the whole text again for every token."""
    tokens, sampler = retro.tokenizer.encode(prompt), Sampler(steps, 1.0, 40, 1.0, 0)
    first = min(len(tokens), SIZE)  # A short prompt is the first chunk.
    for _ in range(steps):
        chunks = [tokens[max(end - SIZE, 0) : end] for end in range(first, len(tokens) + 1, SIZE)]
        ids = [retro.search(retro.gpt_to_text(chunk), count).chunk.tolist() for chunk in chunks]
        found, given, context = retrieve(retro.database, np.array(ids, np.int64).reshape(-1, count)), {}, []
        if getattr(model.config, "kind", None) == "retro":
            context = [7] * (SIZE - first)
            given = {
                "attention_mask": torch.arange(len(context + tokens))[None] >= len(context),
                "neighbor_tokens": torch.tensor(found.tokens[None]),
                "neighbor_mask": torch.tensor(found.mask[None]),
            }
        else:
            for neighbor in found.tokens[-1, ::-1]:
                context += neighbor[neighbor != retro.tokenizer.eod_id].tolist() + retro.tokenizer.encode("\n\n")
        tokens.append(sampler.draw(model(torch.tensor([context + tokens]), **given).logits[0, -1]))
    return tokens, ids


@pytest.mark.parametrize("top_p", [0, 0.3, 0.8, 1])
def test_top_p_draws_the_tokens_that_transformers_keeps(top_p):
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits, sampler = torch.randn(1, 30, generator=torch.Generator().manual_seed(0)), Sampler(1, 2.0, 10, top_p, 0)
    kept = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(10)(None, logits / 2))[0].isfinite().nonzero()[:, 0]
    assert {sampler.draw(logits[0]) for _ in range(400)} == set(kept.tolist())


@pytest.mark.parametrize("kind", ["paper", "copy_ready", "shared", "gpt", "llama"])
@pytest.mark.parametrize("words", [3, 45])
def test_cached_generation_equals_uncached(sample_corpus, sample_retro, kind, words):
    """A prompt of three words is shorter than a chunk, and is searched for as it is."""
    if kind == "llama":
        model = transformers_model(sample_retro, kind)
    else:
        model = tiny_model(sample_retro, kind) if kind == "gpt" else tiny_model(sample_retro, cross_attention=kind)
    prompt = " ".join(sample_corpus.text(0).split()[:words])
    result = sample_retro.generate(model, prompt, 66, num_neighbors=2)
    tokens, ids = uncached(sample_retro, model, prompt, 66, 2)
    assert result.tokens.tolist() == tokens and result.neighbors.tolist() == ids and len(ids) >= 2
    assert result.text == prompt + "".join(result.spans.text)


def test_spans_name_the_neighbor_that_was_being_read(sample_retro):
    found = retrieve(sample_retro.database, np.array([[0, 11], [22, -1]]))
    first, second, unread = found.tokens[0, 0].tolist(), found.tokens[0, 1].tolist(), found.tokens[1, 0].tolist()
    hostile = sample_retro.tokenizer.encode("<b>$x$")
    tokens = (hostile + [1] * SIZE)[:SIZE] + first[3:13] + [1, 1] + second[20:23] + [1] + second[4:20] + unread[5:14]
    result = Generation(sample_retro.database, tokens, 30, found, 4)
    rows = result.spans[["start", "end", "chunk", "offset"]].fillna(-1).values.tolist()
    assert rows == [[30, 32, -1, -1], [32, 42, 0, 3], [42, 48, -1, -1], [48, 64, 11, 4], [64, 73, 22, 5]]
    assert repr(result) == "Generation(generated=43, copied=35)"
    page = result._repr_html_()
    assert page.count('class="wb-card"') == 3 and result.spans.title[1] in page and "&lt;b&gt;$x$" in page


def test_empty_prompts_end_tokens_and_bad_input(sample_retro):
    model = tiny_model(sample_retro)
    result = sample_retro.generate(model, "", 40)
    assert len(result.tokens) == 40 and result.neighbors.shape == (1, 2)
    assert result.text != sample_retro.generate(model, "", 40, seed=1).text
    learned = tiny_model(sample_retro)
    learned.head.output.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(0), 1e4))
    ended = sample_retro.generate(learned, "The end.")
    assert sample_retro.tokenizer.eod_id == 0 and ended.text == "The end." and ended.spans.empty
    assert "No span" in ended._repr_html_()
    for arguments, message in (({"prompt": 3}, "not text"), ({"prompt": "a", "temperature": -1}, "temperature=-1")):
        with pytest.raises(wb.WorkbenchError, match=message):
            sample_retro.generate(model, **arguments)
    short = wb.models.build_model(model.config.replace(positions="learned", max_positions=64))
    with pytest.raises(wb.WorkbenchError, match=r"100 tokens.* 64 positions"):
        sample_retro.generate(short, "a", 100)


@pytest.mark.parametrize(("top_k", "top_p", "count"), [("auto", 1, 40), ("auto", 0.755, 46), (None, 1, 60), (0, 1, 60)])
def test_the_default_top_k_does_not_cut_a_nucleus(top_k, top_p, count):
    sampler = Sampler(1, 1.0, top_k, top_p, 0)
    assert {sampler.draw(-1e-6 * torch.arange(60)) for _ in range(1000)} == set(range(count))
