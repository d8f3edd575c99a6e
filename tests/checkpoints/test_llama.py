"""The Llama family against transformers."""

import json

import pytest
import torch
import transformers
from torch.testing import assert_close

import workbench as wb
from tests.checkpoints.helpers import edit_settings, quiet_convert, reloaded, saved
from tests.models.tiny import LLAMA, scramble, tokens
from workbench.checkpoints import open_model
from workbench.models import Cache

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
SIZES |= {"intermediate_size": 24, "vocab_size": 37, "max_position_embeddings": 128, "rms_norm_eps": 1e-3}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500_000, "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
LLAMA3["original_max_position_embeddings"] = 8192
CASES = {
    "llama": ("Llama", {}),
    "llama 3": ("Llama", {"rope_parameters": LLAMA3, "head_dim": 32, "tie_word_embeddings": True}),
    "llama with biases": ("Llama", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4}),
    "mistral": ("Mistral", {"head_dim": 6}),
    "qwen2": ("Qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
    "qwen3": ("Qwen3", {"head_dim": 8, "tie_word_embeddings": True}),
}
IDS = tokens(2, 100)


def theirs(folder, family="Llama", **settings):
    model_class = getattr(transformers, f"{family}ForCausalLM")
    torch.manual_seed(0)
    model = scramble(model_class(model_class.config_class(**SIZES | settings))).requires_grad_(False)
    model.save_pretrained(folder, max_shard_size="20KB")
    return model


def assert_logits(found, wanted):
    assert_close(found.logits, wanted.logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_logits_are_transformers_through_every_format(tmp_path, case):
    family, settings = CASES[case]
    want, current = theirs(tmp_path / "source", family, **settings)(IDS), tmp_path / "source"
    model = wb.load_model(current)
    assert_logits(model(IDS), want)
    cache = Cache()
    stepwise = torch.cat([model(part, cache=cache).logits for part in IDS.split([90, 1, 9], 1)], 1)
    assert_close(stepwise, want.logits, atol=1e-4, rtol=0)
    for format, tp, pp in [("megatron-core", 2, 2), ("megatron", 2, 2), ("workbench", 2, 1), ("huggingface", 1, 1)]:
        current = wb.convert(current, tmp_path / format, format, tp, pp, verify=True)
        assert current.format == format
        assert_logits(wb.load_model(current)(IDS), want)
    back = reloaded(current.path)
    assert type(back).__name__ == f"{family}ForCausalLM"
    assert_logits(back(IDS), want)


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("Llama", {"rope_parameters": LLAMA3 | {"factor": 32, "original_max_position_embeddings": 32}}, "rope_scaling"),
        ("Llama", {"attention_bias": True}, "mlp_bias"),
        ("Qwen3", {"attention_bias": True, "head_dim": 4}, "mlp_bias"),
    ],
)
def test_what_megatron_would_compute_differently_goes_everywhere_else(tmp_path, family, settings, named):
    want = theirs(tmp_path / "source", family, **settings)(IDS)
    assert_logits(wb.load_model(ours := wb.convert(tmp_path / "source", tmp_path / "ours", "workbench"))(IDS), want)
    assert_logits(reloaded(wb.convert(ours, tmp_path / "back", "huggingface").path)(IDS), want)
    for format in ("megatron", "megatron-core"):
        with pytest.raises(wb.WorkbenchError, match=named):
            wb.convert(ours, tmp_path / format, format)


def test_padding_on_either_side_changes_nothing(tmp_path):
    want = theirs(tmp_path, "Qwen3", head_dim=8)(IDS[:, 10:70]).logits
    mask = torch.zeros_like(IDS)
    mask[:, 10:70] = 1
    assert_close(wb.load_model(tmp_path)(IDS, mask).logits[:, 10:70], want, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen2", "Qwen3"])
def test_omitted_settings_have_transformers_defaults(family):
    from workbench.checkpoints.huggingface.llama import read_config

    full = json.loads(getattr(transformers, f"{family}Config")().to_json_string(use_diff=False))
    assert read_config({"model_type": family.lower()}) == read_config(full)


def test_the_rotary_settings_of_transformers_4_are_read(tmp_path):
    scaling = LLAMA3 | {"original_max_position_embeddings": 32}
    want = theirs(tmp_path, rope_parameters=dict(scaling))(IDS)
    edit_settings(tmp_path, rope_parameters=None, rope_theta=scaling.pop("rope_theta"), rope_scaling=scaling)
    assert_logits(wb.load_model(tmp_path)(IDS), want)


def test_a_sliding_window_is_refused_once_it_would_hide_a_token(tmp_path, sample_corpus):
    original = theirs(tmp_path / "source", "Mistral", sliding_window=20, vocab_size=sample_corpus.tokenizer.vocab_size)
    moved = wb.convert(tmp_path / "source", tmp_path / "megatron")
    assert_logits(reloaded(wb.convert(moved, tmp_path / "back", "huggingface").path)(IDS), original(IDS))
    model, cache = wb.load_model(moved), Cache()
    assert_logits(model(IDS[:, :20], cache=cache), original(IDS[:, :20]))
    for outrun in (
        lambda: model(IDS[:, :21]),
        lambda: model(IDS[:, 20:21], cache=cache),
        lambda: wb.Trainer(moved, sample_corpus, tmp_path / "run", wb.TrainConfig(seq_length=21)),
    ):
        with pytest.raises(wb.WorkbenchError, match="21 tokens outruns the model's sliding_window=20"):
            outrun()
    assert_logits(open_model(tmp_path / "source").load("cpu")(IDS), original(IDS))  # transformers runs it for scoring.


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type='linear' in rope_scaling"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 4}}, "rope_type='yarn' in rope_parameters"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"model_type": "qwen2_moe"}, "model_type='qwen2_moe'"),
        ({"model_type": "deepseek_v3"}, "model_type='deepseek_v3'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_scaling": "llama3"}, "config.json"),
        (
            {"use_sliding_window": True, "sliding_window": 8, "layer_types": None, "max_window_layers": 1},
            "sliding_window=8 in only some layers",
        ),
    ],
)
def test_other_mathematics_is_refused_by_name(tmp_path, settings, named):
    theirs(tmp_path, "Qwen2")
    edit_settings(tmp_path, **settings)
    with pytest.raises(wb.WorkbenchError, match=named):
        wb.load_model(tmp_path)


def test_an_untied_model_without_its_output_layer_is_refused(tmp_path):
    theirs(tmp_path, tie_word_embeddings=True)
    edit_settings(tmp_path, tie_word_embeddings=False)
    with pytest.raises(wb.WorkbenchError, match=r"lacks the tensor lm_head\.weight"):
        wb.load_model(tmp_path)


@pytest.mark.parametrize("settings", [{"tie_embeddings": False}, LLAMA | {"max_positions": None, "hidden": 24}])
def test_our_own_models_are_exported(tmp_path, settings):
    model, source = saved(tmp_path / "source", **settings)
    assert_logits(
        reloaded(quiet_convert(source, tmp_path / "out", "huggingface").path)(IDS[:, :20]), model(IDS[:, :20])
    )


def test_a_mistral_without_a_window_stays_a_mistral(tmp_path):
    theirs(tmp_path / "source", "Mistral", sliding_window=None)
    back = reloaded(wb.convert(tmp_path / "source", tmp_path / "back", "huggingface").path)
    assert (back.config.model_type, back.config.sliding_window) == ("mistral", None)


@pytest.mark.parametrize("form", ["paper", "shared"])
def test_a_retrofit_starts_equal_to_its_base(tmp_path, form):
    want = theirs(tmp_path, "Qwen3", head_dim=8)(IDS)
    retro = wb.load_model(wb.retrofit(tmp_path, chunk_length=10, cross_attention=form))
    assert_logits(retro(IDS, neighbor_tokens=tokens(2, 10, 2, 20)), want)
