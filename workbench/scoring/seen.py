"""Which scored documents are no fair test: a model trained on them, a method can read them or was tuned on them."""

from collections.abc import Iterable

import numpy as np

from workbench.analysis.seen import COPY, TRAINED, trained_on
from workbench.corpus import Corpus
from workbench.corpus.duplicates import Documents, shared_grams
from workbench.matching.quoting import PASSAGE, SHORTEST_RUN, WHOLE
from workbench.scoring.method import Method, Readable
from workbench.scoring.model import CausalModel
from workbench.scoring.text import Text, Tokenized

HELD, TUNED = "in a method's database", "used to tune a method"
# One long string may join many documents. It is seen text if quoted passages have this many tokens, and this share.
_MANY_TOKENS, _NOTABLE_SHARE = 1000, 0.01


def _runs(grams: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first token and the length of each run of shared 13-grams."""
    starts, ends = np.flatnonzero(np.diff(np.pad(grams, 1))).reshape(-1, 2).T
    return starts, ends - starts + SHORTEST_RUN - 1


def _covered(starts: np.ndarray, lengths: np.ndarray, size: int) -> float:
    """The share of a document's ``size`` tokens that lie in these runs."""
    return float(np.minimum(lengths, np.diff(starts, append=size)).sum() / max(size, 1))


def _quoted(text: Text, source: Readable) -> tuple[np.ndarray, np.ndarray]:
    """For each document, the share of its tokens in 13-grams of the source, and whether the source holds it.

    It does so as for ``evaluate``: if it has most of the document's 13-grams, as a near copy does, or if its passages
    cover most of the document.
    """
    tokens, shares, held = text.tokens(source.tokenizer), [], []
    for number, grams in enumerate(shared_grams(tokens.documents(source.tokenizer), source.documents)):
        (starts, lengths), size = _runs(grams), len(tokens[number])
        long = lengths >= (SHORTEST_RUN if source.in_pieces else min(PASSAGE, WHOLE * size))
        most = max(grams.sum() / max(len(grams), 1), _covered(starts[long], lengths[long], size))
        shares.append(_covered(starts, lengths, size))
        quoted = _covered(starts[lengths >= PASSAGE], lengths[lengths >= PASSAGE], size)
        held.append(most >= WHOLE or (quoted >= _NOTABLE_SHARE and quoted * size >= _MANY_TOKENS))
    return np.array(shares), np.array(held)


def _trained(model: CausalModel, text: Text) -> tuple[list[int], list[int]]:
    """The documents that the model trained on, and those that copy or quote such a document of the text's corpora."""
    history, tokenizer = model.network.history, model.tokenizer
    if not history.trainings:
        return [], []
    scored, trained, first = text.tokens(tokenizer).documents(tokenizer), [], 0
    parts = [(len(corpus), corpus.split_record) for corpus in text.parts] or [(len(text), None)]
    for count, record in parts:
        trained += trained_on([history], scored.only(range(first, first + count)), record, tokenizer).tolist()
        first += count
    if not text.parts:  # A line end that came or went when the text was read would change its hash.
        bare = [text.string(number).strip() for number in range(len(text))]
        for variant in (bare, [f"{each}\n" for each in bare]):
            documents = Tokenized.of(map(tokenizer.encode, variant)).documents(tokenizer)
            trained = sorted({*trained, *trained_on([history], documents, None, tokenizer).tolist()})
    same = (corpus for corpus in text.parts if text.tokenizer and text.tokenizer.fingerprint == tokenizer.fingerprint)
    stored = [Documents.of(Corpus(corpus.storage)) for corpus in same]
    known = [scored.only(trained), *(whole.only(trained_on([history], whole, None, None)) for whole in stored)]
    return trained, np.flatnonzero(_quoted(text, Readable(tokenizer, known))[1]).tolist()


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
