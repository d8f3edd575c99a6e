"""Planted facts: each is told in two documents of two chunks, so that either can be predicted from the other."""

import numpy as np

from tests.support import corpus_of_ids

FILLERS, MARKER, SUBJECTS, VALUES, VOCABULARY = (1, 15), 15, (16, 144), (144, 272), 273


def tellings(count, seed):
    """Twice ``count`` documents. A chunk names a subject; the next has its value, after a marker, at any place."""
    dice = np.random.default_rng(seed)
    subjects, values = dice.integers(*SUBJECTS, (count, 4)), dice.integers(*VALUES, (count, 4))
    both = []
    for opening in (1, 2):  # Two tellings are never the same text, which would keep them from retrieving each other.
        documents = dice.integers(*FILLERS, (count, 15))
        documents[:, :4], documents[:, 4:8] = [opening, 3, 4, 5], subjects
        places = 8 + dice.integers(3, size=(count, 1)) + np.arange(5)
        np.put_along_axis(documents, places, np.c_[np.full(count, MARKER), values], 1)
        both.append(documents)
    return both


def fact_corpus(out, *documents):
    return corpus_of_ids(out, np.concatenate(documents), VOCABULARY)
