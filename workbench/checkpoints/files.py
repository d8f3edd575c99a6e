"""Files that several formats share: safetensors, and the tokenizer's."""

from __future__ import annotations

import json
import shutil
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from workbench.checkpoints.source import reading
from workbench.errors import InvalidValue

_VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "sentencepiece.bpe.model", "spiece.model")
TOKENIZER_FILES = (
    *_VOCABULARIES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
)


def tokenizer_folder(folder: Path) -> Path | None:
    return folder if any((folder / name).is_file() for name in _VOCABULARIES) else None


def copy_tokenizer(folder: Path | None, out: Path) -> None:
    for name in TOKENIZER_FILES:
        if folder is not None and (folder / name).is_file():
            shutil.copyfile(folder / name, out / name)


def read_settings(file: Path) -> dict[str, Any]:
    """A JSON object, in any of the Unicode encodings in which an editor may have saved it."""
    with reading(file):
        settings = json.loads(file.read_bytes())
    if not isinstance(settings, dict):
        raise InvalidValue(f"{file} holds a JSON {type(settings).__name__}; it must hold an object.")
    return settings


def map_safetensors(file: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """A file's tensors, as views of its mapped pages, and its metadata."""
    with reading(file), safe_open(file, framework="pt") as opened:
        return {name: opened.get_tensor(name) for name in opened.offset_keys()}, opened.metadata() or {}
