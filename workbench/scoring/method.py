"""The ``Method`` protocol: a way of reading turns a model and tokens into next-token distributions, with evidence."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from workbench.corpus import Tokenizer
from workbench.corpus.duplicates import Documents
from workbench.errors import InvalidValue, check_names
from workbench.retrieval.own_state import state_of
from workbench.scoring.model import CausalModel, Window
from workbench.scoring.text import Text

if TYPE_CHECKING:
    from workbench.scoring.generation import Continuation

TEMPERATURES = tuple(float(f"{2 ** (step / 2):.3g}") for step in range(-20, 27))  # From 0.001 to 8,190.


class Passage(NamedTuple):
    """One piece of evidence. ``continuation`` is what followed ``text`` in its source, if the method voted for that."""

    text: str
    title: str = ""
    weight: float | None = None  # Its share in a mixture.
    continuation: str = ""
    source_dataset: str | None = None
    source_document: int | None = None
    note: str = ""


Evidence = list[tuple[Passage, ...]]


class Prediction(NamedTuple):
    """``log_probs`` is (row, vocabulary). ``evidence`` is called afterwards, with the tokens that really followed."""

    log_probs: Tensor
    evidence: Callable[[np.ndarray], Evidence] = lambda targets: [()] * len(targets)

    def losses(self, targets: np.ndarray) -> np.ndarray:
        return losses_of(self.log_probs, targets)


def losses_of(log_probs: Tensor, targets: np.ndarray) -> np.ndarray:
    picked = log_probs.gather(1, torch.as_tensor(np.array(targets, np.int64), device=log_probs.device)[:, None])
    return -picked[:, 0].cpu().numpy()


class Readable(NamedTuple):
    """Text that a method can read, as tokens of ``tokenizer``."""

    tokenizer: Tokenizer
    documents: Iterable[Documents]
    in_pieces: bool = False  # Whether its documents may have been cut into pieces that are shorter than a passage.


class Method:
    """A way of reading. To write your own, subclass this and define ``next_token``.

    It then works with ``perplexity`` and its token view, ``answer`` and ``as_lm_eval``, and has ``generate``. A class
    attribute ``grid``, such as ``{"weight": [0.1, 0.2]}``, names the attributes that ``tune`` chooses. An attribute
    ``corpus`` with the text that the method reads lets ``perplexity`` find seen text.
    """

    grid: Mapping[str, Sequence[Any]] = MappingProxyType({})
    corpus: Any = None
    tuned_on: Text | None = None
    tokenizer: Tokenizer | None = None  # Of what it reads. It stands in for a model's that is unknown.

    def __init_subclass__(cls) -> None:
        if "next_token" in vars(cls) and "predict" not in vars(cls) and cls.predict is not Method.predict:
            raise InvalidValue(f"{cls.__name__}.next_token would never be called by its base; subclass wb.Method.")

    def next_token(self, model: CausalModel, tokens: np.ndarray, log_probs: Tensor) -> Any:
        """Return the log-probabilities of the next token, or a pair of those and the evidence: a string or several.

        Args:
            model: Has ``tokenizer``, and ``log_probs(tokens)`` to run the model on other tokens.
            tokens: The ids of the document so far. The token to predict is not among them.
            log_probs: What the model alone predicts: a tensor with an entry for each token of the vocabulary.
        """
        raise InvalidValue(f"{type(self).__name__} defines no next_token(model, tokens, log_probs); add that method.")

    def predict(self, window: Window) -> Prediction:
        """All of a window's rows. The built-in methods replace this, to share work between rows."""
        own, evidence = window.log_probs, []
        result = torch.empty_like(own)
        for place, row in enumerate(window.rows.tolist()):
            given = self.next_token(window.model, window.text[: row + 1].copy(), own[place].clone())
            given, shown = given if isinstance(given, tuple) else (given, None)
            if getattr(given, "shape", None) != own.shape[1:]:
                raise InvalidValue(
                    f"{type(self).__name__}.next_token gave {given!r:.80}; give {own.shape[1]:,} log-probabilities."
                )
            result[place] = torch.as_tensor(given)
            evidence.append(tuple(Passage(str(each)) for each in ([shown] if isinstance(shown, str) else shown or ())))
        if not (close := (sums := result.logsumexp(-1).exp()).sub(1).abs() < 1e-3).all():
            raise InvalidValue(
                f"The probabilities from {type(self).__name__}.next_token sum to {float(sums[~close][0]):.4g}, so its "
                "losses would mean nothing; return log-probabilities that sum to 1, as log_softmax gives them."
            )
        return Prediction(result, lambda _targets: evidence)

    def control(self, model: CausalModel) -> Method | None:
        """The same method with random evidence, or None. A gain is measured against it if it beats the model alone."""
        return None

    def check(self, model: CausalModel) -> None:
        """Refuse a model that this method cannot serve."""

    def readable(self, model: CausalModel, scored: Text) -> Iterator[Readable]:
        """The text that this method can read. Scored text that it holds is seen text."""
        if self.corpus is not None:
            (text := Text(self.corpus, "corpus")).read_with(model.tokenizer)
            yield Readable(model.tokenizer, [text.tokens(model.tokenizer).documents(model.tokenizer)])

    @property
    def fingerprint(self) -> str:
        """Equal for methods that predict alike. If a method's state cannot be read, it equals no other."""
        # Stored results pickle as their paths, so their own fingerprints stand for them.
        held = {name: getattr(value, "database", value) for name, value in vars(self).items() if name != "tuned_on"}
        return state_of([type(self), {name: getattr(value, "fingerprint", value) for name, value in held.items()}])

    def replace(self, **settings: Any) -> Self:
        check_names(type(self).__name__, settings, dir(self))
        changed = copy.copy(self)
        vars(changed).update(settings)
        return changed

    def trial_losses(self, window: Window, targets: np.ndarray) -> np.ndarray:
        """The window's total loss under each setting of ``grid``, with an axis for each of its names."""
        settings = (dict(zip(self.grid, values, strict=True)) for values in itertools.product(*self.grid.values()))
        totals = [math.fsum(self.replace(**each).predict(window).losses(targets)) for each in settings]
        return np.reshape(totals, [len(values) for values in self.grid.values()])

    def tune(
        self,
        model: Any,
        text: Any,
        window: int | None = None,
        stride: int | None = None,
        *,
        allow_seen: bool = False,
        tokenizer: Any = None,
        device: str = "auto",
    ) -> Self:
        """A copy with the weights and temperatures under which the validation ``text`` has the lowest loss.

        The copy remembers that text, and ``perplexity`` treats it as seen. ``model``, ``window``, ``stride``,
        ``allow_seen``, ``tokenizer`` and ``device`` are as in ``perplexity``.
        """
        from workbench.scoring.perplexity import Session

        if not self.grid:
            raise InvalidValue(f"{self!r:.120} has no weight or temperature to tune; use it as it is.")
        untuned = self.replace(tuned_on=None)
        session = Session(model, text, {"tuning": untuned}, window, stride, allow_seen, tokenizer, device)
        totals = session.total(self.trial_losses, "Tuning")
        best = np.unravel_index(np.nan_to_num(totals, nan=np.inf, posinf=np.inf).argmin(), totals.shape)
        chosen = {name: values[place] for (name, values), place in zip(self.grid.items(), best, strict=True)}
        return self.replace(**chosen, tuned_on=session.text)

    def generate(
        self,
        model: Any,
        prompt: str,
        max_tokens: int = 40,
        *,
        temperature: float = 1.0,
        top_k: int | str | None = "auto",
        top_p: float = 1.0,
        seed: int = 0,
        window: int | None = None,
        tokenizer: Any = None,
        device: str = "auto",
    ) -> Continuation:
        """Continue ``prompt`` while reading in this way. The result has the ``text``, and shows each token's evidence.

        ``max_tokens``, ``temperature``, ``top_k``, ``top_p`` and ``seed`` are as in ``RetroInspector.generate``, and
        ``model``, ``window``, ``tokenizer`` and ``device`` as in ``perplexity``.
        """
        from workbench.inference.sampling import Sampler
        from workbench.scoring.generation import generate

        sampler = Sampler(max_tokens, temperature, top_k, top_p, seed)
        return generate(CausalModel(model, tokenizer, window, None, device, [self.tokenizer]), self, prompt, sampler)

    def __repr__(self) -> str:
        plain = {name: value for name, value in vars(self).items() if isinstance(value, int | float)}
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in plain.items() if k[0] != '_')})"
