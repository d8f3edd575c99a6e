"""The text to score or to store: documents that can be had as strings, and as the tokens of any tokenizer."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench import store
from workbench._lazy import is_instance
from workbench.corpus import Blend, Corpus, Tokenizer, as_blend
from workbench.corpus.blend import cite_text
from workbench.corpus.duplicates import Documents
from workbench.errors import InvalidValue
from workbench.retrieval.blocks import as_blocks, row_ranges


@dataclass(frozen=True)
class Tokenized:
    """Document i is ``tokens[edges[i] : edges[i + 1]]``."""

    tokens: np.ndarray
    edges: np.ndarray

    @classmethod
    def of(cls, documents: Iterable[Any]) -> "Tokenized":
        arrays = [np.asarray(document, np.int32) for document in documents]
        return cls(np.concatenate([np.empty(0, np.int32), *arrays]), np.cumsum([0, *map(len, arrays)]))

    def __len__(self) -> int:
        return len(self.edges) - 1

    def __getitem__(self, number: int) -> np.ndarray:
        return self.tokens[self.edges[number] : self.edges[number + 1]]

    def documents(self, tokenizer: Tokenizer) -> Documents:
        edges, end = self.edges, -1 if tokenizer.eod_id is None else tokenizer.eod_id
        return Documents(self.tokens, range(len(self)), lambda ids: (edges[ids], edges[ids + 1]), end)


class Text:
    """One string, a list of strings, a corpus or a blend. ``name`` is the parameter that gave it."""

    def __init__(self, source: Any, name: str = "text") -> None:
        self.blend = as_blend(source) if isinstance(source, Corpus | Blend) else None
        self.parts = [corpus for corpus, _ in self.blend.parts.values()] if self.blend else []
        self.tokenizer = self.blend.tokenizer if self.blend else None
        self._tokenized: dict[str, Tokenized] = {}
        if self.blend:
            self._places = [(corpus, number) for corpus in self.parts for number in range(len(corpus))]
            self.origin = cite_text(name, self.blend)
            return
        if isinstance(source, os.PathLike) or (isinstance(source, str) and os.path.isfile(source[:4096])):
            raise InvalidValue(f"{name}={str(source)!r} is a path; give the file's text, or a Corpus built from it.")
        if not (isinstance(source, str | list | tuple | np.ndarray) or is_instance(source, "pandas", "Series")):
            raise InvalidValue(f"{name}={source!r:.80} is not valid; give a string, a list of strings or a Corpus.")
        blocks = as_blocks([source] if isinstance(source, str) else list(source), name)
        self._strings = [str(each) for rows in row_ranges(len(blocks)) for each in blocks.texts(rows)]
        self.origin = {name: f"{len(self):,} texts"}

    def __len__(self) -> int:
        return len(self._places if self.blend else self._strings)

    def read_with(self, tokenizer: Tokenizer) -> None:
        """Take the ids of a corpus that does not record its tokenizer as this one's."""
        if self.blend and self.tokenizer is None:
            if self.blend.vocab_size > tokenizer.vocab_size:
                raise InvalidValue(
                    f"The corpus holds the id {self.blend.vocab_size - 1:,}, which {tokenizer} lacks; open it with "
                    "the tokenizer that wrote it."
                )
            self.tokenizer = tokenizer

    def has_end(self, number: int) -> bool:
        """Whether the document is stored with an end token."""
        if self.tokenizer is None:
            return False
        corpus, index = self._places[number]
        return corpus[index][-1:].tolist() == [self.tokenizer.eod_id]

    def _stored(self, number: int) -> np.ndarray:
        corpus, index = self._places[number]
        return corpus[index][: -1 if self.has_end(number) else None]

    def string(self, number: int) -> str:
        return self._strings[number] if self.tokenizer is None else self.tokenizer.decode(self._stored(number))

    def title(self, number: int) -> str:
        return self._places[number][0].title(self._places[number][1]) if self.blend else ""

    def tokens(self, tokenizer: Tokenizer) -> Tokenized:
        """Every document, without an end token. A corpus of another tokenizer is decoded, and tokenized again."""
        if (key := tokenizer.fingerprint) not in self._tokenized:
            same, numbers = self.tokenizer is not None and self.tokenizer.fingerprint == key, range(len(self))
            documents = map(self._stored, numbers) if same else map(tokenizer.encode, map(self.string, numbers))
            self._tokenized[key] = Tokenized.of(documents)
        return self._tokenized[key]

    @property
    def fingerprint(self) -> str:
        if self.blend:
            return store.fingerprint([(name, part.fingerprint) for name, (part, _) in self.blend.parts.items()])
        return store.fingerprint(*(string.encode() for string in self._strings))
