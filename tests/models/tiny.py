"""Tiny models in which every weight matters: initial biases, norms and zeroed outputs would hide faults."""

import torch

from workbench.models import ModelConfig, build_model

LLAMA = {
    **{"positions": "rotary", "rope_theta": 500_000, "kv_heads": 2, "norm_type": "rms", "activation": "swiglu"},
    **{"bias": False, "tie_embeddings": False},
}


def tiny_config(**settings):
    return ModelConfig(**{"layers": 2, "hidden": 16, "heads": 4, "vocab_size": 37, "max_positions": 24, **settings})


def scramble(model, seed=0):
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.2 * torch.randn(weight.shape, generator=generator))
    return model.eval()


def tiny_model(**settings):
    return scramble(build_model(tiny_config(**settings))).requires_grad_(False)


def tokens(*shape, seed=0, below=37):
    return torch.randint(2, below, shape, generator=torch.Generator().manual_seed(seed))
