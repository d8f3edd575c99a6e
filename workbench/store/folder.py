"""A finished result: a folder whose ``manifest.json`` lists its files."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from workbench.errors import Damaged, InvalidValue, NotFound, WorkbenchError
from workbench.store.files import StrPath, as_path, checksum, fingerprint, load_array, read_json, to_json, write_json

MANIFEST = "manifest.json"
STAGING = ".partial"
_FORMAT = "retro-workbench"
_FIELDS = {"kind": str, "version": int, "parameters": dict, "inputs": dict, "summary": dict, "files": dict}


@dataclass(frozen=True)
class Folder:
    """What a manifest says. ``files`` maps a relative path to its ``bytes`` and ``checksum``."""

    path: Path
    kind: str
    version: int
    parameters: dict[str, Any]
    inputs: dict[str, Any]
    summary: dict[str, Any]
    files: dict[str, dict[str, Any]]

    @property
    def fingerprint(self) -> str:
        """Identifies the content, wherever the folder lies."""
        return fingerprint(self.kind, self.parameters, self.inputs, self.files)

    def array(self, name: str) -> Any:
        return load_array(self.path / f"{name}.npy")

    def problems(self, *, content: bool = False) -> list[str]:
        """The files that are missing or of the wrong size; with ``content``, also those with a changed byte."""
        found = []
        for name, expected in self.files.items():
            file = self.path / name
            if not file.is_file():
                found.append(f"{file} is missing")
            elif (size := file.stat().st_size) != expected["bytes"]:
                found.append(f"{file} has {size:,} bytes instead of {expected['bytes']:,}")
            elif content and checksum(file) != expected["checksum"]:
                found.append(f"{file} differs from what was written")
        return found

    def write(self) -> None:
        fields = json.loads(to_json({name: getattr(self, name) for name in _FIELDS}))
        write_json(self.path / MANIFEST, {"format": _FORMAT, **fields, "checksum": fingerprint(fields)})


def is_result(path: Path) -> bool:
    """Whether the workbench has written, or is writing, a result in this folder."""
    if (path / STAGING).is_dir():
        return True
    try:
        with (path / MANIFEST).open("rb") as file:
            return _FORMAT.encode() in file.read(64)
    except OSError:
        return False


def read_manifest(file: Path, newest: int | None = None, kind: str | None = None) -> Folder:
    record = read_json(file)
    if not isinstance(record, dict) or record.get("format") != _FORMAT:
        raise InvalidValue(f"{file} was not written by the workbench; choose another folder.")
    version = record.get("version")
    if record.get("kind") == kind and isinstance(version, int) and newest is not None and version > newest:
        raise InvalidValue(
            f"{file.parent} has {kind} format version {version}, and this release reads up to {newest}; "
            "upgrade retro-workbench."
        )
    fields: dict[str, Any] = {name: record.get(name) for name in _FIELDS}
    whole = all(isinstance(fields[name], expected) for name, expected in _FIELDS.items())
    if not whole or record.get("checksum") != fingerprint(fields):
        raise Damaged(f"{file} was changed after it was written; restore it, or build again with overwrite=True.")
    for name, entry in fields["files"].items():
        inside = not name.startswith("/") and ".." not in PurePosixPath(name).parts
        if not inside or not isinstance(entry, dict) or not isinstance(entry.get("bytes"), int):
            raise Damaged(f"{file} has a bad entry for {name!r}; restore it, or build again with overwrite=True.")
    return Folder(file.parent, **fields)


def open_folder(path: StrPath, kind: str | None = None, version: int | None = None) -> Folder:
    """Open a finished result of this kind and of at most this format version. File sizes are checked."""
    root = as_path("path", path)
    what = kind or "result"
    if not (root / MANIFEST).exists():
        if (root / STAGING / MANIFEST).exists():
            from workbench.store.build import publish_interrupted

            publish_interrupted(root)
        elif (root / STAGING).is_dir():
            raise Damaged(f"The {what} in {root} is unfinished; run the same build again to resume it.")
        elif root.exists():
            raise NotFound(f"{root} has no {MANIFEST}, so it holds no {what}; check the path, or build it first.")
        else:
            raise NotFound(f"{root} does not exist; check the path, or build the {what} first.")
    folder = read_manifest(root / MANIFEST, version, kind)
    if kind is not None and folder.kind != kind:
        raise InvalidValue(f"{root} holds a result of kind {folder.kind!r}, not {kind!r}; check the path.")
    if problems := folder.problems():
        raise Damaged(f"{'; '.join(problems)}. Run the same build again to repair it.")
    return folder


def verify(path: StrPath) -> int:
    """Read every byte of the results under ``path`` against their checksums. Returns the number of files checked.

    Raises an error that names each damaged file.
    """
    root = as_path("path", path)
    manifests = [file for file in sorted(root.rglob(MANIFEST)) if STAGING not in file.relative_to(root).parts]
    if not manifests:
        open_folder(root)
    problems, count = [], 0
    for file in manifests:
        try:
            folder = read_manifest(file)
        except WorkbenchError as error:
            problems.append(str(error).partition(";")[0])
            continue
        problems += folder.problems(content=True)
        count += len(folder.files)
    if problems:
        raise Damaged(f"{'; '.join(problems)}. Restore from a copy, or build again with overwrite=True.")
    return count
