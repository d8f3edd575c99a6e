"""A user's function from queries to passages, as a retriever."""

import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from workbench._lazy import is_instance
from workbench.errors import InvalidValue, check_int, check_labelled
from workbench.retrieval.blocks import as_blocks
from workbench.retrieval.indexes import Found
from workbench.retrieval.indexes.ranking import nothing_found
from workbench.retrieval.own_state import state_of
from workbench.retrieval.questions import Questions
from workbench.retrieval.retriever import Retriever

_FORM = "for each query a list of passages: strings, or dicts with 'text' and perhaps 'title', 'id' and 'score'"


class ReturnedBlocks:
    """The passages that a function has returned so far, as ``Blocks``. All that it could return is not known."""

    fingerprint = ""

    def __init__(self) -> None:
        self._passages: list[tuple[str, str, str | None]] = []  # Text, title and id.
        self._rows: dict[tuple[str, str, str | None], int] = {}

    def row_of(self, passage: tuple[str, str, str | None]) -> int:
        if (row := self._rows.setdefault(passage, len(self._passages))) == len(self._passages):
            self._passages.append(passage)
        return row

    @property
    def ids(self) -> np.ndarray:
        return np.array([name or "" for *_, name in self._passages], object)

    def __len__(self) -> int:
        return len(self._passages)

    def texts(self, rows: np.ndarray) -> list[str]:
        return [self._passages[row][0] for row in rows]

    def titles(self, rows: np.ndarray) -> list[str]:
        return [self._passages[row][1] for row in rows]

    def check_judgeable(self, questions: Questions) -> None:
        if questions.match == "relevance" and any(name is None for *_, name in self._passages):
            raise InvalidValue(
                "These questions are judged by the ids of passages, and a function returned a passage without one; "
                "return dicts with 'text' and 'id'."
            )


class FunctionRetriever(Retriever):
    """``function`` takes a list of queries, and ``k`` if it has room for it. Its order counts, and not its scores."""

    blocks: ReturnedBlocks

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._takes_k = function, True
        self.blocks, self.embeddings = ReturnedBlocks(), None
        with suppress(ValueError):  # A compiled function has no signature.
            try:
                inspect.signature(function).bind([], 1)
            except TypeError:
                self._takes_k = False

    @property
    def fingerprint(self) -> str:
        return state_of(self._function)

    def at_most(self, k: int) -> int:
        return k

    def _refusal(self, given: Any) -> InvalidValue:
        return InvalidValue(f"{self!r} returned {given!r:.120}; it gets a list of queries, and must return {_FORM}.")

    def _read(self, found: Any, k: int) -> tuple[list[float], list[int]]:
        found = found.to_dict("records") if is_instance(found, "pandas", "DataFrame") else found
        if not isinstance(found, list | tuple | np.ndarray):
            raise self._refusal(found)
        passages = [{"text": each} if isinstance(each, str) else each for each in found]
        if not all(isinstance(each, Mapping) and isinstance(each.get("text"), str) for each in passages):
            raise self._refusal(found)
        keys = [(each["text"], str(each.get("title") or ""), each.get("id")) for each in passages]
        rows = [self.blocks.row_of((text, title, None if name is None else str(name))) for text, title, name in keys]
        firsts = sorted({row: place for place, row in reversed(list(enumerate(rows)))}.values())[:k]
        scores: list[Any] = [passages[place].get("score") for place in firsts]
        # nDCG and the ensemble go by the scores. So scores that rise, such as distances, give way to the ranks.
        if not all(isinstance(score, numbers.Real) for score in scores) or not (np.diff(scores) <= 0).all():
            scores = [-float(rank) for rank in range(len(firsts))]
        return scores, [rows[place] for place in firsts]

    def search_many(self, texts: Sequence[str], k: int = 10) -> Found:
        if isinstance(texts, str):
            raise InvalidValue("texts is one string; give a list of them, or use search.")
        queries, k = as_blocks(texts, "texts").texts(np.arange(len(texts))), check_int("k", k)
        given = self._function(queries, k) if self._takes_k else self._function(queries)
        if not isinstance(given, list | tuple | np.ndarray) or len(given) != len(queries):
            raise self._refusal(given)
        scores, rows = nothing_found(len(queries), k)
        for number, found in enumerate(given):
            own_scores, own_rows = self._read(found, k)
            scores[number, : len(own_rows)], rows[number, : len(own_rows)] = own_scores, own_rows
        return scores, rows

    def __repr__(self) -> str:
        return f"Retriever(function={getattr(self._function, '__name__', type(self._function).__name__)})"


def as_retrievers(given: Any) -> dict[str, Retriever]:
    named = check_labelled(
        "retrievers", given, (Retriever, Callable), "a Retriever, or a function of a list of queries"
    )
    return {label: each if isinstance(each, Retriever) else FunctionRetriever(each) for label, each in named.items()}
