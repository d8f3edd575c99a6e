"""The files that several formats use: safetensors, JSON settings and tokenizer files."""

import io
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from workbench import store
from workbench.checkpoints.pieces import Piece
from workbench.errors import Damaged, InvalidValue, WorkbenchError

GENERATION = "generation_config.json"
_VOCABULARIES = (
    *("tokenizer.json", "vocab.json", "vocab.txt"),
    *("sentencepiece.bpe.model", "spiece.model", "tokenizer.model"),
)
_OTHER_TOKENIZER_FILES = (
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", GENERATION),
)
_WRITE_BYTES = 1 << 17


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any failure to parse a file into an error that names it. Each library raises its own exception types."""
    try:
        yield
    except InvalidValue as error:  # The check of a setting does not know which file the setting came from.
        raise InvalidValue(str(error) if str(path) in str(error) else f"In {path}: {error}") from None
    except WorkbenchError:
        raise
    except FileNotFoundError:
        raise Damaged(f"{path} is missing; restore it from a copy of the checkpoint.") from None
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        raise Damaged(f"{path} is truncated or damaged ({reason}); restore it from a copy.") from error


class WeightsFile(io.FileIO):
    """A new file that is written in small pieces.

    Linux allocates page cache in blocks as large as each write, and megabyte blocks are several times slower to get.
    """

    def __init__(self, file: Path) -> None:
        super().__init__(file, "wb")

    def write(self, data: Any, /) -> int:
        view, done = memoryview(data).cast("B"), 0
        while done < len(view):
            done += super().write(view[done : done + _WRITE_BYTES])
        return done


def tokenizer_folder(folder: Path) -> Path | None:
    return folder if any((folder / name).is_file() for name in _VOCABULARIES) else None


def tokenizer_files(folder: Path) -> list[Path]:
    """The files that go wherever the weights go: the tokenizer, its chat template and the generation settings."""
    return [folder / name for name in (*_VOCABULARIES, *_OTHER_TOKENIZER_FILES) if (folder / name).is_file()]


def read_settings(file: Path) -> dict[str, Any]:
    """Read a JSON object from a file."""
    settings = store.read_json(file)
    if not isinstance(settings, dict):
        raise InvalidValue(f"{file} holds a JSON {type(settings).__name__}; it must hold an object.")
    return settings


def map_safetensors(file: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return a file's tensors, which are memory-mapped and not yet read, and its metadata."""
    with reading(file), safe_open(file, framework="pt") as opened:
        return {name: opened.get_tensor(name) for name in opened.offset_keys()}, opened.metadata() or {}


def write_safetensors(file: Path, pieces: Mapping[str, Piece], metadata: Mapping[str, str]) -> None:
    """Write one tensor at a time. The safetensors library cannot do that: it needs all tensors in memory."""
    order = sorted(pieces, key=lambda name: -pieces[name].dtype.itemsize)  # Keeps every tensor aligned.
    header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for name in order:
        piece, start = pieces[name], end
        end += math.prod(piece.sizes) * piece.dtype.itemsize
        header[name] = {"dtype": _type_code(piece.dtype), "shape": piece.sizes, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with WeightsFile(file) as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for name in order:
            stream.write(pieces[name].read().reshape(-1).view(torch.uint8).numpy().data)


def _type_code(dtype: torch.dtype) -> str:
    """Return safetensors' name for a type, such as ``F32``, ``BF16``, ``I64``, ``U8`` or ``BOOL``."""
    return str(dtype).removeprefix("torch.").replace("float", "f").replace("uint", "u").replace("int", "i").upper()
