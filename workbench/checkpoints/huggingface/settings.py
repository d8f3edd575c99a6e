"""Translating a config.json to a ``ModelConfig`` and back, and refusing what either side cannot express."""

from pathlib import Path
from typing import Any

from workbench.checkpoints.huggingface import llama
from workbench.checkpoints.huggingface.names import BODIES
from workbench.errors import InvalidValue
from workbench.models import ModelConfig

ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "relu": "relu",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python": "gelu",
}

# Our setting: (their name, their default).
_GPT2_SETTINGS = {
    "layers": ("n_layer", 12),
    "hidden": ("n_embd", 768),
    "heads": ("n_head", 12),
    "ffn_hidden": ("n_inner", None),
    "vocab_size": ("vocab_size", 50257),
    "max_positions": ("n_positions", 1024),
    "dropout": ("resid_pdrop", 0.1),
    "attention_dropout": ("attn_pdrop", 0.1),
    "norm_eps": ("layer_norm_epsilon", 1e-5),
    "activation": ("activation_function", "gelu_new"),
    "init_std": ("initializer_range", 0.02),
    "tie_embeddings": ("tie_word_embeddings", True),
}
_BERT_SETTINGS = {
    "layers": ("num_hidden_layers", 12),
    "hidden": ("hidden_size", 768),
    "heads": ("num_attention_heads", 12),
    "ffn_hidden": ("intermediate_size", 3072),
    "vocab_size": ("vocab_size", 30522),
    "max_positions": ("max_position_embeddings", 512),
    "token_types": ("type_vocab_size", 2),
    "dropout": ("hidden_dropout_prob", 0.1),
    "attention_dropout": ("attention_probs_dropout_prob", 0.1),
    "norm_eps": ("layer_norm_eps", 1e-12),
    "activation": ("hidden_act", "gelu"),
    "init_std": ("initializer_range", 0.02),
}
# Settings that change the mathematics, each with the one value that our transformer computes. With another value, a
# masked LM is run by transformers, and any other model is refused.
_REQUIRED = {"add_cross_attention": False, "scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}
_GPT2_REQUIRED = {**_REQUIRED, "is_causal": True}
_BERT_REQUIRED = {**_REQUIRED, "is_causal": False, "is_decoder": False, "tie_word_embeddings": True}
_LLAMA_REQUIRED = {"is_causal": True, "rope_interleaved": False, "per_layer_config": {}}
# With another value of these, transformers would not run the saved model for us either, so it is always refused.
_ALWAYS_REQUIRED: dict[str, Any] = {
    "position_embedding_type": "absolute",
    "pruned_heads": {},
    "quantization_config": None,
}


def _settings(model_type: str) -> dict[str, tuple[str, Any]]:
    return _GPT2_SETTINGS if model_type == "gpt2" else _BERT_SETTINGS


def _unusual(settings: dict[str, Any], required: dict[str, Any]) -> str | None:
    differing = (key for key, value in required.items() if settings.get(key) not in (None, value))
    return next((f"{key}={settings[key]!r}" for key in differing), None)


def check_supported(folder: Path, settings: dict[str, Any]) -> None:
    """Refuse a model of one of these families with a setting that both we and transformers would ignore."""
    if str(settings.get("model_type")) not in BODIES:
        return
    if setting := _unusual(settings, _ALWAYS_REQUIRED):
        raise InvalidValue(f"{folder} holds a model with {setting}, which the workbench cannot compute; use another.")
    if "AutoModel" in str(settings.get("auto_map")):
        raise InvalidValue(
            f"{folder} names its own model code in auto_map, and the workbench runs no code from a checkpoint. If it "
            f"is a plain {settings['model_type']} model, remove auto_map from a copy of its config.json."
        )


def obstacle(settings: dict[str, Any]) -> str | None:
    """Return the setting of a config.json that our own transformer cannot follow, if there is one."""
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in BODIES:
        return f"model_type={model_type!r}"
    if model_type in llama.CLASSES:
        return llama.obstacle(settings) or _unusual(settings, _LLAMA_REQUIRED)
    key, default = _settings(model_type)["activation"]
    if str(settings.get(key, default)) not in ACTIVATIONS:
        return f"{key}={settings[key]!r}"
    return _unusual(settings, _GPT2_REQUIRED if model_type == "gpt2" else _BERT_REQUIRED)


def read_config(settings: dict[str, Any], binary_head: bool) -> ModelConfig:
    model_type = settings["model_type"]
    if model_type in llama.CLASSES:
        return llama.read_config(settings)
    ours = {name: settings.get(key, default) for name, (key, default) in _settings(model_type).items()}
    for name in ("layers", "hidden", "heads", "max_positions"):  # transformers lets BERT's names override GPT-2's.
        ours[name] = settings.get(_BERT_SETTINGS[name][0], ours[name])
    ours["activation"] = ACTIVATIONS[ours["activation"]]
    if model_type == "gpt2":
        return ModelConfig(kind="gpt", **ours)
    if BODIES[model_type] == "roberta":
        offset = settings.get("pad_token_id", 1) + 1
        ours |= {"position_offset": offset, "max_positions": ours["max_positions"] - offset}
        ours |= {"head_activation": None if ours["activation"] == "gelu" else "gelu"}
    norm = "pre" if model_type == "megatron-bert" else "post"
    return ModelConfig(kind="bert", norm=norm, binary_head=binary_head, **ours)


def _refuse_first(*cases: tuple[object, str]) -> None:
    for refused, what in cases:
        if refused:
            raise InvalidValue(f"transformers has no class for {what}; convert to format='workbench' instead.")


def _llama_config(config: ModelConfig, preferred: str | None) -> dict[str, Any]:
    families, needed = llama.families(config), {"norm_type": "rms", "activation": "swiglu", "norm": "pre"}
    biases = f"bias={config.bias}, qkv_bias={config.has_qkv_bias}, mlp_bias={config.has_mlp_bias}"
    setting = _unusual(vars(config), {**needed, "token_types": 0})
    _refuse_first(
        (setting, f"a GPT with positions='rotary' and {setting}"),
        (not families, f"a Llama with {biases}, qk_norm={config.qk_norm} and sliding_window={config.sliding_window}"),
    )
    return llama.write_config(config, preferred if preferred and preferred in families else families[0])


def write_config(config: ModelConfig, preferred: str | None = None) -> dict[str, Any]:
    """Return the config.json of the transformers class that has this architecture, or refuse if there is none.

    If several classes have it, that of the model type ``preferred`` is taken.
    """
    _refuse_first((config.shares_attention, "a model of kind='retro' with cross_attention='shared'"))
    if config.kind == "gpt" and config.positions == "rotary":
        return _llama_config(config, preferred)
    if config.kind == "gpt":
        model_type, architecture = "gpt2", "GPT2LMHeadModel"
    elif config.position_offset:
        model_type, architecture = "roberta", "RobertaForMaskedLM"
    else:
        model_type, prefix = ("bert", "Bert") if config.norm == "post" else ("megatron-bert", "MegatronBert")
        architecture = prefix + ("ForPreTraining" if config.binary_head else "ForMaskedLM")
    _refuse_first(
        (config.kind not in ("gpt", "bert"), f"a model of kind={config.kind!r}"),
        (newer := config.newer_setting(), f"{architecture} with {newer}"),
        (model_type != "gpt2" and not config.tie_embeddings, f"{architecture} with tie_embeddings=False"),
        (config.head_width * config.heads != config.hidden, f"{architecture} with head_size={config.head_size}"),
        (model_type == "gpt2" and config.norm != "pre", "a GPT with norm='post'"),
        (model_type == "gpt2" and config.token_types, "a GPT with token_types"),
        (model_type == "roberta" and config.norm != "post", "a RoBERTa with norm='pre'"),
        (model_type == "roberta" and config.binary_head, "a RoBERTa with binary_head"),
    )
    ours = {
        **vars(config),
        "ffn_hidden": config.ffn_width,
        "vocab_size": config.vocab_rows,
        "token_types": config.token_types or 1,  # Their classes always have the table.
        "max_positions": (config.max_positions or 0) + config.position_offset,
        "attention_dropout": config.attention_dropout_rate,
        "activation": next(theirs for theirs, name in ACTIVATIONS.items() if name == config.activation),
    }
    settings = {key: ours[name] for name, (key, _) in _settings(model_type).items()}
    if model_type == "gpt2":
        settings["embd_pdrop"] = config.dropout
    if model_type == "roberta":
        settings["pad_token_id"] = config.position_offset - 1
    return {"architectures": [architecture], "model_type": model_type, "tie_word_embeddings": True, **settings}
