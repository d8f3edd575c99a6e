"""A model's tensors one at a time, without the model: their shapes, their initial values, and resizing them."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

import torch
from torch import Tensor

from workbench.errors import InvalidValue
from workbench.models.config import ModelConfig
from workbench.models.kinds import model_class

_VOCABULARY = ("words.weight", "log_weights.weight", "head.output.bias")
_TABLES = ("words", "positions", "token_types")
_COPY_READY_GAINS = {"query": 1.0, "key": 1.0, "value": 0.3, "out": 0.3}


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    split: int | None = None  # The axis that tensor parallelism cuts.
    vocabulary: bool = False  # Whether axis 0 runs over the padded vocabulary.


@functools.lru_cache(maxsize=32)
def tensor_specs(config: ModelConfig) -> Mapping[str, TensorSpec]:
    """Every stored tensor of the model, in the order of its layers."""
    with torch.device("meta"):
        model = model_class(config)(config)
    specs = {}
    for name, weight in model.weights().items():
        owner, _, role = name.rpartition(".")
        split = getattr(model.get_submodule(owner), "split", None)
        if role == "bias" and split != 0:
            split = None
        specs[name] = TensorSpec(tuple(weight.shape), split, split == 0 and name.endswith(_VOCABULARY))
    return MappingProxyType(specs)


def initial_tensor(config: ModelConfig, name: str, seed: int = 0) -> Tensor:
    """One whole float32 tensor on the CPU. Vocabulary padding is zeros, and does not change the other rows."""
    if config.huggingface is not None:
        raise InvalidValue("A wrapped Hugging Face model has no initial tensors; start it from a checkpoint.")
    spec = tensor_specs(config)[name]
    *_, module, role = name.split(".")
    tensor = torch.zeros(spec.shape, dtype=torch.float32, device="cpu")
    if role == "bias" or module == "log_weights":
        return tensor
    if module.endswith("norm"):
        return tensor.fill_(1.0)
    residual = module in ("out", "down")
    if config.causal and config.cross_attention == "copy_ready":  # Its baseline, as kind="gpt", gets the same start.
        if ".cross_attention." in name and ".encoder." not in name:
            return tensor.fill_diagonal_(_COPY_READY_GAINS[module])
        if residual:
            return tensor
    # Both towers start equal, so that a shared token counts as a match from the first step.
    key = name.partition(".")[2] if config.kind == "biencoder" else name
    digest = hashlib.blake2b(f"{seed} {key}".encode(), digest_size=7).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest, "little"))
    values = tensor[: config.vocab_size] if spec.vocabulary else tensor
    if config.init == "normal":
        values.normal_(0.0, config.init_std / ((2 * config.layers) ** 0.5 if residual else 1), generator=generator)
    elif module in _TABLES:
        values.normal_(0.0, config.hidden**-0.5, generator=generator)
    else:
        values.uniform_(-(spec.shape[1] ** -0.5), spec.shape[1] ** -0.5, generator=generator)
    return tensor


def fit_tensor(name: str, tensor: Tensor, old: ModelConfig, new: ModelConfig) -> Tensor:
    """A tensor of model ``old`` in the shape that it has in ``new``.

    A vocabulary is cut, or extended by repeating its last row. A position table is cut, or extended by repeating its
    trained rows in order. Any other difference is refused.
    """
    spec = tensor_specs(new)[name]
    if tensor.shape == spec.shape:
        return tensor
    positions = name.endswith("embedding.positions.weight") and old.position_offset == new.position_offset
    if tensor.shape[1:] != spec.shape[1:] or not (spec.vocabulary or positions):
        raise InvalidValue(
            f"{name} has shape {tuple(tensor.shape)} in the checkpoint, but the model needs {spec.shape}; "
            "keep the checkpoint's sizes."
        )
    if spec.shape[0] < len(tensor):
        return tensor[: spec.shape[0]]
    rows = torch.arange(spec.shape[0])
    if spec.vocabulary:
        return tensor[rows.clamp(max=len(tensor) - 1)]
    offset = new.position_offset
    return tensor[torch.where(rows < offset, rows, offset + (rows - offset) % (len(tensor) - offset))]
