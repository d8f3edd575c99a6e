"""Estimates of a run's disk space, FLOPs and memory, computed from the tensors' shapes alone."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from workbench.models import ModelConfig, build_model, stage_layers, tensor_specs
from workbench.train.layout import Layout, micro_batch_size
from workbench.train.objective import Objective
from workbench.train.parallel import cut_stage, padded_model


def checkpoint_bytes(objective: Objective) -> int:
    """Each value takes 4 bytes, and a trained one 8 more for Adam's two moments."""
    specs = tensor_specs(objective.model)
    return sum(math.prod(spec.shape) * (4 if objective.is_frozen(name) else 12) for name, spec in specs.items())


def _neighbor_tokens_per_token(model: ModelConfig) -> int:
    return model.num_neighbors * model.neighbor_chunks if model.kind == "retro" else 0


def _feed_forward_matrices(model: ModelConfig) -> int:
    return 3 if model.activation == "swiglu" else 2


def flops_per_token(objective: Objective) -> float | None:
    """FLOPs of the forward and backward pass, without recomputation. None for models that the formula does not fit."""
    model = objective.model
    if model.kind == "biencoder" or model.huggingface is not None or objective.config.freeze_base:
        return None
    width = model.heads * model.head_width
    projection = model.hidden * width

    def layer(length: int) -> int:
        attention = 2 * projection + 2 * model.hidden * model.key_value_heads * model.head_width + 2 * length * width
        return attention + _feed_forward_matrices(model) * model.hidden * model.ffn_width

    work = model.layers * layer(objective.seq_length) + objective.scored_share * model.hidden * model.vocab_rows
    read, size = _neighbor_tokens_per_token(model), model.chunk_length or 0
    if model.shares_attention:
        work += read * (model.cross_layers[-1] - 1) * layer(model.neighbor_chunks * size)
        work += len(model.cross_layers) * 2 * read * size * width
    elif read:
        crossing = 2 * (1 + read) * projection + 2 * read * size * width  # One cross-attention layer.
        work += read * model.encoder_layers * layer(model.neighbor_chunks * size)
        work += (len(model.cross_layers) + 1) * crossing  # The encoder has one too.
    return 6 * work


def _activation_bytes(objective: Objective, layout: Layout, stage: int) -> float:
    """The activations that a stage keeps for the backward pass, for all its micro-batches in flight."""
    model, config = objective.model, objective.config
    size = 4 if config.precision == "fp32" else 2
    heads = (model.heads + model.key_value_heads) * model.head_width  # Queries and keys, or results and values.
    # SwiGLU keeps the gate before and after its activation, the other factor, and their product.
    units = (4 if model.activation == "swiglu" else 2) * model.ffn_width
    split = (size * (2 * heads + units) + 4 * heads * model.qk_norm) / layout.tp
    layer = (2 * 4 + 2 * size) * model.hidden + split
    held, micro = stage_layers(model.layers, layout.pp, stage), micro_batch_size(config, layout)
    layers, read = float(len(held)), _neighbor_tokens_per_token(model)
    # Count Retro's parts in layers. Cross-attention keeps about half a layer, plus its neighbors' keys and values.
    crossing = [number for number in model.cross_layers if number - 1 in held]
    layers += len(crossing) * (0.5 + read * 2 * size * model.heads * model.head_width / layout.tp / layer)
    if model.shares_attention:  # The neighbors pass every layer, and are kept there if that is trained.
        layers += 0 if config.freeze_base else read * len(held)
    elif crossing and crossing[0] == model.cross_layers[0]:
        layers += read * (model.encoder_layers + 0.5)
    in_flight = min(layout.pp - stage, config.global_batch_size // layout.dp // micro)
    per_token = (
        in_flight * layers * 4 * model.hidden + layer if config.activation_checkpointing else in_flight * layers * layer
    )
    if stage == layout.pp - 1 and objective.per_token:
        per_token += 3 * 4 * objective.scored_share * model.vocab_rows / layout.tp
    return per_token * micro * objective.seq_length


def memory_plan(objective: Objective, layout: Layout, device: str, node_count: int) -> list[dict[str, Any]]:
    """The rows of ``Trainer.memory``, one for each rank."""
    config = padded_model(objective.model, layout, device)
    specs = tensor_specs(config)

    def values(names: Iterable[str]) -> int:
        held = sum(math.prod(specs[name].shape) // (1 if specs[name].split is None else layout.tp) for name in names)
        return held // layout.dp if layout.sharded else held

    stages: list[dict[str, Any]] = []
    for stage in range(layout.pp):
        names = list(specs)
        if layout.pp > 1:
            with torch.device("meta"):
                model = build_model(config)
            cut_stage(model, layout.pp, stage)
            names = list(model.weights())
        layers = stage_layers(config.layers, layout.pp, stage)
        holds = [f"layer {layers[0]}" if len(layers) == 1 else f"layers {layers[0]}-{layers[-1]}"]
        held, trained = values(names), values(name for name in names if not objective.is_frozen(name))
        gathered = layout.dp > 1 and (layout.pp > 1 or not layout.sharded)  # FSDP then keeps a working copy.
        sizes = {
            "weights_gb": 4 * held * (1 + gathered * (layout.dp if layout.sharded else 1)),
            "gradients_gb": 4 * trained,
            "moments_gb": 8 * trained,
            "activations_gb": _activation_bytes(objective, layout, stage),
        }
        sizes["total_gb"] = sum(sizes.values())
        described = ", ".join(["embedding"] * (stage == 0) + holds + ["head"] * (stage == layout.pp - 1))
        stages.append({"holds": described, "parameters": held} | {name: size / 1e9 for name, size in sizes.items()})
    rows = []
    for rank in range(layout.ranks):
        stage, replica, shard = layout.place(rank)
        node = rank * node_count // layout.ranks
        rows.append({"node": node, "stage": stage, "replica": replica, "shard": shard, **stages[stage]})
    return rows
