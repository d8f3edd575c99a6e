"""What kNN-LM and the ∞-gram share: mixing a few tokens' votes into the model's distribution."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workbench.scoring.method import Method, Prediction
from workbench.scoring.model import Window

WEIGHTS = (0, 0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5)
WEIGHTS += (0.6, 0.7, 0.8, 0.9, 0.95)  # type: ignore[assignment]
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
        """``weight × votes + (1 − weight) × model``, with a weight for each row, which is 0 for one without votes."""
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


def token_sample(tokens: np.ndarray) -> np.ndarray:
    """All of the tokens, or a few million from random places."""
    if len(tokens) <= _COUNTED_TOKENS:
        return np.asarray(tokens)
    return np.asarray(tokens[np.sort(np.random.default_rng(0).integers(len(tokens), size=_COUNTED_TOKENS))])


class RandomVotes(Method):
    """The control of a mixture: votes from random places of the corpus, which come to its token frequencies."""

    def __init__(self, tokens: np.ndarray, weight: float) -> None:
        self._shares, self._weight = np.bincount(tokens) / len(tokens), weight

    def predict(self, window: Window) -> Prediction:
        own = window.log_probs
        shares = own.new_tensor(np.pad(self._shares, (0, own.shape[1] - len(self._shares))))
        mixed = own + own.new_tensor(1 - self._weight).log()
        return Prediction(torch.logaddexp(mixed, (self._weight * shares).log(), out=mixed))
