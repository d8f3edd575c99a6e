"""What kNN-LM and the ∞-gram share: mixing a few tokens' votes into the model's distribution."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workbench.retrieval.blocks import sample_rows
from workbench.scoring.method import Method, Prediction
from workbench.scoring.model import Window

WEIGHTS = (0.0, 0.001, 0.002, 0.005, 0.01, 0.02, 0.035, *(step / 40 for step in range(2, 39)))
_COUNTED_TOKENS = 1 << 22


@dataclass(frozen=True)
class Votes:
    """Each vote gives a share of one row's probability to one token. A row's shares sum to 1, or it has none."""

    rows: np.ndarray
    tokens: np.ndarray
    shares: np.ndarray

    def for_targets(self, targets: np.ndarray) -> np.ndarray:
        """The share that each row's target received."""
        return np.bincount(self.rows, self.shares * (self.tokens == targets[self.rows]), len(targets))

    def mixed_into(self, log_probs: Tensor, weights: np.ndarray) -> Tensor:
        """``weight * votes + (1 - weight) * model``, with a weight for each row, which is 0 for one without votes."""
        places, owner = np.unique(self.rows * log_probs.shape[1] + self.tokens, return_inverse=True)
        added = log_probs.new_tensor(np.bincount(owner, self.shares * weights[self.rows], len(places))).log()
        mixed = log_probs + log_probs.new_tensor(1 - weights).log()[:, None]
        flat, index = mixed.view(-1), torch.as_tensor(places, device=mixed.device)
        flat[index] = flat[index].logaddexp(added)
        return mixed


def mixed_losses(own_losses: np.ndarray, voted: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The losses that ``mixed_into`` leads to. The arguments broadcast, so many settings are tried at once."""
    with np.errstate(divide="ignore"):
        return np.asarray(-np.logaddexp(np.log1p(-weights) - own_losses, np.log(weights * voted)))


def token_sample(values: np.ndarray, total: int | None = None) -> np.ndarray:
    """The values at a few million random places, or all. If they are one part of a ``total``, that part's share."""
    count = _COUNTED_TOKENS * len(values) // (total or len(values))
    return np.asarray(values[sample_rows(len(values), count, 0)])


class RandomVotes(Method):
    """The control of a mixture: votes from random places of the corpus, which come to its token frequencies."""

    def __init__(self, tokens: np.ndarray, weight: float) -> None:
        self._shares, self._weight = np.bincount(tokens) / len(tokens), weight

    def predict(self, window: Window) -> Prediction:
        own = window.log_probs
        shares = own.new_tensor(np.pad(self._shares, (0, own.shape[1] - len(self._shares))))
        mixed = own + own.new_tensor(1 - self._weight).log()
        return Prediction(torch.logaddexp(mixed, (self._weight * shares).log(), out=mixed))
