"""Loading a model from a checkpoint of any format, and deciding what a ``model`` argument is."""

import copy
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from workbench import store
from workbench.checkpoints.files import GENERATION, read_settings, tokenizer_folder
from workbench.checkpoints.formats import locate, open_checkpoint
from workbench.checkpoints.history import History
from workbench.checkpoints.huggingface.read import is_foreign_causal_lm, load_causal_lm
from workbench.checkpoints.source import Source, listed, unwrapped
from workbench.errors import InvalidValue, check_choice, check_int
from workbench.launch import resolve_device
from workbench.models import BiEncoder, Model, ModelConfig, build_model
from workbench.models.onednn import use_onednn

_DTYPES = ("float32", "float16", "bfloat16", "float64")
_DTYPE_ALIASES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def parse_dtype(dtype: torch.dtype | str) -> torch.dtype:
    name = check_choice("dtype", str(dtype).removeprefix("torch."), (*_DTYPES, *_DTYPE_ALIASES))
    return getattr(torch, _DTYPE_ALIASES.get(name, name))


def _count_tokens(source: Source, file: Path) -> int:
    ids, args = store.read_vocabulary(file), source.info.megatron
    size = 1 + max(number for token, number in ids.items() if token)  # Blank lines at the end are not tokens.
    if file.suffix.lower() != ".json" and "vocab_extra_ids" in args:
        # Megatron's WordPiece tokenizer appends these tokens since April 2021, when it also gained this argument.
        size += len({"[BOS]", "[EOS]"} - ids.keys()) + check_int("vocab_extra_ids", args["vocab_extra_ids"] or 0, 0)
    return size


def with_vocabulary(source: Source, true_vocab_size: int | None, vocab_file: Path | None = None) -> ModelConfig:
    """Return the source's config with the true vocabulary size, which Megatron does not record, if it is given."""
    config = source.config
    size = None if true_vocab_size is None else check_int("true_vocab_size", true_vocab_size)
    if vocab_file is not None:
        counted = _count_tokens(source, vocab_file)
        if size not in (None, counted):
            raise InvalidValue(f"true_vocab_size={size}, but {vocab_file} gives {counted} tokens; pass only one.")
        size = counted
    if size is None or size == config.vocab_size:
        return config
    # A Hugging Face model may count padding rows in its vocab_size. Every other recorded size is already true.
    if config.vocab_size and (source.format != "huggingface" or config.huggingface):
        raise InvalidValue(
            f"{source.path} records a vocabulary of {config.vocab_size:,} tokens, not {size:,}; leave the size out."
        )
    file = (source.tokenizer or source.path) / "tokenizer.json"
    if file.is_file() and size < (known := max(store.read_vocabulary(file).values()) + 1) <= config.vocab_rows:
        raise InvalidValue(f"A vocabulary of {size:,} would cut off tokens of {file}; give at least {known:,}.")
    return config.replace(vocab_size=size, padded_vocab_size=config.vocab_rows)


def load_model(
    source: store.StrPath | Source,
    dtype: torch.dtype | str | None = None,
    *,
    device: str = "cpu",
    max_positions: int | None = None,
    tower: str | None = None,
    true_vocab_size: int | None = None,
) -> Any:
    """Load the model in a checkpoint, in eval mode. Its logits cover the true vocabulary, if that size is known.

    Args:
        source: A checkpoint of any format, a run (for its last checkpoint) or a hub name.
        dtype: The type of the weights. None means float32, and "auto" keeps the stored type.
        device: "auto" for the accelerator if one works, "cpu", or a kind such as "cuda".
        max_positions: A new length for the position table. A longer table repeats the trained rows.
        tower: "query" or "context" loads only that tower of a bi-encoder.
        true_vocab_size: The number of tokens without padding, which a Megatron checkpoint does not record.
    """
    opened, device = open_checkpoint(source), resolve_device(device)
    config = with_vocabulary(opened, true_vocab_size).padded(1)
    if max_positions is not None:
        if config.huggingface is not None:
            raise InvalidValue("max_positions cannot change a model that transformers runs; leave it out.")
        config = config.replace(max_positions=check_int("max_positions", max_positions))
    dtype = opened.dtype() if dtype == "auto" else parse_dtype(torch.float32 if dtype is None else dtype)
    with torch.device("meta"):
        model = build_model(config)
    if tower is not None:
        if not isinstance(model, BiEncoder):
            raise InvalidValue(f"tower={tower!r} is for bi-encoders, and this is a {config.kind!r}; leave it out.")
        model.keep_tower(check_choice("tower", tower, ("query", "context")))
    opened.check()
    if opened.missing:
        raise InvalidValue(
            f"{opened.path} lacks {listed(opened.missing)}, so its predictions would be random. Train them by giving "
            "it to a Trainer, or use the encoder alone, as an embedder or through wb.as_biencoder."
        )
    if opened.unexpected:
        warnings.warn(f"{listed(opened.unexpected)}: a head for another task, which is left out.", stacklevel=2)
    model.to(dtype).to_empty(device=device).tie()
    opened.load_into(model.weights(), config)
    model.origin, model.history = (opened.path, opened.tokenizer), opened.history
    return model.eval()


@dataclass(frozen=True)
class OpenedModel:
    """What is known of a model before its weights are read."""

    name: str
    config: ModelConfig | None  # None for a causal language model that only transformers runs.
    tokenizer: Path | str | None
    history: History
    weights: Source | Path | nn.Module

    def generation_settings(self) -> dict[str, Any] | None:
        """How transformers would generate with it, if it or an ancestor came from there."""
        if (own := getattr(self.weights, "generation_config", None)) is not None:
            return dict(own.to_dict())
        files = [Path(self.tokenizer, name) for name in (GENERATION, "config.json")] if self.tokenizer else []
        return next((read_settings(file) for file in files if file.is_file()), None)

    def load(self, device: str, vocab_size: int | None = None) -> Any:
        """Return the module. One that is already loaded stays on its device, unless ``device`` names another.

        ``vocab_size`` is for Megatron's checkpoints, which do not record where the padding of their vocabulary starts.
        """
        weights = self.weights
        if isinstance(weights, nn.Module):
            stays = device == "auto" or next(weights.parameters()).device.type == resolve_device(device)
            return weights if stays else copy.deepcopy(weights).to(device)
        if isinstance(weights, Path):
            return load_causal_lm(weights).to(resolve_device(device))
        module = load_model(weights, device=device, true_vocab_size=weights.config.vocab_size or vocab_size)
        if weights.config.causal and next(module.parameters()).device == torch.device("cpu"):
            use_onednn(module)
        return module


def open_model(model: Any) -> OpenedModel:
    """Open a run's last checkpoint, a checkpoint, a hub name or a loaded model. No weights are read yet."""
    model = unwrapped(model)
    if isinstance(model, Model):
        path, tokenizer = model.origin
        name = f"The model {path or model.config}"
        return OpenedModel(name, model.config, tokenizer, model.history or History(), model)
    if isinstance(model, nn.Module):
        from transformers import GenerationMixin

        theirs: Any = model
        if not isinstance(model, GenerationMixin) or theirs.config.is_encoder_decoder:
            raise InvalidValue(
                f"model is a {type(model).__name__}; give one from wb.load_model or from AutoModelForCausalLM."
            )
        history = History.read(Path(theirs.name_or_path)) if theirs.name_or_path else None
        name = f"The model {theirs.name_or_path or type(model).__name__}"
        return OpenedModel(name, None, theirs.name_or_path or None, history or History(), model)
    if not isinstance(model, str | os.PathLike | Source):
        raise InvalidValue(f"model={model!r:.80} is not valid; give a run, a checkpoint, a hub name or a loaded model.")
    if not isinstance(model, Source) and is_foreign_causal_lm(folder := locate(model)):
        history = History.read(folder) or History()
        return OpenedModel(f"The model {model}", None, tokenizer_folder(folder), history, folder)
    source = open_checkpoint(model)
    name = f"The model {model if isinstance(model, str) else source.path}"
    return OpenedModel(name, source.config, source.tokenizer, source.history, source)
