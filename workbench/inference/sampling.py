"""The one generation loop."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from workbench.corpus import Tokenizer
from workbench.errors import check_float, check_int

_USUAL_TOP_K = 40


def start_ids(tokenizer: Tokenizer) -> list[int]:
    """The start token, if the tokenizer puts one before a text."""
    marked = tokenizer.backend.encode(tokenizer.decode([tokenizer.vocab_size // 2]) + " a")
    return list(marked.ids[: [*marked.special_tokens_mask, 0].index(0)])


class Sampler:
    """The arguments are those of ``RetroInspector.generate``. Tokens are drawn on the CPU, so devices agree."""

    def __init__(self, max_tokens: int, temperature: float, top_k: int | str | None, top_p: float, seed: int) -> None:
        self.max_tokens, self._temperature = (
            check_int("max_tokens", max_tokens),
            check_float("temperature", temperature),
        )
        self._top_p = check_float("top_p", top_p, 0, 1)
        if top_k == "auto":  # A limit of 40 would cut most of a nucleus away.
            top_k = _USUAL_TOP_K if self._top_p == 1 else None
        self._top_k = 0 if top_k is None else check_int("top_k", top_k, 0)
        self._generator = torch.Generator().manual_seed(check_int("seed", seed, 0))

    def draw(self, logits: Tensor) -> int:
        best = logits.cpu().double().topk(min(self._top_k or len(logits), len(logits)) if self._temperature else 1)
        shares = ((best.values - best.values[0]) / (self._temperature or 1)).softmax(-1)
        shares[1:][shares.cumsum(-1)[:-1] >= self._top_p] = 0  # The likelier tokens reach top_p without these.
        return int(best.indices[torch.multinomial(shares, 1, generator=self._generator)])

    def continuation(
        self,
        predict: Callable[[list[int]], Tensor],
        prompt: list[int],
        tokenizer: Tokenizer,
        end_ids: Collection[int],
        stops: Sequence[str] = (),
    ) -> list[int]:
        """The new tokens, without the end token that stops them. ``predict`` gives the logits that follow a text.

        They also end with the token that completes one of the strings ``stops``.
        """
        tokens = list(prompt)
        for _ in range(self.max_tokens):
            if (token := self.draw(predict(tokens)[: tokenizer.vocab_size])) in (tokenizer.eod_id, *end_ids):
                break
            tokens.append(token)
            if stops and any(map(tokenizer.decode(tokens[len(prompt) :]).__contains__, stops)):
                break
        return tokens[len(prompt) :]
