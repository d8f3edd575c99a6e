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

    def context(self, tokenizer: Tokenizer) -> str:
        """The match with the text around it, without the document's end token."""
        end, closed = self.offset + self.length, self.tokens[-1] == tokenizer.eod_id
        stop = max(end, min(end + _CONTEXT_TOKENS, len(self.tokens) - int(closed)))
        return tokenizer.decode(self.tokens[max(0, self.offset - _CONTEXT_TOKENS) : stop]).strip("\ufffd")


def hit_table(hits: Sequence[Hit], tokenizer: Tokenizer | None) -> pd.DataFrame:
    import pandas as pd

    rows = [(h.dataset, h.document, h.title, h.offset, h.context(tokenizer) if tokenizer else "") for h in hits]
    return pd.DataFrame(rows, columns=list(_COLUMNS)).astype(_COLUMNS)
