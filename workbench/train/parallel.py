"""Parallelizing a plain model: first pipeline stages, then tensor parallelism, then FSDP."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

from workbench.models import ModelConfig, build_model, stage_layers
from workbench.train import cpu
from workbench.train.layout import Layout
from workbench.train.objective import Objective
from workbench.train.ranks import Ranks, local

_WORDS = "embedding.words.weight"
_HEAD_NORM = re.compile(r"\.(query|key)_norm\.")  # Every tensor-parallel rank applies these to its own heads only.


def padded_model(model: ModelConfig, layout: Layout, device_type: str) -> ModelConfig:
    """Pad the vocabulary to split evenly over ``tp``; on an accelerator into multiples of 64, for its kernels."""
    return model.padded(layout.tp * (1 if device_type == "cpu" else 64))


def cut_stage(model: Any, stages: int, stage: int) -> None:
    if stages > 1:
        model.keep_stage(stage_layers(model.config.layers, stages, stage), first=stage == 0, last=stage == stages - 1)


class ModelPart:
    """This rank's part of the model. It stays on the meta device until ``allocate``."""

    def __init__(self, objective: Objective, ranks: Ranks) -> None:
        self._ranks, config, layout = ranks, objective.config, ranks.layout
        self.config = padded_model(objective.model, layout, ranks.device.type)
        with torch.device("meta"):
            self.model: Any = build_model(self.config)
        cut_stage(self.model, layout.pp, ranks.stage)
        self.blocks = _blocks(self.model)
        if layout.tp > 1:
            self._split_tensors()
        for name, weight in self.weights().items():
            if isinstance(weight, nn.Parameter):
                weight.requires_grad_(not objective.is_frozen(name))
        self._tied_across_stages = layout.pp > 1 and self.config.tie_embeddings
        # The last stage has a copy of the tied word embeddings. It is not saved, nor counted in the gradient norm.
        self.tied_copies = {_WORDS} if self._tied_across_stages and ranks.last else set()
        self.token_loss: Callable[[Tensor, Tensor], Tensor] = self._token_loss
        self._plain_cpu = (ranks.device.type, config.precision, layout.tp, config.compile) == ("cpu", "fp32", 1, False)
        for block in self.blocks:  # Wrapping only forward keeps the weights' names, and FSDP's hooks stay outside.
            if config.activation_checkpointing:
                block.forward = partial(checkpoint, block.forward, use_reentrant=False)
            if config.compile:
                block.forward = torch.compile(block.forward)
        if config.compile and layout.tp == 1:
            self.token_loss = torch.compile(self._token_loss)

    def weights(self) -> dict[str, Any]:
        return self.model.weights()

    def _split_tensors(self) -> None:
        """Apply tensor parallelism. Each layer declares the axis on which its weight is sharded as ``split``."""
        plan: dict[str, Any] = {}
        for name, module in self.model.named_modules():
            if (split := getattr(module, "split", None)) is None:
                continue
            if isinstance(module, nn.Embedding):
                plan[name] = RowwiseParallel(input_layouts=Replicate()) if split == 0 else ColwiseParallel()
            elif name == "head.output":
                plan[name] = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
            else:
                plan[name] = ColwiseParallel() if split == 0 else RowwiseParallel()
        parallelize_module(self.model, self._ranks.mesh["tp"], plan, src_data_rank=None)
        self.model.tie()

    def split_replicas(self, root: nn.Module, mesh: Any) -> None:
        """Apply FSDP. Gradients are summed, not averaged, because the objective divides by the global count."""
        from torch.distributed.fsdp import fully_shard

        # In a pipeline, gathering the weights again for each micro-batch would cost more than it saves.
        reshard = self._ranks.layout.sharded and self._ranks.layout.pp == 1
        for module in (*self.blocks, root):
            sharded = fully_shard(module, mesh=mesh, reshard_after_forward=reshard and module is not root)
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)

    def allocate(self) -> None:
        self.model.to_empty(device=self._ranks.device)
        self.model.tie()
        layout, head = self._ranks.layout, getattr(self.model, "head", None)
        if self._plain_cpu:
            cpu.speed_up(self.model, own_gradients=layout.dp == 1)
            if head is not None and self.config.vocab_rows == self.config.vocab_size:
                self.token_loss = cpu.HeadLoss(head)
        if self._ranks.device.type == "cpu" and layout.sharded and layout.dp > 1:
            cpu.return_freed_memory()

    def _token_loss(self, hidden: Tensor, labels: Tensor) -> Tensor:
        loss = F.cross_entropy(self.model.head(hidden).float(), labels, reduction="sum")
        return loss.to_local() if isinstance(loss, DTensor) else loss

    def join_gradients(self) -> None:
        """Reduce each gradient to its weight's DTensor placement, and sum those of the weights that ranks share."""
        weights, ranks = self.weights(), self._ranks
        for name, weight in weights.items():
            if ranks.layout.tp > 1 and weight.grad is not None and _HEAD_NORM.search(name):
                dist.all_reduce(local(weight.grad), group=ranks.mesh.get_group("tp"))
            if isinstance(weight.grad, DTensor) and weight.grad.placements != weight.placements:
                weight.grad = weight.grad.redistribute(placements=weight.placements)
        if self._tied_across_stages and _WORDS in weights and (gradient := weights[_WORDS].grad) is not None:
            dist.all_reduce(local(gradient), group=ranks.ends_group)


def assign(target: Tensor, whole: Tensor) -> None:
    """Copy this rank's part of a whole tensor into ``target``, without communication."""
    if isinstance(target, DTensor):
        whole = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None).to_local()
    local(target).copy_(whole)


def _blocks(module: nn.Module) -> list[Any]:
    """The transformer layers. They are those members of the outermost module lists that have submodules."""
    if isinstance(module, nn.ModuleDict | nn.ModuleList):
        return [member for member in module.children() if next(member.children(), None) is not None]
    return [block for child in module.children() for block in _blocks(child)]
