"""Which scored documents are no fair test: a model trained on them, a method can read them or was tuned on them."""

from collections.abc import Iterable

import numpy as np

from workbench.analysis.seen import COPY, TRAINED, trained_on
from workbench.corpus import Corpus
from workbench.corpus.duplicates import Documents, near_copies, quoted_tokens
from workbench.scoring.method import Method, Readable
from workbench.scoring.model import CausalModel
from workbench.scoring.text import Text

HELD, TUNED = "in a method's database", "used to tune a method"
_MOST_QUOTED = 0.8  # The share of a document's tokens. A near copy reaches it, and so does an excerpt.
_LONGEST_QUOTE = 1000  # In tokens. It finds a database's document inside a much longer text.


def _quoted(text: Text, source: Readable) -> tuple[np.ndarray, np.ndarray]:
    """For each document, the share of its tokens that lie in runs of the source, and whether that makes it seen."""
    tokens = text.tokens(source.tokenizer)
    marks = quoted_tokens(tokens.documents(source.tokenizer), source.documents)
    shares = np.array([mark.mean() if len(mark) else 0.0 for mark in marks])
    longest = np.array([np.diff(np.flatnonzero(~np.pad(mark, 1))).max() - 1 for mark in marks])
    return shares, (shares >= _MOST_QUOTED) | (longest >= _LONGEST_QUOTE)


def _trained(model: CausalModel, text: Text) -> tuple[list[int], list[int]]:
    """The documents that the model trained on, and those that nearly copy such a document of the text's corpora."""
    history, tokenizer = model.network.history, model.tokenizer
    if not history.trainings:
        return [], []
    scored, trained, first = text.tokens(tokenizer).documents(tokenizer), [], 0
    parts = [(len(corpus), corpus.split_record) for corpus in text.parts] or [(len(text), None)]
    for count, record in parts:
        trained += trained_on([history], scored.only(range(first, first + count)), record, tokenizer).tolist()
        first += count
    stored = [Documents.of(Corpus(corpus.storage)) for corpus in text.parts]
    known = [scored.only(trained), *(whole.only(trained_on([history], whole, None, None)) for whole in stored)]
    return trained, near_copies([scored], known)[0].tolist()


def seen_text(model: CausalModel, text: Text, methods: Iterable[Method]) -> tuple[np.ndarray, np.ndarray]:
    """For each document why it is seen text, or "", and the largest share of it that any method's database quotes."""
    reasons, overlap = np.full(len(text), "", object), np.zeros(len(text))
    for method in methods:
        if method.tuned_on is not None:
            tuned = method.tuned_on.tokens(model.tokenizer).documents(model.tokenizer)
            reasons[_quoted(text, Readable(model.tokenizer, [tuned]))[1]] = TUNED
        for source in method.readable(model, text):
            shares, held = _quoted(text, source)
            reasons[held], overlap = HELD, np.maximum(overlap, shares)
    trained, copies = _trained(model, text)
    reasons[copies], reasons[trained] = COPY, TRAINED
    return reasons, overlap
