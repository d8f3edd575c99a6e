"""``workbench init``: copy the notebooks to where the user works."""

import argparse
import json
import os
from pathlib import Path

from workbench.errors import InvalidValue


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=Path, help="files that exist there are kept as they are")
    parser.add_argument("--source", help="the text that the copy of quickstart.ipynb reads; default: the sample")


def _with_source(notebook: bytes, source: str) -> bytes:
    """The notebook with another default for ``source``, and without the outputs of the old one."""
    record = json.loads(notebook)
    for cell in (cell for cell in record["cells"] if cell["cell_type"] == "code"):
        cell.update(outputs=[], execution_count=None)
        if "parameters" in cell["metadata"].get("tags", ()):
            old, new = (f"source: str = {json.dumps(text, ensure_ascii=False)}" for text in ("sample", source))
            cell["source"] = [line.replace(old, new) for line in cell["source"]]
    return json.dumps(record, indent=1).encode() + b"\n"


def main(args: argparse.Namespace) -> int:
    from workbench import store
    from workbench.cli.locations import shipped_notebooks

    source = shipped_notebooks()
    copied = 0
    for file in sorted(source.rglob("*")):
        relative = file.relative_to(source)
        if not file.is_file() or any(part.startswith(".") for part in relative.parts):
            continue
        target, content = args.folder / relative, file.read_bytes()
        if args.source is not None and relative == Path("quickstart.ipynb"):
            # The notebook runs in its own folder, so it needs the whole path of the user's text.
            is_path = args.source not in ("sample", "docstrings") and not args.source.startswith("~")
            content = _with_source(content, os.path.abspath(args.source) if is_path else args.source)
        if os.path.lexists(target):
            if not target.is_file() or target.read_bytes() != content:
                print(f"Kept your {target}")
            continue
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with store.atomic_write(target) as temporary:
                temporary.write_bytes(content)
        except OSError as error:
            raise InvalidValue(f"{target} cannot be written ({error.strerror}); choose another folder.") from None
        copied += 1
    print(f"Copied {copied} files into {args.folder}. README.md gives their order; start with quickstart.ipynb.")
    return 0
