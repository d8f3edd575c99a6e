"""The token sequences in which a typed phrase can stand in a text.

A phrase tokenizes differently after a space, and its first or last characters may share a token with the text around
it, as the full stop does in ``."``. So one phrase has several spellings.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
import regex

from workbench.corpus import Tokenizer
from workbench.errors import InvalidValue

# A word, or any other character. In scripts that are written without spaces, each character counts as a word.
UNIT = regex.compile(
    r"[[\p{L}\p{N}\p{M}]--[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]]+|.", regex.V1 | regex.S
)
_LONGEST_EDGE = 32  # The most characters of a phrase that are looked for inside a longer token.


class Spelling(NamedTuple):
    """One of the tokens ``before``, then ``ids``, then one of the tokens ``after``. An empty side takes no token."""

    before: Sequence[int]
    ids: tuple[int, ...]
    after: Sequence[int]


class Speller:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        backend = tokenizer.backend
        name = getattr(backend.model, "unk_token", None)
        self._unknown = backend.token_to_id(name) if name else tokenizer.settings["model"].get("unk_id")

    def encode(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and the characters of each. Text that became the unknown token is -1, which matches nothing."""
        try:
            encoding = self._tokenizer.backend.encode(text, add_special_tokens=False)
        except Exception as error:  # The library raises plain Exceptions.
            raise InvalidValue(f"{self._tokenizer} cannot encode {text!r:.200} ({error}); change the text.") from error
        ids, offsets = encoding.ids, encoding.offsets
        if self._unknown in ids:
            name = self._tokenizer.backend.id_to_token(self._unknown)
            pairs = zip(ids, offsets, strict=True)
            ids = [-1 if token == self._unknown and text[a:b].strip() != name else token for token, (a, b) in pairs]
        return ids, offsets

    @cached_property
    def _line_end(self) -> list[int] | None:
        with suppress(InvalidValue):
            return self.encode("\n")[0]
        return None

    def _inside(self, text: str) -> tuple[int, ...]:
        """The ids of text that does not start a document, and so gets no space from the tokenizer."""
        if text and (lead := self._line_end) and (ids := self.encode("\n" + text)[0])[: len(lead)] == lead:
            return tuple(ids[len(lead) :])
        return tuple(self.encode(text)[0])

    def plain(self, text: str) -> list[tuple[int, ...]]:
        """The distinct ids of ``text`` at the start of a document, after a space, and at the start of a line."""
        found = [tuple(self.encode(text)[0]), self._inside(text)]
        with suppress(InvalidValue):  # A tokenizer of characters may know no space.
            found.insert(1, tuple(self.encode(" " + text)[0]))
        # Where the space is a token of its own, the ids without it already find every occurrence.
        return [ids for ids in dict.fromkeys(found) if not any(end and ids[1:] == end for end in found)]

    @cached_property
    def token_texts(self) -> list[str]:
        """Each id's text as it stands after another token, with its space."""
        tokenizer, size = self._tokenizer, self._tokenizer.vocab_size
        anchor = tokenizer.backend.token_to_id("a") or 0
        rows = np.stack([np.full(size, anchor), np.arange(size)], 1)
        skipped = len(tokenizer.decode([anchor]))
        return [text[skipped:] for text in tokenizer.decode_rows(rows, np.full(size, 2))]

    @cached_property
    def _parts(self) -> dict[tuple[str, bool, bool], list[int]]:
        """The tokens that hold some words or signs, keyed by those, and whether more text precedes and follows."""
        parts: dict[tuple[str, bool, bool], list[int]] = defaultdict(list)
        special = set(self._tokenizer.special_ids)
        for token, text in enumerate(self.token_texts):
            if (text.isascii() and text.removeprefix(" ").isalnum()) or token in special:
                continue
            cuts = [0, *itertools.accumulate(map(len, UNIT.findall(text)))]
            pairs = ((a, b) for a, b in itertools.combinations(cuts, 2) if b - a <= _LONGEST_EDGE)
            for key in {(text[a:b], a > 0, b < len(text)) for a, b in pairs}:
                if "\ufffd" not in key[0]:  # That stands for part of a character.
                    parts[key].append(token)
        return dict(parts)

    def spellings(self, text: str) -> Iterator[Spelling]:
        parts, sizes = self._parts, range(1, min(len(text), _LONGEST_EDGE) + 1)
        starts = [(size, tokens) for size in sizes if (tokens := parts.get((text[:size], True, False)))]
        ends = [(len(text) - size, tokens) for size in sizes if (tokens := parts.get((text[-size:], False, True)))]
        if around := parts.get((text, True, True)):
            yield Spelling((), (), around)
        for end, after in [(len(text), []), *ends]:
            found = [Spelling((), ids, after) for ids in (self.plain(text[:end]) if end else [()]) if ids or after]
            found += [Spelling(tokens, self._inside(text[at:end]), after) for at, tokens in starts if at <= end]
            if after and text[:end][-1:].isspace():  # White space is cut differently when something follows it.
                followed = text[:end] + self.token_texts[after[0]]
                longer = [Spelling((), ids, ()) for ids in self.plain(followed)]
                longer += [Spelling(tokens, self._inside(followed[at:]), ()) for at, tokens in starts if at <= end]
                found += [Spelling(before, ids[:-1], after) for before, ids, _ in longer if ids[-1:] == (after[0],)]
            yield from found
