"""A notebook-first workbench for retrieval-augmented language models.

Names load on first use, so importing the package loads neither torch nor matplotlib.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING, Any

from workbench.errors import WorkbenchError

if TYPE_CHECKING:
    from workbench.checkpoints import Checkpoint, as_biencoder, convert, load_model, retrofit
    from workbench.corpus import Blend, Corpus, ICTBlocks, Tokenizer
    from workbench.launch import Nodes
    from workbench.models import ModelConfig
    from workbench.retrieval import (
        Embeddings,
        Evidence,
        IndexBuilder,
        LSHIndex,
        Questions,
        Retriever,
        compare_indexes,
        compare_retrievers,
        load_embedder,
        side_by_side,
    )
    from workbench.retro import RetroInspector, build_retro
    from workbench.store import verify
    from workbench.train import Layout, Run, TrainConfig, Trainer
    from workbench.views import compare

__version__ = "0.1.0"

_NAMES = {
    "checkpoints": ("Checkpoint", "as_biencoder", "convert", "load_model", "retrofit"),
    "corpus": ("Blend", "Corpus", "ICTBlocks", "Tokenizer"),
    "launch": ("Nodes",),
    "models": ("ModelConfig",),
    "retrieval": (
        "Embeddings",
        "Evidence",
        "IndexBuilder",
        "LSHIndex",
        "Questions",
        "Retriever",
        "compare_indexes",
        "compare_retrievers",
        "load_embedder",
        "side_by_side",
    ),
    "retro": ("RetroInspector", "build_retro"),
    "store": ("verify",),
    "train": ("Layout", "Run", "TrainConfig", "Trainer"),
    "views": ("compare",),
}

__all__ = [
    "Blend",
    "Checkpoint",
    "Corpus",
    "Embeddings",
    "Evidence",
    "ICTBlocks",
    "IndexBuilder",
    "LSHIndex",
    "Layout",
    "ModelConfig",
    "Nodes",
    "Questions",
    "Retriever",
    "RetroInspector",
    "Run",
    "Tokenizer",
    "TrainConfig",
    "Trainer",
    "WorkbenchError",
    "as_biencoder",
    "build_retro",
    "compare",
    "compare_indexes",
    "compare_retrievers",
    "convert",
    "load_embedder",
    "load_model",
    "retrofit",
    "side_by_side",
    "verify",
]


def __getattr__(name: str) -> Any:
    for package, names in _NAMES.items():
        if name in names:
            return getattr(_import_module(f"workbench.{package}"), name)
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
