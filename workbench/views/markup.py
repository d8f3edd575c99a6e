"""HTML from parts. This is the one place that escapes: a plain ``str`` is text, and only ``Markup`` is HTML."""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from markupsafe import Markup, escape

# Without these classes, MathJax would typeset whatever lies between two dollar signs in the user's text.
NO_MATH = "tex2jax_ignore mathjax_ignore"
_CONTROLS = {code: 0x2400 + code for code in range(32) if chr(code) not in "\n\t"}


def asset(name: str) -> str:
    return (Path(__file__).parent / "assets" / name).read_text(encoding="utf-8")


def text(value: object) -> Markup:
    """Escaped, with control characters made visible. ``Markup`` stays as it is."""
    return value if isinstance(value, Markup) else _escaped(str(value))


@functools.lru_cache(4096)  # A page repeats a few hundred tokens and attributes many times.
def _escaped(value: str) -> Markup:
    return escape(value.translate(_CONTROLS))


def uncut(value: str) -> str:
    """Text that was decoded from a run of tokens, with an ellipsis where the run begins or ends within a character."""
    return re.sub(r"\A\ufffd+|\ufffd+\Z", "…", value)


def join(parts: Iterable[object], separator: str = "") -> Markup:
    return Markup(separator.join(map(text, parts)))


def tag(element: str, /, *content: object, **attributes: Any) -> Markup:
    """``class_`` gives ``class`` and ``data_action`` gives ``data-action``; ``None`` and ``False`` are left out."""
    pairs = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{"" if value is True else _escaped(str(value))}"'
        for name, value in attributes.items()
        if value is not None and value is not False
    )
    inner = "".join(map(text, content))
    return Markup(f"<input{pairs}>" if element == "input" else f"<{element}{pairs}>{inner}</{element}>")


def div(classes: str | None, *content: object, **attributes: Any) -> Markup:
    return tag("div", *content, class_=classes, **attributes)


def span(classes: str | None, *content: object, **attributes: Any) -> Markup:
    return tag("span", *content, class_=classes, **attributes)


def text_area(value: str, **attributes: Any) -> str:
    """Control characters stay as they are, because the text comes back. HTML drops one line break after the tag."""
    return tag("textarea", escape("\n" + value), **attributes)


def button(label: str, action: str, value: object = None, **attributes: Any) -> str:
    return tag("button", label, type="button", data_action=action, data_value=value, **attributes)


def toggle(label: str, action: str, value: object, pressed: bool, *more: str) -> str:
    attributes = {"data_action": action, "data_value": value, "aria_pressed": str(pressed).lower()}
    return tag("button", label, *more, type="button", **attributes)


def text_box(label: str, action: str, value: str, kind: str = "text", **attributes: Any) -> str:
    return tag("input", type=kind, data_action=action, value=value, aria_label=label, **attributes)


def number_box(label: str, action: str, value: int, after: str = "") -> str:
    box = tag("input", type="text", inputmode="numeric", data_action=action, value=value, size=max(2, len(str(value))))
    return tag("label", label, box, note(after) if after else "")


def choice(label: str, action: str, options: Mapping[str, str], chosen: str) -> str:
    entries = (tag("option", shown, value=value, selected=value == chosen) for value, shown in options.items())
    return tag("label", label, tag("select", *entries, data_action=action))


def group(*parts: str, joined: bool = False) -> str:
    return span("wb-group wb-joined" if joined else "wb-group", *parts)


def span_of(count: int, first: int = 0) -> str:
    """The numbers that a box takes."""
    return f"of {first}–{first + count - 1:,}"


def stepper(
    label: str,
    action: str,
    value: int,
    count: int,
    *more: str,
    first: int = 0,
    back: str = "Previous",
    on: str = "Next",
) -> str:
    """One of ``count`` numbers to type, between two buttons that send the action ``step``."""
    return group(
        button("‹", "step", -1, title=f"{back} (up arrow)", aria_label=back),
        number_box(label, action, value, span_of(count, first)),
        button("›", "step", 1, title=f"{on} (down arrow)", aria_label=on),
        *more,
    )


def pager(page: int, pages: int) -> str:
    if pages == 1:
        return ""
    back, on = (button(sign, "page", step, class_="wb-live-only") for sign, step in (("‹", -1), ("›", 1)))
    return span("wb-push", back, note(f"page {page + 1} of {pages:,}"), on)


def pill(label: str, kind: str = "") -> str:
    return span(f"wb-pill {kind}", label)


def static(style: str, content: str, kind: str = "", **attributes: str) -> str:
    """A page that needs no kernel."""
    return tag("style", Markup(style)) + div(f"wb {NO_MATH} wb-static {kind}".strip(), content, **attributes)


def table_html(table: Any) -> str:
    """A DataFrame, which pandas escapes."""
    return div(NO_MATH, Markup(table.to_html()))


def note(value: object) -> str:
    return span("wb-note", value)


def heading(*parts: str) -> str:
    return div("wb-heading", join(filter(None, parts), " "))


def caption(label: str, remark: str, *more: str) -> str:
    return heading(tag("b", label), note(remark), *more)


def title(value: str) -> str:
    return tag("b", value[:300], class_="wb-title") if value else ""


def bars(
    counts: Any, tips: Sequence[str], ticks: Sequence[str], action: str, current: int | None, prefix: str = ""
) -> str:
    """A histogram whose bars can be clicked, with evenly spaced labels under it."""
    tallest = max(1, *counts)
    columns = (
        div(
            "wb-bar",
            tag("div", style=f"height:{max(2, 100 * count / tallest) if count else 0:.0f}%"),
            title=tip,
            data_action=action if count else None,
            data_value=f"{prefix}{index}",
            aria_current="true" if index == current else None,
        )
        for index, (count, tip) in enumerate(zip(counts, tips, strict=True))
    )
    return tag("div", div("wb-bars", *columns), div("wb-axis", join(map(note, ticks), " ")))
