"""Telling the formats apart."""

from __future__ import annotations

import re
from pathlib import Path

from workbench import store
from workbench.checkpoints.huggingface.read import download, open_huggingface
from workbench.checkpoints.megatron.folders import is_megatron
from workbench.checkpoints.megatron.read import MegatronSource
from workbench.checkpoints.native import NativeSource, last_of_run
from workbench.checkpoints.source import Source
from workbench.errors import NotFound


def _is_hub_name(source: object) -> bool:
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        return False
    return not Path(source).exists() and not ("/" in source and Path(source).parent.is_dir())


def _is_run(path: Path) -> bool:
    return (path / store.MANIFEST).exists() and (path / "status.json").exists()


def open_checkpoint(source: store.StrPath | Source) -> Source:
    """Open a checkpoint of any format, a run's last checkpoint, or a hub model. No weights are read yet."""
    if isinstance(source, Source):
        return source
    path = download(str(source)) if _is_hub_name(source) else store.as_path("source", source)
    if not path.exists():
        raise NotFound(f"{path} does not exist; check the path of the checkpoint.")
    if (path / store.STAGING / store.MANIFEST).exists():  # A writer was killed while it moved its files into place.
        store.open_folder(path)
    if is_megatron(path):
        return MegatronSource(path)
    if any(path.glob("checkpoints/step-*")) or _is_run(path):
        return NativeSource(last_of_run(path))
    if (path / "config.json").is_file():
        return open_huggingface(path)
    if store.is_result(path):
        return NativeSource(path)
    raise NotFound(
        f"{path} holds no checkpoint: it has no manifest.json (workbench), latest_checkpointed_iteration.txt "
        "(Megatron) or config.json (Hugging Face). Give the folder that has one."
    )
