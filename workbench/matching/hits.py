"""A place at which some tokens occur, and the table of such places."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from workbench.corpus import Tokenizer

if TYPE_CHECKING:
    import pandas as pd

_CONTEXT_TOKENS = 16
_COLUMNS = {"dataset": str, "document": np.int64, "title": str, "offset": np.int64, "context": str}


@dataclass(frozen=True)
class Hit:
    """``length`` tokens of a document, from ``offset``. ``tokens`` is the whole document, in a memory map."""

    dataset: str
    document: int
    title: str
    offset: int
    length: int
    tokens: np.ndarray = field(repr=False, compare=False)

    def _window(self, tokenizer: Tokenizer, reach: int) -> np.ndarray:
        """The match and ``reach`` tokens on each side, without the document's end token."""
        end, closed = self.offset + self.length, self.tokens[-1] == tokenizer.eod_id
        return self.tokens[max(0, self.offset - reach) : max(end, min(end + reach, len(self.tokens) - int(closed)))]

    def context(self, tokenizer: Tokenizer) -> str:
        """The match with the text around it. A character that is cut at either end is left out."""
        return tokenizer.decode(self._window(tokenizer, _CONTEXT_TOKENS)).strip("\ufffd")

    def around(self, tokenizer: Tokenizer, reach: int, phrase: str) -> tuple[str, str, str]:
        """The text before the match, the match, and the text after. The match is cut to ``phrase``, if it can be."""
        pieces, first = tokenizer.pieces(self._window(tokenizer, reach)), min(self.offset, reach)
        before, match, after = map(
            "".join, (pieces[:first], pieces[first:][: self.length], pieces[first + self.length :])
        )
        if (phrase := phrase.strip(" ")) in match:
            lead, match, rest = match.partition(phrase)
            before, after = before + lead, rest + after
        return before.lstrip("\ufffd"), match, after.rstrip("\ufffd")


def hit_table(hits: Sequence[Hit], tokenizer: Tokenizer | None) -> pd.DataFrame:
    import pandas as pd

    rows = [(h.dataset, h.document, h.title, h.offset, h.context(tokenizer) if tokenizer else "") for h in hits]
    return pd.DataFrame(rows, columns=list(_COLUMNS)).astype(_COLUMNS)
