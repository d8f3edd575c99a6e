"""kNN-LM (arXiv 1911.00172): the tokens that followed the most similar hidden states vote on the next one."""

from collections.abc import Iterator

import numpy as np
from scipy.special import softmax

from workbench import store
from workbench.errors import InvalidValue, check_float, check_int
from workbench.scoring.datastore import Datastore
from workbench.scoring.method import TEMPERATURES, Evidence, Method, Prediction, Readable, losses_of
from workbench.scoring.mixing import WEIGHTS, RandomVotes, Votes, mixed_losses, token_sample
from workbench.scoring.model import CausalModel, Window
from workbench.scoring.text import Text

_SHOWN_VOTERS = 2


class KNNLM(Method):
    """Mixes the model with the values of the nearest keys: ``weight * p_knn + (1 - weight) * p_model``.

    Args:
        store: A ``Datastore`` of the same model.
        k: How many keys vote.
        weight: The share of the probability that they decide. ``tune`` chooses it.
        temperature: A key's vote is the softmax of minus its squared distance over this. ``tune`` chooses it too.
    """

    def __init__(self, store: Datastore, k: int = 1024, weight: float = 0.25, temperature: float = 1.0) -> None:
        if not isinstance(store, Datastore):
            raise InvalidValue(f"store={store!r:.80} is not valid; give a datastore from wb.Datastore.build or open.")
        self._store = store
        self.k, self.weight = check_int("k", k), check_float("weight", weight, 0, 1)
        self.temperature, self.tokenizer = check_float("temperature", temperature, 1e-9), self._store.tokenizer
        self.grid = {"temperature": TEMPERATURES, "weight": WEIGHTS}

    @property
    def fingerprint(self) -> str:
        return store.fingerprint(repr(self), self._store.fingerprint)

    def readable(self, model: CausalModel, scored: Text) -> Iterator[Readable]:
        yield Readable(self._store.tokenizer, [self._store.documents])

    def control(self, model: CausalModel) -> Method:
        return RandomVotes(token_sample(self._store.values), self.weight)

    def check(self, model: CausalModel) -> None:
        self._store.check_model(model)

    def _search(self, window: Window) -> tuple[np.ndarray, np.ndarray]:
        return self._store.search(window.keys, self.k, device=str(window.log_probs.device))

    def _votes(self, distances: np.ndarray, rows: np.ndarray, temperature: float) -> Votes:
        shares = softmax(distances.astype(np.float64) / -temperature, axis=1)
        return Votes(np.arange(len(rows)).repeat(rows.shape[1]), self._store.values[rows].ravel(), shares.ravel())

    def predict(self, window: Window) -> Prediction:
        distances, rows = self._search(window)
        votes = self._votes(distances, rows, self.temperature)

        def evidence(targets: np.ndarray) -> Evidence:
            """The nearest key, and the nearest ones that voted for the token that came."""
            right, shares = votes.tokens.reshape(rows.shape) == targets[:, None], votes.shares.reshape(rows.shape)
            shown = (right & (right.cumsum(1) <= _SHOWN_VOTERS)) | (np.arange(rows.shape[1]) == 0)
            return [
                tuple(map(self._store.passage, own[kept].tolist(), weights[kept].tolist()))
                for own, weights, kept in zip(rows, shares, shown & (rows >= 0), strict=True)
            ]

        return Prediction(votes.mixed_into(window.log_probs, np.full(len(rows), self.weight)), evidence)

    def trial_losses(self, window: Window, targets: np.ndarray) -> np.ndarray:
        """One search serves all settings."""
        found, own = self._search(window), losses_of(window.log_probs, targets)
        voted = np.stack([self._votes(*found, each).for_targets(targets) for each in self.grid["temperature"]])
        return np.asarray(mixed_losses(own, voted[:, None], np.array(self.grid["weight"], float)[:, None]).sum(-1))
