"""The shared form against its base, and against a plain loop over transformers. test_retro.py has its causality."""

import functools

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import workbench as wb
from tests.checkpoints.helpers import quiet_convert, saved
from tests.models.tiny import LLAMA, tiny_model, tokens
from workbench.models import build_model, is_retrieval_tensor

FAMILIES = {"gpt2": {"activation": "gelu_tanh"}, "llama": LLAMA}


@functools.cache
def base_and_retrofit(family):
    base = tiny_model(**FAMILIES[family])
    retrofit = build_model(base.config.replace(kind="retro", cross_attention="shared")).eval()
    added = retrofit.load_state_dict(base.state_dict(), strict=False).missing_keys
    assert added == ["layers.0.cross_gate.weight", "layers.1.cross_gate.weight"]
    return base, retrofit


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.sampled_from(list(FAMILIES)), st.integers(2, 5), st.integers(1, 20), st.integers(1, 4), st.integers(0, 99))
def test_it_starts_exactly_equal_to_its_base(family, size, length, count, seed):
    base, retrofit = base_and_retrofit(family)
    ids, neighbors = tokens(2, length, seed=seed), tokens(2, length // size, count, 2 * size, seed=seed + 1)
    given = {"neighbor_tokens": neighbors, "neighbor_mask": neighbors > 9}
    assert torch.equal(retrofit(ids, ids > 4, **given).logits, base(ids, ids > 4).logits)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_logits_equal_a_loop_over_transformers(tmp_path, monkeypatch, family):
    monkeypatch.setattr("workbench.models.shared._CPU_TOKENS", 32)  # The six neighbors take two blocks.
    path = saved(tmp_path / "base", **FAMILIES[family])[1]
    ours, ids, neighbors = wb.load_model(wb.retrofit(path)), tokens(1, 14), tokens(3, 2, 8, seed=1)
    gates = torch.randn(2, 4, generator=torch.Generator().manual_seed(0))
    for layer, values in zip(ours.layers.values(), gates, strict=True):
        layer.cross_gate.weight[:, 0] = values
    exported = quiet_convert(path, tmp_path / "exported", "huggingface").path
    plain, theirs = (transformers.AutoModelForCausalLM.from_pretrained(exported) for _ in range(2))
    read = [[(layer.keys, layer.values) for layer in cache.layers] for cache in caches(plain, neighbors)]
    queries = {}

    def keep_queries(number, _, __, output):
        queries[number] = output

    def add_neighbors(number, _, inputs):
        mixed, query = inputs[0].clone().view(14, 4, 4), queries[number][0, :, :16].view(14, 4, 4)
        for position in range(3, 14):
            chunk, place = divmod(position - 3, 4)
            own = query[position][None, :, None]
            if family == "llama":
                own, _ = apply_rotary_pos_emb(own, own, *theirs.model.rotary_emb(own, torch.tensor([[8 + place]])))
            key, value = (part.transpose(0, 1).flatten(1, 2) for part in read[chunk][number])
            for head in range(4):
                group = head * len(key) // 4
                weights = (key[group] @ own[0, head, 0] / 2).softmax(0)
                mixed[position, head] += gates[number, head] * weights @ value[group]
        return mixed.view_as(inputs[0])

    for name, module in theirs.named_modules():
        if name.endswith(("attn.c_attn", "q_proj")):
            module.register_forward_hook(functools.partial(keep_queries, int(name.split(".")[2])))
        if name.endswith(("attn.c_proj", "o_proj")):
            module.register_forward_pre_hook(functools.partial(add_neighbors, int(name.split(".")[2])))
    logits = ours(ids, neighbor_tokens=neighbors[None]).logits
    assert_close(logits, theirs(ids).logits, atol=1e-4, rtol=0)
    assert (logits - plain(ids).logits).abs().max() > 0.1


def caches(model, neighbors):
    return [model(of_chunk, use_cache=True).past_key_values for of_chunk in neighbors]


def test_attention_is_shown_by_how_open_each_gate_is():
    model, neighbors = tiny_model(kind="retro", cross_attention="shared"), tokens(1, 2, 2, 8)
    model.layers["1"].cross_gate.weight[:, 0] = torch.tensor([0, 0.5, -0.5, 3])
    weights = model(tokens(1, 10), neighbor_tokens=neighbors, return_attention=True).cross_attention[2][0]
    totals = weights[:, 3:].sum((2, 3)).amax(1)
    assert totals[0] == 0 and 0.3 < totals[1:3].min() <= totals[1:3].max() < 0.5 < totals[3] < 1
    assert not weights[:, :3].any() and not weights[..., 0].any()


def test_the_form_follows_the_settings_that_are_named(tmp_path):
    path = saved(tmp_path / "base", dropout=0.1)[1]
    start = wb.retrofit(path, num_neighbors=3)
    assert (start.config.cross_attention, start.config.dropout, start.config.cross_layers) == ("shared", 0, (1, 2))
    assert start.fresh == tuple(filter(is_retrieval_tensor, start.specs)) != ()
    for named in ({"encoder_layers": 2}, {"encoder_norm": False}, {"retro_layers": [2]}):
        assert wb.retrofit(path, **named).config.cross_attention == "paper"
    assert wb.retrofit(path, cross_attention="shared", retro_layers=[1]).fresh == ("layers.0.cross_gate.weight",)
    with pytest.raises(wb.WorkbenchError, match="encoder_layers=1 needs an encoder"):
        wb.retrofit(path, cross_attention="shared", encoder_layers=1)
    for format in (None, "megatron", "megatron-core", "huggingface"):
        with pytest.raises(wb.WorkbenchError, match="cross_attention='shared'"):
            wb.convert(start, tmp_path / "out", format)
