"""What the notebooks on Retro models share: neighbors that suit a model, and small models for when none is given."""

from pathlib import Path
from typing import Any

from workbench import store
from workbench.building import build_retro
from workbench.checkpoints import open_model
from workbench.database.project import Project
from workbench.errors import check_int
from workbench.inspector import RetroInspector
from workbench.launch import Nodes
from workbench.models import ModelConfig
from workbench.notebook import inputs
from workbench.train import Run, TrainConfig, Trainer
from workbench.train.folder import RunFolder

_PASSES, _MOST_STEPS = 2, 500
_RETRO_LAYERS = [1, 2]  # The default of train_retro.
_SPLIT = 0.1, 0  # The validation fraction and the seed.


def _split_of(model: Any) -> tuple[float, int]:
    """The split on which the model was last trained, so that it has seen none of the validation text."""
    trainings = open_model(model).history.trainings if model else ()
    splits = [split for run in trainings for split in run.splits if split.side == "train" and not split.depth]
    return (splits[-1].fraction, splits[-1].seed) if splits else _SPLIT


def _stored_split(home: Path) -> tuple[float, int] | None:
    """The split of the neighbors that are already in ``home``, if there are any."""
    for manifest in home.glob(f"retro-*/{store.MANIFEST}"):
        settings = Project.open(manifest.parent).stages["chunk"]["parameters"]
        return settings["valid_fraction"], settings["seed"]
    return None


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
    """Open the Retro folder ``retro_dir``, or if that is None, build one from ``source`` that suits ``model``.

    A new folder uses the split on which ``model`` was trained. Its tokenizer is ``tokenizer``, or else the model's, or
    else a new one. ``source`` and ``out`` are as for ``notebook.retro``. ``chunk_length``, ``seq_length`` (by default
    four chunks), ``index``, ``nodes`` and ``overwrite`` are as for ``build_retro``.
    """
    if retro_dir is not None:
        return inputs.retro(retro_dir, source, out, seq_length=seq_length)
    tokenizer, length = tokenizer or inputs.tokenizer_of(model), check_int("chunk_length", chunk_length)
    split = _split_of(model)
    home = inputs.folder(out, "retro-text", source, tokenizer, length, *(() if split == _SPLIT else split))
    fraction, seed = split if overwrite else _stored_split(home) or split
    options: dict[str, Any] = {"nodes": nodes, "overwrite": overwrite}
    corpus = inputs.corpus(source, home / "corpus", tokenizer, **options)
    seq_length = 4 * length if seq_length is None else seq_length
    options |= {"index": index, "num_neighbors": 10, "seed": seed}
    return build_retro(corpus, home / f"retro-{index}", length, seq_length, fraction, **options)


def results(out: Any, retro: RetroInspector, *settings: object) -> Path:
    """The folder for runs on the neighbors of ``retro``. ``out`` and ``settings`` are as for ``notebook.folder``."""
    return inputs.folder(out, "retro-runs", retro.database.fingerprint, retro.seq_length, *settings)


def form(
    base: Any, out: Any, cross_attention: str | None, encoder_layers: int | None, retro_layers: list[int] | None
) -> dict[str, Any]:
    """The settings of the Retro's form, from the notebook's parameters.

    Without ``cross_attention``, a retrofit of ``base`` is "shared", unless ``encoder_layers`` or ``retro_layers`` is
    changed, or the run in ``out`` has begun in another form. Anything else is "copy_ready".
    """
    usual_layers = retro_layers == _RETRO_LAYERS
    if cross_attention is None:
        stored = RunFolder(store.as_path("out", out) / "retro").parameters() if out else {}
        is_open = base and encoder_layers is None and usual_layers
        is_open = is_open and stored.get("model.cross_attention", "shared") == "shared"
        cross_attention = "shared" if is_open else "copy_ready"
    if cross_attention != "shared":
        encoder_layers = 1 if encoder_layers is None else encoder_layers
    elif usual_layers:
        retro_layers = None
    encoder = {} if encoder_layers is None else {"encoder_layers": encoder_layers}
    return {"cross_attention": cross_attention, "retro_layers": retro_layers, **encoder}


def short_steps(retro: RetroInspector, global_batch_size: Any = 8) -> int:
    """Steps of ``global_batch_size`` for two epochs of ``retro``, but at most 500. More would overfit a small text."""
    batch = TrainConfig(global_batch_size=global_batch_size).global_batch_size
    return min(-(-_PASSES * retro.get_pt_num_samples("train") // batch), _MOST_STEPS)


def small_run(retro: RetroInspector, folder: Path, kind: str = "retro", **options: Any) -> Run:
    """Train a small Retro that reads one neighbor on ``retro``, or with ``kind="gpt"`` its baseline.

    The run is kept in ``folder / kind``. ``options`` go to ``Trainer``.
    """
    model = ModelConfig(
        kind="retro", layers=2, hidden=64, encoder_layers=1, num_neighbors=1, cross_attention="copy_ready"
    )
    config = TrainConfig(train_steps=short_steps(retro), lr=5e-3, warmup_steps=20, val_every=0, save_every=0)
    return Trainer(model.replace(kind=kind), retro, folder / kind, config, **options).fit()
