"""What a word is: for TF-IDF and BM25, which split many texts at once, and for finding an answer in a text."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex

from workbench import store
from workbench.errors import InvalidValue

_RULES = 2  # The version of the rules for splitting. A vocabulary is always searched with the version that made it.
_WORD_BYTES = np.array([byte if byte > 127 or chr(byte).isalnum() else 32 for byte in range(256)], np.uint8)
_PUNCTUATION = r"[^\x00-\x7f\pL\pN\pM]"
# Scripts without spaces between words, and Korean, which joins particles to its words.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_CHARACTER = rf"[{_UNSPACED}]\pM*"
_EDGE = "§"  # Marks the ends of a run of such characters. It is punctuation, so none is left in the text by then.
# NFKC spells these with letters and digits, which must not join the word before them: 1½ is not 11/2.
_SIGNS = regex.compile(r"[™℠№¼-¾⅐-⅞]|(?<=\d)[²³¹⁰⁴-⁹]+")
_OPTIONAL = regex.compile(
    r"[\xad\u034f\u061c\u200d-\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff\p{Variation_Selector}"  # Invisible marks.
    r"\u0591-\u05bd\u05bf\u05c1\u05c2\u05c7\u0640\u064b-\u0652\u0670]"  # The vowel points of Hebrew and Arabic.
    r"|\u0307(?<=i.)|\u0301(?<=\p{Cyrillic}.)"  # The dot that the Turkish İ leaves behind, and Russian stress marks.
)
_KOREAN_WORD = regex.compile(r"\p{Hangul}+")
_TOKEN = regex.compile(rf"(?V1){_CHARACTER}|[[\pL\pN\pM]--[{_UNSPACED}]]+|[^\pZ\pC]")


def _fold(text: str) -> str:
    """One spelling for texts that differ only in case, in Unicode form, or in marks that writers may leave out."""
    if text.isascii():
        return text.lower()
    if not unicodedata.is_normalized("NFKC", text):
        text = unicodedata.normalize("NFKC", _SIGNS.sub(r" \g<0> ", text))
    return unicodedata.normalize("NFC", _OPTIONAL.sub("", text.casefold()))


def spaced_tokens(text: str) -> str:
    """Words and punctuation between spaces, so that a substring test matches whole words, as DPR's answer match does.

    In scripts without spaces, any run of characters matches. In Korean, the run must start where a word does.
    """
    marked = _KOREAN_WORD.sub(r"^\g<0>", _fold(text))
    return f" {' '.join(_TOKEN.findall(marked))} "


def _spaced_by_first_rules(texts: Sequence[str]) -> pa.Array:
    column = pc.replace_substring_regex(pc.utf8_lower(pa.array(texts, pa.large_string())), _PUNCTUATION, " ")
    return pc.replace_substring_regex(column, r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}])", r" \1 ")


def _spaced(texts: Sequence[str]) -> pa.Array:
    """In scripts without spaces, each character is a word, and so is each pair: ABC becomes §A A AB B BC C C§."""
    folded = pa.array(map(_fold, texts), pa.large_string())
    foreign = pc.invert(pc.string_is_ascii(folded))  # The expressions change nothing in ASCII, and are slow.
    column = pc.replace_substring_regex(folded.filter(foreign), _PUNCTUATION, " ")
    column = pc.replace_substring_regex(column, f"(?:{_CHARACTER})+", rf" {_EDGE}\0{_EDGE} ")
    column = pc.replace_substring_regex(column, _CHARACTER, r"\0 \0 \0")
    column = pc.replace_substring_regex(column, f"{_EDGE}{_CHARACTER}|{_CHARACTER}{_EDGE}", "")
    return pc.replace_with_mask(folded, foreign, column)


def split_words(texts: Sequence[str], rules: int = _RULES) -> tuple[pa.Array, np.ndarray]:
    """All words concatenated, and the index of each word's text."""
    column = _spaced_by_first_rules(texts) if rules == 1 else _spaced(texts)
    # ASCII punctuation is replaced through a table of bytes, because a regular expression is slow on many matches.
    _, offsets, data = column.buffers()
    spaced = _WORD_BYTES[np.frombuffer(data or b"", np.uint8)]
    lists = pc.ascii_split_whitespace(pa.LargeStringArray.from_buffers(len(column), offsets, pa.py_buffer(spaced)))
    words = pc.list_flatten(lists)
    real = pc.greater(pc.binary_length(words), 0)
    return words.filter(real), pc.list_parent_indices(lists).filter(real).to_numpy()


def write_vocabulary(file: Path, words: pa.Array) -> None:
    store.write_json(file, {"rules": _RULES, "words": words.to_pylist()})


class Vocabulary:
    """The words that ``write_vocabulary`` stored. A word's id is its place in their list."""

    def __init__(self, file: Path) -> None:
        stored = store.read_json(file)  # Release 0.1.0 wrote only the list.
        record: dict[str, Any] = {"rules": 1, "words": stored} if isinstance(stored, list) else stored
        self._rules: int = record["rules"]
        if self._rules > _RULES:
            raise InvalidValue(f"{file} has words that a later release has split; upgrade retro-workbench.")
        self._words = pa.array(record["words"], pa.large_string())

    def look_up(self, texts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids of the words that are in the vocabulary, and the index of each word's text."""
        words, rows = split_words(texts, self._rules)
        ids = pc.index_in(words, self._words).fill_null(-1).to_numpy()
        return ids[ids >= 0], rows[ids >= 0]
