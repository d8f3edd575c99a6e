"""Runs an objective's micro-batches through this rank's part of the model, on any layout."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.distributed.tensor.parallel import loss_parallel

from workbench.launch import devices
from workbench.train.objective import Batch, Objective, Outputs
from workbench.train.parallel import ModelPart
from workbench.train.ranks import Ranks

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class _Stage(nn.Module):
    """The root module for FSDP and the pipeline.

    It gets a micro-batch's number instead of its tensors, so only the tensors between stages need a fixed shape.
    """

    def __init__(self, model: nn.Module, run: Callable[[int, tuple[Tensor, ...]], Any]) -> None:
        super().__init__()
        self.model, self._run = model, run

    def forward(self, *carried: Tensor, number: int) -> Any:
        return self._run(number, carried)


class Engine:
    """Runs forward and backward passes for an objective, and hides the parallel layout from it.

    ``model`` is this rank's pipeline stage, and ``first`` and ``last`` say which stage that is. ``replica`` is the
    rank's index among the data-parallel ``replicas``, which share the global batch. ``step`` counts from 1.
    """

    def __init__(self, objective: Objective, part: ModelPart, ranks: Ranks) -> None:
        self.model: Any = part.model
        self.device = ranks.device
        self.first, self.last = ranks.first, ranks.last
        self.replica, self.replicas = ranks.replica, ranks.layout.dp
        self._objective, self._part, self._ranks = objective, part, ranks
        self._stage: Any = _Stage(part.model, self._run_micro_batch)
        if self.replicas > 1:
            part.split_replicas(self._stage, ranks.fsdp_mesh)
        self._stage.register_forward_pre_hook(self._read_number, with_kwargs=True, prepend=True)
        self._schedules: dict[Any, Any] = {}
        self.step = 0
        self._batches: list[Batch] = []
        self._outputs: dict[int, Outputs] = {}
        self._weight: Tensor | float = 1.0
        self._loss_scale: Tensor | float = 1.0

    def forward_backward(self, batches: list[Batch], weight: Tensor | float = 1.0) -> list[Outputs]:
        """Compute the gradient of ``weight`` times "loss", summed over ``batches`` and replicas. Call it once a step.

        Returns each micro-batch's outputs, detached, on the last stage, and an empty list on the others.
        """
        self._weight = weight * self._loss_scale
        outputs = self._run(batches)
        self._part.join_gradients()
        return outputs

    def forward(self, batches: list[Batch]) -> list[Outputs]:
        """Run ``batches`` without gradients. Within a training step, dropout is the same as in ``forward_backward``."""
        with torch.no_grad():
            outputs = self._run(batches)
        if self.replicas > 1:
            for module in (self._stage, *self._part.blocks):
                module.reshard()
        return outputs

    def token_loss(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """The summed cross-entropy of the model's head on ``hidden`` against ``labels``, of which -100 is ignored.

        Under tensor parallelism no rank holds the logits of the whole vocabulary.
        """
        return self._part.token_loss(hidden.flatten(0, -2), labels.flatten())

    def sum_over_replicas(self, value: Tensor) -> Tensor:
        """The sum of ``value`` over all replicas (all-reduce), without a gradient."""
        total = value.detach().clone()
        if self.replicas > 1:
            dist.all_reduce(total, group=self._ranks.dp_mesh.get_group())
        return total

    def gather_over_replicas(self, rows: Tensor) -> Tensor:
        """The ``rows`` of all replicas, joined in order (all-gather). Gradients flow back to each row's replica."""
        if self.replicas == 1:
            return rows
        return DTensor.from_local(rows, self._ranks.dp_mesh, [Shard(0)]).full_tensor(grad_placements=[Partial()])

    def begin(self, step: int, training: bool, loss_scale: Tensor | float = 1.0) -> None:
        self.step, self._loss_scale = step, loss_scale
        if self._stage.training != training:
            self._stage.train(training)

    def _read_number(self, _: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any]:
        """Turn the micro-batch's number into an int before FSDP moves it to the GPU, where reading it would block."""
        return () if self.first else inputs, {"number": int(keywords["number"])}

    def _run_micro_batch(self, number: int, carried: tuple[Tensor, ...]) -> Any:
        config = self._objective.config
        # Seed dropout from this key, so that a checkpoint needs no RNG state. Tensor-parallel ranks share the seed,
        # because their copies of the residual stream must stay equal.
        key = [config.seed, self.step, self._ranks.stage, self.replica * len(self._batches) + number]
        devices.seed_device(self.device.type, int(np.random.SeedSequence(key).generate_state(1)[0]))
        dtype = _DTYPES.get(config.precision)
        # Autocast's cache is off, because its copies would be stale after FSDP gathers the weights again.
        with torch.autocast(self.device.type, dtype, cache_enabled=False) if dtype else nullcontext():
            result = self._objective.forward(self, self._batches[number], *carried)
        if not isinstance(result, dict):
            return result
        self._outputs[number] = {name: value.detach() for name, value in result.items()}
        if not torch.is_grad_enabled():
            return torch.zeros(1, device=self.device)
        return result["loss"].reshape(1) * self._weight

    def _run(self, batches: list[Batch]) -> list[Outputs]:
        self._batches, self._outputs = batches, {}
        backward, layout = torch.is_grad_enabled(), self._ranks.layout
        with loss_parallel() if layout.tp > 1 else nullcontext():
            if layout.pp > 1:
                numbers = torch.arange(len(batches))
                inputs, target = (numbers,) if self.first else (), numbers if backward and self.last else None
                self._schedule(batches, backward).step(*inputs, number=numbers, target=target)
            else:
                for number in range(len(batches)):
                    if backward and layout.dp > 1 and not layout.sharded:  # All-reduce only once a step.
                        self._stage.set_requires_gradient_sync(number == len(batches) - 1)
                        self._stage.set_reshard_after_backward(number == len(batches) - 1)
                    loss = self._stage(number=number)
                    if backward:
                        loss.backward()
        return [self._outputs[number] for number in sorted(self._outputs)]

    def _schedule(self, batches: list[Batch], backward: bool) -> Any:
        """The pipeline schedule. It fixes its tensor shapes at its first step, so each kind of batch gets its own."""
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

        key = (backward, len(batches), *sorted(batches[0]))
        if key not in self._schedules:
            ranks = self._ranks
            stage = PipelineStage(
                self._stage, ranks.stage, ranks.layout.pp, self.device, group=ranks.mesh.get_group("pp")
            )
            self._schedules[key] = (
                Schedule1F1B(stage, len(batches), loss_fn=lambda loss, _: loss.sum(), scale_grads=False)
                if backward
                else ScheduleGPipe(stage, len(batches), scale_grads=False)
            )
        return self._schedules[key]
