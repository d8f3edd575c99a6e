"""What the notebook on ways of reading needs beside the public calls."""

from typing import Any

import numpy as np

from workbench.checkpoints import open_model
from workbench.corpus import Corpus
from workbench.errors import check_int


def at_most(corpus: Corpus, tokens: int | None) -> Corpus:
    """Random documents of ``corpus`` that have at most this many ``tokens`` together, but at least one. None is all."""
    if tokens is None:
        return corpus
    order = np.random.default_rng(0).permutation(len(corpus))
    count = np.searchsorted(corpus.lengths[order].cumsum(), check_int("tokens", tokens), side="right")
    return corpus.select(np.sort(order[: max(count, 1)]))


def is_retro(model: Any) -> bool:
    """Whether ``model``, a run, a checkpoint or a hub name, has cross-attention."""
    config = open_model(model).config
    return config is not None and config.kind == "retro"
