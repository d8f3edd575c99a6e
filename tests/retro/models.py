"""Tiny language models for a Retro folder, and their losses computed directly."""

import torch
import torch.nn.functional as F

import workbench as wb
from workbench.models import build_model


def tiny_model(retro, kind="retro", seed=0, **settings):
    sizes = {"layers": 2, "hidden": 32, "encoder_layers": 1, "vocab_size": retro.tokenizer.vocab_size}
    shared = settings.get("cross_attention") == "shared"
    sizes |= {"encoder_layers": 2} if shared else {}
    model = build_model(wb.ModelConfig(kind=kind, positions="rotary", init="fan_in", **sizes | settings), seed).eval()
    for layer in model.layers.values() if shared else ():
        layer.cross_gate.weight.data.fill_(1)
    return model


def transformers_model(retro, family, positions=512):
    import transformers

    torch.manual_seed(0)
    shared = {"vocab_size": retro.tokenizer.vocab_size, "initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0}
    if family == "gpt2":
        config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, n_positions=positions, **shared)
    else:
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
        config = transformers.LlamaConfig(max_position_embeddings=positions, **sizes, **shared)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@torch.no_grad()
def direct_losses(model, text, neighbor_tokens=None, neighbor_mask=None, real=None):
    ids = torch.as_tensor(text)[None]
    given = {} if real is None else {"attention_mask": torch.tensor(real[None, :-1])}
    if neighbor_tokens is not None:
        given |= {
            "neighbor_tokens": torch.tensor(neighbor_tokens)[None],
            "neighbor_mask": torch.tensor(neighbor_mask)[None],
        }
    return F.cross_entropy(model(ids[:, :-1], **given).logits[0], ids[0, 1:], reduction="none").numpy()


def sample_losses(model, sample, count=0):
    """With the first ``count`` neighbors; 0 is retrieval off."""
    given = [sample[name][:, :count] for name in ("neighbor_tokens", "neighbor_mask") if count]
    return direct_losses(model, sample["text"], *given, real=sample["text_mask"])
