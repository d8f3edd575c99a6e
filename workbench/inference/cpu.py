"""Scoring on a CPU with less fresh memory, whose page faults are slow. The numbers stay the same."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workbench.models.language import VocabularyProjection
from workbench.models.layers import TanhGELU

_VALUES_AT_ONCE = 1 << 15  # With their temporaries, these stay in the processor's cache.


def _activation_in_place(layer: TanhGELU, x: Tensor) -> Tensor:
    for block in (x := x.contiguous()).view(-1).split(_VALUES_AT_ONCE * torch.get_num_threads()):
        block.copy_(TanhGELU.forward(layer, block))
    return x


def _logits_by_numpy(layer: VocabularyProjection, x: Tensor) -> Tensor:
    """NumPy asks for huge pages, and computes so wide a product in little more than half of torch's time."""
    return torch.from_numpy(x.numpy() @ layer.weight.detach().numpy().T)


@contextmanager
def sparing_memory(model: nn.Module, rows: int) -> Iterator[None]:
    """For one pass of one of our models that selects this many rows, without gradients."""
    weight = next(model.parameters())
    worthwhile = rows > 64 and weight.device.type == "cpu" and weight.dtype == torch.float32
    with ExitStack() as restore:
        for layer in model.modules() if worthwhile else ():
            forward: Any = _activation_in_place if isinstance(layer, TanhGELU) else None
            if isinstance(layer, VocabularyProjection) and layer.bias is None and layer.tokens == layer.out_features:
                forward = _logits_by_numpy
            if forward and "forward" not in vars(layer):
                vars(layer)["forward"] = partial(forward, layer)
                restore.callback(vars(layer).pop, "forward")
        yield
