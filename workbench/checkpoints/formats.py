"""The list of checkpoint formats, and opening a checkpoint of any of them.

To add a format, write a reader that returns a ``Source`` and a subclass of ``Writer``, and add them to ``FORMATS``.
"""

import itertools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from workbench import store
from workbench.checkpoints import native
from workbench.checkpoints.huggingface.read import is_huggingface, read_huggingface
from workbench.checkpoints.huggingface.write import HuggingFaceWriter
from workbench.checkpoints.megatron.read import read_megatron
from workbench.checkpoints.megatron.shards import TRACKER, is_megatron
from workbench.checkpoints.megatron.write import DistributedWriter, MegatronWriter, check_not_trained_since
from workbench.checkpoints.source import Source, listed, unwrapped
from workbench.checkpoints.writer import Writer
from workbench.errors import InvalidValue, NotFound
from workbench.store.hub import model_folder


@dataclass(frozen=True)
class Format:
    marker: str  # The file that marks a folder of this format, for error messages.
    recognizes: Callable[[Path], bool]
    read: Callable[[Path], Source]
    writer: type[Writer]
    # Raises if a conversion into this folder would replace or hide weights that training saved in this format.
    protect: Callable[[Path], None] = lambda folder: None


# A folder is read by the first format that recognizes it.
FORMATS = {
    "megatron": Format(TRACKER, is_megatron, read_megatron, MegatronWriter, check_not_trained_since),
    "megatron-core": Format(TRACKER, is_megatron, read_megatron, DistributedWriter, check_not_trained_since),
    "huggingface": Format("config.json", is_huggingface, read_huggingface, HuggingFaceWriter),
    "workbench": Format(
        store.MANIFEST, native.is_native, native.read_native, native.NativeWriter, native.check_not_trained
    ),
}


def format_of(folder: Path) -> Format | None:
    return next((format for format in FORMATS.values() if format.recognizes(folder)), None)


def open_checkpoint(source: store.StrPath | Source) -> Source:
    """Open a checkpoint of any format, a run's last checkpoint, or a hub model. No weights are read yet."""
    source = unwrapped(source)
    if isinstance(source, Source):
        return source
    if not isinstance(source, str | os.PathLike):
        what = "None (as run.best is before the first validation)" if source is None else f"a {type(source).__name__}"
        raise InvalidValue(
            f"A checkpoint is needed, not {what}; give its folder, a run or a hub name. For a loaded model, give "
            "the folder that it came from, or one that transformers' save_pretrained has written."
        )
    if not (path := locate(source)).exists():
        raise NotFound(f"{path} does not exist; check the path of the checkpoint.")
    if (path / store.STAGING / store.MANIFEST).exists():
        store.open_folder(path)  # A writer was killed while it moved its files into place. This finishes the move.
    if native.is_run(path) or any(path.glob("checkpoints/step-*")):
        return native.read_native(native.last_of_run(path))
    if format := format_of(path):
        return format.read(path)
    if store.is_result(path):  # It is unfinished, damaged or of another kind, and the error says which.
        return native.read_native(path)
    markers = " or ".join(f"{format.marker} ({name})" for name, format in FORMATS.items() if "-" not in name)
    remedy = f"Did you mean {listed(nearby, 3)}?" if (nearby := _nearby(path)) else "Give the folder that has one."
    raise NotFound(f"{path} holds no checkpoint: it has no {markers}. {remedy}")


def locate(source: store.StrPath) -> Path:
    """Return the folder of a path, or download a hub model. A name that could be either is taken as a path."""
    named = isinstance(source, str) and re.fullmatch(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(@\w[\w./-]*)?", source)
    if named and not Path(source).exists() and not ("/" in named[1] and Path(named[1]).parent.is_dir()):
        return model_folder(named[0])
    return store.as_path("source", source)


def _nearby(path: Path) -> list[str]:
    """List the checkpoints that the user may have meant: the one that contains ``path``, or those directly in it."""

    def holds_one(folder: Path) -> bool:
        try:
            return format_of(folder) is not None or native.is_run(folder)
        except OSError:
            return False

    around = [folder for folder in path.parents[: 1 if path.is_dir() else 2] if holds_one(folder)]
    return list(map(str, around[:1] or filter(holds_one, sorted(itertools.islice(path.glob("*"), 200)))))
