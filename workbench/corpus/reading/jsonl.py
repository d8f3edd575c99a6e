"""JSON Lines, and JSON files that hold a list of records."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench.corpus.reading.records import Options, Records, as_text, find_column, missing_column
from workbench.corpus.reading.stream import StreamReader
from workbench.errors import InvalidValue

_SPACE = re.compile(r"\s*")


class _Number(str):
    """A JSON number, kept as it was spelled."""

    __slots__ = ()


_DECODER = json.JSONDecoder(parse_int=_Number, parse_float=_Number, parse_constant=lambda _: None, strict=False)


class JsonReader(StreamReader):
    too_large_remedy = "save the file as JSON Lines, a record a line"

    def __init__(self, path: Path, options: Options) -> None:
        super().__init__(path, options)
        first = self.head.lstrip().partition("\n")[0].strip()
        self._by_line = not first.startswith("[") and first != "{"

    def cut(self, data: bytes, line: int) -> int:
        return super().cut(data, line) if self._by_line else 0

    def _values(self, text: str, line: int) -> Iterator[tuple[int, Any]]:
        try:
            if self._by_line:
                for line, record in enumerate(text.split("\n"), line):  # noqa: B020 - the error below names the line
                    if record := record.lstrip("\ufeff").strip():
                        yield line, _DECODER.decode(record)
                return
            position = _skip(text, 0)
            in_list = text.startswith("[", position)
            position, counted = _skip(text, position + in_list), 0
            while (not text.startswith("]", position)) if in_list else position < len(text):
                line, counted = line + text.count("\n", counted, position), position
                value, position = _DECODER.raw_decode(text, position)
                yield line, value
                position = _skip(text, position)
                position = _skip(text, position + text.startswith(",", position))
            if text[position + 1 :].strip():
                raise json.JSONDecodeError("Extra data", text, _skip(text, position + 1))
        except json.JSONDecodeError as error:
            raise InvalidValue(
                f"{self.name}, line {line if self._by_line else error.lineno}: this is not valid JSON ({error.msg}, "
                f"column {error.colno}); correct or remove that record."
            ) from None
        except RecursionError:
            raise InvalidValue(f"{self.name}, line {line}: JSON nests too deeply; keep it under 500 levels.") from None

    def parse(self, text: str, line: int) -> Records:
        options = self._options
        records = Records({role: [] for role in options.fields}, [])
        known: dict[tuple[str, ...], dict[str, str | None]] = {}
        for number, record in self._values(text, line):
            where = f"{self.name}, line {number}"
            if not isinstance(record, dict):
                raise InvalidValue(f'{where}: a record must be a JSON object, like {{"text": "..."}}; correct it.')
            if (keys := tuple(record)) not in known:
                known[keys] = {role: find_column(name, keys, where) for role, name in options.fields.items()}
            for role, key in known[keys].items():
                if key is None and role != "title":
                    raise missing_column(role, options.fields[role], keys, where)
                records.columns[role].append("" if key is None else as_text(record[key], role, options, where))
            records.lines.append(number)
        titled = any(columns.get("title") for columns in known.values())
        if line == 1 and known and not titled and "title" in options.fields.keys() - options.optional:
            raise missing_column("title", options.fields["title"], next(iter(known)), self.name)
        return records


def _skip(text: str, position: int) -> int:
    match = _SPACE.match(text, position)
    return match.end() if match else position
