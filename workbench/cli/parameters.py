"""A notebook's declared parameters, and typed values for them from the command line, from YAML and from papermill.

The notebook's ``parameters`` cell gives each type, as in ``workers: int = None``. Every parameter also accepts None.
We convert the values ourselves, because pydantic reads neither ``1e3`` as an int nor ``1,5`` as a list, and YAML's own
rules read ``007`` as 7 and ``1e-4`` as text.
"""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml

from workbench import store
from workbench.errors import InvalidValue, check_bool, check_names

_NUMBER = re.compile(r"[-+]?(0|[1-9][\d_]*)(\.\d*)?([eE][-+]?\d+)?|[-+]?\.\d+")
_ANNOTATION = re.compile(r"(Optional\[)?(?P<kind>str|bool|int|float|(list|dict)(\[.*\])?)(?(1)\]|( \| None)?)")
# An int default without an annotation also accepts fractions, as in `grad_clip = 0`.
_KIND_OF_DEFAULT = {str: "str", bool: "bool", int: "float", float: "float", list: "list"}
# Release 0.1.0 had no annotations. In its notebooks, `name = None` with one of these names takes text.
_UNANNOTATED_TEXT = re.compile(
    r"out|source|valid|evidence|tokenizer|model|base|baseline|embedder|encoder|ict|query|prompt|template|encoding"
    r"|resume.*|.*_(dir|file|path|source|field|prefix|pattern|addr)"
)
_INJECTED = "# Parameters\n"  # The first line of the cell that papermill adds.
_KEPT_TEXT = "PAPERMILL_KEPT_TEXT"  # The parameter that lists the text values which spell None.
_DEEPEST_NESTING = 4  # This also stops a YAML alias that contains itself.


@dataclass(frozen=True)
class Parameter:
    """One assignment in a parameters cell. ``kind`` is a type such as ``"list[int]"``, or ``""`` if it is unknown."""

    name: str
    kind: str = ""
    default: Any = None

    @property
    def item(self) -> Parameter:
        """The parameter that describes one item of this list."""
        return Parameter(self.name, self.kind[5:-1] if self.kind.startswith("list[") else "")

    def from_text(self, text: str) -> Any:
        """Convert text that a user typed to this parameter's type."""
        value = _scalar(text)
        if value is None:
            return None
        if self.kind == "str":
            return text
        if self.kind == "bool":
            return check_bool(self.name, {"yes": True, "on": True, "no": False, "off": False}.get(text.lower(), value))
        if self.kind in ("int", "float"):
            is_number = not isinstance(value, str | bool)
            if not is_number or (self.kind == "int" and value % 1 != 0):
                wanted = "a whole number" if is_number else "a number"
                raise InvalidValue(f"{self.name}={text!r} is not valid; give {wanted}.")
            # 1 and 1.0 give a result folder different names, so a whole number follows an int default.
            return int(value) if value % 1 == 0 and (self.kind == "int" or isinstance(self.default, int)) else value
        if text.startswith(("[", "{")):
            return self.from_node(_compose(text, self.name))
        if self.kind.startswith("list"):
            return [self.item.from_text(part.strip()) for part in text.split(",")]
        return value

    def from_node(self, node: Any, depth: int = 0) -> Any:
        """Convert a YAML node. A scalar in quotes stays text, unless this parameter is a number or a bool."""
        if depth > _DEEPEST_NESTING:
            raise InvalidValue(f"{self.name} nests over {_DEEPEST_NESTING} levels deep; flatten it.")
        if node.id == "sequence":
            return [self.item.from_node(item, depth + 1) for item in node.value]
        if node.id == "mapping":
            return {str(key.value): Parameter(self.name).from_node(item, depth + 1) for key, item in node.value}
        if node.style and self.kind not in ("int", "float", "bool"):
            return node.value
        return self.from_text(node.value or "None")

    def from_delivered(self, value: Any) -> Any:
        """Convert a value that papermill has already typed by its spelling."""
        if self.kind == "str" and isinstance(value, float):  # The spelling is lost: both 1e3 and 1000.0 arrive so.
            raise InvalidValue(
                f"{self.name} is text, but arrived as the number {value!r}; pass it with -r, quote it in YAML, or "
                "start the path with ./."
            )
        if isinstance(value, list) and self.item.kind:
            return [self.item.from_delivered(item) for item in value]
        return self.from_text(str(value)) if type(value) in (str, int, float) else value


def _scalar(text: str) -> Any:
    """The None, bool or number that the text spells, or else the text itself."""
    if text in ("None", "null", "~"):
        return None
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("+-").replace("_", "").isdigit() else float(text)
    return text


def _compose(text: str, where: str) -> Any:
    """Parse YAML into nodes, which keep each scalar as it was spelled."""
    try:
        return yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise InvalidValue(f"{where} is not valid YAML: {' '.join(str(error).split())}; correct it.") from None


def _kind(name: str, annotation: str, default: Any) -> str:
    if known := _ANNOTATION.fullmatch(annotation):
        return known["kind"]
    if default is None and _UNANNOTATED_TEXT.fullmatch(name):
        return "str"
    return _KIND_OF_DEFAULT.get(type(default), "")


def in_cell(code: str) -> dict[str, Parameter]:
    """The parameters that a cell assigns. The cell is not run, so a default that is no literal counts as None."""
    found = {}
    for statement in ast.parse(re.sub(r"(?m)^[%!].*", "", code)).body:  # IPython's magics are not Python.
        if isinstance(statement, ast.AnnAssign):
            targets: list[Any] = [statement.target]
            annotation = ast.unparse(statement.annotation)
        elif isinstance(statement, ast.Assign):
            targets, annotation = statement.targets, ""
        else:
            continue
        try:
            default = ast.literal_eval(statement.value or "None")
        except ValueError:
            default = None
        for name in (target.id for target in targets if isinstance(target, ast.Name)):
            found[name] = Parameter(name, _kind(name, annotation, default), default)
    return found


def declared(notebook: Path) -> dict[str, Parameter]:
    """The parameters in the cell tagged ``parameters``.

    ``papermill.inspect_notebook`` cannot replace this, because it skips a line that has a second ``=`` or a ``|``.
    """
    record = store.read_json(notebook)
    if not isinstance(record, dict) or "cells" not in record:
        raise InvalidValue(f"{notebook} is not a notebook; give an .ipynb file.")
    cells = [cell for cell in record["cells"] if "parameters" in cell.get("metadata", {}).get("tags", [])]
    if len(cells) > 1:
        raise InvalidValue(f"{notebook} has {len(cells)} cells tagged 'parameters'; keep one.")
    try:
        return in_cell("".join(cells[0]["source"])) if cells else {}
    except SyntaxError as error:
        raise InvalidValue(f"{notebook}: line {error.lineno} of its parameters is not Python; correct it.") from None


def check_declared(names: Iterable[str], known: Mapping[str, Parameter]) -> None:
    check_names("The notebook", names, known, "parameter")


def find(name: str, known: Mapping[str, Parameter]) -> Parameter:
    check_declared([name], known)
    return known[name]


def from_yaml(text: str, known: Mapping[str, Parameter], where: str) -> dict[str, Any]:
    """The typed values of a YAML mapping. ``where`` names the text in error messages."""
    root = _compose(text, where)
    if root is None:
        return {}
    if root.id != "mapping":
        raise InvalidValue(f"{where} does not map names to values; write a line such as 'seed: 1' for each.")
    values = {}
    for key, node in root.value:
        name = str(key.value).strip()
        if name in values:
            raise InvalidValue(f"{where}, line {key.start_mark.line + 1}: {name!r} is given twice; keep one.")
        values[name] = find(name, known).from_node(node)
    return values


def from_file(path: Path, known: Mapping[str, Parameter]) -> dict[str, Any]:
    return from_yaml(store.read_text(path), known, str(path))


def for_papermill(values: Mapping[str, Any]) -> dict[str, Any]:
    """Typed values, with a note of the texts among them that ``from_papermill`` would otherwise read as None."""
    kept = [name for name, value in values.items() if isinstance(value, str) and _scalar(value) is None]
    return {**values, _KEPT_TEXT: kept} if kept else dict(values)


def _is_kept_text(name: str, namespace: Mapping[str, Any]) -> bool:
    """Plain papermill delivers YAML's ``None`` and ``-r NAME None`` alike, but its command line tells which."""
    if not isinstance(value := namespace[name], str) or _scalar(value) is not None:
        return False
    with suppress(psutil.Error):
        words = psutil.Process(os.getppid()).cmdline()
        if any(
            words[at : at + 3] in (["-r", name, value], ["--parameters_raw", name, value]) for at in range(len(words))
        ):
            return True
    return name in namespace.get(_KEPT_TEXT, ())


def from_papermill(namespace: dict[str, Any]) -> dict[str, Any]:
    """The typed values of the parameters that papermill set in a kernel's namespace. Empty without papermill.

    A kernel does not know its notebook's file, so the declarations are read from ``In``, IPython's history of cells.
    """
    cells: list[str] = namespace.get("In", [])
    injected = max((number for number, cell in enumerate(cells) if cell.startswith(_INJECTED)), default=0)
    known: dict[str, Parameter] = {}
    for cell in cells[:injected]:
        with suppress(SyntaxError):
            known |= in_cell(cell)
    names = [name for name in in_cell(cells[injected]) if not name.startswith("PAPERMILL_")] if known else []
    values = {name: find(name, known).from_delivered(namespace[name]) for name in names}
    texts = [name for name in names if known[name].kind in ("str", "")]
    return values | {name: namespace[name] for name in texts if _is_kept_text(name, namespace)}
