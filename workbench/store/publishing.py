"""Moving a staged result into place, and taking a result away. Both can be repeated after a kill at any point."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.store.files import sync
from workbench.store.lock import LOCK, has_writer, writer_lock
from workbench.store.manifest import MANIFEST, STAGING, read_manifest

PLAN = ".plan.json"  # In the staging folder, for as long as its steps may be worked on.
_REPLACED = ".replaced.json"


def _delete(root: Path, names: Iterable[str]) -> None:
    for name in names:
        (root / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):
                (root / parent).rmdir()


def _is_swapping(root: Path) -> bool:
    """Whether the staging folder holds a whole result, or only what is left of a swap or a removal."""
    staging = root / STAGING
    return (staging / MANIFEST).exists() or (staging.is_dir() and not (staging / PLAN).exists())


def publish(root: Path) -> None:
    """Complete the swap, if one is due. The caller holds the writer's lock."""
    if not _is_swapping(root):
        return
    staging = root / STAGING
    names = [*read_manifest(staging / MANIFEST).files, MANIFEST] if (staging / MANIFEST).exists() else []
    (staging / PLAN).unlink(missing_ok=True)
    if names and (root / MANIFEST).exists():
        (root / MANIFEST).replace(staging / _REPLACED)
    if not (root / MANIFEST).exists():
        with suppress(WorkbenchError):
            _delete(root, read_manifest(staging / _REPLACED).files.keys() - names)
    for name in names:
        if (staging / name).exists():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(root / name)
    sync(root)
    shutil.rmtree(staging, ignore_errors=True)


def tidy(root: Path) -> None:
    """Do what a killed writer left undone, if the folder can be written. Its shards are as large as the result."""
    if _is_swapping(root) and not has_writer(root):
        with suppress(WorkbenchError, OSError), writer_lock(root):
            publish(root)


def remove(root: Path) -> None:
    """Delete a result, finished or not. Files that the workbench did not write stay, and so does their folder."""
    with suppress(WorkbenchError):
        publish(root)
    shutil.rmtree(root / STAGING, ignore_errors=True)
    with suppress(WorkbenchError):  # A swap for nothing: the manifest is kept aside until its files are gone.
        read_manifest(root / MANIFEST)
        (root / STAGING).mkdir(exist_ok=True)
        (root / MANIFEST).replace(root / STAGING / _REPLACED)
        publish(root)
    (root / LOCK).unlink(missing_ok=True)
    with suppress(OSError):
        root.rmdir()
