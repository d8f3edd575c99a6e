"""Reading questions with answers from the files of the common question sets."""

import csv
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from workbench.corpus.reading import Options, whole_records
from workbench.corpus.reading.delimited import Table
from workbench.corpus.reading.fields import find_column, nested_values
from workbench.corpus.reading.sources import format_by_ending
from workbench.corpus.reading.stream import TextFile
from workbench.errors import InvalidValue, NotFound
from workbench.retrieval.answers import as_answers, parse_printed

QUESTION = ("question", "questions", "query", "qText", "utterance", "input")
ANSWERS = ("answers", "answer", "golden_answers", "gold_answers", "possible_answers", "targetValue", "output")
_ID = re.compile(r"[A-Za-z_.:-]*[0-9][A-Za-z0-9_.:-]*")
_DESCRIPTION = re.compile(r'\(description (?:"((?:[^"\\]|\\.)*)"|([^)]*))\)')  # An answer of WebQuestions.


class Entry(NamedTuple):
    """A question, and the paragraph that it was written for if the file gives one."""

    question: str
    answers: list[str]
    paragraph: str | None = None
    title: str = ""
    are_patterns: bool = False


def find_spelling(spellings: tuple[str, ...], names: Collection[Any], where: str) -> str | None:
    return next((found for name in spellings if (found := find_column(name, names, where))), None)


def table_text(file: Path, options: Options) -> str | None:
    """The text of a table, or None for a file that ``whole_records`` reads."""
    if not file.is_file():
        raise NotFound(f"{file} is no file; check the path of the questions.")
    if format_by_ending(file) in ("parquet", "arrow"):
        return None
    stream = TextFile(file, options.encoding)
    return None if format_by_ending(file) == "json" or re.match(r"\s*(\{|\[\s*[{\]])", stream.head) else stream.text()


def _separator_without_header(text: str) -> str:
    """A tab if there is one, because DPR's ``.csv`` files use tabs. Otherwise the one that best gives two columns."""
    if "\t" in text:
        return "\t"
    lines = text.split("\n")[:200]
    return max(",;|", key=lambda mark: sum(len(next(csv.reader([line], delimiter=mark))) == 2 for line in lines))


def find_table(text: str, is_header: Callable[[tuple[str, ...]], bool]) -> Table:
    return replace(Table.find(text, "\t", is_header) or Table(_separator_without_header(text)), spaced=True)


def table_rows(table: Table, text: str, options: Options, name: str) -> Iterator[tuple[str, list[str]]]:
    """Each row that is not empty, with the words for its place."""
    for line, row in table.rows(text, 1, options, name):
        if any(cells := [cell.strip() for cell in row]):
            yield f"{name}, line {line}", cells


@dataclass(frozen=True)
class QuestionReader:
    """Reads a file whose questions and answers are in fields with one of these names.

    If ``answers`` is empty, only the questions are read, and the file need have no answers.
    """

    options: Options
    question: tuple[str, ...]
    answers: tuple[str, ...]
    are_patterns: bool

    def read(self, file: Path) -> Iterator[Entry]:
        if (text := table_text(file, self.options)) is not None:
            yield from self._from_table(text, str(file))
            return
        for where, record in whole_records(file, self.options):
            yield from self._from_record(record, where)

    def _missing(self, role: str, names: Collection[Any], where: str) -> InvalidValue:
        wanted, other = (self.question[0], "") if role == "question" else (self.answers[0], ", or pass their qrels=")
        remedy = f"name the field in {role}_field{other}" if self.answers else "give it that name"
        return InvalidValue(
            f"{where} has no field {wanted!r} (found: {', '.join(map(repr, list(names)[:12])):.300}); {remedy}."
        )

    def _from_record(self, record: Any, where: str) -> Iterator[Entry]:
        """A record is a question, or it holds a list of records: SQuAD nests data, paragraphs and ``qas``."""
        if not isinstance(record, dict):
            raise InvalidValue(f"{where}: a question must be an object, and not {record!r:.80}; correct it.")
        record = record | nested_values((*self.question, *self.answers), record, where)
        question = find_spelling(self.question, record, where)
        if question and isinstance(record[question], dict):  # pandas and MS MARCO write one object for each column.
            columns = {name: column for name, column in record.items() if isinstance(column, dict)}
            for key in record[question]:
                yield self._entry({name: column.get(key) for name, column in columns.items()}, f"{where}, row {key}")
        elif question and not isinstance(record[question], list):
            yield self._entry(record, where)
        elif nested := find_spelling(("data", "paragraphs", "qas", "questions"), record, where):
            if not isinstance(record[nested], list):
                raise InvalidValue(f"{where}: {nested!r} and what it nests must be lists of objects; correct them.")
            place = {name: record[name] for name in ("title", "context") if name in record}
            for number, inner in enumerate(record[nested], 1):
                inner = inner | place if isinstance(inner, dict) else inner
                yield from self._from_record(inner, f"{where}, item {number} of {nested!r}")
        elif record.keys() != {"header"}:  # That is the first line of an MRQA file.
            raise self._missing("question", record, where)

    def _entry(self, record: dict[str, Any], where: str) -> Entry:
        question, paragraph = record[find_spelling(self.question, record, where) or ""], record.get("context")
        if not isinstance(question, str) or not question.strip():
            raise InvalidValue(f"{where}: the question {question!r:.80} is not text; correct it.")
        if record.get("is_impossible") or not self.answers:
            return Entry(question.strip(), [])
        if (field := find_spelling(self.answers, record, where)) is None:
            raise self._missing("answers", record, where)
        value = record[field]
        if field == "targetValue":
            value = [quoted.replace('\\"', '"') or bare for quoted, bare in _DESCRIPTION.findall(str(value))]
        answers = as_answers(value, where) + as_answers(record.get("answer_aliases"), where)
        paragraph = paragraph if isinstance(paragraph, str) and paragraph.strip() else None  # HotpotQA's is a list.
        return Entry(question.strip(), answers, paragraph, str(record.get("title") or "").replace("_", " "))

    def _columns_without_header(self, rows: list[list[str]], name: str) -> tuple[int, int, int]:
        """The column of the question, that of the answers, and the number of columns."""
        first = rows[0]
        if find_spelling(self.question[:3], first, name):
            raise self._missing("answers", first, f"The header of {name}")
        if find_spelling(self.answers[:2], first, name) and not first[0].endswith("?"):
            raise self._missing("question", first, f"The header of {name}")
        if lists := [number for number, cell in enumerate(first) if cell.startswith("[") and cell.endswith("]")]:
            return abs(lists[-1] - 1), lists[-1], len(first)
        if not self.answers:  # Any of the columns could be the text.
            raise self._missing("question", first, f"The first row of {name}")
        if all(_ID.fullmatch(row[0]) for row in rows):
            if len(first) == 3:
                return 1, 2, 3
            raise InvalidValue(
                f"{name} seems to hold ids and queries, such as {first!r:.120}, and no answers; pass their qrels=, or "
                "name the columns 'question' and 'answers' in a header."
            )
        return 0, 1, 2

    def _from_table(self, text: str, name: str) -> Iterator[Entry]:
        """A table whose header names the fields, DPR's two columns, or CuratedTREC's id, type, question and pattern."""

        def columns(names: tuple[str, ...]) -> list[int]:
            fields = (find_spelling(role, names, name) for role in (self.question, self.answers))
            return [names.index(field) for field in fields if field]

        table = find_table(text, lambda names: len(columns(names)) == 1 + bool(self.answers))
        if not (rows := list(table_rows(table, text, self.options, name))):
            return
        is_trec = not table.names and rows[0][1][1:2] == ["factoid"] and len(rows[0][1]) == 4
        if table.names:
            question, answers, width = columns(table.names)[0], columns(table.names)[-1], len(table.names)
        else:
            question, answers, width = (
                (2, 3, 4) if is_trec else self._columns_without_header([r for _, r in rows], name)
            )
        for where, row in rows:
            whole = len(row) > max(question, answers) and not any(row[width:]) and row[question]
            if not whole or ("\t" in row[question] and not table.names):  # Such a tab may be a lost separator.
                raise InvalidValue(
                    f"{where}: expected a question and its answers, in {width} fields between {table.separator!r}, and "
                    f"found {row!r:.120}; correct the row, or name the columns 'question' and 'answers' in a header."
                )
            cell: Any = row[answers] if self.answers else ""
            # A pattern may start with a bracket. In any other cell, that starts a list.
            if cell.startswith("[") and not (is_trec or self.are_patterns) and (cell := parse_printed(cell)) is None:
                raise InvalidValue(f"{where}: the answers {row[answers]!r:.80} are no list of strings; correct them.")
            yield Entry(row[question], as_answers(cell, where), are_patterns=is_trec)
