"""Starting a model of one kind from the weights of another."""

import dataclasses
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch

from workbench import store
from workbench.checkpoints.formats import open_checkpoint
from workbench.checkpoints.huggingface.encoders import own_encoder
from workbench.checkpoints.source import CheckpointInfo, Source
from workbench.errors import InvalidValue, check_int
from workbench.models import ModelConfig

_ALWAYS_FREE = ("dropout", "attention_dropout", "init", "init_std")
_ENCODER = ("retro_layers", "encoder_layers", "encoder_norm")
_RETRO = ("chunk_length", "num_neighbors", "neighbor_chunks", *_ENCODER, "cross_attention")
_BIENCODER = ("tower", "shared_towers", "pooling", "projection", "normalize")


def _name_without_tower(stored_as: Callable[[str], str], name: str) -> str:
    """Return the name that a bi-encoder's weight has in a BERT."""
    name = name.partition(".")[2]
    return stored_as("embedding.words.weight" if name == "words.weight" else name)


def _adapt(
    base: Source,
    config: ModelConfig,
    free: Collection[str],
    settings: dict[str, Any],
    seed: int,
    old_name: Callable[[str], str] = str,
) -> Source:
    """Return ``base`` as a model of ``config``. Of the user's ``settings``, only those in ``free`` may change it."""
    changed = config.replace(**settings)
    for name in settings:
        if name not in (*free, *_ALWAYS_FREE) and getattr(changed, name) != getattr(config, name):
            raise InvalidValue(
                f"{name}={settings[name]!r} would not fit the weights in {base.path}; choose from {', '.join(free)}."
            )
    info = CheckpointInfo(changed, megatron=base.info.megatron)
    source = base.as_model(info, check_int("seed", seed, 0), old_name)
    # With a zero output projection, as with zero gates, the neighbors change nothing until training.
    for layer in () if changed.shares_attention else changed.cross_layers:
        pieces = source.pieces[f"layers.{layer - 1}.cross_attention.out.weight"]
        pieces[0] = dataclasses.replace(pieces[0], read=partial(torch.zeros, pieces[0].sizes, dtype=pieces[0].dtype))
    return source.replace(reopen=partial(_adapt, base, changed, free, {}, seed, old_name))


def retrofit(source: store.StrPath | Source, *, seed: int = 0, **settings: Any) -> Source:
    """Add retrieval to a trained GPT. The new Retro starts out with the same outputs as the GPT.

    By default it has the form ``cross_attention="shared"``, which learns to read within a few dozen steps, and no
    dropout. A call that names ``retro_layers``, ``encoder_layers`` or ``encoder_norm``, and no form, gets "paper".
    Pass the result to ``Trainer``, ``load_model`` or ``convert``. Its ``fresh`` lists the new, untrained weights.

    Args:
        source: The GPT: a checkpoint of any format, a run or a hub name.
        seed: The seed of the new weights.
        settings: ``ModelConfig``'s settings for Retro, dropout and initialization, such as ``num_neighbors=4``.
    """
    base = open_checkpoint(source)
    if base.config.kind != "gpt":
        raise InvalidValue(f"{base.path} holds a {base.config.kind!r} model; only a 'gpt' can be retrofitted.")
    config = base.config.replace(kind="retro", init="fan_in")
    is_chosen = not settings.keys().isdisjoint((*_ENCODER, "cross_attention"))
    with_encoder = partial(_adapt, base, config, _RETRO, settings, seed)
    if is_chosen and settings.get("cross_attention") != "shared":
        return with_encoder()
    unset = {name: getattr(ModelConfig, name) for name in _ENCODER}  # A Retro's baseline carries its Retro's settings.
    shared = config.replace(cross_attention="shared", dropout=0, attention_dropout=None, **unset)
    return _adapt(base, shared, _RETRO, settings, seed).replace(with_encoder=None if is_chosen else with_encoder)


def as_biencoder(source: store.StrPath | Source, *, seed: int = 0, **settings: Any) -> Source:
    """Make a bi-encoder whose towers both start from a trained encoder or masked LM.

    Pass the result to ``Trainer``, ``load_model`` or ``convert``. Its ``fresh`` lists the new, untrained weights.

    Args:
        source: The encoder: a checkpoint of any format, a run or a hub name.
        seed: The seed of the new weights.
        settings: ``ModelConfig``'s settings for bi-encoders, dropout and initialization, such as ``pooling="mean"``.
    """
    base = open_checkpoint(source)
    encoder = own_encoder(base.config) if base.config.huggingface else None
    if base.config.kind != "bert" or (base.config.huggingface and not encoder):
        what = "an architecture that only transformers runs" if base.config.huggingface else repr(base.config.kind)
        raise InvalidValue(
            f"{base.path} holds {what}; start a bi-encoder from BERT, RoBERTa, MiniLM, DistilBERT, MPNet or one of "
            "your masked-LM runs."
        )
    config, stored_as = encoder or (base.config.replace(kind="biencoder", binary_head=False, head_activation=None), str)
    old_name = partial(_name_without_tower, stored_as)
    return _adapt(base, config, _BIENCODER, {"normalize": None, **settings}, seed, old_name)
