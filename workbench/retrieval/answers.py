"""A question's answers: the ways in which files spell them, whether a text holds one, and SQuAD's scores."""

import ast
import json
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import regex

from workbench.errors import InvalidValue
from workbench.retrieval.words import spaced_tokens

# The keys under which SQuAD, TriviaQA and KILT wrap an answer.
_WRAPPERS = ("text", "value", "Value", "aliases", "Aliases", "answer")
_NO_ANSWER = ("No Answer Present.", "<unk>")  # As MS MARCO and the hub's TriviaQA say it.
_PRINTED = regex.compile(r"""(array\()?\[\s*(u?['"]|\{['"]|np\.|\]$)|\{['"](text|value|aliases|answer_start)['"]:""")
_NUMPY_PART = regex.compile(
    r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d[\d.]*|\})(?=(\s+['"\d{-])?)|array|np\.\w+|,\s*dtype=[^)]*"""
)
_PATTERN_SIGNS = regex.compile(r"\\[bdsw]|\.[*+]|\S\|\S")
_SHARE_OF_PATTERNS = 0.2
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def parse_printed(text: str) -> Any:
    """The list or dict that JSON, Python or NumPy has printed, or None. NumPy leaves out the commas."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return ast.literal_eval(_NUMPY_PART.sub(lambda part: (part[1] or "") + "," * bool(part[2]), text))
    return None


def _unwrapped(value: Any, where: str) -> list[str]:
    if isinstance(value, list | tuple | np.ndarray):
        return [answer for item in value for answer in _unwrapped(item, where)]
    if isinstance(value, dict) and ("provenance" in value or value.keys() & _WRAPPERS):  # KILT may give only a source.
        return list(dict.fromkeys(_unwrapped([value.get(key) for key in _WRAPPERS], where)))
    if value is None or (isinstance(value, float) and np.isnan(value)):
        return []
    if not isinstance(value, str | int | float | np.number):
        raise InvalidValue(f"{where}: the answers hold {value!r:.80}; give a list of strings.")
    if isinstance(value, float | np.floating) and value.is_integer():  # pandas makes floats of years beside a gap.
        value = int(value)
    return [str(value)] if str(value).strip() and value not in _NO_ANSWER else []


def as_answers(value: Any, where: str) -> list[str]:
    """Accepts one answer or a list of them. A list may have become a string, by passing through a table."""
    printed = parse_printed(value) if isinstance(value, str) and _PRINTED.match(value) else None
    return _unwrapped(value if printed is None else printed, where)


def check_plain(answers: Sequence[Sequence[str]]) -> None:
    """Refuse answers of which many look like regular expressions, because as words they would never be found."""
    patterns = [found for each in answers if (found := next(filter(_PATTERN_SIGNS.search, each), None))]
    if len(patterns) > _SHARE_OF_PATTERNS * len(answers):
        raise InvalidValue(
            f"Answers such as {patterns[0]!r:.80} look like regular expressions; pass match='regex' if they are, and "
            "match='answer' if they are plain text."
        )


def word_matcher(answers: Sequence[str]) -> Callable[[str], bool]:
    """Tells whether a text holds one of the answers as whole words."""
    wanted = [tokens for tokens in map(spaced_tokens, answers) if tokens.strip()]
    return lambda text: any(map(spaced_tokens(text).__contains__, wanted))


def pattern_matcher(answers: Sequence[str]) -> Callable[[str], bool]:
    """Tells whether one of the regular expressions matches anywhere in a text, in any case, as in DPR."""
    patterns = []
    for answer in answers:
        try:
            patterns.append(regex.compile(unicodedata.normalize("NFC", answer), regex.IGNORECASE | regex.MULTILINE))
        except regex.error as error:
            raise InvalidValue(f"The answer {answer!r:.80} is no regular expression ({error}); correct it.") from None
    return lambda text: any(pattern.search(unicodedata.normalize("NFC", text)) for pattern in patterns)


def _normal_words(text: str) -> list[str]:
    """SQuAD's normal form: lower case, without ASCII punctuation or articles."""
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def exact_match(prediction: str, answers: Sequence[str]) -> float:
    return float(_normal_words(prediction) in map(_normal_words, answers))


def token_f1(prediction: str, answers: Sequence[str]) -> float:
    """SQuAD's F1 over words, for the answer that suits the prediction best."""
    said, wanted = Counter(_normal_words(prediction)), [Counter(_normal_words(answer)) for answer in answers]
    return max(2 * (said & each).total() / (said + each).total() if said or each else 1.0 for each in wanted)
