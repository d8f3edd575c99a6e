"""How much of each item of a test set is in an indexed corpus."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from workbench import launch, store
from workbench.corpus import Corpus, building
from workbench.corpus.duplicates import Documents
from workbench.corpus.reading import Options
from workbench.corpus.reading.stream import TextFile
from workbench.errors import InvalidValue
from workbench.matching.runs import SharedRuns
from workbench.retrieval.question_files import QUESTION, QuestionReader
from workbench.retrieval.questions import Questions

if TYPE_CHECKING:
    from workbench.matching.suffixes import SuffixIndex

_TOKENS_AT_ONCE = 1 << 18
_SHORT_DOCUMENT = 256  # In a longer one, the spelling of the first word hardly changes the result.
_OTHER_FIELDS = ("text", "prompt", "problem", "sentence")
_EDGE_TOKENS = 4
_COLUMNS = {"longest": "int64", "covered": "float64", "dataset": str, "document": "Int64", "title": str}
_COLUMNS |= {"offset": "Int64", "tokens": "int64", "shared": str}


def _is_path(item: Any) -> bool:
    """Whether a string is a path: it exists, or it is one word with a slash or a file's ending."""
    return isinstance(item, str) and (os.path.exists(item) or bool(re.fullmatch(r"\S+\.\w+|~\S+|\S*/\S+", item)))


def _read(file: Path) -> list[str]:
    """Every question or text in a file, with or without an answer. In a ``.txt`` file, each line is one."""
    if file.is_file() and ".txt" in map(str.lower, file.suffixes):
        return [line for line in TextFile(file, None).text().split("\n") if line.strip()]
    reader = QuestionReader(Options({}, text_after_quotes=True), (*QUESTION, *_OTHER_FIELDS), (), False)
    try:
        return [entry.question for entry in reader.read(file)]
    except InvalidValue as error:
        raise InvalidValue(f"{error} Or pass the texts as a list, a Corpus or Questions.") from None


def _opened(items: Any) -> Any:
    """A corpus, or an iterable of texts."""
    if isinstance(items, os.PathLike) or _is_path(items):
        if store.kind_of(path := store.as_path("items", items)) == building.KIND:
            return Corpus.open(path)
        return Questions.read(path).texts if path.is_dir() else _read(path)
    if isinstance(items, Questions):
        return items.texts
    if isinstance(items, Mapping | pd.DataFrame | bytes) or not isinstance(items, Iterable):
        raise InvalidValue(f"items={items!r:.80} is not valid; give a list of texts, a Corpus, or Questions.")
    if isinstance(items, list | tuple) and items and all(_is_path(each) and os.path.isfile(each) for each in items):
        raise InvalidValue(f"items={items!r:.80} is a list of files; check each file in a call of its own.")
    return [items] if isinstance(items, str) else items


def _of_text(index: SuffixIndex, text: str) -> list[Any]:
    """An item may stand in the corpus after a space or without one, which changes its first tokens."""
    return index.speller.plain(text) if text[:1].strip() else [index.speller.encode(text)[0]]


def _spellings(index: SuffixIndex, items: Any) -> Iterator[list[Any]]:
    """For each item, the sequences of ids that it may have in the corpus."""
    if not isinstance(items, Corpus):
        for number, item in enumerate(items):
            yield _of_text(index, item) if isinstance(item, str) else [index.check_ids(item, f"items[{number}]")]
        return
    readable = items.tokenizer and index.tokenizer
    other = readable and items.require_tokenizer().fingerprint != index.require_tokenizer().fingerprint
    for number, ids in enumerate(Documents.of(items).texts()):
        own = [] if other else [tuple(index.check_ids(ids, f"Document {number}").tolist())]
        typed = _of_text(index, items.text(number)) if other or (readable and len(ids) <= _SHORT_DOCUMENT) else []
        yield list(dict.fromkeys(map(tuple, own + typed)))


def _batches(spellings: Iterator[list[Any]]) -> Iterator[list[list[Any]]]:
    batch, size = [], 0
    for item in spellings:
        batch.append(item)
        if (size := size + sum(len(ids) + 1 for ids in item)) >= _TOKENS_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _rows(index: SuffixIndex, batch: list[list[Any]], min_tokens: int) -> Iterator[tuple[Any, ...]]:
    spellings = [ids for item in batch for ids in item]
    runs = SharedRuns(spellings, index.shards, index.shards[0].tokens.dtype)
    covered = runs.covered(min_tokens)
    for first, end in itertools.pairwise([0, *itertools.accumulate(map(len, batch))]):
        best = max(range(first, end), key=lambda row: (runs.longest[row], covered[row]))
        length, size = int(runs.longest[best]), int(runs.sizes[best])
        if not length:
            yield 0, 0.0, "", None, "", None, size, ""
            continue
        hit = index.hit_at(int(runs.shard[best]), int(runs.position[best]), length)
        count, typed = (
            covered[best],
            index.tokenizer and isinstance(spellings[best], tuple) and -1 not in spellings[best],
        )
        # In the corpus, a sign at the item's edge may share a token with the text around it.
        text = index.require_tokenizer().decode(spellings[best]) if typed and 0 < size - length <= _EDGE_TOKENS else ""
        if text.strip() and (whole := index.hits(text, 1)):
            hit, length, count = whole[0], size, size * (size >= min_tokens)
        shared = index.tokenizer.decode(hit.tokens[hit.offset : hit.offset + hit.length]) if index.tokenizer else ""
        yield length, count / size, hit.dataset, hit.document, hit.title, hit.offset, size, shared.strip()


def contamination(index: SuffixIndex, items: Any, min_tokens: int) -> pd.DataFrame:
    items, rows = _opened(items), list[tuple[Any, ...]]()
    total = len(items) if isinstance(items, Sized) else None
    with launch.progress(total, "Matching", "item", quiet=total is not None and total < 100) as bar:
        for batch in _batches(_spellings(index, items)):
            rows += _rows(index, batch, min_tokens)
            bar.update(len(batch))
    if not rows:
        raise InvalidValue("items is empty; give at least one text.")
    labels = items.index if isinstance(items, pd.Series) else pd.RangeIndex(len(rows), name="item")
    return pd.DataFrame(rows, labels, list(_COLUMNS)).astype(_COLUMNS)
