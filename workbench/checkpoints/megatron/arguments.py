"""Translating Megatron's ``args`` to a ``ModelConfig`` and back, and refusing what either side cannot express."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from workbench.checkpoints.source import CheckpointInfo
from workbench.checkpoints.writer import Target
from workbench.errors import InvalidValue, check_choice
from workbench.models import ModelConfig
from workbench.models.config import RopeScaling

COUNTERS = ("consumed_train_samples", "consumed_valid_samples")

# Arguments that change the mathematics, each with the one value that our transformer computes. An argument that is
# absent or None has that value.
_REQUIRED = {
    "apply_residual_connection_post_layernorm": False,
    "apply_layernorm_1p": False,
    "squared_relu": False,
    "multi_latent_attention": False,
    "num_experts": None,
    "decoder_num_layers": None,
    "standalone_embedding_stage": False,
    "retro_attention_gate": 1,
    "layernorm_zero_centered_gamma": False,
    "softmax_type": "vanilla",
    "use_mup": False,
    "qk_l2_norm": False,
    "quick_geglu": False,
    "glu_linear_offset": 0,
    "activation_func_clamp_value": None,
    "attention_output_gate": False,
    "experimental_attention_variant": None,
    "mtp_num_layers": None,
    "hybrid_layer_pattern": None,
    "hybrid_override_pattern": None,
    "heterogeneous_layers_config_path": None,
    "spec": None,
    "use_te_activation_func": False,
}
_ROTARY_REQUIRED = {
    "rotary_percent": 1,
    "rotary_interleaved": False,
    "rotary_seq_len_interpolation_factor": None,
    "no_rope_freq": None,
    "rope_type": "rope",
}
# Other values are read only from Megatron Core's models. The older code followed some of them, depending on its year.
ONLY_IN_CORE = {
    "swiglu": False,
    "normalization": "LayerNorm",
    "position_embedding_type": "learned_absolute",
    "use_rotary_position_embeddings": False,
    "add_position_embedding": True,
    "group_query_attention": False,
    "qk_layernorm": False,
    "window_size": None,
    "untie_embeddings_and_output_weights": False,
    "add_bias_linear": True,
}
# With these values, all pipeline stages have the same number of layers. Files for each rank are read only then.
EQUAL_STAGES = {
    "decoder_first_pipeline_num_layers": None,
    "decoder_last_pipeline_num_layers": None,
    "pipeline_model_parallel_layout": None,
    "account_for_embedding_in_pipeline_split": False,
    "account_for_loss_in_pipeline_split": False,
}


def plain_arguments(namespace: object) -> dict[str, Any]:
    """Return the arguments that are JSON values. Megatron derives the others, such as enums, when it starts."""

    def is_plain(value: object) -> bool:
        if isinstance(value, list | tuple):
            return all(map(is_plain, value))
        return value is None or isinstance(value, bool | int | float | str)

    return {name: value for name, value in vars(namespace).items() if is_plain(value)}


def check_readable(path: Path, args: dict[str, Any], required: dict[str, Any] = _REQUIRED, where: str = "") -> None:
    for name, value in required.items():
        if args.get(name) not in (None, value):
            raise InvalidValue(
                f"{path} was trained with {name}={args[name]!r}, which the workbench does not support"
                f"{where and ' '}{where}; it reads Megatron's models with {name}={value!r}."
            )


def _activations(args: dict[str, Any]) -> tuple[str, str]:
    """Return the activation of the layers, and that of BERT's LM head."""
    head = "gelu_tanh" if args.get("openai_gelu") else "gelu"
    return "gelu_tanh" if args.get("bias_gelu_fusion") else head, head


def transformer_settings(args: dict[str, Any]) -> dict[str, Any]:
    """Return the ``ModelConfig`` settings that all kinds of model take from ``args``."""
    hidden, heads = args["hidden_size"], args["num_attention_heads"]
    dropout, attention_dropout = args.get("hidden_dropout", 0.1), args.get("attention_dropout", 0.1)
    return {
        "layers": args["num_layers"],
        "hidden": hidden,
        "heads": heads,
        "head_size": None if args.get("kv_channels") == hidden / heads else args.get("kv_channels"),
        "ffn_hidden": None if args.get("ffn_hidden_size") == 4 * hidden else args.get("ffn_hidden_size"),
        "vocab_size": args.get("true_vocab_size"),
        "padded_vocab_size": args["padded_vocab_size"],
        "max_positions": args["max_position_embeddings"],
        "positions": "learned",
        "norm_eps": args.get("norm_epsilon", args.get("layernorm_epsilon", 1e-5)),
        "activation": _activations(args)[0],
        "dropout": dropout,
        "attention_dropout": None if attention_dropout == dropout else attention_dropout,
        "init_std": args.get("init_method_std", 0.02),
    }


def _core_settings(path: Path, args: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that only Megatron Core's models have. Core ignores ``openai_gelu``."""
    bias, groups = args.get("add_bias_linear", True), args.get("num_query_groups")
    gelu = "gelu_tanh" if args.get("bias_gelu_fusion") and bias else "gelu"
    norms = {"LayerNorm": "layer", "RMSNorm": "rms"}
    settings = {
        "kv_heads": groups if args.get("group_query_attention") and groups != args["num_attention_heads"] else None,
        "norm_type": norms[check_choice("normalization", args.get("normalization", "LayerNorm"), norms)],
        "qk_norm": bool(args.get("qk_layernorm")),
        "activation": "swiglu" if args.get("swiglu") else gelu,
        "bias": bias,
        "qkv_bias": True if args.get("add_qkv_bias") and not bias else None,
        "tie_embeddings": not args.get("untie_embeddings_and_output_weights"),
    }
    if window := args.get("window_size"):  # It counts the tokens before a query, and those after it.
        settings["sliding_window"] = window[0] + 1
        if settings["sliding_window"] < (args.get("seq_length") or args["max_position_embeddings"]):
            check_readable(path, args, {"window_size": None}, "below the sequence length")
    if args.get("position_embedding_type") != "rope" and not args.get("use_rotary_position_embeddings"):
        check_readable(path, args, {"position_embedding_type": "learned_absolute", "add_position_embedding": True})
        return settings
    check_readable(path, args, _ROTARY_REQUIRED)
    if args.get("use_rope_scaling"):
        why = "because Megatron records it, but up to 0.19 always scales by 8"
        check_readable(path, args, {"rope_scaling_factor": RopeScaling.factor}, why)
        settings["rope_scaling"] = RopeScaling()
    return settings | {"positions": "rotary", "rope_theta": args.get("rotary_base", ModelConfig.rope_theta)}


def _core_arguments(config: ModelConfig) -> dict[str, Any]:
    """The reverse of ``_core_settings``."""
    grouped, rotary = config.key_value_heads != config.heads, config.positions == "rotary"
    return {
        "group_query_attention": grouped,
        "num_query_groups": config.key_value_heads if grouped else 1,
        "normalization": "RMSNorm" if config.norm_type == "rms" else "LayerNorm",
        "layernorm_epsilon": config.norm_eps,
        "qk_layernorm": config.qk_norm,
        "swiglu": config.activation == "swiglu",
        "bias_gelu_fusion": config.activation == "gelu_tanh",
        "add_bias_linear": config.bias,
        **({} if config.bias else {"add_qkv_bias": config.has_qkv_bias}),
        "untie_embeddings_and_output_weights": not config.tie_embeddings,
        "window_size": config.sliding_window and (config.sliding_window - 1, 0),
        "position_embedding_type": "rope" if rotary else "learned_absolute",
        "rotary_base": int(config.rope_theta),
        "use_rope_scaling": config.rope_scaling is not None,
        "rope_scaling_factor": RopeScaling.factor,
    }


def read_config(path: Path, args: dict[str, Any], shapes: dict[str, tuple[int, ...]], core: bool) -> ModelConfig:
    """The kind of model comes from the tensors, because Megatron stores the arguments of all kinds in every model."""

    def rows(ending: str) -> int:
        return next((shape[0] for key, shape in shapes.items() if key.endswith(ending)), 0)

    settings = {**transformer_settings(args), "token_types": rows("tokentype_embeddings.weight")}
    settings |= _core_settings(path, args) if core else {}
    if any(key.startswith(("query_model.", "context_model.", "shared_model.")) for key in shapes):
        return ModelConfig(
            kind="biencoder",
            shared_towers=any(key.startswith("shared_model.") for key in shapes),
            pooling="pooler" if rows("pooler.dense.weight") else "first",
            projection=rows("projection_enc.weight"),
            **settings,
        )
    if any(key.startswith("lm_head.") for key in shapes):
        activation, head_activation = _activations(args)
        head = None if head_activation == activation else head_activation
        return ModelConfig(kind="bert", binary_head=bool(rows("binary_head.weight")), head_activation=head, **settings)
    if crossing := _numbers(r"encoder\.layers\.(\d+)\.inter_attention\.", shapes):
        return ModelConfig(
            kind="retro",
            retro_layers=tuple(number + 1 for number in crossing),
            encoder_layers=len(_numbers(r"retriever\.layers\.(\d+)\.", shapes)),
            encoder_norm=False,
            num_neighbors=args.get("retro_num_neighbors", 2),
            neighbor_chunks=args.get("retro_num_retrieved_chunks", 2),
            chunk_length=args.get("retro_gpt_chunk_length"),
            **settings,
        )
    return ModelConfig(kind="gpt", **settings)


def _numbers(pattern: str, keys: Collection[str]) -> set[int]:
    return {int(found[1]) for key in keys if (found := re.search(pattern, key))}


def needs_core(config: ModelConfig) -> bool:
    """Whether this is a GPT that only Megatron Core's tensor names and arguments can describe."""
    return config.kind == "gpt" and bool(config.newer_setting() or not config.tie_embeddings)


def check_writable(config: ModelConfig, target: Target) -> None:
    retro, biencoder = config.kind == "retro", config.kind == "biencoder"
    usual_layers = tuple(range(6 if config.layers <= 15 else 9, config.layers + 1, 3))
    head = (config.head_activation or config.activation) if config.kind == "bert" else "gelu"
    token_types = (2,) if config.binary_head or biencoder else (0, 2) if config.kind == "bert" else (0,)
    for refused, what in (
        (config.huggingface is not None, "an architecture that only transformers runs"),
        (retro and config.cross_attention != "paper", f"cross_attention={config.cross_attention!r}"),
        (config.norm != "pre", "norm='post', as in the original BERT and RoBERTa (its own BERT is pre-norm)"),
        (config.kind != "gpt" and config.newer_setting(), f"{config.newer_setting()} in a {config.kind!r} model"),
        (config.kind != "gpt" and not config.tie_embeddings, f"tie_embeddings=False in a {config.kind!r} model"),
        (config.bias and not config.has_qkv_bias, "qkv_bias=False with bias=True"),
        (config.bias != config.has_mlp_bias, f"mlp_bias={config.has_mlp_bias} with bias={config.bias}"),
        (config.activation == "gelu_tanh" and not config.bias, "activation='gelu_tanh' with bias=False"),
        (config.rope_theta % 1, f"rope_theta={config.rope_theta}, which is not a whole number"),
        (
            config.rope_scaling not in (None, RopeScaling()),
            f"rope_scaling={config.rope_scaling} (up to 0.19, Megatron always computes {RopeScaling()})",
        ),
        (config.position_offset, f"position_offset={config.position_offset}"),
        (config.activation == "relu", "activation='relu'"),
        (head not in ("gelu", config.activation), f"head_activation={head!r} with activation={config.activation!r}"),
        (biencoder and config.tower != "transformer", f"tower={config.tower!r}"),
        (biencoder and config.pooling == "mean", "pooling='mean'"),
        (biencoder and config.normalize, "normalize=True"),
        (config.token_types not in token_types, f"token_types={config.token_types} in this {config.kind!r} model"),
        (retro and config.encoder_norm, "encoder_norm=True"),
        (retro and config.cross_layers != usual_layers, f"retro_layers={config.cross_layers}"),
        (target.core and config.kind != "gpt", f"a {config.kind!r} model under Megatron Core's names"),
    ):
        if refused:
            raise InvalidValue(f"Megatron's format cannot express {what}; pass format='workbench', which can.")
    if config.layers % target.pp:  # Megatron's stages all have the same number of layers.
        raise InvalidValue(f"{config.layers} layers cannot split across pp={target.pp} in Megatron; choose a divisor.")
    if (retro or biencoder) and target.pp > 1:
        raise InvalidValue(f"Megatron runs a {config.kind!r} model on one stage only, not pp={target.pp}; use pp=1.")
    if biencoder and target.tp > 1:
        raise InvalidValue(f"Megatron runs a bi-encoder on one tensor rank only, not tp={target.tp}; use tp=1.")


def vocabulary_multiple(info: CheckpointInfo) -> int:
    return info.megatron.get("make_vocab_size_divisible_by") or 128


def write_arguments(info: CheckpointInfo, config: ModelConfig, target: Target, dtype: torch.dtype) -> dict[str, Any]:
    """Return the source's arguments, with those that describe the model and the layout brought up to date."""
    args = {
        "make_vocab_size_divisible_by": vocabulary_multiple(info),
        "tokenizer_type": "GPT2BPETokenizer" if config.causal else "BertWordPieceLowerCase",
        "seq_length": config.context_length,
        "openai_gelu": False,
        "bias_gelu_fusion": False,
        **info.megatron,
    }
    args.pop("model_parallel_size", None)
    head = (config.head_activation or config.activation) if config.kind == "bert" else None
    if _activations(args)[0] != config.activation or head not in (None, _activations(args)[1]):
        args["openai_gelu"] = head == "gelu_tanh"
        args["bias_gelu_fusion"] = config.activation == "gelu_tanh" and not args["openai_gelu"]
    if target.core:
        args |= _core_arguments(config)
    if not target.core and ("norm_epsilon" not in args or args.get("use_legacy_models") is False):
        args["layernorm_epsilon"] = config.norm_eps
    if target.core or "use_legacy_models" in args:
        args |= {"use_legacy_models": not target.core, "norm_epsilon": config.norm_eps, "use_dist_ckpt": False}
    only_if_stored = {
        "encoder_num_layers": config.layers,
        "transformer_pipeline_model_parallel_size": target.pp,
        "sequence_parallel": args.get("sequence_parallel") and target.tp > 1,
        "ckpt_format": "torch",
        **EQUAL_STAGES,
    }
    args |= {name: value for name, value in only_if_stored.items() if name in args}
    args |= {
        "num_layers": config.layers,
        "hidden_size": config.hidden,
        "num_attention_heads": config.heads,
        "kv_channels": config.head_width,
        "ffn_hidden_size": config.ffn_width,
        "max_position_embeddings": config.max_positions,
        "padded_vocab_size": config.vocab_rows,
        "hidden_dropout": config.dropout,
        "attention_dropout": config.attention_dropout_rate,
        "init_method_std": config.init_std,
        "tensor_model_parallel_size": target.tp,
        "pipeline_model_parallel_size": target.pp,
        "virtual_pipeline_model_parallel_size": None,
        "num_layers_per_virtual_pipeline_stage": None,
        "data_parallel_size": 1,
        "world_size": target.tp * target.pp,
        "params_dtype": dtype,
        "fp16": dtype == torch.float16,
        "bf16": dtype == torch.bfloat16,
        **{name: info.counters.get(name, 0) for name in COUNTERS},
    }
    if config.vocab_size:
        args["true_vocab_size"] = config.vocab_size
    if config.kind == "bert":
        args["bert_binary_head"] = config.binary_head
    if config.kind == "biencoder":
        args["ict_head_size" if config.pooling == "pooler" else "biencoder_projection_dim"] = config.projection
        args["biencoder_shared_query_context_model"] = config.shared_towers
    if config.kind == "retro":
        args |= {
            "retro_add_retriever": True,
            "retro_encoder_layers": config.encoder_layers,
            "retro_num_neighbors": config.num_neighbors,
            "retro_num_retrieved_chunks": config.neighbor_chunks,
        }
        if config.chunk_length:
            args["retro_gpt_chunk_length"] = config.chunk_length
    return args
