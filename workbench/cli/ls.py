"""``workbench ls``: one line for each result under a folder."""

import argparse
from typing import Any

# The labels that say most about a result, among those of all kinds. summary() has the others.
_MAIN = (
    *("updated from", "added", "removed documents"),
    *("source", "notebook", "run", "corpus", "data", "model", "embedder", "embeddings", "tokenizer"),
    *("model.kind", "model.layers", "model.hidden", "lr", "step", "format", "tp", "pp"),
    *("chunk_length", "index", "num_neighbors", "where", "buckets", "tables", "window", "methods"),
)
_LONGEST_VALUE = 48


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", nargs="?", default=".", help="default: the current folder")


def _main_settings(kind: str, settings: dict[str, Any]) -> str:
    shown = {name: settings[name] for name in _MAIN if settings.get(name) is not None}
    if kind == "run":
        shown.pop("tokenizer", None)  # It is that of the data.
    shown |= {name: value for name, value in settings.items() if name.startswith("parameters.")}  # A sweep's point.
    return "  ".join(f"{name.rpartition('.')[2]}={_short(value)}" for name, value in shown.items())


def _short(value: Any) -> str:
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 3]}..."


def main(args: argparse.Namespace) -> int:
    from workbench import store
    from workbench.cli.inventory import print_table, results_under, size_and_age

    root, rows = store.as_path("DIR", args.folder), []
    for result in results_under(root):
        state = result.state
        if result.kind != "run" and result.is_being_written:
            state = "being written"
        elif state == "finished" and result.unfinished:
            state = "finished, with unfinished work"
        settings = _main_settings(result.kind, store.without_paths(result.settings))
        rows.append(
            (str(result.path.relative_to(root)), result.kind, *size_and_age(result.contents()), state, settings)
        )
    if rows:
        print_table(("FOLDER", "KIND", "SIZE", "AGE", "STATE", "SETTINGS"), rows)
    else:
        print(f"There are no results under {root}.")
    return 0
