"""What the notebooks on Retro models share: neighbours that suit a model, and small models for when none is given."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from workbench.errors import InvalidValue, check_int
from workbench.launch import Nodes
from workbench.models import ModelConfig
from workbench.notebook import inputs
from workbench.retro import RetroInspector, build_retro
from workbench.train import Run, TrainConfig, Trainer

_PASSES, _MOST_STEPS = 2, 500


def _tokenizer_of(model: Any) -> Any:
    try:
        return inputs.tokenizer_of(model)
    except InvalidValue:  # An architecture that only transformers runs.
        return model


def neighbors(
    retro_dir: Any,
    source: Any,
    out: Any,
    *,
    model: Any = None,
    tokenizer: Any = None,
    chunk_length: Any = 32,
    seq_length: Any = None,
    index: str = "auto",
    nodes: Nodes | None = None,
    overwrite: Any = False,
) -> RetroInspector:
    """Open ``retro_dir``, or build one from ``source`` with the tokenizer, the model's, or a new one."""
    if retro_dir is not None:
        return inputs.retro(retro_dir, source, out, seq_length=seq_length)
    tokenizer, length = tokenizer or _tokenizer_of(model), check_int("chunk_length", chunk_length)
    home = inputs.folder(out, "retro-text", source, tokenizer, length)
    options: dict[str, Any] = {"nodes": nodes, "overwrite": overwrite}
    corpus = inputs.corpus(source, home / "corpus", tokenizer, **options)
    seq_length = 4 * length if seq_length is None else seq_length
    return build_retro(
        corpus, home / f"retro-{index}", length, seq_length, 0.1, index=index, num_neighbors=10, **options
    )


def results(out: Any, retro: RetroInspector, *settings: object) -> Path:
    """Where the runs on these neighbours go."""
    return inputs.folder(out, "retro-runs", retro._backend.fingerprint, retro.seq_length, *settings)


def short_steps(retro: RetroInspector, global_batch_size: Any = 8) -> int:
    """Two passes over the training samples, after which a small text is known by heart, but at most 500 steps."""
    batch = TrainConfig(global_batch_size=global_batch_size).global_batch_size
    return min(-(-_PASSES * retro.get_pt_num_samples("train") // batch), _MOST_STEPS)


def small_run(retro: RetroInspector, folder: Path, kind: str = "retro", **options: Any) -> Run:
    """Train a small Retro that reads one neighbour, or with ``kind="gpt"`` its baseline, in ``folder / kind``."""
    model = ModelConfig(
        kind="retro", layers=2, hidden=64, encoder_layers=1, num_neighbors=1, cross_attention="copy_ready"
    )
    config = TrainConfig(train_steps=short_steps(retro), lr=5e-3, warmup_steps=20, val_every=0, save_every=0)
    return Trainer(model.replace(kind=kind), retro, folder / kind, config, **options).fit()
