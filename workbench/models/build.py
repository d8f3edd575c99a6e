"""From a config to a model, or to the shapes and initial values of its tensors without the model."""

import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

import torch
from torch import Tensor

from workbench.errors import InvalidValue
from workbench.models.biencoder import BiEncoder
from workbench.models.config import ModelConfig
from workbench.models.language import LanguageModel
from workbench.models.layers import Embedding, Linear
from workbench.models.retro import Retro
from workbench.models.transformer import Model
from workbench.models.wrapped import WrappedMaskedLM

_CLASSES: dict[str, type[Model]] = {"gpt": LanguageModel, "bert": LanguageModel, "retro": Retro, "biencoder": BiEncoder}
_VOCABULARY = ("words.weight", "log_weights.weight", "head.output.weight", "head.output.bias")
_TABLES = ("words", "positions", "token_types")
_COPY_READY_GAINS = {"query": 1.0, "key": 1.0, "value": 0.3, "out": 0.3}


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    split: int | None = None  # The axis that tensor parallelism cuts.
    vocabulary: bool = False  # Whether axis 0 runs over the padded vocabulary.


def build_model(config: ModelConfig, seed: int = 0) -> Model:
    """Build an untrained model. Under ``torch.device("meta")``, its weights take no memory and have no values.

    Args:
        config: The architecture. It needs a ``vocab_size``, and ``max_positions`` if positions are learned.
        seed: The seed of the initial weights.
    """
    if config.huggingface is not None:  # It has buffers that no checkpoint fills, so it cannot use the meta device.
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return WrappedMaskedLM(config)
    model = _CLASSES[config.kind](config)
    for name, weight in model.weights().items():
        if not weight.is_meta:
            weight.detach().copy_(initial_tensor(config, name, seed))
    return model


@functools.lru_cache(maxsize=32)
def tensor_specs(config: ModelConfig) -> Mapping[str, TensorSpec]:
    """Describe every stored tensor of the model, in the order of its layers. A tied weight appears once."""
    with torch.device("meta"):
        model = _CLASSES[config.kind](config) if config.huggingface is None else WrappedMaskedLM(config)
    specs = {}
    for name, weight in model.weights().items():
        owner, _, role = name.rpartition(".")
        module = model.get_submodule(owner)
        split = module.split if isinstance(module, Linear | Embedding) else None
        if role == "bias" and split != 0:  # A row-parallel layer adds its whole bias after the ranks have summed.
            split = None
        specs[name] = TensorSpec(tuple(weight.shape), split, split == 0 and name.endswith(_VOCABULARY))
    return MappingProxyType(specs)


def initial_tensor(config: ModelConfig, name: str, seed: int = 0) -> Tensor:
    """Return the initial value of one whole tensor, in float32 on the CPU.

    It depends only on the seed and the name, so every parallel layout starts from the same weights. Vocabulary padding
    rows are zero, and do not change the other rows.
    """
    if config.huggingface is not None:
        raise InvalidValue("A wrapped Hugging Face model has no initial tensors; start it from a checkpoint.")
    spec = tensor_specs(config)[name]
    *_, module, role = name.split(".")
    tensor = torch.zeros(spec.shape, dtype=torch.float32, device="cpu")
    if role == "bias" or module in ("log_weights", "cross_gate"):
        return tensor
    if module.endswith("norm"):
        return tensor.fill_(1.0)
    residual = module in ("out", "down")
    # This includes kind="gpt", so that the baseline of a copy-ready Retro starts from the same weights.
    if config.causal and config.cross_attention == "copy_ready":
        if ".cross_attention." in name and ".encoder." not in name:
            return tensor.fill_diagonal_(_COPY_READY_GAINS[module])
        if residual:
            return tensor
    # Both towers start equal, so that a token in both the query and the context matches from the first step.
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


def resize_positions(table: Tensor, config: ModelConfig) -> Tensor:
    """Cut a position embedding table to the length that ``config`` needs, or extend it by repeating its rows."""
    offset = config.position_offset
    rows = torch.arange(offset + (config.max_positions or 0))
    return table[torch.where(rows < offset, rows, offset + (rows - offset) % (len(table) - offset))]
