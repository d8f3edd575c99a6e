"""CSV and TSV. Every cell stays the string that it was saved as."""

from __future__ import annotations

import csv
import io
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from workbench.corpus.reading.records import MAX_RECORD_BYTES, Options, Records, find_column, match_columns
from workbench.corpus.reading.stream import StreamReader
from workbench.errors import InvalidValue

_HEADER_WITHIN_LINES = 30


class DelimitedReader(StreamReader):
    too_large_remedy = "look there for a quote that is never closed"

    def __init__(self, path: Path, options: Options, usual_separator: str) -> None:
        super().__init__(path, options)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
        self._separator, self._header_line, self._header = self._find_header(usual_separator)
        found = match_columns(options, self._header, f"{self.name}, line {self._header_line}")
        self._columns = {role: None if name is None else self._header.index(name) for role, name in found.items()}

    def _find_header(self, usual: str) -> tuple[str, int, list[str]]:
        """The first line that names the required fields. Titles, comments and ``sep=;`` may stand above it."""
        required = [name for role, name in self._options.fields.items() if role not in self._options.optional]
        candidates = [
            (separator, number, [name.strip() for name in next(csv.reader([line], delimiter=separator))])
            for number, line in enumerate(self.head.split("\n")[:_HEADER_WITHIN_LINES], 1)
            for separator in dict.fromkeys(usual + ",\t;|")
            if line.strip()
        ]
        if not candidates:
            raise InvalidValue(f"{self.name} is empty, and a table needs a header; fill it, or leave it out.")
        named = [found for found in candidates if all(find_column(name, found[2], self.name) for name in required)]
        first = [found for found in named or candidates if found[1] == (named or candidates)[0][1]]
        return max(first, key=lambda found: len(found[2]))

    def _rows(self, lines: Iterable[str]) -> Any:
        quoting = csv.QUOTE_MINIMAL if self._options.quoted else csv.QUOTE_NONE
        # A header that was typed as "id, text" announces a space after each separator.
        spaced = f"{self._separator} " in self.head.split("\n")[self._header_line - 1]
        return csv.reader(lines, delimiter=self._separator, quoting=quoting, strict=True, skipinitialspace=spaced)  # type: ignore[arg-type]

    def cut(self, data: bytes, line: int) -> int:
        lines = io.BytesIO(data[: super().cut(data, line)]).readlines()
        whole = skipped = max(0, self._header_line + 1 - line)
        rows = self._rows(text.decode(errors="replace") for text in lines[skipped:])
        try:
            for _ in rows:
                whole = skipped + rows.line_num
        except csv.Error:
            if skipped + rows.line_num < len(lines):  # A real fault, which parsing will name.
                whole = len(lines)
        return sum(map(len, lines[:whole]))

    def parse(self, text: str, line: int) -> Records:
        records = Records({role: [] for role in self._columns}, [])
        first = number = max(line, self._header_line + 1)
        rows = self._rows(itertools.islice(io.StringIO(text, newline="\n"), first - line, None))
        width = len(self._header)
        needed = max(index + 1 for index, name in enumerate(self._header) if name)
        try:
            for row in rows:
                # A row of one quoted empty cell is an empty document; blank lines and rows of separators are nothing.
                if "".join(row).strip() or (row == [""] and width == 1):
                    if len(row) < needed or "".join(row[width:]).strip():
                        raise InvalidValue(
                            f"{self.name}, line {number}: this row has {len(row)} fields and the header has {width}; "
                            f"add what is missing, or put quotes round text that holds {self._separator!r}."
                        )
                    for role, index in self._columns.items():
                        records.columns[role].append("" if index is None else row[index])
                    records.lines.append(number)
                number = first + rows.line_num
        except csv.Error as error:
            raise InvalidValue(
                f"{self.name}, line {number}: the quoting is broken ({error}); double the quotes inside quoted text, "
                "or pass quoted=False if the file does not quote its fields."
            ) from None
        return records
