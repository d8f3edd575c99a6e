"""Writing folders that transformers' ``from_pretrained`` loads."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench import store
from workbench.checkpoints.files import GENERATION, read_settings, write_safetensors
from workbench.checkpoints.huggingface import names
from workbench.checkpoints.huggingface.read import COUNTERS, read_huggingface
from workbench.checkpoints.huggingface.settings import write_config
from workbench.checkpoints.pieces import Piece
from workbench.checkpoints.source import Source
from workbench.checkpoints.writer import Target, Writer, with_context
from workbench.errors import InvalidValue
from workbench.models import ModelConfig

_CACHED_ROWS = 32  # Transposing a few rows at a time keeps them in the processor's cache.


class HuggingFaceWriter(Writer):
    has_layout = False
    needs_tokenizer = True

    def __init__(self, source: Source, config: ModelConfig, target: Target) -> None:
        if (target.tp, target.pp) != (1, 1):
            raise InvalidValue(f"A Hugging Face folder has no layout, so no tp={target.tp}, pp={target.pp}; omit them.")
        config = with_context(config, source).padded(1)
        self._before = read_settings(source.path / "config.json") if source.format == "huggingface" else {}
        family = self._before.get("model_type")
        self._settings = json.loads(config.huggingface) if config.huggingface else write_config(config, family)
        head = config.head_activation or config.activation
        theirs = "gelu" if config.position_offset else config.activation
        differs = config.kind == "bert" and head != theirs
        if differs and "relu" in (head, theirs):
            raise InvalidValue(f"transformers has no class for this head_activation={head!r}; use format='workbench'.")
        super().__init__(source, config.replace(head_activation=theirs) if differs else config, target)
        if differs:
            self.notes.append(
                f"transformers will run the LM head with activation {theirs!r}, where this model has {head!r}. "
                "Hidden states are unchanged; the two forms of GELU differ by up to 0.0005, which shifts the logits."
            )

    def shard_name(self, stage: int, rank: int) -> str:
        return "model.safetensors"

    def write_shard(self, stage: int, rank: int, file: Path) -> None:
        if self.config.huggingface is not None:
            pieces = {name.removeprefix("model."): self._whole(name) for name in self.specs}
        else:
            model_type = self._settings["model_type"]
            entries = names.stored_tensors(self.config, model_type)
            pieces = {key: self._joined(ours, names.is_transposed(key)) for key, ours in entries.items()}
            if self.config.kind == "bert" and not self.config.token_types:
                zeros = torch.zeros(1, self.config.hidden, dtype=self.dtype("embedding.words.weight"))
                pieces[f"{names.BODIES[model_type]}.embeddings.token_type_embeddings.weight"] = Piece.of(zeros)
        write_safetensors(file, pieces, {})

    def _whole(self, name: str) -> Piece:
        return self.piece(name, (0,) * len(self.specs[name].shape), self.specs[name].shape)

    def _joined(self, ours: tuple[str, ...], transposed: bool) -> Piece:
        first, *_ = parts = [self._whole(name) for name in ours]
        if len(parts) == 1 and not transposed:
            return first
        shape = (first.sizes[0] * len(parts), *first.sizes[1:])[:: -1 if transposed else 1]

        def read() -> Tensor:
            (tensor,) = self.assembly.empty((shape, first.dtype))
            for part, place in zip(parts, (tensor.T if transposed else tensor).chunk(len(parts)), strict=True):
                for rows, target in zip(part.read().split(_CACHED_ROWS), place.split(_CACHED_ROWS), strict=True):
                    target.copy_(rows)
            return tensor

        return Piece(first.offsets, shape, first.dtype, read)

    def finish(self, folder: Path) -> Source:
        settings = {**self._settings, "dtype": str(self.dtype(next(iter(self.specs)))).removeprefix("torch.")}
        settings.pop("torch_dtype", None)
        if self.config.kind == "gpt":
            settings |= _special_tokens(folder, self._before)
        if self.source.info.step or self.source.info.counters:
            settings[COUNTERS] = {"step": self.source.info.step, **self.source.info.counters}
        store.write_json(folder / "config.json", settings)
        return read_huggingface(folder)


def _special_tokens(folder: Path, before: dict[str, Any]) -> dict[str, Any]:
    """Return the ids at which transformers starts and stops generating.

    They are those of the source's config.json, or else of the generation settings or the tokenizer in ``folder``.
    """
    ids: dict[str, Any] = {"bos_token_id": None, "eos_token_id": None}
    if file := next((folder / name for name in ("tokenizer.json", "vocab.json") if (folder / name).exists()), None):
        described = folder / "tokenizer_config.json"
        token = (read_settings(described).get("eos_token") if described.exists() else None) or "<|endoftext|>"
        end = store.read_vocabulary(file).get(token.get("content", "") if isinstance(token, dict) else token)
        ids = dict.fromkeys(ids, end)
    for settings in (read_settings(folder / GENERATION) if (folder / GENERATION).exists() else {}, before):
        ids |= {name: settings[name] for name in ("bos_token_id", "eos_token_id") if settings.get(name) is not None}
    return ids | {name: before[name] for name in before.keys() & {"pad_token_id"}}
