"""Helpers that turn a notebook's parameters into its output folder, its corpus and its neighbors."""

import os
from pathlib import Path
from typing import Any

import pandas as pd

from workbench import store
from workbench.building import build_retro
from workbench.cli.locations import data_home
from workbench.cli.parameters import from_papermill
from workbench.corpus import Corpus
from workbench.corpus.building import KIND
from workbench.corpus.reading import Options, find_files
from workbench.corpus.token_files import SUFFIXES
from workbench.errors import NotFound
from workbench.inspector import RetroInspector
from workbench.notebook.docstrings import gather_docstrings
from workbench.notebook.sample import sample_documents, sample_records

_BUILT_IN = ("sample", "docstrings")


def setup(namespace: dict[str, Any]) -> None:
    """Prepare a notebook. Call it with ``globals()`` as ``namespace``, right after the ``parameters`` cell.

    Under papermill, it converts each value to its parameter's type, and refuses a parameter that is not declared.
    It also tells pandas that dollar signs in tables are text, which Jupyter would otherwise typeset as mathematics.
    """
    namespace.update(from_papermill(namespace))
    pd.set_option("display.html.use_mathjax", False)


def is_built_in(source: object, name: str) -> bool:
    """Whether ``source`` means the built-in text called ``name``. It does not if the user has text of that name."""
    if not isinstance(source, str) or source != name or os.path.exists(f"{name}.idx"):
        return False
    if not any(store.is_result(path) for path in Path(name).glob("*")):
        return not os.path.lexists(name)
    try:  # The folder holds results, so it may be just a notebook's `out`. Look for text in it.
        find_files(name, Options())
    except NotFound:
        return True
    return False


def _identity(setting: object) -> object:
    """A setting as text that is the same in every process. Changing this would rename users' folders."""
    if isinstance(setting, str) and setting in _BUILT_IN and not is_built_in(setting, setting):
        return f"./{setting}"
    if isinstance(setting, pd.DataFrame | pd.Series):  # str() would show only the first and last rows.
        return setting.to_csv()
    if callable(setting) or type(setting).__repr__ is object.__repr__:  # str() would hold a memory address.
        return getattr(setting, "__qualname__", type(setting).__qualname__)
    return str(setting)


def folder(out: store.StrPath | None, name: str, *settings: object) -> Path:
    """The folder for a notebook's results: ``out``, or if that is None, a folder in ``data/`` or ``$WORKBENCH_DATA``.

    That folder's name is ``name`` plus a fingerprint of ``settings``, the values that decide the results.
    """
    if out is None:
        return data_home() / f"{name}-{store.fingerprint(*map(_identity, settings))[:8]}"
    return store.as_path("out", out)


def tokenizer_of(model: Any) -> Path | str | None:
    """The tokenizer's folder of ``model``, a checkpoint or a hub name. None if it has none, or if ``model`` is None."""
    if not model:
        return None
    from workbench.checkpoints import open_model

    return open_model(model).tokenizer


def corpus(source: Any, out: store.StrPath, tokenizer: Any = None, **options: Any) -> Corpus:
    """Build a corpus, or open one that exists.

    Args:
        source: ``"sample"``, ``"docstrings"``, a corpus folder, a Megatron prefix, or any source of ``Corpus.build``.
        out: The folder for a new corpus.
        tokenizer: As for ``Corpus.build``. For a Megatron prefix, the tokenizer that wrote it.
        options: Other arguments of ``Corpus.build``.
    """
    if is_built_in(source, "sample"):
        source = sample_records() if options.get("keep") else sample_documents()
    elif is_built_in(source, "docstrings"):
        source = gather_docstrings(Path(f"{os.fspath(out)}-docstrings"))
    elif isinstance(source, str | os.PathLike):
        path = store.as_typed_path("source", source)
        if store.kind_of(path) == KIND:
            return Corpus.open(path)
        if path.suffix in (*SUFFIXES, ".idx") or os.path.exists(f"{path}.idx"):
            return Corpus.open(path, tokenizer)
    return Corpus.build(source, out, tokenizer, **options)


def retro(
    retro_dir: store.StrPath | None,
    source: Any,
    out: store.StrPath | None,
    *,
    index: str = "auto",
    overwrite: bool = False,
    **options: Any,
) -> RetroInspector:
    """Open a Retro folder, or build one with the default settings.

    Args:
        retro_dir: The folder to open, ours or Megatron's. None builds one from the next three arguments.
        source: The text, as for ``corpus``.
        out: Where to build, as for ``folder``.
        index: The kind of index, as for ``build_retro``.
        overwrite: Replace what was built in ``out`` from other text.
        options: Arguments of ``RetroInspector``.
    """
    if retro_dir is None:
        home = folder(out, "neighbors", source)
        text = corpus(source, home / "corpus", overwrite=overwrite)
        retro_dir = build_retro(text, home / f"retro-{index}", index=index, overwrite=overwrite).path
    return RetroInspector(retro_dir, **options)
