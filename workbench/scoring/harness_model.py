"""lm-evaluation-harness's three kinds of request. Tokens and windows are cut as its ``HFLM`` cuts them."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows

from workbench import launch
from workbench.errors import InvalidValue, check_names
from workbench.inference.networks import evaluating
from workbench.inference.sampling import Sampler
from workbench.scoring.generation import continue_tokens
from workbench.scoring.method import Method, losses_of
from workbench.scoring.model import CausalModel

_SETTINGS = ("until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p")


def _counted(requests: Sequence[Any], quiet: bool) -> Iterator[Any]:
    with launch.progress(len(requests), "Running requests", "request", quiet=quiet) as bar:
        for request in requests:
            yield request
            bar.update()


class HarnessModel(TemplateLM):
    def __init__(self, model: CausalModel, method: Method | None) -> None:
        super().__init__()
        self._model, self._method, self.max_length = model, method, model.window

    def __repr__(self) -> str:
        return f"HarnessModel({self._model.label!r}, {self._method!r})"

    def get_model_info(self) -> dict[str, Any]:
        """The harness stores this beside its results."""
        return {"workbench_model": self._model.label, "method": repr(self._method), "window": self.max_length}

    @property
    def eot_token_id(self) -> int:
        return self._model.tokenizer.eod_id or 0

    @property
    def prefix_token_id(self) -> int:
        tokenizer = self._model.tokenizer
        is_declared = tokenizer.bos_id in tokenizer.backend.get_added_tokens_decoder()
        return int(tokenizer.bos_id or 0) if is_declared else self.eot_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_options: Any) -> list[int]:
        tokens, lead = self._model.tokenizer.encode(string), self._model.lead
        return tokens if add_special_tokens is False or tokens[: len(lead)] == lead else lead + tokens

    def _score(self, text: np.ndarray, count: int, prompt: int) -> tuple[float, bool]:
        """The log-likelihood of the last ``count`` tokens in one window, and whether each is the likeliest."""
        model, inputs, total, greedy = self._model, len(text) - 1, 0.0, True
        if count > model.window:
            raise InvalidValue(f"A continuation of {count} tokens outruns the window of {model.window}; raise that.")
        start, rows = max(inputs - model.window, 0), range(inputs - count, inputs)
        with evaluating(model.network.module):
            for window, targets in model.windows(text, start, rows, prompt=prompt, memo={}):
                log_probs = self._method.predict(window).log_probs if self._method else window.log_probs
                total -= float(losses_of(log_probs, targets).sum(dtype=np.float64))
                greedy &= log_probs.argmax(-1).tolist() == targets.tolist()
        return total, greedy

    def _loglikelihood_tokens(self, requests: list[Any], disable_tqdm: bool = False, **_: Any) -> list[Any]:
        results = []
        for strings, context, continuation in _counted(requests, disable_tqdm):
            context = context or [self.prefix_token_id]
            results.append(self._score(np.array(context + continuation), len(continuation), len(context)))
            self.cache_hook.add_partial("loglikelihood", strings, results[-1])
        return results

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        results = []
        for request in _counted(requests, disable_tqdm):
            tokens, total, end = self.tok_encode(request.args[0]), 0.0, 1
            text = np.array([self.prefix_token_id, *tokens])
            for _, targets in get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1):
                total += self._score(text[: (end := end + len(targets))], len(targets), 0)[0]
            results.append(total)
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return results

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        results = []
        for request in _counted(requests, disable_tqdm):
            context, settings = request.args[0], normalize_gen_kwargs(request.args[1])
            check_names("The workbench's generation", settings, _SETTINGS)
            count, stops = settings["max_gen_toks"], [stop for stop in settings["until"] if stop]
            temperature = settings.get("temperature", 1.0) if settings["do_sample"] else 0.0
            seed = random.getrandbits(32)  # The harness seeds this generator.
            sampler = Sampler(count, temperature, settings.get("top_k"), settings.get("top_p", 1.0), seed)
            prompt = self.tok_encode(context) or [self.prefix_token_id]
            prompt = prompt[-(self.max_length - count) :] if count < self.max_length else prompt
            new = continue_tokens(self._model, self._method, prompt, sampler, stops)
            results.append(postprocess_generated_text(self._model.tokenizer.backend.decode(new), stops, None))
            self.cache_hook.add_partial("generate_until", request.args, results[-1])
        return results
