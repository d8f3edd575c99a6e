"""A notebook-first workbench for retrieval-augmented language models.

Names load on first use, so importing the package loads neither torch nor matplotlib.
"""

from typing import TYPE_CHECKING

from workbench._lazy import lazy_names
from workbench.errors import WorkbenchError

if TYPE_CHECKING:
    from workbench.building import build_retro
    from workbench.checkpoints import Checkpoint, as_biencoder, convert, load_model, retrofit
    from workbench.corpus import Blend, Corpus, ICTBlocks, Tokenizer
    from workbench.inference.evaluation import Evaluation
    from workbench.inference.intervals import compact
    from workbench.inspector import RetroInspector
    from workbench.launch import Nodes
    from workbench.matching import SuffixIndex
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
    from workbench.scoring.answering import answer
    from workbench.scoring.answers import Answers
    from workbench.scoring.cross_attention import CrossAttention
    from workbench.scoring.datastore import Datastore
    from workbench.scoring.harness import as_lm_eval
    from workbench.scoring.in_context import InContext
    from workbench.scoring.infinigram import InfiniGram
    from workbench.scoring.knn import KNNLM
    from workbench.scoring.method import Method
    from workbench.scoring.perplexity import perplexity
    from workbench.scoring.scores import Scores
    from workbench.store import verify
    from workbench.train import Layout, Run, TrainConfig, Trainer
    from workbench.views.curves import compare

__version__ = "0.1.0"

__all__ = [
    "KNNLM",
    "Answers",
    "Blend",
    "Checkpoint",
    "Corpus",
    "CrossAttention",
    "Datastore",
    "Embeddings",
    "Evaluation",
    "Evidence",
    "ICTBlocks",
    "InContext",
    "IndexBuilder",
    "InfiniGram",
    "LSHIndex",
    "Layout",
    "Method",
    "ModelConfig",
    "Nodes",
    "Questions",
    "Retriever",
    "RetroInspector",
    "Run",
    "Scores",
    "SuffixIndex",
    "Tokenizer",
    "TrainConfig",
    "Trainer",
    "WorkbenchError",
    "answer",
    "as_biencoder",
    "as_lm_eval",
    "build_retro",
    "compact",
    "compare",
    "compare_indexes",
    "compare_retrievers",
    "convert",
    "load_embedder",
    "load_model",
    "perplexity",
    "retrofit",
    "side_by_side",
    "verify",
]

if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_names(__name__, __all__)
