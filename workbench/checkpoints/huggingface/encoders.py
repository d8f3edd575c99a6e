"""DistilBERT's and MPNet's encoders as our own transformer. As masked LMs, they are run by transformers."""

import json
import re
from collections.abc import Callable
from functools import partial

from workbench.checkpoints.huggingface.settings import ACTIVATIONS
from workbench.models import ModelConfig
from workbench.models.positions import DISTANCE_BUCKETS

_EMBEDDINGS = {
    "embedding.words": "embeddings.word_embeddings",
    "embedding.positions": "embeddings.position_embeddings",
    "embedding.norm": "embeddings.LayerNorm",
    "distances": "encoder.relative_attention_bias",
}
_STACKS = {"distilbert": "transformer", "mpnet": "encoder"}
# Our module in a layer: DistilBERT's, and MPNet's.
_LAYER_MODULES = {
    "attention.query": ("attention.q_lin", "attention.attn.q"),
    "attention.key": ("attention.k_lin", "attention.attn.k"),
    "attention.value": ("attention.v_lin", "attention.attn.v"),
    "attention.out": ("attention.out_lin", "attention.attn.o"),
    "attention_norm": ("sa_layer_norm", "attention.LayerNorm"),
    "mlp.up": ("ffn.lin1", "intermediate.dense"),
    "mlp.down": ("ffn.lin2", "output.dense"),
    "mlp_norm": ("output_layer_norm", "output.LayerNorm"),
}


def _their_name(model_type: str, name: str) -> str:
    module, _, role = name.rpartition(".")
    if layer := re.fullmatch(r"layers\.(\d+)\.(.+)", module):
        module = f"{_STACKS[model_type]}.layer.{layer[1]}.{_LAYER_MODULES[layer[2]][model_type == 'mpnet']}"
    return f"model.{model_type}.{_EMBEDDINGS.get(module, module)}.{role}"


def own_encoder(wrapped: ModelConfig) -> tuple[ModelConfig, Callable[[str], str]] | None:
    """Return a wrapped model's encoder as a bi-encoder, and the stored name for each of a tower's weights."""
    from transformers import AutoConfig

    theirs = AutoConfig.for_model(**json.loads(wrapped.huggingface or ""))
    if theirs.model_type == "distilbert":
        activation, dropouts = theirs.activation, (theirs.dropout, theirs.attention_dropout)
        own = {"ffn_hidden": theirs.hidden_dim, "norm_eps": 1e-12}
    elif theirs.model_type == "mpnet" and theirs.relative_attention_num_buckets == DISTANCE_BUCKETS:
        activation, dropouts = theirs.hidden_act, (theirs.hidden_dropout_prob, theirs.attention_probs_dropout_prob)
        own = {"ffn_hidden": theirs.intermediate_size, "norm_eps": theirs.layer_norm_eps}
        own |= {"position_offset": 2, "relative_positions": True}
    else:
        return None
    if activation not in ACTIVATIONS:
        return None
    own |= {"activation": ACTIVATIONS[activation], "dropout": dropouts[0], "attention_dropout": dropouts[1]}
    config = wrapped.replace(kind="biencoder", huggingface=None, norm="post", init_std=theirs.initializer_range, **own)
    return config, partial(_their_name, theirs.model_type)
