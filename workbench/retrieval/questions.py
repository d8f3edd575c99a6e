"""Labelled questions, and whether a block answers one."""

from __future__ import annotations

import ast
import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench import store
from workbench.corpus import ICTBlocks
from workbench.corpus.reading import read_text
from workbench.errors import InvalidValue, NotFound, check_choice, check_int
from workbench.retrieval.blocks import Blocks, row_ranges, sample_rows

if TYPE_CHECKING:
    import pandas as pd

_WORD = re.compile(r"(?:[^\W_]|[\u0300-\u036f])+|\S")
_HEADER_WITHIN_ROWS = 30

# A question, its answers, and the title and text of the paragraph that it was written for, if there is one.
_Entry = tuple[str, list[str], tuple[str, str] | None]


def _words(text: str) -> str:
    """DPR's answer match compares runs of words, without regard to case."""
    return f" {' '.join(_WORD.findall(unicodedata.normalize('NFD', text).lower()))} "


def _spaced(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


class Questions:
    """Questions with their ``answers``, or with the ``paragraphs`` that they were written for, or both.

    Args:
        match: Which blocks count as right: the question's own ``"paragraph"``, or any that holds an ``"answer"``. By
            default the paragraph, where there is one.
    """

    def __init__(
        self,
        texts: Sequence[str],
        answers: Sequence[Sequence[str]] | None = None,
        paragraphs: Sequence[str] | None = None,
        *,
        titles: Sequence[str] | None = None,
        match: str | None = None,
    ) -> None:
        self.texts = [] if isinstance(texts, str) else list(texts)
        self.answers = None if answers is None else [_answers(a, f"answers[{n}]") for n, a in enumerate(answers)]
        self.paragraphs = None if paragraphs is None else list(paragraphs)
        self._titles = [""] * len(self.texts) if titles is None else list(titles)
        if not self.texts or not all(isinstance(text, str) for text in (*self.texts, *(self.paragraphs or ()))):
            raise InvalidValue("texts and paragraphs must be lists of strings, with at least one question.")
        for name, column in (("answers", self.answers), ("paragraphs", self.paragraphs), ("titles", self._titles)):
            if column is not None and len(column) != len(self.texts):
                raise InvalidValue(f"There are {len(column):,} {name} for {len(self):,} questions; give one for each.")
        usual = "answer" if self.paragraphs is None else "paragraph"
        self.match = check_choice("match", usual if match is None else match, ("paragraph", "answer"))
        if (self.paragraphs if self.match == "paragraph" else self.answers) is None:
            raise InvalidValue(f"match={self.match!r} needs each question's {self.match}s, and these have none.")

    @classmethod
    def read(cls, path: store.StrPath, *, match: str | None = None, encoding: str | None = None) -> Questions:
        """From SQuAD-style JSON; from JSON or JSON Lines with ``question`` and ``answers``; or from DPR's table of a
        question and a list of answers. Questions that have no answer are left out."""
        file = store.as_path("path", path)
        if not file.is_file():
            raise NotFound(f"{file} is no file; check the path of the questions.")
        content = read_text(file, encoding)
        is_json = re.match(r"\s*(\{|\[\s*[{\]])", content) or ".json" in file.name.lower()
        entries = list((_from_json if is_json else _from_table)(content, file))
        if not (entries := [entry for entry in entries if entry[1]]):
            raise InvalidValue(f"{file} holds no question with an answer; check the file.")
        texts, answers, places = zip(*entries, strict=True)
        titles, paragraphs = zip(*places, strict=True) if all(places) else (None, None)
        return cls(texts, answers, paragraphs, titles=titles, match=match)

    @classmethod
    def cloze(cls, blocks: ICTBlocks, limit: int | None = None, seed: int = 0) -> Questions:
        """A sentence from each of at most ``limit`` blocks. Its paragraph is what is left of its block."""
        if not isinstance(blocks, ICTBlocks):
            raise InvalidValue(f"blocks={blocks!r:.200} is not valid; give ICTBlocks.")
        size = len(blocks) if limit is None else check_int("limit", limit)
        rows = sample_rows(len(blocks), size, check_int("seed", seed, 0))
        _, queries, rests = zip(*map(blocks._cloze, rows), strict=True)
        return cls(blocks._decode(list(queries)), None, blocks._decode(list(rests)), titles=blocks.titles(rows))

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def passages(self) -> pd.DataFrame:
        """The distinct paragraphs, with ``title`` and ``text``: blocks to search, once distractors are added."""
        import pandas as pd

        if self.paragraphs is None:
            raise InvalidValue("These questions come without paragraphs; search passages of your own.")
        table = pd.DataFrame({"title": self._titles, "text": self.paragraphs})
        return table.drop_duplicates(ignore_index=True)

    def _check_answerable(self, blocks: Blocks) -> None:
        if self.match == "paragraph" and self.paragraphs:
            missing = set(map(_spaced, self.paragraphs))
            for rows in row_ranges(len(blocks)):
                if not (missing := missing - set(map(_spaced, blocks.texts(rows)))):
                    return
            raise InvalidValue(
                f"{len(missing):,} of the questions' paragraphs are not among the blocks, such as "
                f"{min(missing)[:60]!r}; add questions.passages to them, or read the questions with match='answer'."
            )

    def _right(self, number: int, texts: Sequence[str]) -> Iterator[bool]:
        """Whether each of these texts answers a question."""
        if self.match == "paragraph" and self.paragraphs:
            return map(_spaced(self.paragraphs[number]).__eq__, map(_spaced, texts))
        assert self.answers is not None
        answers = [_words(answer) for answer in self.answers[number]]
        return (any(answer in words for answer in answers) for words in map(_words, texts))

    def _ranks(self, blocks: Blocks, rows: np.ndarray) -> np.ndarray:
        """For (question, k) results: the place of the first right one, from 1, or infinity. -1 is never right."""
        ranks = np.full(len(self), np.inf)
        for numbers in row_ranges(len(self), 1024):
            wanted = np.unique(rows[numbers][rows[numbers] >= 0])
            texts = dict(zip(wanted.tolist(), blocks.texts(wanted), strict=True))
            for number in numbers:
                found = [texts[row] for row in rows[number].tolist() if row >= 0]
                ranks[number] = next((n for n, right in enumerate(self._right(number, found), 1) if right), np.inf)
        return ranks

    def __repr__(self) -> str:
        return f"Questions({len(self):_}, match={self.match!r})"


def _answers(value: Any, where: str) -> list[str]:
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
    answers = [] if record.get("is_impossible") else _answers(_field(record, where, "answers", "answer"), where)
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
        return _answers(cell, where)
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return _answers(parse(cell), where)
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
