"""HTML from parts. Content must have passed through ``text``; attribute values are escaped here."""

from __future__ import annotations

import html
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

# Without these classes, MathJax would typeset whatever lies between two dollar signs in the user's text.
NO_MATH = "tex2jax_ignore mathjax_ignore"
_CONTROLS = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"}


def asset(name: str) -> str:
    return (Path(__file__).parent / "assets" / name).read_text(encoding="utf-8")


def text(value: object) -> str:
    """Escaped, with control characters made visible."""
    return html.escape(str(value).translate(_CONTROLS))


def tag(element: str, /, *content: str, **attributes: Any) -> str:
    """``class_`` gives ``class`` and ``data_action`` gives ``data-action``; ``None`` and ``False`` are left out."""
    pairs = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{"" if value is True else text(value)}"'
        for name, value in attributes.items()
        if value is not None and value is not False
    )
    return f"<input{pairs}>" if element == "input" else f"<{element}{pairs}>{''.join(content)}</{element}>"


def button(label: str, action: str, value: object = None, **attributes: Any) -> str:
    return tag("button", text(label), type="button", data_action=action, data_value=value, **attributes)


def number_box(label: str, action: str, value: int, after: str = "") -> str:
    box = tag("input", type="text", inputmode="numeric", data_action=action, value=value, size=max(2, len(str(value))))
    return tag("label", text(label), box, note(after) if after else "")


def choice(label: str, action: str, options: Mapping[str, str], chosen: str) -> str:
    entries = (tag("option", text(shown), value=value, selected=value == chosen) for value, shown in options.items())
    return tag("label", text(label), tag("select", *entries, data_action=action))


def group(*parts: str, joined: bool = False) -> str:
    return tag("span", *parts, class_="wb-group wb-joined" if joined else "wb-group")


def stepper(
    label: str, action: str, value: int, count: int, *more: str, back: str = "Previous", on: str = "Next"
) -> str:
    """A number to type, between two buttons that send the action ``step``."""
    return group(
        button("‹", "step", -1, title=f"{back} (up arrow)", aria_label=back),
        number_box(label, action, value, f"of {count:,}"),
        button("›", "step", 1, title=f"{on} (down arrow)", aria_label=on),
        *more,
    )


def pager(page: int, pages: int) -> str:
    if pages == 1:
        return ""
    back, on = (button(sign, "page", step, class_="wb-live-only") for sign, step in (("‹", -1), ("›", 1)))
    return tag("span", back, note(f"page {page + 1} of {pages:,}"), on, class_="wb-push")


def pill(label: str, kind: str = "") -> str:
    return tag("span", text(label), class_=f"wb-pill {kind}")


def static(style: str, content: str, kind: str = "", **attributes: str) -> str:
    """A page that needs no kernel."""
    return f"<style>{style}</style>" + tag(
        "div", content, class_=f"wb {NO_MATH} wb-static {kind}".strip(), **attributes
    )


def note(value: object) -> str:
    return tag("span", text(value), class_="wb-note")


def heading(*parts: str) -> str:
    return tag("div", " ".join(filter(None, parts)), class_="wb-heading")


def title(value: str) -> str:
    return tag("b", text(value[:300]), class_="wb-title") if value else ""


def bars(
    counts: Any, tips: Sequence[str], ticks: Sequence[str], action: str, current: int | None, prefix: str = ""
) -> str:
    """A histogram whose bars can be clicked, with evenly spaced labels under it."""
    tallest = max(1, *counts)
    columns = (
        tag(
            "div",
            tag("div", style=f"height:{max(2, 100 * count / tallest) if count else 0:.0f}%"),
            class_="wb-bar",
            title=tip,
            data_action=action if count else None,
            data_value=f"{prefix}{index}",
            aria_current="true" if index == current else None,
        )
        for index, (count, tip) in enumerate(zip(counts, tips, strict=True))
    )
    return tag("div", tag("div", *columns, class_="wb-bars"), tag("div", " ".join(map(note, ticks)), class_="wb-axis"))
