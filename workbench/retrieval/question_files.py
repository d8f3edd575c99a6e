"""Reading questions from SQuAD's JSON, from JSON Lines, and from DPR's tables."""

from __future__ import annotations

import ast
import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from workbench import store
from workbench.corpus.reading import read_text
from workbench.errors import InvalidValue, NotFound

_HEADER_WITHIN_ROWS = 30

# A question, its answers, and the title and text of the paragraph that it was written for, if there is one.
_Entry = tuple[str, list[str], tuple[str, str] | None]


def read_entries(path: store.StrPath, encoding: str | None) -> list[_Entry]:
    """Those that have an answer."""
    file = store.as_path("path", path)
    if not file.is_file():
        raise NotFound(f"{file} is no file; check the path of the questions.")
    content = read_text(file, encoding)
    is_json = re.match(r"\s*(\{|\[\s*[{\]])", content) or ".json" in file.name.lower()
    entries = list((_from_json if is_json else _from_table)(content, file))
    if not (entries := [entry for entry in entries if entry[1]]):
        raise InvalidValue(f"{file} holds no question with an answer; check the file.")
    return entries


def as_answers(value: Any, where: str) -> list[str]:
    """From a string, or a list of strings or of SQuAD's records, or such a record of lists."""
    if isinstance(value, dict) and "text" in value:
        value = value["text"]
    listed = value if isinstance(value, list | tuple | np.ndarray) else [value]
    texts = [entry.get("text") if isinstance(entry, dict) else entry for entry in listed]
    if not all(isinstance(text, str | int | float) for text in texts):
        raise InvalidValue(f"{where}: the answers are {value!r:.80}; give a list of strings.")
    return [str(text) for text in texts if str(text).strip()]


def _field(record: Any, where: str, *names: str) -> Any:
    fields = {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
    if (name := next((name for name in names if name in fields), None)) is None:
        raise InvalidValue(f"{where} has no field {names[0]!r}; add it, or check that the file holds questions.")
    return fields[name]


def _entry(record: Any, where: str, place: tuple[Any, Any] | None = None) -> _Entry:
    question = _field(record, where, "question")
    if place is None and "context" in record:
        place = record.get("title"), record["context"]
    if not isinstance(question, str) or not question.strip() or not isinstance(place[1] if place else "", str):
        raise InvalidValue(f"{where}: the question {question!r:.80} or its context is not text; correct it.")
    answers = [] if record.get("is_impossible") else as_answers(_field(record, where, "answers", "answer"), where)
    return question.strip(), answers, place and (str(place[0] or "").replace("_", " "), place[1])


def _json_values(content: str, file: Path) -> Iterator[tuple[str, Any]]:
    """One document, or a series of them as in JSON Lines."""
    decoder, start, line, counted = json.JSONDecoder(), 0, 1, 0
    while found := re.compile(r"\S").search(content, start):
        line, counted = line + content.count("\n", counted, found.start()), found.start()
        try:
            value, start = decoder.raw_decode(content, found.start())
        except (ValueError, RecursionError) as error:
            raise InvalidValue(f"{file} is not JSON ({error}); correct it.") from None
        yield f"{file}, line {line}", value


def _from_json(content: str, file: Path) -> Iterator[_Entry]:
    for where, value in _json_values(content, file):
        value = value.get("data", value) if isinstance(value, dict) else value
        for number, record in enumerate(value if isinstance(value, list) else [value], 1):
            place = f"{file}, record {number}" if isinstance(value, list) else where
            if not isinstance(record, dict) or "paragraphs" not in record:
                yield _entry(record, place)
                continue
            try:
                for paragraph in record["paragraphs"]:
                    context = record.get("title"), _field(paragraph, place, "context")
                    yield from (_entry(entry, place, context) for entry in _field(paragraph, place, "qas"))
            except TypeError:
                raise InvalidValue(f"{place}: 'paragraphs' and 'qas' must be lists; correct them.") from None


def _listed(cell: str, where: str) -> list[str]:
    """DPR writes a Python list. Anything without brackets is one answer."""
    if not (cell := cell.strip()).startswith("["):
        return as_answers(cell, where)
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return as_answers(parse(cell), where)
    raise InvalidValue(f"{where}: the answers {cell[:80]!r} are not a list of quoted strings; correct them.")


def _from_table(content: str, file: Path) -> Iterator[_Entry]:
    """DPR's two columns, or any number under a header that names ``question`` and ``answers``."""
    lines = [line for line in content.split("\n")[:200] if line.strip()]

    def evenness(separator: str) -> int:
        return sum(len(next(csv.reader([line], delimiter=separator))) == 2 for line in lines)

    header = re.compile(r'(?:^|[\t,;|]) *"?question"? *([\t,;|])|([\t,;|]) *"?question"? *$', re.IGNORECASE)
    named = next(filter(None, map(header.search, lines[:_HEADER_WITHIN_ROWS])), None)
    separator = (named[1] or named[2]) if named else "\t" if "\t" in content else max(",;|", key=evenness)
    reader = csv.reader(io.StringIO(content), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise InvalidValue(f"{file}, line {reader.line_num}: {error}; check its quotes.") from None
    # Without a header, the answers are the column of lists, and the question stands beside it.
    first = rows[0][1] if rows else []
    lists = [number for number, cell in enumerate(first) if cell.startswith("[") and cell.endswith("]")]
    answers, width = (lists[-1], len(first)) if lists else (1, 2)
    question = abs(answers - 1)
    for number, (_, row) in enumerate(rows[:_HEADER_WITHIN_ROWS]):
        names = [cell.lower().removesuffix("s") for cell in row]
        if {"question", "answer"} <= set(names):
            question, answers, width, rows = (
                names.index("question"),
                names.index("answer"),
                len(row),
                rows[number + 1 :],
            )
            break
    for line, row in rows:
        if len(row) <= max(question, answers) or any(row[width:]) or not row[question] or "\t" in row[question]:
            raise InvalidValue(
                f"{file}, line {line}: expected a question and its answers, in {width} fields between {separator!r}, "
                f"and found {row!r:.120}; correct the row, or name the columns 'question' and 'answers' in a header."
            )
        yield row[question], _listed(row[answers], f"{file}, line {line}"), None
