"""Single files: written atomically, read with clear errors, and fingerprinted by content."""

import errno
import functools
import hashlib
import json
import mmap
import os
import re
import shutil
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import xxhash

from workbench.errors import Damaged, InvalidValue, NotFound, WorkbenchError

StrPath = str | os.PathLike[str]

_SNAPSHOT = re.compile(r"/(?:models|datasets)--([^/]+)/snapshots/([0-9a-f]{40})(/.*)?$")
_T = TypeVar("_T")
_PAUSES = (0.01, 0.05, 0.2, 0.5, 1, 2)  # In seconds, between attempts to read a stale file.
_REMEMBER_ABOVE_BYTES = 64 << 20
_RANDOMLY_READ: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()


def as_typed_path(name: str, value: object) -> Path:
    """An absolute path whose links are not resolved, for input whose names are recorded or tell its format."""
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise InvalidValue(f"{name}={value!r} is not a path; give a str or a Path.")
    return Path(os.path.abspath(Path(value).expanduser()))


def as_path(name: str, value: object) -> Path:
    """An absolute path with its links resolved, so that locking and deleting see each place under only one name.

    A link to a file is not resolved, because its name tells the format and its folder holds related files. For example,
    the hub cache links ``vocab.json`` to a blob named by a hash. Call ``resolve`` before writing to such a path.
    """
    as_typed_path(name, value)
    path = Path(cast(StrPath, value)).expanduser()
    return Path(os.path.realpath(path.parent), path.name) if os.path.isfile(path) else Path(os.path.realpath(path))


def short_name(what: StrPath) -> str:
    """The last part of a path, or a hub name as it is. A place in the hub's cache becomes ``org/name@commit``."""
    text = os.path.expanduser(what)
    if found := _SNAPSHOT.search(text):
        return f"{found[1].replace('--', '/')}@{found[2]}{found[3] or ''}"
    is_path = isinstance(what, os.PathLike) or os.path.isabs(text) or os.path.exists(text)
    return Path(os.path.abspath(text)).name if is_path else text


def without_paths(value: Any) -> Any:
    """A JSON value in which each absolute path is cut to its short name."""
    if isinstance(value, Mapping):
        return {without_paths(key): without_paths(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [without_paths(each) for each in value]
    is_path = isinstance(value, os.PathLike) or (isinstance(value, str) and os.path.isabs(value))
    return short_name(value) if is_path else value


def unreadable(path: Path, error: OSError) -> NotFound:
    return NotFound(f"{path} cannot be read ({error.strerror}); check the path and its permissions.")


def files_in(folder: Path) -> set[str]:
    """The files in and below ``folder``, as relative paths."""
    return {file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()}


def sync(path: Path) -> None:
    """Flush a file or folder to disk with fsync."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces ``path`` if the block succeeds. It keeps the suffix, for ``np.save``."""
    temporary = path.with_name(f".{uuid.uuid4().hex[:12]}.{path.name}")
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} cannot be stored as JSON")


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, default=_plain)


def write_json(path: Path, value: object) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(to_json(value, indent=1) + "\n", encoding="utf-8")


def read_afresh(read: Callable[[], _T]) -> _T:
    """Repeat ``read`` while it meets a stale file handle, as NFS gives when another machine replaces a file."""
    for pause in _PAUSES:
        try:
            return read()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(pause)
    return read()


def read_json(path: Path) -> Any:
    """Read a JSON file. ``json`` itself decodes UTF-8, UTF-16 and UTF-32, as ``read_text`` does."""
    try:
        return json.loads(read_afresh(path.read_bytes))
    except (FileNotFoundError, NotADirectoryError):
        raise NotFound(f"{path} does not exist; check the path, restore it, or build it again.") from None
    except (OSError, ValueError, RecursionError) as error:
        if isinstance(error, OSError) and error.errno in (errno.ESTALE, errno.EIO):
            raise WorkbenchError(f"{path} cannot be read ({error.strerror}); check its disk, and try again.") from None
        raise Damaged(f"{path} cannot be read as JSON ({error}); restore it, or build it again.") from None


def load_array(path: Path) -> np.ndarray:
    """Map a ``.npy`` file read-only."""
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except FileNotFoundError:
        raise NotFound(f"{path} does not exist; restore it, or build it again.") from None
    except Exception as error:  # NumPy's header parser lets tokenizer and syntax errors through.
        raise Damaged(f"{path} is not a whole .npy array ({error}); restore it, or build it again.") from None


def expect_random_reads(*arrays: np.ndarray) -> None:
    """Turn off read-ahead for these memory maps, or the kernel reads megabytes for each row that is touched."""
    for array in arrays:
        owner: Any = array
        while isinstance(owner, np.ndarray):
            owner = owner.base
        if isinstance(owner, mmap.mmap):
            owner.madvise(mmap.MADV_RANDOM)
            _RANDOMLY_READ.add(owner)


def release_read_pages() -> None:
    """Drop the pages of the randomly read maps from this process's resident memory. They stay in the page cache."""
    for mapped in list(_RANDOMLY_READ):
        mapped.madvise(mmap.MADV_DONTNEED)


def fingerprint(*values: object) -> str:
    """A 128-bit digest of arrays, bytes and JSON values. It is not cryptographic."""
    digest = xxhash.xxh3_128()
    for value in values:
        if isinstance(value, np.ndarray):
            digest.update(f"{value.dtype.str}{value.shape}".encode())
            data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
        elif isinstance(value, bytes):
            data = memoryview(value)
        else:
            data = memoryview(json.dumps(value, sort_keys=True, default=_plain).encode())
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@functools.lru_cache(maxsize=4096)
def _remembered_checksum(path: Path, _state: tuple[int, ...]) -> str:
    return checksum(path)


def fingerprint_file(path: Path) -> str:
    """The digest of a file's content. A large file is read once per process unless it changes."""
    try:
        state = path.stat()
        if state.st_size < _REMEMBER_ABOVE_BYTES:
            return checksum(path)
        return _remembered_checksum(path, (state.st_size, state.st_mtime_ns, state.st_ctime_ns, state.st_ino))
    except OSError as error:
        raise unreadable(path, error) from None


def check_not_in_megatron_directory(path: Path) -> None:
    """Refuse to write inside Megatron's Retro directory: its files are expensive, and our manifest would hide them."""
    for folder in (path.resolve(), *path.resolve().parents):
        for settings in (folder / "args.json", folder / "config.json"):
            with suppress(OSError), settings.open("rb") as file:
                if b'"retro_gpt_chunk_length"' in file.read(1 << 20):
                    raise InvalidValue(
                        f"{folder} is a Megatron directory, which is never written to; put {path.name} elsewhere."
                    )


def require_space(folder: Path, size: int, what: str) -> None:
    """Refuse before writing ``size`` bytes that would not fit under ``folder``."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if size > free:
        raise WorkbenchError(
            f"{what} needs about {size / 1e6:,.1f} MB, but the disk of {existing} has {free / 1e6:,.1f} MB free; "
            "free some space, or choose a folder on another disk."
        )


def link_or_copy(file: Path, out: Path) -> None:
    """Make a hard link, or else a copy. Sharing is safe, because a published file is never changed in place."""
    try:
        os.link(file.resolve(), out)
    except OSError:
        require_space(out.parent, file.stat().st_size, f"Copying {file.name}")
        shutil.copyfile(file, out)
