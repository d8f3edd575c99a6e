"""Comparing two checkpoints: tensor by tensor, and by what their models compute."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoints.loading import load_model
from workbench.checkpoints.pieces import Shape, same_bits
from workbench.checkpoints.source import Source, listed, weight_name
from workbench.checkpoints.writer import Writer
from workbench.errors import Damaged
from workbench.models import ModelConfig

_BLOCK_VALUES = 1 << 22


@dataclasses.dataclass(frozen=True)
class Verification:
    """The result of ``convert(verify=True)``."""

    tensors: int  # How many tensors were compared. All are equal, bit for bit.
    logit_difference: float  # The largest difference on a fixed random input. For a bi-encoder, that of the embeddings.

    def __repr__(self) -> str:
        return f"Verification({self.tensors} tensors identical, logits differ by at most {self.logit_difference:.1g})"


def _common_shape(a: Source, b: Source, name: str, tokens: int) -> Shape | None:
    """Return the shape of a tensor without its vocabulary padding, or None if that differs between the sources."""
    first, second = a.shape(name), b.shape(name)
    spec = a.specs.get(weight_name(name))
    if not (spec and spec.vocabulary and first and first[1:] == second[1:]):
        return first if first == second else None
    return (min(tokens, first[0], second[0]), *first[1:])


def compare_tensor(a: Source, b: Source, name: str, tokens: int, dtype: torch.dtype | None = None) -> tuple[str, float]:
    """Return a status and the largest difference. Only a few million values are in memory at a time."""
    if name not in a.pieces or name not in b.pieces:
        return "only here" if name in a.pieces else "only there", math.nan
    if (shape := _common_shape(a, b, name, tokens)) is None:
        return "other shape", math.nan
    boxes: list[tuple[Shape, Shape]] = [((), ())]
    if shape:
        rows = max(_BLOCK_VALUES // max(math.prod(shape[1:]), 1), 1)
        rest = (0,) * (len(shape) - 1)
        boxes = [((row, *rest), (min(rows, shape[0] - row), *shape[1:])) for row in range(0, shape[0], rows)]
    dtype = dtype or torch.promote_types(a.dtype(name), b.dtype(name))
    equal, largest = True, torch.zeros((), dtype=torch.float64)
    for offsets, sizes in boxes:
        left, right = (side.read_into(name, torch.empty(sizes, dtype=dtype), offsets, side.config) for side in (a, b))
        if not same_bits(left, right):
            equal, largest = False, largest.maximum((left.double() - right.double()).abs().max())
    return "equal" if equal else "different", float(largest)


def _outputs(source: Source, config: ModelConfig, tokens: int, dtype: torch.dtype | None, device: str) -> Tensor:
    # The conversion has already refused these faults, or warned about them.
    model = load_model(source.replace(unexpected=(), fresh=(), replicas=()), dtype, device=device).float()
    generator, chunk = torch.Generator().manual_seed(0), config.chunk_length or 2
    length = min(2 * chunk if config.kind == "retro" else 16, config.context_length or 1 << 30)
    ids = torch.randint(tokens, (2, length), generator=generator).to(device)
    extra: dict[str, Any] = {}
    if config.kind == "retro":
        shape = (2, length // chunk, 2, chunk * config.neighbor_chunks)
        extra["neighbor_tokens"] = torch.randint(tokens, shape, generator=generator).to(device)
    with torch.no_grad():
        if config.kind == "biencoder":
            return torch.cat([model.embed_query(ids), model.embed_context(ids)])
        return model(ids, **extra).logits[..., :tokens]


def verify_conversion(writer: Writer, result: Source, device: str) -> Verification:
    """Refuse a result whose tensors or logits differ from the source's. One model is in memory at a time."""
    source = writer.source
    tokens = writer.config.vocab_size or source.config.vocab_rows
    statuses = {name: compare_tensor(source, result, name, tokens, writer.dtype(name))[0] for name in writer.names}
    if wrong := [name for name, status in statuses.items() if status != "equal"]:
        raise Damaged(f"{listed(wrong)} in {result.path} differ from the source; convert again with overwrite=True.")
    before = _outputs(source, writer.config, tokens, writer.target.dtype, device)
    after = _outputs(result, writer.config, tokens, None, device)
    difference = float((before - after).abs().max())
    # A format may need the other form of GELU in BERT's head. The writer has warned about that.
    announced = writer.config.head_activation != source.config.head_activation
    if not difference <= (1e-2 if announced else 1e-5) * max(float(before.abs().max()), 1.0):
        raise Damaged(
            f"The logits of {result.path} differ from the source's by {difference:.3g}; check that the source's "
            "weights are finite, and convert again with overwrite=True."
        )
    return Verification(len(statuses), difference)
