"""Speed and memory optimizations for fp32 training on a CPU. On a GPU, ``torch.compile`` does this job.

A CPU step spends its time on matrix products, and on page faults in new tensors that are as large as the vocabulary.
"""

import ctypes
import platform
import weakref
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from workbench.corpus.samples import IGNORE
from workbench.models.language import Head
from workbench.models.layers import Embedding, Linear
from workbench.models.onednn import product, use_onednn

_M_MMAP_THRESHOLD = -3
_LARGE_WEIGHT = 1 << 16
_BLOCK_ROWS = 2048  # The vocabulary is processed in blocks of this size, whose logits fit in the CPU cache.


def _make_dense(weight: Tensor) -> None:
    if weight.grad is not None and weight.grad.is_sparse:  # No tied head has added a dense gradient.
        weight.grad = weight.grad.to_dense()


def speed_up(model: nn.Module, own_gradients: bool) -> None:
    """Use oneDNN where it is faster. With ``own_gradients``, which FSDP does not allow, also spare fresh memory.

    The gradient of a large linear layer then reuses the last step's memory, and word embeddings get sparse gradients.
    """
    use_onednn(model)
    for module in model.modules():
        large = type(module) is Linear and module.weight.numel() >= _LARGE_WEIGHT and module.weight.requires_grad
        if own_gradients and large and "forward" not in vars(module):
            module.forward = partial(_recycling_linear, module, [])
        if own_gradients and isinstance(module, Embedding) and module.split == 0 and module.weight.requires_grad:
            module.sparse = True
            module.weight.register_post_accumulate_grad_hook(_make_dense)


def return_freed_memory() -> None:
    """Make glibc return large freed blocks. It would keep FSDP's all-gather buffers, so sharding would save nothing."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)


def _recycled(spare: list[np.ndarray], like: Tensor) -> Tensor:
    """An empty tensor from the memory pool ``spare``. Its memory returns to the pool when nothing uses it any more."""
    memory = spare.pop() if spare else np.empty(like.shape, np.float32)
    lent = memory.view()
    weakref.finalize(lent, spare.append, memory)
    return torch.from_numpy(lent)


class _RecyclingLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, spare: Any) -> Tensor:
        context.spare = spare
        context.save_for_backward(x, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (gradient,), wanted = context.saved_tensors, gradients, context.needs_input_grad
        out = None if torch.is_grad_enabled() else _recycled(context.spare, weight)  # With out=, no second derivative.
        of_weight = torch.mm(gradient.T, x, out=out)
        return gradient @ weight if wanted[0] else None, of_weight, gradient.sum(0) if wanted[2] else None, None


def _recycling_linear(layer: Any, spare: list[np.ndarray], x: Tensor) -> Tensor:
    rows = _RecyclingLinear.apply(x.reshape(-1, layer.in_features), layer.weight, layer.bias, spare)
    return rows.view(*x.shape[:-1], layer.out_features)


class _ProjectedLoss(torch.autograd.Function):
    """Fused linear layer and cross-entropy, computed for one block of the vocabulary at a time."""

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, spare: Any
    ) -> Tensor:
        context.spare = spare
        scored, labels = labels != IGNORE, labels.masked_fill(labels == IGNORE, 0)
        block_of, column = labels // _BLOCK_ROWS, (labels % _BLOCK_ROWS)[:, None]
        blocks, peaks, totals, picked = [], [], [], []
        for start in range(0, len(weight), _BLOCK_ROWS):
            rows = slice(start, start + _BLOCK_ROWS)
            logits = product(hidden, weight[rows], None if bias is None else bias[rows])
            picked.append(logits.gather(1, column.clamp(max=logits.shape[1] - 1)))
            peaks.append(logits.amax(1, keepdim=True))
            totals.append(logits.sub_(peaks[-1]).exp_().sum(1, keepdim=True))
            if any(context.needs_input_grad):
                blocks.append(logits)
        peak = torch.stack(peaks).amax(0)
        shares = (torch.stack(peaks) - peak).exp()  # (block, position, 1)
        total = (shares * torch.stack(totals)).sum(0)
        # Each block now holds exp(logits - its peak). Multiplied by shares / total, that is the softmax.
        context.save_for_backward(hidden, weight, labels, scored, shares / total, *blocks)
        return (peak - torch.cat(picked, 1).gather(1, block_of[:, None]) + total.log())[scored].sum()

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels, scored, shares, *blocks = context.saved_tensors
        scale = (gradient * scored)[:, None]
        of_hidden = -scale * weight[labels]
        of_weight = _recycled(context.spare, weight) if context.needs_input_grad[1] else None
        of_bias = weight.new_empty(len(weight)) if context.needs_input_grad[2] else None
        for start, block, share in zip(range(0, len(weight), _BLOCK_ROWS), blocks, shares * scale, strict=True):
            rows = slice(start, start + _BLOCK_ROWS)
            of_hidden.addcmul_(product(block, weight[rows].T), share)
            if of_weight is not None:
                of_weight[rows] = product(block.T, (hidden * share).T)
            if of_bias is not None:
                of_bias[rows] = share[:, 0] @ block
        if of_weight is not None:
            of_weight.index_add_(0, labels, -scale * hidden)
        if of_bias is not None:
            of_bias.index_add_(0, labels, -scale[:, 0])
        return of_hidden, of_weight, of_bias, None, None


class HeadLoss:
    """The summed cross-entropy of ``head(hidden)``, with one copy of the logits where torch would make four."""

    def __init__(self, head: Head) -> None:
        self._head = head
        self._spare: list[np.ndarray] = []

    def __call__(self, hidden: Tensor, labels: Tensor) -> Tensor:
        hidden, output = self._head.transform(hidden).contiguous(), self._head.output
        return _ProjectedLoss.apply(hidden, output.weight, output.bias, labels, self._spare)
