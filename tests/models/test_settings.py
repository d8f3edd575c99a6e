"""A setting is never accepted and then ignored."""

import dataclasses

import pytest
import torch
import transformers
from torch.testing import assert_close

import workbench as wb
from tests.models.tiny import scramble, tiny_model, tokens

CHANGES = {
    "bert": {"kind": "gpt", "layers": 3, "hidden": 24, "ffn_hidden": 8, "vocab_size": 40, "max_positions": 9}
    | {"padded_vocab_size": 40, "binary_head": True, "heads": 2, "head_size": 6, "positions": "rotary"}
    | {"position_offset": 2, "norm": "post", "norm_eps": 0.1, "activation": "relu", "head_activation": "relu"}
    | {"token_types": 2, "init": "fan_in", "init_std": 0.5, "dropout": 0.5, "attention_dropout": 0.5}
    | {"kv_heads": 2, "norm_type": "rms", "qk_norm": True, "tie_embeddings": False}
    | {"bias": False, "qkv_bias": False, "mlp_bias": False},
    "retro": {"retro_layers": (1, 2), "encoder_layers": 1, "encoder_norm": False, "cross_attention": "copy_ready"}
    | {"neighbor_chunks": 1, "rope_theta": 100, "rope_scaling": {"original_max_position_embeddings": 8}},
    "biencoder": {"tower": "bag", "shared_towers": True, "pooling": "mean", "projection": 8, "normalize": True}
    | {"relative_positions": True},
}


def behaviour(**settings):
    model, ids = tiny_model(**settings).train(), tokens(2, 8)
    torch.manual_seed(0)
    if model.config.kind == "biencoder":
        output = model.embed_query(ids)
    elif model.config.kind == "retro":
        output = model(ids, neighbor_tokens=tokens(2, model.config.neighbor_chunks, 2, 8)).logits
    else:
        output = model(ids).logits
    return {name: weight.shape for name, weight in model.weights().items()}, output.tolist()


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind in CHANGES for name in CHANGES[kind]])
def test_a_changed_setting_changes_the_model(kind, name):
    assert behaviour(kind=kind) == behaviour(kind=kind) != behaviour(**{"kind": kind, name: CHANGES[kind][name]})


def test_no_setting_is_left_out():
    """These describe what the model is fed, or wrap another model."""
    others = {"chunk_length", "num_neighbors", "sliding_window", "huggingface"}
    assert others.union(*CHANGES.values()) == {field.name for field in dataclasses.fields(wb.ModelConfig)}


def test_a_window_that_does_not_divide_the_length_equals_dense_attention_under_its_mask(tmp_path):
    sizes = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 24, "max_position_embeddings": 130}
    windowed = scramble(transformers.LongformerForMaskedLM(transformers.LongformerConfig(attention_window=32, **sizes)))
    windowed.save_pretrained(tmp_path)
    dense = transformers.RobertaForMaskedLM(transformers.RobertaConfig(**sizes)).eval()
    weights = {name.replace("longformer.", "roberta."): weight for name, weight in windowed.state_dict().items()}
    assert not dense.load_state_dict(weights, strict=False).missing_keys
    ids, places = tokens(2, 100), torch.arange(100)
    band = torch.where((places[:, None] - places).abs() <= 16, 0, -torch.inf).expand(2, 1, 100, 100)
    logits = wb.load_model(tmp_path)(ids).logits
    assert_close(logits, dense(ids, attention_mask=band).logits, atol=1e-4, rtol=0)
    assert (logits - dense(ids).logits).abs().max() > 0.01
