"""Trying a checkpoint on text."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

import torch

from workbench.checkpoints import OpenedModel, open_model
from workbench.corpus import Tokenizer
from workbench.errors import InvalidValue, check_int
from workbench.inference.networks import evaluating, load_network
from workbench.inference.sampling import Sampler, start_ids

if TYPE_CHECKING:
    import pandas as pd


def _open(model: Any, causal: bool, text: str, tokenizer: Any) -> tuple[OpenedModel, Tokenizer]:
    if not isinstance(text, str):
        raise InvalidValue(f"{text!r} is not text; give a str.")
    opened = open_model(model)
    if (kind := opened.config.kind if opened.config else "gpt") not in (("gpt", "retro") if causal else ("bert",)):
        wanted, other = ("generate text", "fill_mask") if causal else ("fill masks", "generate")
        raise InvalidValue(f"A model of kind {kind!r} cannot {wanted}; try {other}.")
    if kind == "retro":
        raise InvalidValue(
            f"{opened.name} is a Retro, which needs a database to retrieve from; use retro.generate(model, prompt) "
            "on a RetroInspector."
        )
    if tokenizer is None and opened.tokenizer is None:
        raise InvalidValue(f"{opened.name} holds no tokenizer; pass tokenizer=.")
    return opened, Tokenizer.load(opened.tokenizer if tokenizer is None else tokenizer)


def generate(
    checkpoint: Any,
    prompt: str,
    max_tokens: int = 40,
    *,
    temperature: float = 1.0,
    top_k: int | str | None = "auto",
    top_p: float = 1.0,
    seed: int = 0,
    tokenizer: Any = None,
    device: str = "auto",
) -> str:
    """The prompt and a continuation. Text that outgrows the model's positions is continued from its latest half.

    ``checkpoint`` is a run (its last checkpoint), a checkpoint, a hub name or a loaded model, and ``tokenizer`` is for
    one that holds none. ``prompt``, ``max_tokens``, ``temperature``, ``top_k``, ``top_p``, ``seed`` and ``device`` are
    as in ``RetroInspector.generate``.
    """
    sampler = Sampler(max_tokens, temperature, top_k, top_p, seed)
    opened, tokenizer = _open(checkpoint, True, prompt, tokenizer)
    network, given = load_network(opened, tokenizer, device), tokenizer.encode(prompt)
    limit, read, start = network.max_positions, network.predictor(), 0
    # A model that was trained here from the start has never seen a start token, whatever its tokenizer would add.
    lead = [] if opened.generation_settings() is None else start_ids(tokenizer)
    first = (given if given[: len(lead)] == lead else lead + given) or [tokenizer.eod_id or 0]

    def predict(tokens: list[int]) -> torch.Tensor:
        nonlocal start
        if limit and len(tokens) - start > limit and len(tokens) > len(first):  # The prompt itself is never cut.
            start = len(tokens) - max(limit // 2, 1)
        return read(tokens[start:])

    with evaluating(network.module):
        return str(tokenizer.decode(given + sampler.continuation(predict, first, tokenizer, network.end_ids)))


def fill_mask(checkpoint: Any, text: str, k: int = 5, *, tokenizer: Any = None, device: str = "auto") -> pd.DataFrame:
    """The ``k`` likeliest tokens for each mask in ``text``: ``[MASK]``, ``<mask>``, or the tokenizer's own spelling.

    ``checkpoint``, ``tokenizer`` and ``device`` are as in ``generate``.
    """
    import pandas as pd

    k = check_int("k", k)
    opened, tokenizer = _open(checkpoint, False, text, tokenizer)
    model = opened.load(device)
    if tokenizer.mask_id is None:
        raise InvalidValue(f"{tokenizer} has no mask token; pass the model's own as tokenizer=.")
    own = re.escape(tokenizer.backend.id_to_token(tokenizer.mask_id))
    first, *others = re.split(rf" *(?:\[MASK\]|<mask>|{own})", text)  # A word's token includes the space before it.
    if not others:
        raise InvalidValue(f"{text!r} holds no mask; write [MASK] where a token is to be filled in.")
    tokens = [tokenizer.eod_id if tokenizer.bos_id is None else tokenizer.bos_id, *tokenizer.encode(first)]
    for piece in others:
        tokens += [tokenizer.mask_id, *tokenizer.encode(piece)]
    ids = torch.tensor([[token for token in (*tokens, tokenizer.eod_id) if token is not None]])
    ids = ids.to(next(model.parameters()).device)
    with evaluating(model):
        logits = model(ids, select=ids == tokenizer.mask_id).logits[:, : tokenizer.vocab_size]
    best = logits.float().softmax(-1).topk(min(k, logits.shape[-1]))
    rows = [
        (mask, tokenizer.decode([token]), token, probability)
        for mask, (top, probabilities) in enumerate(zip(best.indices.tolist(), best.values.tolist(), strict=True))
        for token, probability in zip(top, probabilities, strict=True)
    ]
    return pd.DataFrame(rows, columns=["mask", "token", "id", "probability"])
