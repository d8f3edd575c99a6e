"""Reading Hugging Face models: the known families into our transformer, and any other masked LM as it is."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoints.files import map_safetensors, read_settings, reading
from workbench.checkpoints.huggingface import llama, names
from workbench.checkpoints.huggingface.settings import check_supported, obstacle, read_config
from workbench.checkpoints.pickles import load_torch_file
from workbench.checkpoints.pieces import Piece, same_bits
from workbench.checkpoints.source import CheckpointInfo, Source, check_depth, check_shape, fresh_piece, listed
from workbench.errors import Damaged, InvalidValue, NotFound, check_int
from workbench.models import ModelConfig, tensor_specs
from workbench.models.wrapped import WrappedMaskedLM

COUNTERS = "workbench_counters"  # The key in config.json that holds the step and the sample counts.

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# These tensors may be left out: buffers, and a pooler that no head reads.
_UNUSED = re.compile(r"(^|\.)(attn\.(masked_)?bias|inv_freq|position_ids|token_type_ids|pooler\.dense\.(weight|bias))$")
# Their copies of tied weights, and the weight of ours that each must equal.
_TIED = {
    "lm_head.weight": "embedding.words.weight",
    "lm_head.decoder.weight": "embedding.words.weight",
    "cls.predictions.decoder.weight": "embedding.words.weight",
    "lm_head.decoder.bias": "head.output.bias",
    "cls.predictions.decoder.bias": "head.output.bias",
}


def _weight_files(folder: Path) -> list[Path]:
    for name in _WEIGHTS:
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            with reading(index):
                return [folder / Path(file).name for file in sorted(set(read_settings(index)["weight_map"].values()))]
    raise NotFound(f"{folder} has a config.json, but neither {' nor '.join(_WEIGHTS)}; add the weights.")


def _read_weights(file: Path) -> dict[str, Tensor]:
    if file.suffix == ".safetensors":
        return map_safetensors(file)[0]
    with reading(file):
        return {str(name): tensor.detach() for name, tensor in load_torch_file(file).items()}


def _info(config: ModelConfig, settings: dict[str, Any]) -> CheckpointInfo:
    counters = {name: check_int(name, count, 0) for name, count in settings.get(COUNTERS, {}).items()}
    return CheckpointInfo(config, counters.pop("step", 0), counters=counters)


def _source(folder: Path, info: CheckpointInfo, **found: Any) -> Source:
    return Source(format="huggingface", path=folder, info=info, reopen=partial(read_huggingface, folder), **found)


def _obstacle(folder: Path, settings: dict[str, Any]) -> str | None:
    with reading(folder / "config.json"):
        return obstacle(settings)


def _read_family(folder: Path, settings: dict[str, Any]) -> Source:
    """Read a model that our own transformer runs."""
    model_type = settings["model_type"]
    body, stored, file_of = names.BODIES[model_type], {}, {}
    for file in _weight_files(folder):
        for key, tensor in _read_weights(file).items():
            key = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", key))
            key = key if key.startswith((f"{body}.", "cls.", "lm_head.")) else f"{body}.{key}"
            stored[key], file_of[key] = tensor, file
    binary_head = "cls.seq_relationship.weight" in stored and f"{body}.pooler.dense.weight" in stored
    types = f"{body}.embeddings.token_type_embeddings.weight"
    with reading(folder / "config.json"):
        if settings.get("type_vocab_size") == 1 and types in stored and not stored[types].any():
            settings["type_vocab_size"] = 0  # We write a model without token types as one row of zeros.
            del stored[types]
        info = _info(read_config(settings, binary_head), settings)
        check_depth(folder, info.config, len(stored))
        specs, entries = tensor_specs(info.config), names.stored_tensors(info.config, model_type)
    tensors: dict[str, Tensor] = {}
    files: dict[Path, dict[str, int]] = {}
    for key, ours in entries.items():
        if key in stored:
            rows, *rest = specs[ours[0]].shape
            shape, tensor, transposed = (rows * len(ours), *rest), stored.pop(key), names.is_transposed(key)
            check_shape(file_of[key], key, tuple(tensor.shape), shape[::-1] if transposed else shape)
            parts = (tensor.T if transposed else tensor).chunk(len(ours))
            tensors.update(zip(ours, parts, strict=True))
            files.setdefault(file_of[key], {}).update(dict.fromkeys(ours, parts[0].numel()))
    for key in [key for key in stored if key in _TIED and _TIED[key] in specs]:
        check_shape(file_of[key], key, tuple(stored[key].shape), specs[_TIED[key]].shape)
        if same_bits(tensors.setdefault(_TIED[key], stored[key]), stored[key]):
            del stored[key]
    for key, ours in entries.items():  # An encoder may be published without its head, but nothing else may be missing.
        if ours[0] not in tensors and (not ours[0].startswith("head.") or ours[0] == "head.output.weight"):
            raise Damaged(f"{folder} lacks the tensor {key}; restore its weights from a copy.")
    fresh = tuple(name for name in specs if name not in tensors)
    pieces = {name: [Piece.of(tensor)] for name, tensor in tensors.items()}
    pieces |= {name: [fresh_piece(info.config, name, tensors["embedding.words.weight"].dtype)] for name in fresh}
    unexpected = tuple(key for key in stored if not _UNUSED.search(key))
    return _source(folder, info, pieces=pieces, files=files, fresh=fresh, unexpected=unexpected)


@contextmanager
def quietly() -> Iterator[None]:
    """Turn off transformers' progress bar and load report. The caller checks the report itself."""
    from transformers.utils import logging

    bars, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _wrapped_config(theirs: Any, model: Any, settings: dict[str, Any]) -> ModelConfig:
    """Describe any of transformers' masked LMs. They have no common interface, so each size may be absent."""
    # Models like RoBERTa count positions from the padding token's id, so their first rows are not usable.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding, rows = getattr(table, "padding_idx", None), getattr(theirs, "max_position_embeddings", None)
    return ModelConfig(
        kind="bert",
        layers=getattr(theirs, "num_hidden_layers", 1),
        hidden=getattr(theirs, "hidden_size", 1),
        heads=getattr(theirs, "num_attention_heads", 1),
        vocab_size=theirs.vocab_size,
        max_positions=rows and rows - (0 if padding is None else padding + 1),
        huggingface=json.dumps({key: settings[key] for key in sorted(settings.keys() - {COUNTERS})}),
    )


def _their_config(folder: Path) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # The model type is unknown, or its class rejects the settings.
        return None


def _is_masked_lm(theirs: Any) -> bool:
    from transformers import MODEL_FOR_MASKED_LM_MAPPING

    return type(theirs) in MODEL_FOR_MASKED_LM_MAPPING and not theirs.to_dict().get("is_decoder")


def is_foreign_causal_lm(folder: Path) -> bool:
    """Whether the folder holds a causal language model that only transformers runs at its full length."""
    if not is_huggingface(folder):
        return False
    with reading(file := folder / "config.json"):
        if not (obstacle(settings := read_settings(file)) or llama.has_short_window(settings)):
            return False
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    return type(theirs := _their_config(folder)) in MODEL_FOR_CAUSAL_LM_MAPPING and not _is_masked_lm(theirs)


def load_causal_lm(folder: Path) -> Any:
    from transformers import AutoModelForCausalLM

    with reading(folder), quietly():
        module, report = AutoModelForCausalLM.from_pretrained(
            folder, config=_their_config(folder), dtype=torch.float32, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):
        raise InvalidValue(f"{folder} lacks the weights {listed(missing)} of a causal LM; give a whole one.")
    return module


def _read_wrapped(folder: Path, settings: dict[str, Any]) -> Source:
    """Read a masked LM that only transformers runs. It is loaded whole, and keeps transformers' tensor names."""
    from transformers import AutoModelForMaskedLM

    if not _is_masked_lm(theirs := _their_config(folder)):
        raise InvalidValue(
            f"{folder} holds a model with {_obstacle(folder, settings)}, which the workbench cannot read; use "
            f"{listed([*names.BODIES])} with their usual settings, or a masked LM that transformers has built in."
        )
    keys = {file: set(_read_weights(file)) for file in _weight_files(folder)}
    with reading(folder), quietly(), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model, report = AutoModelForMaskedLM.from_pretrained(folder, config=theirs, output_loading_info=True)
        info = _info(_wrapped_config(theirs, model, settings), settings)
    weights = WrappedMaskedLM(info.config, model).weights()
    fresh = tuple(name for name in weights if name.removeprefix("model.") in report["missing_keys"])
    for name in fresh:
        if name.startswith(f"model.{model.base_model_prefix}.") and not _UNUSED.search(name):
            raise Damaged(f"{folder} lacks the tensor {name.removeprefix('model.')}; restore its weights.")
    pieces = {name: [Piece.of(tensor)] for name, tensor in weights.items()}
    files = {
        file: {name: tensor.numel() for name, tensor in weights.items() if name.removeprefix("model.") in held}
        for file, held in keys.items()
    }
    unexpected = tuple(key for key in sorted(report["unexpected_keys"]) if not _UNUSED.search(key))
    return _source(folder, info, pieces=pieces, files=files, fresh=fresh, unexpected=unexpected)


def is_huggingface(folder: Path) -> bool:
    return (folder / "config.json").is_file()


def read_huggingface(folder: Path) -> Source:
    settings = read_settings(folder / "config.json")
    check_supported(folder, settings)
    return _read_wrapped(folder, settings) if _obstacle(folder, settings) else _read_family(folder, settings)
