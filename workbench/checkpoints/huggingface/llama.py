"""The config.json of the Llama family: Llama, Mistral, Qwen2 and Qwen3, which share their tensor names."""

from typing import Any

from workbench.models import ModelConfig

CLASSES = {"llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}

# Our setting: their name.
_SETTINGS = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_size": "head_dim",
    "ffn_hidden": "intermediate_size",
    "vocab_size": "vocab_size",
    "max_positions": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "attention_dropout": "attention_dropout",
    "init_std": "initializer_range",
    "tie_embeddings": "tie_word_embeddings",
}
_LLAMA = {
    **{"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": None},
    **{"head_dim": None, "intermediate_size": 11008, "vocab_size": 32000, "max_position_embeddings": 2048},
    **{"rms_norm_eps": 1e-6, "attention_dropout": 0.0, "initializer_range": 0.02, "tie_word_embeddings": False},
}
_MISTRAL = _LLAMA | {"num_key_value_heads": 8, "intermediate_size": 14336, "max_position_embeddings": 131072}
_QWEN = _LLAMA | {"num_key_value_heads": 32, "intermediate_size": 22016, "max_position_embeddings": 32768}
_QWEN |= {"vocab_size": 151936, "sliding_window": 4096, "max_window_layers": 28}
# What transformers assumes for a setting that the file leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_LLAMA3 = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


def _completed(settings: dict[str, Any]) -> dict[str, Any]:
    return _DEFAULTS[settings["model_type"]] | settings


def _rope(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the rotary settings, which transformers 5 keeps in one dict and transformers 4 in several places."""
    given = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    return {
        "rope_type": given.get("type", "default"),
        "rope_theta": settings.get("rope_theta", 10_000.0),
        "partial_rotary_factor": settings.get("partial_rotary_factor"),
        "original_max_position_embeddings": _completed(settings)["max_position_embeddings"],
        **given,
        **{name: settings[name] for name in settings.keys() & {"original_max_position_embeddings"}},
    }


def _windows(settings: dict[str, Any]) -> set[int | None]:
    """Return the sliding windows of the layers. None stands for full attention."""
    settings = _completed(settings)
    if settings["model_type"] == "mistral":
        return {settings["sliding_window"]}
    if settings["model_type"] == "llama" or not settings.get("use_sliding_window"):
        return {None}
    first, layers = settings["max_window_layers"], settings["num_hidden_layers"]
    sliding = [kind == "sliding_attention" for kind in settings.get("layer_types") or ()] or [
        first <= 0,
        first < layers,
    ]
    return {settings["sliding_window"] if slides else None for slides in sliding}


def has_short_window(settings: dict[str, Any]) -> bool:
    """Whether the model was made for longer inputs than its sliding window."""
    if str(settings.get("model_type")) not in CLASSES:
        return False
    return any(size < _completed(settings)["max_position_embeddings"] for size in filter(None, _windows(settings)))


def obstacle(settings: dict[str, Any]) -> str | None:
    """Return the setting that our own transformer cannot follow, if there is one."""
    rope, place = _rope(settings), "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    if settings.get("hidden_act", "silu") not in ("silu", "swish"):
        return f"hidden_act={settings['hidden_act']!r}"
    if rope["rope_type"] not in ("default", "llama3"):
        return f"rope_type={rope['rope_type']!r} in {place}{'' if place == 'rope_scaling' else ' (rope_scaling)'}"
    if any(isinstance(value, dict) for value in rope.values()):
        return f"{place} for each kind of layer"
    if rope["partial_rotary_factor"] not in (None, 1):
        return f"partial_rotary_factor={rope['partial_rotary_factor']!r}"
    if len(windows := _windows(settings)) > 1 and has_short_window(settings):
        return f"sliding_window={max(filter(None, windows))} in only some layers"
    return None


def read_config(settings: dict[str, Any]) -> ModelConfig:
    family, rope, theirs = settings["model_type"], _rope(settings), _completed(settings)
    ours = {name: theirs[key] for name, key in _SETTINGS.items()}
    usual = {"kv_heads": ours["heads"], "head_size": ours["hidden"] / ours["heads"], "attention_dropout": 0}
    ours |= {name: None for name, value in usual.items() if ours[name] == value}
    bias = family in ("llama", "qwen3") and bool(settings.get("attention_bias"))
    mlp_bias = family == "llama" and bool(settings.get("mlp_bias"))
    return ModelConfig(
        kind="gpt",
        positions="rotary",
        rope_theta=rope["rope_theta"],
        rope_scaling={name: rope[name] for name in _LLAMA3} if rope["rope_type"] == "llama3" else None,
        sliding_window=max(filter(None, _windows(settings)), default=None),
        norm_type="rms",
        qk_norm=family == "qwen3",
        activation="swiglu",
        bias=bias,
        qkv_bias=True if family == "qwen2" else None,
        mlp_bias=None if mlp_bias == bias else mlp_bias,
        **ours,
    )


def families(config: ModelConfig) -> list[str]:
    """Return the model types that have this model's biases, norms and window, the most usual one first."""
    biases, even = (config.has_qkv_bias, config.bias, config.has_mlp_bias), config.hidden % config.heads == 0
    fits = {
        "llama": not config.qk_norm and biases[0] == biases[1] and not config.sliding_window and even,
        "mistral": not config.qk_norm and not any(biases),
        "qwen2": not config.qk_norm and biases == (True, False, False),
        "qwen3": config.qk_norm and biases[0] == biases[1] and not biases[2],
    }
    return [family for family in CLASSES if fits[family]]


def write_config(config: ModelConfig, family: str) -> dict[str, Any]:
    ours = vars(config) | {"kv_heads": config.key_value_heads, "head_size": config.head_width}
    ours |= {"ffn_hidden": config.ffn_width, "vocab_size": config.vocab_rows}
    ours |= {"attention_dropout": config.attention_dropout_rate}
    scaling = config.rope_scaling and {"rope_type": "llama3", **vars(config.rope_scaling)}
    window = {"sliding_window": config.sliding_window}
    qwen = window | {"use_sliding_window": bool(config.sliding_window), "max_window_layers": 0}
    own: dict[str, dict[str, Any]] = {
        "llama": {"attention_bias": config.bias, "mlp_bias": config.has_mlp_bias},
        "mistral": window,
        "qwen2": qwen,
        "qwen3": qwen | {"attention_bias": config.bias},
    }
    return {
        "architectures": [f"{CLASSES[family]}ForCausalLM"],
        "model_type": family,
        "hidden_act": "silu",
        **{key: ours[name] for name, key in _SETTINGS.items()},
        # Every version of transformers reads these two. Version 4 would ignore rope_parameters, without a word.
        "rope_theta": config.rope_theta,
        "rope_scaling": scaling,
        **own[family],
    }
