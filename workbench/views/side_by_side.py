"""What two retrievers return for one query, in two columns."""

import re
from functools import lru_cache
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd

from workbench.errors import InvalidValue, check_choice, check_id, check_int
from workbench.retrieval import Questions, Retriever
from workbench.retrieval.evaluation import RetrieverComparison
from workbench.views import markup
from workbench.views.markup import button, choice, div, group, heading, note, pill, span, tag, title
from workbench.views.page import Page, State, sets

STYLE = markup.asset("page.css") + markup.asset("retrieval.css")
_LONGEST_TEXT = 4000


def search_box(query: str) -> str:
    return markup.text_box("Query", "query", query, "search", placeholder="Type a query, and press Enter")


def snippet(content: str, query: str) -> str:
    """A block's text, with the query's longer words marked."""
    asked = {word for word in re.findall(r"\w+", query.lower()) if len(word) > 3}
    parts = re.split(r"(\w+)", content[:_LONGEST_TEXT] + "…" * (len(content) > _LONGEST_TEXT))
    marked = (tag("mark", part, class_="wb-q") if part.lower() in asked else part for part in parts)
    return div("wb-text wb-padded wb-snippet", *marked)


def check_query(_page: Page, query: object) -> str:
    if not isinstance(query, str):
        raise InvalidValue(f"query={query!r:.80} is not valid; give a string.")
    return query.strip()


class SideBySide(Page):
    """Read or set ``left``, ``right``, ``k`` and ``query``. With an empty query it shows the labeled ``question``."""

    _style = STYLE
    left = State(None, lambda self, value: check_choice("left", value, self._labels))
    right = State(None, lambda self, value: check_choice("right", value, self._labels))
    k = State(5, lambda self, value: check_int("k", value))
    query = State("", check_query)
    question = State(0, lambda self, value: check_id("question", value, self._question_count or 1))
    _on_left = sets("left")
    _on_right = sets("right")
    _on_k = sets("k")
    _on_query = sets("query")
    _on_question = sets("question", number=True)

    def __init__(self, retrievers: dict[str, Retriever], scored: RetrieverComparison | None, **selection: Any) -> None:
        self._labels, self._scored = list(retrievers), scored
        self._question_count = len(scored.questions) if scored else 0
        self._search = lru_cache(16)(lambda label, query, k: retrievers[label].search(query, k))
        chosen = {name: value for name, value in selection.items() if value is not None}
        left = chosen.get("left", next((x for x in self._labels if x != chosen.get("right")), self._labels[0]))
        super().__init__(**{"left": left, "right": next((x for x in self._labels if x != left), left)} | chosen)

    def _follow(self, name: str) -> None:
        if name == "question":
            self.query = ""

    def _on_step(self, value: str) -> None:
        if self._scored:
            self.question = (self.question + int(value)) % self._question_count

    def _on_disagreement(self, _value: None) -> None:
        assert self._scored is not None
        left, right = (self._scored.ranks[label].to_numpy() == 1 for label in (self.left, self.right))
        if not len(apart := np.flatnonzero(left != right)):
            raise InvalidValue(f"{self.left} and {self.right} put a right block first for the same questions.")
        self.question, self.query = apart[apart.searchsorted(self.question, "right") % len(apart)], ""

    def _toolbar(self) -> str:
        labels, steps = {label: label for label in self._labels}, ""
        if self._scored:
            disagreement = button("Next disagreement", "disagreement")
            steps = markup.stepper("Question", "question", self.question, self._question_count, disagreement)
        sides = group(choice("Left", "left", labels, self.left), choice("Right", "right", labels, self.right))
        return steps + sides + markup.number_box("Top", "k", self.k) + search_box(self.query)

    def _body(self) -> str:
        questions = self._scored.questions if self._scored and not self.query else None
        query = questions.texts[self.question] if questions else self.query
        if not query.strip():
            return div("wb-banner", "There is no query yet.")
        answers = questions.answers[self.question] if questions and questions.answers else []
        facts: list[str] = [tag("b", f"Question {self.question}" if questions else "Query")]
        facts += [note(f"answer: {' or '.join(dict.fromkeys(answers))}")] * bool(answers)
        asked = div("wb-card wb-asked", heading(*facts), snippet(query, ""))
        found = {label: self._found(label, query, questions) for label in (self.left, self.right)}
        columns = []
        for label, other in ((self.left, self.right), (self.right, self.left)):
            texts, ids = list(found[label].text), list(found[label].id)
            right = list(questions.are_right(self.question, texts, ids)) if questions else None
            theirs = list(zip(found[other].id, found[other].text, strict=True)) if other != label else []
            columns.append(self._column(label, found[label], other, theirs, right, query))
        return asked + div("wb-columns", *columns)

    def _found(self, label: str, query: str, questions: Questions | None) -> pd.DataFrame:
        if questions is None or questions.ids is None:
            return self._search(label, query, self.k)
        found = self._search(label, query, self.k + 1)
        others = [not questions.is_itself(self.question, block.text, block.id) for block in found.itertuples()]
        return found.loc[others].head(self.k)

    def _column(
        self, label: str, found: pd.DataFrame, other: str, theirs: list[Any], right: list[bool] | None, query: str
    ) -> str:
        verdict = ""
        if right is not None:
            verdict = f"none right in the top {self.k}"
        if right and any(right):
            verdict = f"first right block at {right.index(True) + 1}"
        cards = [heading(title(label), note(verdict))]
        for place, block in enumerate(found.itertuples()):
            good = bool(right and right[place])
            same = block.id, block.text  # Blocks may repeat a text, and two retrievers may number other blocks alike.
            shared = pill(f"{other}: {theirs.index(same) + 1}") if same in theirs else ""
            marks = span("wb-push", pill("right", "wb-good") * good, shared, note(f"{block.score:.3g}"))
            top = heading(tag("b", f"{place + 1}."), title(block.title), note(f"id {block.id}"), marks)
            twin = dict.fromkeys(("data_lights", "data_lit_by"), f"b{quote(str(block.id))}" if shared else None)
            cards.append(div("wb-card" + " wb-right" * good, top, snippet(block.text, query), **twin))
        if found.empty:
            cards.append(div("wb-card wb-missing", note("Nothing was found.")))
        return div("wb-stack", *cards)

    def __repr__(self) -> str:
        shown = f"query={self.query!r}" if self.query or not self._scored else f"question={self.question}"
        return f"SideBySide(left={self.left!r}, right={self.right!r}, {shown})"
