"""Megatron's tensor names.

Megatron has renamed its tensors several times. The reader translates every name to the "usual spelling", which is that
of 2022, with the keys of nested dicts joined by dots.
"""

import re

from workbench.models import ModelConfig, tensor_specs

WORDS = "language_model.embedding.word_embeddings.weight"
OUTPUT = "word_embeddings_for_head.weight"  # An untied output layer, or the last stage's copy of the word table.

# The usual spelling: Megatron Core's.
_CORE = {
    "language_model.embedding.": "embedding.",
    "language_model.encoder.": "decoder.",
    "word_embeddings_for_head.": "output_layer.",
    ".self_attention.query_key_value.": ".self_attention.linear_qkv.",
    ".self_attention.dense.": ".self_attention.linear_proj.",
    ".post_attention_layernorm.": ".pre_mlp_layernorm.",
    ".dense_h_to_4h.": ".linear_fc1.",
    ".dense_4h_to_h.": ".linear_fc2.",
}
# The usual spelling: Transformer Engine's, which fuses each of these norms with the linear layer after it.
_ENGINE = {
    ".input_layernorm.": ".self_attention.linear_qkv.layer_norm_",
    ".post_attention_layernorm.": ".mlp.linear_fc1.layer_norm_",
}
# A pattern in another spelling: its usual spelling.
_RENAMED = {
    **{re.escape(engine): usual for usual, engine in _ENGINE.items()},
    **{("" if core[0] == "." else "^") + re.escape(core): usual for usual, core in _CORE.items()},
    r"language_model\.transformer\.": "language_model.encoder.",
    r"\.attention\.": ".self_attention.",
    r"(_|^lm_head\.)norm\.": r"\1layernorm.",
    r"^question_model\.": "query_model.",
    r"\.ict_head\.": ".projection_enc.",
}

# Our module name: Megatron's.
_MODULES = {
    "embedding.words": "language_model.embedding.word_embeddings",
    "embedding.positions": "language_model.embedding.position_embeddings",
    "embedding.token_types": "language_model.embedding.tokentype_embeddings",
    "norm": "language_model.encoder.final_layernorm",
    "pooler": "language_model.pooler.dense",
    "head.dense": "lm_head.dense",
    "head.norm": "lm_head.layernorm",
    "head.output": "lm_head",
    "binary_head": "binary_head",
    "projection": "projection_enc",
}
_LAYER_MODULES = {
    "attention_norm": "input_layernorm",
    "attention.query": "self_attention.query_key_value",
    "attention.key": "self_attention.query_key_value",
    "attention.value": "self_attention.query_key_value",
    "attention.out": "self_attention.dense",
    "attention.query_norm": "self_attention.q_layernorm",
    "attention.key_norm": "self_attention.k_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.dense_h_to_4h",
    "mlp.up": "mlp.dense_h_to_4h",
    "mlp.down": "mlp.dense_4h_to_h",
    "cross_norm": "post_attention_layernorm",
    "cross_attention.query": "inter_attention.query",
    "cross_attention.key": "inter_attention.key_value",
    "cross_attention.value": "inter_attention.key_value",
    "cross_attention.out": "inter_attention.dense",
}
_NESTED = r"(\w+_model|embedding|\w+_embeddings|encoder|pooler|\w+_head|projection_enc)\."


def usual_spelling(key: str) -> str:
    for pattern, replacement in _RENAMED.items():
        key = re.sub(pattern, replacement, key)
    return key


def core_spelling(key: str, engine: bool = False) -> str:
    """Return Megatron Core's name, with ``engine`` that of Transformer Engine's layers and of ``torch_dist``."""
    for usual, core in ({**_CORE, **_ENGINE} if engine else _CORE).items():
        key = key.replace(usual, core)
    return key


def nesting(key: str) -> list[str]:
    """Return the keys that lead to a tensor in the nested dicts of a file."""
    path = []
    while level := re.match(_NESTED, key):
        path.append(level[1])
        key = key[level.end() :]
    return [*path, key]


def shift_layer(key: str, by: int) -> str:
    """Add ``by`` to the layer number in a name. Each pipeline stage's file numbers its layers from 0."""
    return re.sub(r"(?<=encoder\.layers\.)\d+", lambda number: str(int(number[0]) + by), key, count=1)


def stored_tensors(config: ModelConfig) -> dict[str, tuple[str, ...]]:
    """Map each of Megatron's tensor names to our tensors in it. ``Fusion`` says how they are arranged."""
    specs, found = tensor_specs(config), dict[str, tuple[str, ...]]()
    for name in specs:
        tower, layer, module, role = re.fullmatch(  # type: ignore[union-attr]
            r"(?:(query|context|shared)\.)?(layers\.\d+\.(?:encoder\.layers\.\d+\.)?)?(.+)\.(\w+)", name
        ).groups("")
        if not layer:
            theirs = _MODULES[module]
        else:
            after_cross = module == "mlp_norm" and f"{layer}cross_norm.weight" in specs
            part = "post_inter_attention_layernorm" if after_cross else _LAYER_MODULES[module]
            theirs = f"language_model.encoder.{layer.replace('.encoder.', '.retriever.')}{part}"
        key = f"{tower and f'{tower}_model.'}{theirs}.{role}"
        key = OUTPUT if name == "head.output.weight" else key
        found[key] = (*found.get(key, ()), name)
    return found
