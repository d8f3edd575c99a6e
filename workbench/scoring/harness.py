"""A model with a method under lm-evaluation-harness, which is an optional extra."""

from importlib.util import find_spec
from typing import Any

from workbench.errors import InvalidValue, WorkbenchError
from workbench.scoring.method import Method
from workbench.scoring.model import CausalModel


def as_lm_eval(
    model: Any, method: Method | None = None, *, window: int | None = None, tokenizer: Any = None, device: str = "auto"
) -> Any:
    """An ``lm_eval.api.model.LM`` for ``lm_eval.simple_evaluate``, which reads with ``method``, or alone for None.

    ``model``, ``window``, ``tokenizer`` and ``device`` are as in ``perplexity``.
    """
    if find_spec("lm_eval") is None:
        raise WorkbenchError("as_lm_eval needs lm-evaluation-harness; run pip install lm-eval.")
    if not isinstance(method, Method | None):
        raise InvalidValue(
            f"method={method!r:.80} is not valid; give one method, such as wb.InContext(retro), or None."
        )
    from workbench.scoring.harness_model import HarnessModel

    loaded = CausalModel(model, tokenizer, window, None, device, [method.tokenizer] if method else [])
    if method is not None:
        method.check(loaded)
    return HarnessModel(loaded, method)
