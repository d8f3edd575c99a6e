"""What every reader takes and gives."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from workbench.errors import InvalidValue, check_bool, check_choice

FORMATS = ("text", "markdown", "jsonl", "json", "csv", "tsv", "parquet")
MAX_RECORD_BYTES = 64 << 20


@dataclass(frozen=True)
class Options:
    """``fields`` maps a role to the column that fills it; those in ``optional`` may be absent."""

    fields: dict[str, str] = field(default_factory=lambda: {"text": "text", "title": "title"})
    optional: tuple[str, ...] = ("title",)
    documents: str = "auto"
    title_pattern: str | None = None
    format: str | None = None
    encoding: str | None = None
    quoted: bool = True

    def __post_init__(self) -> None:
        check_choice("documents", self.documents, ("auto", "file", "line", "block", "title"))
        object.__setattr__(self, "quoted", check_bool("quoted", self.quoted))
        for role, name in self.fields.items():
            if not isinstance(name, str):
                raise InvalidValue(f"{role}_field={name!r} is not valid; give a column's name as a string.")
        if self.format is not None:
            check_choice("format", self.format, FORMATS)
        if self.title_pattern is not None:
            if self.documents not in ("auto", "title"):
                raise InvalidValue(f"title_pattern is not used with documents={self.documents!r}; drop one of them.")
            try:
                re.compile(self.title_pattern)
            except (re.error, TypeError) as error:
                raise InvalidValue(f"title_pattern={self.title_pattern!r} is no regular expression: {error}.") from None
        try:
            codecs.lookup(self.encoding or "utf-8")
        except (LookupError, TypeError):
            raise InvalidValue(f"encoding={self.encoding!r} is not known; give a name such as 'cp1252'.") from None


class Piece(NamedTuple):
    """A part of a file that holds whole records: bytes of decoded text, or rows of a Parquet file."""

    start: int
    size: int
    line: int


@dataclass
class Records:
    """A column of strings for each role, and the line (or row) at which each record starts, from 1."""

    columns: dict[str, list[str]]
    lines: list[int]


class Reader(Protocol):
    name: str

    def pieces(self, size: int) -> list[Piece]:
        """Cut the file into pieces of about ``size`` bytes."""

    def read(self, piece: Piece | None = None) -> Iterator[Records]:
        """The records of one piece, or of the whole file."""


def _plain(name: object) -> str:
    return re.sub(r"[\s_-]+", "", str(name)).casefold()


def find_column(wanted: str, names: Iterable[Any], where: str) -> Any:
    """The column called ``wanted``, ignoring case and spacing if none is called exactly so; else ``None``."""
    names = list(names)
    found = [name for name in names if name == wanted] or [name for name in names if _plain(name) == _plain(wanted)]
    if len(found) > 1:
        raise InvalidValue(f"{where} has several fields called {wanted!r}: {found}; rename all but one.")
    return found[0] if found else None


def missing_column(role: str, wanted: str, names: Iterable[Any], where: str) -> InvalidValue:
    shown = ", ".join(repr(str(name)[:40]) for name in list(names)[:12]) or "none"
    return InvalidValue(f"{where} has no field {wanted!r} (found: {shown}); add it, or name another in {role}_field.")


def match_columns(options: Options, names: Iterable[Any], where: str) -> dict[str, Any]:
    """For each role, the table's column, or ``None`` for an optional one that is absent."""
    names = list(names)
    found = {role: find_column(wanted, names, where) for role, wanted in options.fields.items()}
    for role, name in found.items():
        if name is None and role not in options.optional:
            raise missing_column(role, options.fields[role], names, where)
    return found


def as_text(value: object, role: str, options: Options, where: str) -> str:
    """A cell as a string. The text itself must be one already; a title or a group may be a number."""
    if type(value) is str:
        return value
    if value is None and role == "title":
        return ""
    if value is None or role == "text" or isinstance(value, bytes | dict):
        shown = "null" if value is None else f"{str(value)[:40]}, which is not a string"
        raise InvalidValue(f"{where}: the field {options.fields[role]!r} is {shown}; correct or remove that record.")
    return str(value)
