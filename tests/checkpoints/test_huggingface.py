import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from tests.checkpoints.helpers import TOLERANCE, edit_settings, expected, quiet_convert, reloaded, saved
from tests.models.tiny import scramble, tokens
from workbench.checkpoints import Checkpoint, CheckpointInfo, convert, load_model, save_sharded
from workbench.errors import WorkbenchError
from workbench.models import build_model

BERT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24}
CLASSES = {
    "GPT2LMHeadModel": {"n_embd": 16, "n_layer": 2, "n_head": 4, "n_inner": 24, "bos_token_id": 0, "eos_token_id": 0},
    "BertForPreTraining": BERT,
    "BertForMaskedLM": {**BERT, "hidden_act": "relu"},
    "RobertaForMaskedLM": {**BERT, "hidden_act": "gelu_new", "type_vocab_size": 1},
    "XLMRobertaForMaskedLM": BERT,
    "MegatronBertForPreTraining": BERT,
    "MegatronBertForMaskedLM": BERT,
    "DistilBertForMaskedLM": {"dim": 16, "n_layers": 2, "n_heads": 4, "hidden_dim": 24},
    "LongformerForMaskedLM": {**BERT, "attention_window": 32},
}


def theirs(name, folder, **options):
    model_class = getattr(transformers, name)
    settings = model_class.config_class(vocab_size=37, max_position_embeddings=130, **CLASSES[name])
    model = scramble(model_class(settings)).requires_grad_(False)
    model.save_pretrained(folder, **options)
    return model


@pytest.mark.parametrize("name", CLASSES)
def test_logits_are_transformers_and_survive_the_way_back(tmp_path, name):
    original, ids = theirs(name, tmp_path / "source", max_shard_size="20KB"), tokens(2, 100)
    mask = torch.ones_like(ids)
    mask[0, 60:], ids[0, 60:], ids[1, 3] = 0, 1, 1  # RoBERTa's positions skip its padding token.
    want, model, real = original(ids, attention_mask=mask), load_model(tmp_path / "source"), mask.bool()
    assert_close(model(ids, mask).logits[real], want[0][real], atol=2e-5, rtol=0)
    assert_close(model(ids, mask, select=real).logits, want[0][real], atol=2e-5, rtol=0)
    if name.endswith("PreTraining"):
        assert_close(model(ids, mask).binary_logits, want.seq_relationship_logits)
    with pytest.raises(WorkbenchError, match=r"131 tokens.*1(28|30) positions"):
        model(tokens(1, 131))
    convert(tmp_path / "source", tmp_path / "ours", "workbench", verify=True)
    convert(tmp_path / "ours", tmp_path / "back", "huggingface", verify=True)
    assert torch.equal(reloaded(tmp_path / "back")(ids, attention_mask=mask)[0], want[0])


def test_a_wrapped_model_is_rebuilt_saved_and_exported(tmp_path):
    theirs("DistilBertForMaskedLM", tmp_path / "source")
    config = Checkpoint(tmp_path / "source").config
    with torch.device("meta"):
        model = build_model(config)
    model.to_empty(device="cpu").tie()
    save_sharded(tmp_path / "ours", scramble(model).weights(), CheckpointInfo(config, step=7))
    assert convert(tmp_path / "ours", tmp_path / "back", "huggingface").iteration == 7
    assert torch.equal(reloaded(tmp_path / "back")(tokens(2, 9)).logits, model(tokens(2, 9)).logits)
    with pytest.raises(WorkbenchError, match="only transformers runs"):
        convert(tmp_path / "ours", tmp_path / "split", "workbench", tp=2)


@pytest.mark.parametrize("name", ["gpt/tp2pp2", "gpt-bf16-interleaved/tp1pp4", "gpt-core/torch_dist", "bert-v2/tp2"])
def test_transformers_gives_megatrons_logits(golden, tmp_path, name):
    family = (golden / name).parent
    result = convert(golden / name, tmp_path, "huggingface", vocab_file=next(family.glob("vocab.*")))
    want = expected(family)
    inputs = {key: want[key] for key in ("input_ids", "attention_mask", "token_type_ids") if key in want}
    real = inputs.get("attention_mask", torch.ones_like(want["input_ids"])).bool()
    model = reloaded(tmp_path)
    assert_close(model(**inputs)[0][real], want["logits"][real], atol=TOLERANCE, rtol=0)
    assert (result.dtype, result.iteration) == (Checkpoint(golden / name).dtype, 10)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert len(tokenizer) == want["vocab_size"]
    assert model.config.eos_token_id == tokenizer.eos_token_id


def test_a_head_with_the_other_gelu_is_announced(golden, tmp_path):
    family = golden / "bert-fp16-release"
    with pytest.warns(UserWarning, match="LM head with activation 'gelu_tanh'"):
        result = convert(family / "tp1pp1", tmp_path, "huggingface", true_vocab_size=97, verify=True)
    assert 0 < result.verification.logit_difference < 5e-3
    assert result.config.token_types == 0
    want = expected(family)
    real = want["attention_mask"].bool()
    logits = reloaded(tmp_path)(want["input_ids"], want["attention_mask"]).logits
    assert_close(logits[real], want["logits"][real], atol=5e-3, rtol=0)


def test_pickled_weights_under_old_names(tmp_path):
    original = theirs("BertForPreTraining", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    renamed = {
        key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for key, tensor in original.state_dict().items()
    }
    torch.save(renamed, tmp_path / "pytorch_model.bin")
    assert not Checkpoint(tmp_path).problems()
    assert_close(load_model(tmp_path)(tokens(1, 9)).logits, original(tokens(1, 9))[0])


def test_missing_and_untied_tensors_are_named(tmp_path):
    theirs("GPT2LMHeadModel", tmp_path / "source")
    file = tmp_path / "source/model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    save_file({**tensors, "lm_head.weight": tensors["transformer.wte.weight"] + 1}, file)
    with pytest.raises(WorkbenchError, match=r"no place for: lm_head\.weight"):
        convert(tmp_path / "source", tmp_path / "out")
    del tensors["transformer.h.1.ln_2.bias"]
    save_file(tensors, file)
    with pytest.raises(WorkbenchError, match=r"lacks the tensor transformer\.h\.1\.ln_2\.bias"):
        load_model(tmp_path / "source")


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        ("gpt", "model_type", "gemma"),
        ("gpt", "scale_attn_by_inverse_layer_idx", True),
        ("gpt", "is_causal", False),
        ("gpt", "quantization_config", {"quant_method": "fp8"}),
        ("bert", "position_embedding_type", "alibi"),
        ("bert", "pruned_heads", {"0": [1]}),
    ],
)
def test_other_architectures_are_refused_by_name(tmp_path, kind, name, value):
    quiet_convert(saved(tmp_path / "source", kind=kind)[1], tmp_path / "out", "huggingface")
    edit_settings(tmp_path / "out", **{name: value})
    with pytest.raises(WorkbenchError, match=re.escape(f"{name}={value!r}")):
        load_model(tmp_path / "out")


def test_a_model_that_names_its_own_code_is_refused(tmp_path):
    theirs("BertForMaskedLM", tmp_path)
    edit_settings(tmp_path, auto_map={"AutoModel": "modeling.OwnBert"})
    with pytest.raises(WorkbenchError, match="auto_map"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("name", "settings"), [("GPT2LMHeadModel", {"num_attention_heads": 2}), ("BertForMaskedLM", {"is_causal": True})]
)
def test_rare_settings_have_the_effect_that_they_have_in_transformers(tmp_path, name, settings):
    before = theirs(name, tmp_path)(tokens(2, 9)).logits
    edit_settings(tmp_path, **settings)
    want = reloaded(tmp_path)(tokens(2, 9)).logits
    assert not torch.allclose(want, before, atol=1e-3)
    assert_close(load_model(tmp_path)(tokens(2, 9)).logits, want, atol=2e-5, rtol=0)


def test_positions_are_extended_on_loading(tmp_path):
    original = theirs("RobertaForMaskedLM", tmp_path)
    model = load_model(tmp_path, max_positions=300)
    assert_close(model(tokens(1, 128)).logits, original(tokens(1, 128)).logits)
    assert model(tokens(1, 300)).logits.shape == (1, 300, 37)


TEXT = (
    "The river rises in the hills north of the town, and flows for 40 miles through farmland before it meets the sea. "
    "In 1887 a bridge of seven arches replaced the ferry; it still carries the main road, though not the railway."
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("openai-community/gpt2", "AutoModelForCausalLM"),
        ("google-bert/bert-base-uncased", "AutoModelForMaskedLM"),
        ("FacebookAI/roberta-base", "AutoModelForMaskedLM"),
    ],
)
@torch.no_grad()
def test_hub_models_give_transformers_logits(hub, name, auto):
    model, original = load_model(hub(name)), getattr(transformers, auto).from_pretrained(name)
    ids = transformers.AutoTokenizer.from_pretrained(name)([TEXT * 4] * 2, return_tensors="pt")["input_ids"]
    ids[1] = tokens(ids.shape[1], below=30_000)
    mask = torch.ones_like(ids)
    assert_close(model(ids).logits, original(ids).logits, atol=1e-4, rtol=0)
    mask[0, 20:] = 0
    real = mask.bool()
    assert_close(model(ids, mask).logits[real], original(ids, attention_mask=mask).logits[real], atol=1e-4, rtol=0)
