"""A researcher's marks on neighbors, kept in a JSON Lines file.

A mark names two chunks, each by dataset, document, token offset and text. So it holds at any sequence length, and for
any retriever over the same corpus. The ids that are saved with it are only hints, which are checked against those.
"""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import numpy as np

from workbench import store
from workbench.database import ChunkDatabase, Sample, Split
from workbench.database.retrieved import plain_text
from workbench.errors import InvalidValue, check_choice

if TYPE_CHECKING:
    import pandas as pd

LABELS = ("useful", "useless", "leak")
_PLACE = ("dataset", "document", "offset", "text")
_KEY = ("data_key", *_PLACE, *(f"neighbor_{name}" for name in _PLACE))
_COLUMNS = ("label", "comment", *_KEY, "neighbor_chunk", "sample_id", "chunk_id")


def _asked(split: Split, sample: Sample, chunk_id: int) -> tuple[str, int, int, str]:
    return (
        split.datasets[sample.dataset],
        int(sample.documents[chunk_id]),
        int(sample.offsets[chunk_id]),
        plain_text(split.database, sample.tokens[chunk_id], sample.mask[chunk_id]),
    )


def _given(database: ChunkDatabase, neighbor: int) -> tuple[str, int, int, str]:
    found = database.chunks(np.array([neighbor]))
    return (
        database.train.datasets[int(found.dataset[0])],
        int(found.document[0]),
        int(found.offset[0]),
        plain_text(database, found.tokens[0], found.mask[0]),
    )


def pair_record(split: Split, sample: Sample, chunk_id: int, neighbor: int) -> dict[str, Any]:
    values = (split.name, *_asked(split, sample, chunk_id), *_given(split.database, neighbor))
    return dict(zip(_KEY, values, strict=True)) | {"neighbor_chunk": int(neighbor)}


def _is_below(value: object, count: int) -> bool:
    return type(value) is int and 0 <= value < count


def _datasets(split: Split, name: str) -> list[int]:
    return [number for number, dataset in enumerate(split.datasets) if dataset == name]


def _places(split: Split, record: dict[str, Any]) -> Iterator[tuple[int, int]]:
    """Where the marked chunk may be. Its saved place comes first, since Megatron's epochs can repeat a chunk."""
    sample_id, chunk_id = record.get("sample_id", -1), record.get("chunk_id", -1)
    if _is_below(sample_id, split.num_samples) and _is_below(chunk_id, split.database.chunks_per_sample):
        yield sample_id, chunk_id
    for dataset in _datasets(split, record["dataset"]):
        yield from split.find_chunk(dataset, record["document"], record["offset"])


def _chunks(database: ChunkDatabase, record: dict[str, Any]) -> Iterator[int]:
    """The database ids that the marked neighbor may have."""
    if _is_below(record.get("neighbor_chunk"), len(database)):
        yield record["neighbor_chunk"]
    for dataset in _datasets(database.train, record["neighbor_dataset"]):
        if (first := database.first_chunk(dataset, record["neighbor_document"])) >= 0:
            ids = np.array(database.document_chunks(first), np.int64)
            yield from ids[database.chunks(ids).offset == record["neighbor_offset"]].tolist()


def _neighbor_id(database: ChunkDatabase, record: dict[str, Any]) -> int | None:
    given = tuple(record[f"neighbor_{name}"] for name in _PLACE)
    return next((chunk for chunk in _chunks(database, record) if _given(database, chunk) == given), None)


def _locate(database: ChunkDatabase, record: dict[str, Any]) -> dict[str, Any] | None:
    """The mark with the ids that its two chunks have in this folder, or None if the folder lacks either."""
    if (split := database.splits.get(str(record["data_key"]))) is None:
        return None
    asked, neighbor = tuple(record[name] for name in _PLACE), _neighbor_id(database, record)
    for sample_id, chunk_id in () if neighbor is None else _places(split, record):
        if _asked(split, split.sample(sample_id), chunk_id) == asked:
            return record | {"neighbor_chunk": neighbor, "sample_id": sample_id, "chunk_id": chunk_id}
    return None


def _number(text: str) -> float:
    """A table library may have written the offset 32 as 32.0, which must give the same key."""
    return int(value) if (value := float(text)).is_integer() else value


def _key(record: dict[str, Any]) -> str:
    return json.dumps([record[name] for name in _KEY])


class Marks:
    """Every change appends a line, under a lock, so several kernels can share the file. A pair's last line counts."""

    def __init__(self, path: Path) -> None:
        self._path = path.resolve()  # Every name of the file must lead to the same lock.
        self._state: object = None
        self._records: dict[str, dict[str, Any]] = {}
        self._by_chunk: dict[str, dict[str, dict[str, Any]]] = {}  # Each record, under both of its chunks.
        self._read()

    def version(self) -> object:
        """A value that changes whenever the file does."""
        status = self._path.stat() if self._path.exists() else None
        return status and (status.st_ino, status.st_mtime_ns, status.st_ctime_ns, status.st_size)

    def _read(self) -> dict[str, dict[str, Any]]:
        """The file is read again only if someone else has changed it."""
        if (state := self.version()) != self._state:
            lines = enumerate(store.read_text(self._path).split("\n") if state else [], 1)
            records = dict(self._parse(number, line) for number, line in lines if line.strip())
            self._records, self._by_chunk, self._state = {}, {}, state
            for key, record in records.items():
                self._keep(key, record)
        return self._records

    def _keep(self, key: str, record: dict[str, Any]) -> None:
        self._records[key] = record
        for names in (_KEY[: -len(_PLACE)], _KEY[-len(_PLACE) :]):
            self._by_chunk.setdefault(json.dumps([record[name] for name in names]), {})[key] = record

    def _on(self, *chunk: object) -> list[dict[str, Any]]:
        self._read()
        return [each for each in self._by_chunk.get(json.dumps(chunk), {}).values() if each["label"] or each["comment"]]

    def of_chunk(self, split: Split, sample: Sample, chunk_id: int) -> list[dict[str, Any]]:
        """The marks on the neighbors of a sample's chunk."""
        records = self._on(split.name, *_asked(split, sample, chunk_id))
        return [record for record in records if _neighbor_id(split.database, record) is not None]

    def of_neighbor(self, database: ChunkDatabase, neighbor: int) -> list[dict[str, Any]]:
        """The marks on a database chunk, as the neighbor of any chunk."""
        return [record for record in self._on(*_given(database, neighbor)) if _locate(database, record)]

    def _parse(self, number: int, line: str) -> tuple[str, dict[str, Any]]:
        try:
            record = json.loads(line, parse_float=_number)
            places = (record[prefix + name] for prefix in ("", "neighbor_") for name in ("document", "offset"))
            placed = all(isinstance(value, int | float) for value in places)
            if placed and record["label"] in (*LABELS, None) and isinstance(record["comment"], str):
                return _key(record), record
        except (ValueError, KeyError, TypeError, RecursionError):
            pass
        raise InvalidValue(f"{self._path}, line {number} is not a mark; correct it, or choose another file for marks.")

    def get(self, pair: dict[str, Any]) -> tuple[str | None, str]:
        record = self._read().get(_key(pair))
        return (record["label"], record["comment"]) if record else (None, "")

    def set(self, pair: dict[str, Any], **mark: Any) -> None:
        """Set the ``label``, the ``comment`` or both, and keep the other. No label and no comment removes the mark."""
        if mark.get("label"):
            check_choice("label", mark["label"], LABELS)
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self._path.with_name(f".{self._path.name}.lock"), timeout=10):
                new = {"label": None, "comment": "", **self._read().get(_key(pair), {}), **pair, **mark}
                self._append(json.dumps(new) + "\n")
                self._keep(_key(pair), new)
                self._state = self.version()
        except OSError as error:
            raise InvalidValue(f"The mark was not saved to {self._path} ({error}); choose another file.") from None

    def _append(self, line: str) -> None:
        """An editor may have saved the file in another encoding, or without a last line end."""
        with self._path.open("a+b", buffering=0) as file:
            size = file.tell()
            encoding = store.encoding_of(os.pread(file.fileno(), 4, 0))
            if encoding in ("utf-16", "utf-32"):
                encoding += "-le" if os.pread(file.fileno(), 1, 0) == b"\xff" else "-be"
            end = "\n".encode(encoding)
            is_open = size > 0 and os.pread(file.fileno(), len(end), max(size - len(end), 0)) != end
            data = end * is_open + line.encode(encoding)
            if file.write(data) != len(data):
                file.truncate(size)
                raise OSError("the disk is full")
            os.fsync(file.fileno())

    def table(self, database: ChunkDatabase) -> pd.DataFrame:
        """The marks whose two chunks are in this folder, with this folder's ids."""
        import pandas as pd

        located = [
            _locate(database, record) for record in self._read().values() if record["label"] or record["comment"]
        ]
        if others := located.count(None):
            warnings.warn(
                f"{others:,} of {len(located):,} marks in {self._path} are about text that {database.path} does not "
                "hold in that place. They stay in the file; read them with the folder in which they were made.",
                stacklevel=3,
            )
        return pd.DataFrame(list(filter(None, located)), columns=list(_COLUMNS))
