import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from tests.models.tiny import LLAMA, tiny_model, tokens
from workbench.errors import WorkbenchError
from workbench.models import Cache, ModelConfig, build_model

FORMS = [("paper", "rotary"), ("paper", "learned"), ("copy_ready", "rotary")]
WITH_ENCODER = pytest.mark.parametrize("form", FORMS, ids="-".join)
FORMS = [*FORMS, ("shared", "learned"), ("shared", "rotary")]
EACH_FORM = pytest.mark.parametrize("form", FORMS, ids="-".join)


@functools.cache
def retro(form=FORMS[0], **extra):
    extra |= LLAMA | {"qk_norm": True} if form == ("shared", "rotary") else {"positions": form[1]}
    return tiny_model(kind="retro", layers=4, retro_layers=(2, 4), cross_attention=form[0], **extra)


@st.composite
def inputs(draw):
    """A model, tokens that need not end at a boundary, neighbors, and masks or none."""
    size, chunks, count = draw(st.integers(2, 5)), draw(st.integers(1, 4)), draw(st.integers(1, 3))
    seed = draw(st.integers(0, 1000))
    ids = tokens(2, size * chunks + draw(st.integers(0, size - 1)), seed=seed)
    neighbors = tokens(2, chunks, count, 2 * size, seed=seed + 1)
    masks = {}
    if draw(st.booleans()):
        masks = {"attention_mask": ids > 8, "neighbor_mask": neighbors > 12}
        masks["neighbor_mask"][0, :, 0, 1] = True
        masks["neighbor_mask"][1, 0] = False
    return retro(draw(st.sampled_from(FORMS))), ids, neighbors, masks


@settings(max_examples=60, deadline=None, derandomize=True)
@given(inputs(), st.data())
def test_neighbors_first_affect_the_last_token_of_their_chunk(case, data):
    model, ids, neighbors, masks = case
    chunk = data.draw(st.integers(0, neighbors.shape[1] - 1))
    last = (chunk + 1) * neighbors.shape[3] // 2 - 1
    changed = neighbors.clone()
    changed[:, chunk] = (changed[:, chunk] + 1) % 37
    before, after = (model(ids, neighbor_tokens=given, **masks).logits for given in (neighbors, changed))
    assert torch.equal(before[:, :last], after[:, :last])
    assert not torch.equal(before[0, last], after[0, last])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(inputs(), st.data())
def test_a_token_changes_no_earlier_logit(case, data):
    model, ids, neighbors, masks = case
    position = data.draw(st.integers(0, ids.shape[1] - 1))
    changed = ids.clone()
    changed[:, position] = 0
    before, after = (model(given, neighbor_tokens=neighbors, **masks).logits for given in (ids, changed))
    assert torch.equal(before[:, :position], after[:, :position])


@settings(max_examples=50, deadline=None, derandomize=True)
@given(inputs(), st.data())
def test_cached_equals_uncached(case, data):
    model, ids, neighbors, masks = case
    whole = model(ids, neighbor_tokens=neighbors, return_attention=True, **masks)
    ends = sorted(data.draw(st.sets(st.integers(1, ids.shape[1]))) | {ids.shape[1]})
    cache, parts = Cache(), []
    for end in ends:  # Only the neighbors of finished chunks are known, as in generation.
        known = end // (neighbors.shape[3] // 2)
        so_far = {name: mask[:, : end if mask.dim() == 2 else known] for name, mask in masks.items()}
        new = ids[:, cache.length : end]
        parts.append(model(new, neighbor_tokens=neighbors[:, :known], cache=cache, return_attention=True, **so_far))
    assert_close(torch.cat([part.logits for part in parts], 1), whole.logits, atol=2e-5, rtol=0)
    assert_close(torch.cat([part.cross_attention[4] for part in parts], 2), whole.cross_attention[4])


@EACH_FORM
def test_masked_neighbors_and_padding_are_not_read(form):
    model, ids, neighbors = retro(form), tokens(2, 12), tokens(2, 3, 3, 8)
    mask = torch.ones_like(neighbors, dtype=torch.bool)
    mask[:, :, 2] = False
    fewer = model(ids, neighbor_tokens=neighbors[:, :, :2]).logits
    assert_close(model(ids, neighbor_tokens=neighbors, neighbor_mask=mask).logits, fewer)
    mask[:, :, 1, 5:] = False
    real = torch.ones_like(ids, dtype=torch.bool)
    real[:, 2:4] = False  # A document ends, and is padded to the boundary.
    before = model(ids, real, neighbor_tokens=neighbors, neighbor_mask=mask).logits
    after = model(ids * real, real, neighbor_tokens=neighbors * mask, neighbor_mask=mask).logits
    assert torch.equal(before[real], after[real])


@EACH_FORM
def test_with_every_neighbor_missing_it_equals_retrieval_off(form):
    model, ids, neighbors = copy.deepcopy(retro(form)).requires_grad_(), tokens(2, 12), tokens(2, 3, 2, 8)
    logits = model(ids, neighbor_tokens=neighbors, neighbor_mask=torch.zeros_like(neighbors)).logits
    assert torch.equal(logits, model(ids).logits)
    assert torch.equal(logits, model(ids, neighbor_tokens=neighbors[:, :, :0]).logits)
    F.cross_entropy(logits.flatten(0, 1), ids.flatten()).backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


@WITH_ENCODER
def test_attention_weights_are_those_that_the_layer_applied(form):
    model, ids, neighbors = retro(form), tokens(1, 10), tokens(1, 2, 2, 8)
    attention, seen = model.layers["3"].cross_attention, {}
    with (
        attention.value.register_forward_hook(lambda _, __, output: seen.update(values=output)),
        attention.out.register_forward_pre_hook(lambda _, given: seen.update(mixed=given[0])),
    ):
        output = model(ids, neighbor_tokens=neighbors, neighbor_mask=neighbors > 10, return_attention=True)
    weights = output.cross_attention[4][0]
    assert output.cross_attention.keys() == {2, 4}
    assert not weights[:, :3].any()
    for position in range(3, 10):
        values = seen["values"][0, (position + 1) // 4 - 1].unflatten(-1, (4, 4))
        mixed = torch.einsum("hnt,nthd->hd", weights[:, position], values)
        assert_close(mixed.flatten(), seen["mixed"][0, position])


@pytest.mark.parametrize("cut", [1, 2, 3])
def test_stages_pass_hidden_and_encoded_on(cut):
    model, ids, neighbors = retro(), tokens(2, 12), tokens(2, 3, 2, 8)
    first, last, mask = copy.deepcopy(model), copy.deepcopy(model), neighbors > 9
    first.keep_stage(range(cut), first=True, last=False)
    last.keep_stage(range(cut, 4), first=False, last=True)
    passed = first.run_stage(first.embedding(ids), first.embed_neighbors(neighbors), neighbor_mask=mask)
    hidden, _ = last.run_stage(*passed, neighbor_mask=mask)
    assert torch.equal(last.head(hidden), model(ids, neighbor_tokens=neighbors, neighbor_mask=mask).logits)


def test_neighbors_that_do_not_fit_are_refused():
    ids = tokens(2, 12)
    with pytest.raises(WorkbenchError, match=r"12 tokens.*chunks of 4 tokens"):
        retro(chunk_length=4)(ids, neighbor_tokens=tokens(2, 2, 2, 12))
    with pytest.raises(WorkbenchError, match=r"need \(2, 3, neighbors, 8\)"):
        retro()(ids, neighbor_tokens=tokens(2, 2, 2, 8))
    with pytest.raises(WorkbenchError, match="token -1"):
        retro()(ids, neighbor_tokens=torch.full((2, 3, 2, 8), -1))
    retro()(ids[:, :2], cache=(cache := Cache()))
    with pytest.raises(WorkbenchError, match="switched on or off"):
        retro()(ids[:, 2:], neighbor_tokens=tokens(2, 3, 2, 8), cache=cache)


def planted_facts(count, generator):
    """A chunk with a subject, then one with its value. The neighbor states both, the value at a random offset."""

    def draw(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator)

    subject, value, rows = draw(16, 144, count, 4), draw(144, 272, count, 4), torch.arange(count)[:, None]
    text, neighbor = draw(0, 16, count, 16), draw(0, 16, count, 16)
    where = 8 + draw(0, 5, count, 1) + torch.arange(4)
    text[:, :4] = neighbor[:, :4] = subject
    text[rows, where] = neighbor[rows, where] = value
    text[:, 8:] = neighbor[:, 8:]
    return text, neighbor[:, None, None], where


@pytest.mark.parametrize(("form", "steps"), [pytest.param("paper", 400, marks=pytest.mark.slow), ("copy_ready", 100)])
def test_the_default_initialisation_learns_to_read_neighbors(form, steps):
    config = ModelConfig(kind="retro", layers=2, hidden=64, encoder_layers=1, vocab_size=272, cross_attention=form)
    model, generator = build_model(config), torch.Generator().manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, fused=True)
    for step in range(steps):
        text, neighbors, _ = planted_facts(32, generator)
        optimizer.param_groups[0]["lr"] = 3e-3 * min((step + 1) / 20, 1)
        logits = model(text[:, :-1], neighbor_tokens=neighbors).logits
        F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    text, neighbors, where = planted_facts(200, generator)

    def accuracy(given):
        predicted = model(text[:, :-1], neighbor_tokens=given).logits.argmax(-1)
        return (predicted.gather(1, where - 1) == text.gather(1, where)).float().mean()

    assert accuracy(neighbors) >= 0.95
    assert accuracy(neighbors.roll(1, 0)) <= 0.05
