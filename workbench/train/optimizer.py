"""Fused AdamW with gradient clipping and loss scaling, on each rank's shards. A step never waits for the GPU."""

import math

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from workbench.checkpoints import moment_name
from workbench.train.objective import Objective
from workbench.train.parallel import ModelPart
from workbench.train.ranks import Ranks, local

_State = tuple[list[Tensor], list[Tensor], list[Tensor], list[Tensor]]  # Weights, gradients and the two moments.
_FIRST_LOSS_SCALE = 2.0**16
_STEPS_BEFORE_DOUBLING = 1000


class Optimizer:
    def __init__(self, part: ModelPart, objective: Objective, ranks: Ranks) -> None:
        config = objective.config
        self._config, self._ranks = config, ranks
        # Not every device has a fused kernel that can unscale gradients and skip a step.
        self._update = self._fused_adamw if ranks.device.type in ("cpu", "cuda") else self._plain_adamw
        self._parameters = {name: value for name, value in part.weights().items() if value.requires_grad}
        self._groups: dict[tuple[bool, float], list[str]] = {}  # By whether they decay, and by their rate's factor.
        for name, value in self._parameters.items():
            self._groups.setdefault((value.ndim > 1, objective.lr_factor(name)), []).append(name)
        self.moments = {  # Under their names in a checkpoint.
            moment_name(kind, name): torch.zeros_like(value)
            for kind in ("exp_avg", "exp_avg_sq")
            for name, value in self._parameters.items()
        }
        self._updates = torch.zeros((), device=ranks.device)
        self._good_steps = torch.zeros((), device=ranks.device)
        self.loss_scale = torch.tensor(_FIRST_LOSS_SCALE if config.precision == "fp16" else 1.0, device=ranks.device)
        self._counted = set(filter(self._is_first_copy, self._parameters.keys() - part.tied_copies))

    def _is_first_copy(self, name: str) -> bool:
        """Of the ranks that hold the same values of a weight, only the first adds them to the gradient norm."""
        value, ranks = self._parameters[name], self._ranks
        axes = (value.device_mesh.mesh_dim_names or ()) if isinstance(value, DTensor) else ()
        split = "tp" in axes and not value.placements[axes.index("tp")].is_replicate()
        return (ranks.shard == 0 or split) and (ranks.replica == 0 or ranks.layout.sharded)

    def counters(self) -> dict[str, float]:
        counters = {"updates": self._updates.item()}
        if self._config.precision == "fp16":
            counters |= {"loss_scale": self.loss_scale.item(), "good_steps": self._good_steps.item()}
        return counters

    def restore_counters(self, counters: dict[str, float]) -> None:
        self._updates.fill_(counters["updates"])
        if self._config.precision == "fp16" and "loss_scale" in counters:
            self.loss_scale.fill_(counters["loss_scale"])
            self._good_steps.fill_(counters.get("good_steps", 0))

    @torch.no_grad()
    def step(self, lr: float) -> Tensor:
        """Update the weights, unless the gradient is not finite. Returns its norm before clipping."""
        config, device = self._config, self._ranks.device
        gradients = {name: local(value.grad) for name, value in self._parameters.items() if value.grad is not None}
        counted = [gradient for name, gradient in gradients.items() if name in self._counted and gradient.numel()]
        norm = self._ranks.sum(_squared_norm(counted, device)).sqrt() / self.loss_scale
        skipped = (~norm.isfinite()).float()
        # The fused kernel divides the gradients by this, so unscaling and clipping need no passes of their own.
        divisor = self.loss_scale * ((norm + 1e-6) / (config.grad_clip or math.inf)).clamp(min=1)
        for (decayed, factor), group in self._groups.items():
            names = [name for name in group if name in gradients and gradients[name].numel()]
            if not names:
                continue
            weights, means, squares = (
                [local(tensors[name if kind is None else moment_name(kind, name)]) for name in names]
                for tensors, kind in ((self._parameters, None), (self.moments, "exp_avg"), (self.moments, "exp_avg_sq"))
            )
            state = weights, [gradients[name].contiguous() for name in names], means, squares
            self._update(state, lr * factor, config.weight_decay if decayed else 0.0, divisor, skipped)
        for value in self._parameters.values():
            value.grad = None
        self._updates += 1 - skipped
        if config.precision == "fp16":  # Halve the loss scale after an overflow, and double it after many good steps.
            good = (self._good_steps + 1) * (1 - skipped)
            self.loss_scale = self.loss_scale * (1 - skipped / 2) * (1 + (good == _STEPS_BEFORE_DOUBLING))
            self._good_steps = good % _STEPS_BEFORE_DOUBLING
        return norm

    def _fused_adamw(self, state: _State, lr: float, decay: float, divisor: Tensor, skipped: Tensor) -> None:
        config = self._config
        adamw(
            *state,
            [],
            list(self._updates.repeat(len(state[0]))),
            fused=True,
            grad_scale=divisor,
            found_inf=skipped,
            amsgrad=False,
            maximize=False,
            beta1=config.adam_beta1,
            beta2=config.adam_beta2,
            eps=config.adam_epsilon,
            lr=lr,
            weight_decay=decay,
        )

    def _plain_adamw(self, state: _State, lr: float, decay: float, divisor: Tensor, skipped: Tensor) -> None:
        """The same update in plain operations. The rate is a tensor, because a number would be compiled in."""
        config, count, keep = self._config, self._updates + 1, skipped > 0
        rate, betas = torch.tensor([lr]).to(divisor.device), (config.adam_beta1, config.adam_beta2)
        first, second = (1 - torch.full_like(count, beta).pow(count) for beta in betas)
        for weight, gradient, mean, square in zip(*state, strict=True):
            gradient = gradient / divisor
            new_mean = betas[0] * mean + (1 - betas[0]) * gradient
            new_square = betas[1] * square + (1 - betas[1]) * gradient * gradient
            change = new_mean / first / ((new_square / second).sqrt() + config.adam_epsilon) + decay * weight
            for old, new in ((weight, weight - rate * change), (mean, new_mean), (square, new_square)):
                old.copy_(torch.where(keep, old, new))


def _squared_norm(tensors: list[Tensor], device: torch.device) -> Tensor:
    if not tensors:
        return torch.zeros((), device=device)
    if device.type != "cpu":
        return torch.nn.utils.get_total_norm(tensors).square()
    # On a CPU, torch's norm sums sequentially in fp32. Its rounding error reaches 1% on a large embedding.
    blocks = [block for tensor in tensors for block in tensor.reshape(-1).split(1 << 16)]
    return torch.stack([block.dot(block) for block in blocks]).sum()
