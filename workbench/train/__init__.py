"""Layouts, objectives, the training loop and its runs. Opening a run does not load torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from workbench.train.config import TrainConfig
from workbench.train.layout import Layout
from workbench.train.run import Run

if TYPE_CHECKING:
    from workbench.train.engine import Engine
    from workbench.train.ict import InverseCloze
    from workbench.train.language import CausalLM, MaskedLM
    from workbench.train.objective import Objective, Task
    from workbench.train.retro import RetroLM
    from workbench.train.text import fill_mask, generate
    from workbench.train.trainer import Trainer

_NEED_TORCH = {
    "CausalLM": "language",
    "Engine": "engine",
    "InverseCloze": "ict",
    "MaskedLM": "language",
    "Objective": "objective",
    "RetroLM": "retro",
    "Task": "objective",
    "Trainer": "trainer",
    "fill_mask": "text",
    "generate": "text",
}

__all__ = [
    "CausalLM",
    "Engine",
    "InverseCloze",
    "Layout",
    "MaskedLM",
    "Objective",
    "RetroLM",
    "Run",
    "Task",
    "TrainConfig",
    "Trainer",
    "fill_mask",
    "generate",
]


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module 'workbench.train' has no attribute {name!r}")
    return getattr(import_module(f"workbench.train.{_NEED_TORCH[name]}"), name)


def __dir__() -> list[str]:
    return __all__
