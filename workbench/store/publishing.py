"""Changing a result's folder: the writer's lock, publishing (moving a staged result into place) and deleting.

Publishing and deleting are idempotent, so either can be repeated after a kill.
"""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from workbench.errors import Conflict, InvalidValue, WorkbenchError, WorkerFailed
from workbench.store.files import check_not_in_megatron_directory, read_afresh, sync
from workbench.store.manifest import MANIFEST, STAGING, read_manifest
from workbench.store.ownership import (
    PLAN,
    REPLACED,
    STEPS,
    blocking_parent,
    check_room,
    has_staging,
    has_unfinished,
    in_the_way,
)

LOCK = ".lock"
_FULL_BELOW_BYTES = 1 << 16


def _is_foreign_lock(file: Path) -> bool:
    """Our lock is an empty file. Anything else with its name is another program's, and locking could truncate it."""
    return os.path.islink(file) or os.path.isdir(file) or (os.path.isfile(file) and file.stat().st_size > 0)


@contextmanager
def writer_lock(root: Path) -> Iterator[None]:
    """Create ``root`` and be its only writer. The operating system frees the lock of a killed process."""
    check_not_in_megatron_directory(root)
    if _is_foreign_lock(root / LOCK):
        raise in_the_way(root / LOCK)
    lock = filelock.FileLock(root / LOCK, timeout=1)
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise Conflict(f"Another process is writing {root}; wait for it, or choose another folder.") from None
    except OSError as error:
        raise InvalidValue(f"{root} cannot be written as a folder ({error.strerror}); choose another path.") from None
    try:
        with naming_a_full_disk(root):
            yield
    finally:
        lock.release()


def _is_held(lock: Path) -> bool:
    if not lock.exists() or _is_foreign_lock(lock):
        return False
    try:
        # Another call of this function may hold the lock for a moment, so wait briefly.
        with filelock.FileLock(lock, timeout=0.05, poll_interval=0.01):
            return False
    except filelock.Timeout:
        return True
    except OSError as error:
        if error.errno == errno.ESTALE:
            raise
        return False  # The folder is read-only.


def has_writer(root: Path) -> bool:
    return read_afresh(lambda: _is_held(root / LOCK))


def has_worker(root: Path) -> bool:
    """Whether any step is running. The workers of other nodes go on for a while after the writer has died."""
    return read_afresh(lambda: any(map(_is_held, (root / STAGING / STEPS).glob("*.lock"))))


@contextmanager
def naming_a_full_disk(root: Path) -> Iterator[None]:
    """Turn a failed write on a full disk into an error that says so.

    NumPy, torch and safetensors report a failed write without its errno, so the free space is checked too.
    """
    try:
        yield
    except Exception as error:
        causes = (error, error.__cause__)
        full = any(isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT) for cause in causes)
        if not full and (isinstance(error, WorkerFailed) or not isinstance(error, WorkbenchError)):
            with suppress(OSError):
                usage = shutil.disk_usage(root)
                full = usage.free < _FULL_BELOW_BYTES < usage.total  # Some network file systems report only zeros.
        if not full:
            raise
        raise WorkbenchError(f"The disk of {root} is full; free some space, and run again to resume.") from error


def _delete(root: Path, names: Iterable[str]) -> None:
    for name in names:
        if blocking_parent(root, name) or (root / name).is_dir():
            continue
        (root / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with suppress(OSError):
                (root / parent).rmdir()


def discard(entry: Path) -> None:
    """Delete an entry of our staging folder, without following a link."""
    if entry.is_dir() and not entry.is_symlink():
        shutil.rmtree(entry, ignore_errors=True)
    else:
        entry.unlink(missing_ok=True)


def clear_staging(root: Path) -> None:
    """Delete the staging folder if it is ours or empty. The entries that mark it as ours go last, in case of a kill."""
    staging = root / STAGING
    with suppress(OSError):
        if has_staging(root):
            order = {MANIFEST: -2, PLAN: -1, REPLACED: 1, STEPS: 2}
            with suppress(OSError):  # The disk may be full.
                (staging / STEPS).mkdir(exist_ok=True)
            for entry in sorted(staging.iterdir(), key=lambda entry: order.get(entry.name, 0)):
                discard(entry)
        staging.rmdir()


def _is_publishing(root: Path) -> bool:
    """Whether our staging folder holds a whole result, or the remains of an interrupted publication or removal."""
    staging = root / STAGING
    return has_staging(root) and ((staging / MANIFEST).exists() or not (staging / PLAN).exists())


def publish(root: Path) -> None:
    """Replace the old result with the staged one, if that is whole. The caller must hold the writer's lock."""
    if not _is_publishing(root):
        return
    staging = root / STAGING
    names = [*read_manifest(staging / MANIFEST).files, MANIFEST] if (staging / MANIFEST).exists() else []
    waiting = [name for name in names if (staging / name).exists()]
    if waiting:
        check_room(root, waiting)
    (staging / PLAN).unlink(missing_ok=True)
    if names and (root / MANIFEST).exists():
        (root / MANIFEST).replace(staging / REPLACED)
    if not (root / MANIFEST).exists():
        with suppress(WorkbenchError):
            _delete(root, read_manifest(staging / REPLACED).files.keys() - names)
    for name in waiting:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (staging / name).replace(root / name)
    sync(root)
    clear_staging(root)


def tidy(root: Path) -> None:
    """Finish a killed writer's publication if the folder is writable, to free the space that its shards take."""
    with suppress(WorkbenchError, OSError):
        if (_is_publishing(root) or not os.listdir(root / STAGING)) and not has_writer(root):
            with writer_lock(root):
                publish(root)
                (root / STAGING).rmdir()  # A kill can leave it empty, and publish does not recognize it then.


def remove_unfinished(root: Path) -> None:
    """Delete the staging folder of a build that has stopped. A finished result in ``root`` stays as it is."""
    with writer_lock(root):
        if has_worker(root):
            raise Conflict(f"Another process is writing {root}; wait for it.")
        if has_unfinished(root):
            clear_staging(root)
            if os.path.lexists(root / STAGING):
                raise WorkbenchError(f"{root / STAGING} could not be removed; check its permissions.")


def remove_if_empty(root: Path) -> None:
    """Delete a folder that holds nothing but a free lock."""
    with suppress(WorkbenchError, OSError):
        if os.listdir(root) == [LOCK]:
            with writer_lock(root):
                (root / LOCK).unlink()
        root.rmdir()


def remove(root: Path) -> None:
    """Delete a result, finished or not. Files that the workbench did not write stay, and so does their folder.

    A result that is reached through a link stays too, because the user has put it elsewhere. So ``root`` must be
    below a path from ``as_path``, whose links are resolved.
    """
    if os.path.realpath(root) != os.path.abspath(root):
        return
    with suppress(WorkbenchError):
        publish(root)
    clear_staging(root)
    if os.path.lexists(root / STAGING):  # It is another program's.
        return
    with suppress(WorkbenchError):  # Publish an empty result. The manifest is kept until its files are deleted.
        read_manifest(root / MANIFEST)
        (root / STAGING).mkdir()
        (root / MANIFEST).replace(root / STAGING / REPLACED)
        publish(root)
    if not _is_foreign_lock(root / LOCK):
        (root / LOCK).unlink(missing_ok=True)
    with suppress(OSError):
        root.rmdir()
