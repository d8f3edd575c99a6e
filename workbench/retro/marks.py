"""A researcher's marks on neighbours, kept in a JSON Lines file.

A mark names two chunks, each by dataset, document, token offset and text. So it holds at any sequence length, and for
any retriever over the same corpus.
"""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import numpy as np

from workbench import store
from workbench.corpus.reading import read_text
from workbench.errors import InvalidValue, check_choice
from workbench.retro.backend import Backend, Sample
from workbench.retro.retrieved import plain_text

if TYPE_CHECKING:
    import pandas as pd

LABELS = ("useful", "useless", "leak")
_PLACE = ("dataset", "document", "offset", "text")
_KEY = ("data_key", *_PLACE, *(f"neighbor_{name}" for name in _PLACE))
_COLUMNS = ("label", "comment", *_KEY, "neighbor_chunk")


def pair_record(backend: Backend, split: str, sample: Sample, chunk_id: int, neighbor: int) -> dict[str, Any]:
    found = backend.chunks(np.array([neighbor]))
    asked = (
        backend.dataset_name(split, sample.dataset),
        *(int(column[chunk_id]) for column in (sample.documents, sample.offsets)),
        plain_text(backend, sample.tokens[chunk_id], sample.mask[chunk_id]),
    )
    given = (
        backend.dataset_name("train", int(found.dataset[0])),
        *(int(column[0]) for column in (found.document, found.offset)),
        plain_text(backend, found.tokens[0], found.mask[0]),
    )
    return dict(zip(_COLUMNS[2:], (split, *asked, *given, int(neighbor)), strict=True))


def _key(record: dict[str, Any]) -> str:
    return json.dumps([record[name] for name in _KEY])


class Marks:
    """Every change rewrites the file at once, atomically and under a lock, so several kernels can share it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._state: object = None
        self._records: dict[str, dict[str, Any]] = {}
        self._read()

    def _read(self) -> dict[str, dict[str, Any]]:
        status = self._path.stat() if self._path.exists() else None
        state = status and (status.st_ino, status.st_mtime_ns, status.st_size)
        if state != self._state:
            lines = enumerate(read_text(self._path).split("\n") if status else [], 1)
            self._records = dict(self._parse(number, line) for number, line in lines if line.strip())
            self._state = state
        return self._records

    def _parse(self, number: int, line: str) -> tuple[str, dict[str, Any]]:
        try:
            record = json.loads(line)
            if record["label"] in (*LABELS, None) and isinstance(record["comment"], str):
                return _key(record), record
        except (ValueError, KeyError, TypeError, RecursionError):
            pass
        raise InvalidValue(f"{self._path}, line {number} is not a mark; correct it, or choose another file for marks.")

    def get(self, pair: dict[str, Any]) -> tuple[str | None, str]:
        record = self._read().get(_key(pair))
        return (record["label"], record["comment"]) if record else (None, "")

    def set(self, pair: dict[str, Any], label: str | None, comment: str) -> None:
        """No label and no comment removes the mark."""
        mark = {"label": label and check_choice("label", label, LABELS), "comment": str(comment)}
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self._path.with_name(f".{self._path.name}.lock"), timeout=10):
                self._state = ()
                records = dict(self._read())
                records[_key(pair)] = {**mark, **pair, **records.get(_key(pair), {}), **mark}
                kept = (record for record in records.values() if record["label"] or record["comment"])
                with store.atomic_write(self._path.resolve()) as temporary:
                    temporary.write_text("".join(json.dumps(record) + "\n" for record in kept), encoding="utf-8")
        except OSError as error:
            raise InvalidValue(f"The mark was not saved to {self._path} ({error}); choose another file.") from None
        finally:
            self._state = ()

    def table(self) -> pd.DataFrame:
        import pandas as pd

        return pd.DataFrame(list(self._read().values()), columns=list(_COLUMNS))
