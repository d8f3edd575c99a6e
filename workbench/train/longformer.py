"""The ``input_dir`` and the device counts of Longformer's pretraining script."""

from typing import Any

from workbench import store
from workbench.corpus import Corpus
from workbench.errors import InvalidValue, NotFound, check_int
from workbench.launch.devices import working_accelerator


def choose_device(gpu_count: int, tpu_core_count: int | None) -> tuple[str, int]:
    """The kind of device that ``gpu_count`` or ``tpu_core_count`` asks for, and how many a node has. The CPU has 0."""
    gpus, tpus = check_int("gpu_count", gpu_count, 0), check_int("tpu_core_count", tpu_core_count or 0, 0)
    if gpus and tpus:
        raise InvalidValue(f"gpu_count={gpus} and tpu_core_count={tpus} ask for two kinds of device; give only one.")
    if gpus:
        return working_accelerator() or "cuda", gpus
    return "tpu" if tpus else "cpu", tpus


def open_input_dir(
    input_dir: store.StrPath, out: store.StrPath, tokenizer: Any, **options: Any
) -> tuple[Corpus, Corpus | None]:
    """The training data in ``input_dir``, and its validation data if there is a ``val.bin``.

    ``train.bin`` and ``val.bin`` are opened in place, with the ``tokenizer`` that wrote them. Otherwise the ``*.txt``
    files, one document per line, are built into ``out`` with ``tokenizer`` and the ``options`` of ``Corpus.build``.
    ``cache/`` is used only if there is no text, because it may be stale.
    """
    root = store.as_path("input_dir", input_dir)
    texts = sorted(path for path in root.iterdir() if path.suffix.lower() == ".txt") if root.is_dir() else []
    for folder in (root,) if texts else (root, root / "cache"):
        if (folder / "train.bin").exists():
            if tokenizer is None:
                raise InvalidValue(f"{folder / 'train.bin'} does not record its tokenizer; set tokenizer to that.")
            valid = Corpus.open(folder / "val.bin", tokenizer) if (folder / "val.bin").exists() else None
            return Corpus.open(folder / "train.bin", tokenizer), valid
    if not texts:
        raise NotFound(f"input_dir={root} is no folder with *.txt files or a train.bin; check the path.")
    return Corpus.build(texts, out, tokenizer, documents="line", **options), None
