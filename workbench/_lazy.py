"""Names that a package loads on first use."""

from __future__ import annotations

import ast
import importlib
import sys
from collections.abc import Callable
from functools import cache


@cache
def _origins(package: str) -> dict[str, str]:
    loader = sys.modules[package].__loader__
    imports = (node for node in ast.walk(ast.parse(loader.get_source(package))) if isinstance(node, ast.ImportFrom))  # type: ignore[union-attr]
    return {alias.name: str(node.module) for node in imports for alias in node.names}


def lazy_names(package: str, names: list[str]) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """A package's ``__getattr__`` and ``__dir__``. Each name comes from where its ``TYPE_CHECKING`` import says."""

    def load(name: str) -> object:
        if name not in names:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_origins(package)[name]), name)

    return load, lambda: list(names)
