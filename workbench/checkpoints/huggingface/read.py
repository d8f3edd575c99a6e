"""Reading Hugging Face models: four families into our transformer, and any other masked LM as it is."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench.checkpoints.files import TOKENIZER_FILES, map_safetensors, read_settings, tokenizer_folder
from workbench.checkpoints.huggingface import names
from workbench.checkpoints.pickles import load_torch_file
from workbench.checkpoints.source import CheckpointInfo, Shard, Source, check_depth, check_shape, listed, reading
from workbench.errors import Damaged, InvalidValue, NotFound, check_int
from workbench.launch import progress
from workbench.models import ModelConfig, initial_tensor
from workbench.models.wrapped import WrappedMaskedLM

COUNTERS = "workbench_counters"  # The key of config.json under which step and sample counts travel.

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
# Buffers, and a pooler that no head reads.
_UNUSED = re.compile(r"\.(attn\.(masked_)?bias|position_ids|token_type_ids|pooler\.dense\.(weight|bias))$")
_TIED = {
    "lm_head.weight": "embedding.words.weight",
    "lm_head.decoder.weight": "embedding.words.weight",
    "cls.predictions.decoder.weight": "embedding.words.weight",
    "lm_head.decoder.bias": "head.output.bias",
    "cls.predictions.decoder.bias": "head.output.bias",
}


def download(name: str) -> Path:
    """A hub model's settings, tokenizer and one set of weights."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):
        """Follows the workbench's rule for progress bars."""

        def __init__(self, *args: Any, **settings: Any) -> None:
            super().__init__(*args, **{**settings, "leave": False, "disable": not shows_progress})

    with progress(None, name) as ours:
        shows_progress = not ours.disable
    try:
        for weights in _WEIGHTS:
            stem, suffix = weights.split(".")
            patterns = ["config.json", *TOKENIZER_FILES, weights, f"{weights}.index.json", f"{stem}-*-of-*.{suffix}"]
            folder = Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=Bar))
            if any(folder.glob(f"{weights}*")):
                break
    except Exception as error:  # The hub's client raises its own errors, and those of its HTTP library.
        raise NotFound(
            f"{name!r} is neither a folder nor a model that the Hugging Face hub can supply ({type(error).__name__}); "
            "check the path or the name, and the connection."
        ) from error
    return folder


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


class HuggingFaceSource(Source):
    format = "huggingface"

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        self.path, self.tokenizer, self.shards = folder, tokenizer_folder(folder), []
        model_type = settings["model_type"]
        body, stored, files = names.BODIES[model_type], {}, {}
        for file in _weight_files(folder):
            for key, tensor in _read_weights(file).items():
                key = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", key))
                key = key if key.startswith((f"{body}.", "cls.", "lm_head.")) else f"{body}.{key}"
                stored[key], files[key] = tensor, file
        binary_head = "cls.seq_relationship.weight" in stored and f"{body}.pooler.dense.weight" in stored
        with reading(folder / "config.json"):
            self.info = _info(names.read_config(settings, binary_head), settings)
        check_depth(folder, self.config, len(stored))
        self._tensors: dict[str, Tensor] = {}
        held: dict[Path, list[str]] = {}
        for key, entry in names.stored_tensors(self.config, model_type).items():
            if key in stored:
                rows, *rest = self.specs[entry.parts[0]].shape
                shape, tensor = (rows * len(entry.parts), *rest), stored.pop(key)
                check_shape(files[key], key, tuple(tensor.shape), shape[::-1] if entry.transposed else shape)
                parts = (tensor.T if entry.transposed else tensor).chunk(len(entry.parts))
                self._tensors.update(zip(entry.parts, parts, strict=True))
                held.setdefault(files[key], []).extend(entry.parts)
            elif not entry.parts[0].startswith("head."):  # An encoder may be published without its head.
                raise Damaged(f"{folder} lacks the tensor {key}; restore its weights from a copy.")
        for key in [key for key in stored if key in _TIED and _TIED[key] in self.specs]:
            check_shape(files[key], key, tuple(stored[key].shape), self.specs[_TIED[key]].shape)
            if torch.equal(self._tensors.setdefault(_TIED[key], stored[key]), stored[key]):
                del stored[key]
        self.shards = [Shard(file, tuple(parts)) for file, parts in held.items()]
        self.fresh = tuple(name for name in self.specs if name not in self._tensors)
        self.unexpected = tuple(key for key in stored if not _UNUSED.search(key))
        words = self._tensors["embedding.words.weight"]
        self.dtypes = {name: self._tensors.get(name, words).dtype for name in self.specs}

    def _read(self, name: str) -> Tensor:
        return initial_tensor(self.config, name).to(self.dtypes[name]) if name in self.fresh else self._tensors[name]


class WrappedSource(Source):
    """A masked LM that transformers loads, whole, under its own tensor names."""

    format = "huggingface"

    def __init__(self, folder: Path, settings: dict[str, Any], obstacle: str) -> None:
        from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoConfig, AutoModelForMaskedLM

        self.path, self.tokenizer = folder, tokenizer_folder(folder)
        try:
            theirs = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception:  # An unknown model type, or settings that its class rejects.
            theirs = None
        if theirs is None or type(theirs) not in MODEL_FOR_MASKED_LM_MAPPING or getattr(theirs, "is_decoder", False):
            raise InvalidValue(
                f"{folder} holds a model with {obstacle}, which the workbench cannot read; use "
                f"{listed([*names.BODIES])} with their usual settings, or a masked LM that transformers has built in."
            )
        files = _weight_files(folder)
        for file in files:
            _read_weights(file)
        with reading(folder), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model, report = AutoModelForMaskedLM.from_pretrained(folder, config=theirs, output_loading_info=True)
            # Models of RoBERTa's kind count positions on from the padding token's id.
            table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
            padding, rows = getattr(table, "padding_idx", None), getattr(theirs, "max_position_embeddings", None)
            config = ModelConfig(
                kind="bert",
                layers=getattr(theirs, "num_hidden_layers", 1),
                hidden=getattr(theirs, "hidden_size", 1),
                heads=getattr(theirs, "num_attention_heads", 1),
                vocab_size=theirs.vocab_size,
                max_positions=rows and rows - (0 if padding is None else padding + 1),
                huggingface=json.dumps({key: settings[key] for key in sorted(settings.keys() - {COUNTERS})}),
            )
            self.info = _info(config, settings)
        self._tensors = WrappedMaskedLM(config, model).weights()
        self.dtypes = {name: tensor.dtype for name, tensor in self._tensors.items()}
        self.shards = [Shard(file, tuple(self._tensors)) for file in files]
        self.fresh = tuple(name for name in self._tensors if name.removeprefix("model.") in report["missing_keys"])
        self.unexpected = tuple(key for key in sorted(report["unexpected_keys"]) if not _UNUSED.search(key))

    def _read(self, name: str) -> Tensor:
        return self._tensors[name].detach()


def open_huggingface(folder: Path) -> Source:
    settings = read_settings(folder / "config.json")
    obstacle = names.obstacle(settings)
    return HuggingFaceSource(folder, settings) if obstacle is None else WrappedSource(folder, settings, obstacle)
