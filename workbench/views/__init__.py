"""Widgets and plots. Each module is imported by the call that shows it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from workbench.views.curves import compare

__all__ = ["compare"]


def __getattr__(name: str) -> Any:
    if name == "compare":
        from workbench.views.curves import compare

        return compare
    raise AttributeError(f"module 'workbench.views' has no attribute {name!r}")
