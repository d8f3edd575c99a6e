"""The text that an index is built from, and the check that a corpus has not changed since."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from workbench import store
from workbench.corpus import Blend, Corpus
from workbench.corpus.duplicates import Documents
from workbench.errors import Conflict, WorkbenchError

_NOTE = ".corpus.json"  # Outside the manifest, because a place on disk decides nothing.


class Source(Protocol):
    """Named datasets of documents, such as a split of a Retro folder. Workers receive it, so it must pickle."""

    datasets: list[str]

    def documents(self) -> list[Documents]: ...

    def title(self, dataset: int, document: int) -> str: ...


class BlendSource:
    def __init__(self, blend: Blend) -> None:
        self.datasets, self.corpora = list(blend.parts), [corpus for corpus, _ in blend.parts.values()]

    def documents(self) -> list[Documents]:
        return list(map(Documents.of, self.corpora))

    def title(self, dataset: int, document: int) -> str:
        return self.corpora[dataset].title(document)


def _files(corpus: Corpus) -> list[Path]:
    """The folder of one of our corpora, or else the files that hold its tokens and documents."""
    if corpus.storage.folder:
        return [corpus.storage.folder.path]
    index = Path(f"{corpus.prefix}.idx")
    return [index, Path(f"{corpus.prefix}.bin")] if index.exists() else [corpus.path]


def _content(path: Path) -> str:
    if path.is_dir():
        return store.fingerprint(store.read_manifest(path / store.MANIFEST).files)
    return store.fingerprint_file(path)


def _state(path: Path) -> list[int]:
    """While this stays the same, a large file need not be read again."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def describe_corpora(corpora: list[Corpus], root: Path) -> list[dict[str, Any]]:
    """Where the corpora are, seen from the index in ``root``, and what they hold."""
    entries = []
    for corpus in corpora:
        for path in _files(corpus):
            with suppress(OSError, WorkbenchError):  # An open corpus can be read after its files were deleted.
                content = corpus.storage.fingerprint if path.is_dir() else _content(path)
                state = None if path.is_dir() else _state(path)
                entries.append({"places": [os.path.relpath(path, root), str(path)], "state": state, "content": content})
    return entries


def note_corpora(entries: list[dict[str, Any]], root: Path, inputs: dict[str, Any]) -> None:
    with suppress(OSError):  # A finished index may be on a read-only disk.
        store.write_json(root / _NOTE, {"inputs": inputs, "corpora": entries})


def check_corpora(folder: store.Folder) -> None:
    """Refuse an index whose corpus now holds other text. One whose corpus is gone has all that it needs."""
    try:
        note = store.read_json(folder.path / _NOTE)
        entries = note["corpora"] if note["inputs"] == folder.inputs else []
        noted = [([Path(os.path.normpath(folder.path / p)) for p in e["places"]], e) for e in entries]
    except FileNotFoundError:
        return
    except (KeyError, TypeError, WorkbenchError):
        raise Conflict(f"{folder.path / _NOTE} is damaged; run the same build again, which writes it anew.") from None
    for places, entry in noted:
        with suppress(OSError, StopIteration):
            path = next(place for place in places if place.exists())
            if _state(path) != entry.get("state") and _content(path) != entry.get("content"):
                raise Conflict(
                    f"{path} has changed since the index in {folder.path} was built from it; build the index again "
                    "with overwrite=True."
                )
