"""From a configuration to a model."""

from __future__ import annotations

import torch

from workbench.models.config import ModelConfig
from workbench.models.kinds import model_class
from workbench.models.tensors import initial_tensor
from workbench.models.transformer import Model


def build_model(config: ModelConfig, seed: int = 0) -> Model:
    """A model with its initial weights, or under ``torch.device("meta")`` with none."""
    if config.huggingface is not None:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return model_class(config)(config)
    model = model_class(config)(config)
    for name, weight in model.weights().items():
        if not weight.is_meta:
            weight.detach().copy_(initial_tensor(config, name, seed))
    return model
