"""The tensor names that transformers uses for GPT-2, the Llama family, BERT, RoBERTa and Megatron-BERT."""

from workbench.checkpoints.huggingface import llama
from workbench.models import ModelConfig, tensor_specs

# For each model type, the prefix of the tensors that are not part of a head.
BODIES = {
    "gpt2": "transformer",
    **dict.fromkeys(llama.CLASSES, "model"),
    "bert": "bert",
    "megatron-bert": "bert",
    "roberta": "roberta",
    "xlm-roberta": "roberta",
}

# Our module name: theirs. "{}" stands for the layer's number, and "^" for the prefix in BODIES.
_GPT2_MODULES = {
    "embedding.words": "^.wte",
    "embedding.positions": "^.wpe",
    "layers.{}.attention_norm": "^.h.{}.ln_1",
    "layers.{}.attention.query": "^.h.{}.attn.c_attn",
    "layers.{}.attention.key": "^.h.{}.attn.c_attn",
    "layers.{}.attention.value": "^.h.{}.attn.c_attn",
    "layers.{}.attention.out": "^.h.{}.attn.c_proj",
    "layers.{}.mlp_norm": "^.h.{}.ln_2",
    "layers.{}.mlp.up": "^.h.{}.mlp.c_fc",
    "layers.{}.mlp.down": "^.h.{}.mlp.c_proj",
    "norm": "^.ln_f",
    "head.output": "lm_head",
}
_LLAMA_MODULES = {
    "embedding.words": "^.embed_tokens",
    "layers.{}.attention_norm": "^.layers.{}.input_layernorm",
    "layers.{}.attention.query": "^.layers.{}.self_attn.q_proj",
    "layers.{}.attention.key": "^.layers.{}.self_attn.k_proj",
    "layers.{}.attention.value": "^.layers.{}.self_attn.v_proj",
    "layers.{}.attention.out": "^.layers.{}.self_attn.o_proj",
    "layers.{}.attention.query_norm": "^.layers.{}.self_attn.q_norm",
    "layers.{}.attention.key_norm": "^.layers.{}.self_attn.k_norm",
    "layers.{}.mlp_norm": "^.layers.{}.post_attention_layernorm",
    "layers.{}.mlp.gate": "^.layers.{}.mlp.gate_proj",
    "layers.{}.mlp.up": "^.layers.{}.mlp.up_proj",
    "layers.{}.mlp.down": "^.layers.{}.mlp.down_proj",
    "norm": "^.norm",
    "head.output": "lm_head",
}
_BERT_MODULES = {
    "embedding.words": "^.embeddings.word_embeddings",
    "embedding.positions": "^.embeddings.position_embeddings",
    "embedding.token_types": "^.embeddings.token_type_embeddings",
    "embedding.norm": "^.embeddings.LayerNorm",
    "layers.{}.attention.query": "^.encoder.layer.{}.attention.self.query",
    "layers.{}.attention.key": "^.encoder.layer.{}.attention.self.key",
    "layers.{}.attention.value": "^.encoder.layer.{}.attention.self.value",
    "layers.{}.attention.out": "^.encoder.layer.{}.attention.output.dense",
    "layers.{}.attention_norm": "^.encoder.layer.{}.attention.output.LayerNorm",
    "layers.{}.mlp.up": "^.encoder.layer.{}.intermediate.dense",
    "layers.{}.mlp.down": "^.encoder.layer.{}.output.dense",
    "layers.{}.mlp_norm": "^.encoder.layer.{}.output.LayerNorm",
    "pooler": "^.pooler.dense",
    "head.dense": "cls.predictions.transform.dense",
    "head.norm": "cls.predictions.transform.LayerNorm",
    "head.output": "cls.predictions",
    "binary_head": "cls.seq_relationship",
}
_ROBERTA_MODULES = {
    **_BERT_MODULES,
    "head.dense": "lm_head.dense",
    "head.norm": "lm_head.layer_norm",
    "head.output": "lm_head",
}
_MODULES = {
    "gpt2": _GPT2_MODULES,
    **dict.fromkeys(llama.CLASSES, _LLAMA_MODULES),
    "bert": _BERT_MODULES,
    "roberta": _ROBERTA_MODULES,
    "xlm-roberta": _ROBERTA_MODULES,
    "megatron-bert": {
        **_BERT_MODULES,
        "layers.{}.attention_norm": "^.encoder.layer.{}.attention.ln",
        "layers.{}.mlp_norm": "^.encoder.layer.{}.ln",
        "norm": "^.encoder.ln",
    },
}


def is_transposed(key: str) -> bool:
    """Whether they store this tensor transposed, as GPT-2's Conv1D layers do."""
    return key.endswith((".c_attn.weight", ".c_proj.weight", ".c_fc.weight"))


def stored_tensors(config: ModelConfig, model_type: str) -> dict[str, tuple[str, ...]]:
    """Map each of their tensor names to our tensors in it, which are joined along axis 0."""
    found: dict[str, tuple[str, ...]] = {}
    for name in tensor_specs(config):
        module, _, role = name.rpartition(".")
        number = module.split(".")[1] if module.startswith("layers.") else ""
        pattern = _MODULES[model_type][module.replace(f"layers.{number}.", "layers.{}.")]
        theirs = f"{pattern.format(number).replace('^', BODIES[model_type])}.{role}"
        found[theirs] = (*found.get(theirs, ()), name)
    return found
