import copy

import pytest
import torch
from torch.testing import assert_close

from tests.models.tiny import tiny_config, tiny_model, tokens
from workbench.errors import WorkbenchError
from workbench.models import Cache, build_model, initial_tensor, resize_positions, tensor_specs
from workbench.models.positions import rotate, rotation

POSITIONS = pytest.mark.parametrize("positions", ["learned", "rotary"])


@POSITIONS
def test_a_token_changes_no_earlier_logit(positions):
    model, ids = tiny_model(positions=positions), tokens(2, 10)
    changed = ids.clone()
    changed[:, 6] = 0
    before, after = model(ids).logits, model(changed).logits
    assert torch.equal(before[:, :6], after[:, :6])
    assert (before[:, 6:] != after[:, 6:]).any(-1).all()


@pytest.mark.parametrize("kind", ["gpt", "bert"])
def test_masks(kind):
    model, ids = tiny_model(kind=kind, positions="rotary"), tokens(3, 10)
    mask = torch.ones_like(ids)
    assert torch.equal(model(ids).logits, model(ids, mask).logits)
    mask[0, 7:] = mask[1, :4] = mask[2] = 0
    logits = model(ids, mask).logits
    assert_close(logits[0, :7], model(ids[:1, :7]).logits[0])
    assert_close(logits[1, 4:], model(ids[1:2, 4:]).logits[0])  # Rotary positions are relative.
    assert logits.isfinite().all()


def test_rotation_is_multiplication_by_a_complex_phase():
    x = torch.randn(5, 2, 4)
    phases = torch.polar(torch.ones(5, 1, 2), torch.arange(3.0, 8.0)[:, None, None] * torch.tensor([1.0, 0.01]))
    expected = torch.complex(x[..., :2], x[..., 2:]) * phases
    turned = rotate(x, rotation(tiny_config(positions="rotary"), 3, 5, x.device))
    assert_close(turned, torch.cat([expected.real, expected.imag], -1))


@POSITIONS
@pytest.mark.parametrize("padded", [False, True])
def test_cached_equals_uncached(positions, padded):
    model, ids, cache = tiny_model(positions=positions), tokens(2, 12), Cache()
    mask = torch.ones_like(ids)
    mask[0, :2] = not padded
    spans = [(0, 4), (4, 5), (5, 9), (9, 10), (10, 12)]
    parts = [model(ids[:, start:end], mask[:, :end], cache=cache).logits for start, end in spans]
    assert_close(torch.cat(parts, 1), model(ids, mask).logits)


def test_selected_positions_and_pipeline_stages_equal_the_whole():
    model, ids = tiny_model(kind="bert", layers=3, binary_head=True, token_types=2), tokens(2, 8)
    whole = model(ids).logits
    assert_close(model(ids, select=ids > 20).logits, whole[ids > 20])
    first, last = copy.deepcopy(model), copy.deepcopy(model)
    first.keep_stage(range(2), first=True, last=False)
    last.keep_stage([2], first=False, last=True)
    assert torch.equal(last.head(last.run_layers(first.run_layers(first.embedding(ids)))), whole)
    assert first.weights().keys() & last.weights().keys() == {"embedding.words.weight"}
    assert first.weights().keys() | last.weights().keys() == tensor_specs(model.config).keys()


@pytest.mark.parametrize("kind", ["gpt", "bert"])
def test_padding_rows_get_no_probability_and_change_nothing(kind):
    config, ids = tiny_config(kind=kind, vocab_size=1001), tokens(2, 8)
    padded = build_model(config.padded(4))
    logits = padded(ids).logits
    assert logits.shape[-1] == 1004
    assert not logits.softmax(-1)[..., 1001:].any()
    assert_close(logits[..., :1001], build_model(config)(ids).logits)
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten()).backward()
    assert all(weight.grad.isfinite().all() for weight in padded.parameters())


def test_initial_weights_depend_on_seed_and_name_alone():
    config, name = tiny_config(), "layers.1.attention.key.weight"
    state = torch.get_rng_state()
    weight = build_model(config, seed=3).weights()[name]
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(weight, initial_tensor(config.replace(layers=5, vocab_size=99), name, 3))
    assert not torch.equal(weight, initial_tensor(config, name, 4))
    assert not torch.equal(weight, initial_tensor(config, name.replace("key", "value"), 3))


def test_a_huge_model_is_laid_out_without_memory():
    with torch.device("meta"):
        model = build_model(tiny_config(layers=96, hidden=12288, heads=96, vocab_size=50257, max_positions=2048))
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e9) == 175  # GPT-3


def test_sizes_reach_the_tensors():
    specs = tensor_specs(tiny_config(head_size=6, ffn_hidden=20))
    assert (specs["layers.0.attention.key.weight"].shape, specs["layers.0.attention.key.weight"].split) == ((24, 16), 0)
    assert (specs["layers.0.mlp.down.weight"].shape, specs["layers.0.mlp.down.weight"].split) == ((16, 20), 1)
    assert (specs["layers.0.mlp.up.bias"].split, specs["layers.0.mlp.down.bias"].split) == (0, None)


@pytest.mark.parametrize(
    "setting",
    [
        {"heads": 2},
        {"head_size": 6},
        {"positions": "rotary"},
        {"position_offset": 2},
        {"norm": "post"},
        {"norm_eps": 0.1},
        {"activation": "gelu_tanh"},
        {"head_activation": "relu"},
        {"token_types": 2},
        {"init": "fan_in"},
        {"init_std": 0.5},
    ],
    ids=str,
)
def test_each_setting_changes_the_logits(setting):
    ids = tokens(2, 8)
    assert not torch.equal(tiny_model(kind="bert")(ids).logits, tiny_model(kind="bert", **setting)(ids).logits)


@pytest.mark.parametrize("setting", ["dropout", "attention_dropout"])
def test_dropout_acts_in_training_only(setting):
    model, ids = tiny_model(**{setting: 0.5}), tokens(2, 8)
    assert torch.equal(model(ids).logits, tiny_model()(ids).logits)
    assert not torch.equal(model.train()(ids).logits, model(ids).logits)


def test_the_tanh_gelu_is_one_function_in_training_and_evaluation():
    model, ids = tiny_model(activation="gelu_tanh").requires_grad_(), tokens(2, 8)
    logits = [model.train(mode)(ids).logits for mode in (True, False)]
    assert_close(*logits)
    assert_close(*(torch.autograd.grad(each.mean(), model.embedding.words.weight) for each in logits))


def test_a_position_table_is_extended_by_repeating_its_trained_rows():
    old = tiny_config(kind="bert", max_positions=3, position_offset=2)
    table = torch.arange(5.0)[:, None].expand(5, 16)
    longer = resize_positions(table, old.replace(max_positions=7))
    assert longer[:, 0].tolist() == [0, 1, 2, 3, 4, 2, 3, 4, 2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((tokens(1, 25),), "25 tokens.*24 positions"),
        ((torch.tensor([[1, 37]]),), "token 37"),
        ((torch.tensor([[-1, 3]]),), "token -1"),
        ((tokens(5),), "2 axes"),
        (([[1, 2]],), "is list"),
        ((tokens(1, 0),), "at least one token"),
        ((tokens(1, 5), torch.ones(1, 4)), r"\(1, 4\).*\(1, 5\)"),
        ((tokens(1, 2), [[1, 0]]), "mask of input_ids is list"),
        ((tokens(1, 2), torch.ones(1, 2).numpy()), "mask of input_ids is ndarray"),
        ((tokens(1, 2), None, [[1, 0]]), "token_type_ids is list"),
        ((tokens(1, 2), None, torch.zeros(1, 2)), "token_type_ids is torch.float32"),
        ((tokens(1, 5), None, torch.full((1, 5), 2)), "token_type_ids"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(WorkbenchError, match=message):
        tiny_model(kind="bert", token_types=2)(*arguments)
