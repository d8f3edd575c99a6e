"""Moving a staged result into place, and taking a result away. Both can be repeated after a kill at any point."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.store.files import sync
from workbench.store.lock import LOCK
from workbench.store.manifest import MANIFEST, STAGING, read_manifest

PLAN = ".plan.json"  # In the staging folder, for as long as its steps may be worked on.
_REPLACED = ".replaced.json"


def _delete(root: Path, names: Iterable[str]) -> None:
    for name in names:
        (root / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):
                (root / parent).rmdir()


def is_swapping(root: Path) -> bool:
    """Whether a whole result waits in the staging folder, or has left that folder behind."""
    staging = root / STAGING
    return (staging / MANIFEST).exists() or (staging.is_dir() and not (staging / PLAN).exists())


def publish(root: Path) -> None:
    """Complete the swap, if one is due. The caller holds the writer's lock."""
    if not is_swapping(root):
        return
    staging = root / STAGING
    if (staging / MANIFEST).exists():
        new = read_manifest(staging / MANIFEST)
        (staging / PLAN).unlink(missing_ok=True)
        if (root / MANIFEST).exists():
            (root / MANIFEST).replace(staging / _REPLACED)
        with suppress(WorkbenchError):
            _delete(root, read_manifest(staging / _REPLACED).files.keys() - new.files.keys())
        for name in (*new.files, MANIFEST):
            if (staging / name).exists():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / name).replace(root / name)
        sync(root)
    shutil.rmtree(staging, ignore_errors=True)


def remove(root: Path) -> None:
    """Delete a result, finished or not. Files that the workbench did not write stay, and so does their folder."""
    with suppress(WorkbenchError):
        publish(root)
    with suppress(WorkbenchError):  # The manifest goes last: nothing else tells our files from the user's.
        _delete(root, read_manifest(root / MANIFEST).files)
        (root / MANIFEST).unlink()
    shutil.rmtree(root / STAGING, ignore_errors=True)
    (root / LOCK).unlink(missing_ok=True)
    with suppress(OSError):
        root.rmdir()
