"""An explanation's tokens as markup: shaded by what retrieval did, and tied to the tokens that they attended to."""

from typing import Any

import numpy as np

from workbench.database.overlap import shared_tokens
from workbench.inference.explanation import Explanation
from workbench.views.markup import div, heading, join, note, pill, span, tag
from workbench.views.passages import token_texts

_FULL_SHADE = 5.0  # nats
_NEGLIGIBLE = 0.02
# A token lights up the few neighbor tokens with its highest attention weights. Weights over _STRONG are brighter.
_MOST_LIT, _FAINT, _STRONG = 8, 0.1, 0.5


def _tint(gain: float) -> str:
    return "" if abs(gain) < _NEGLIGIBLE else "wb-helped" if gain > 0 else "wb-hurt"


def gain_pill(label: str, gain: float, kind: str) -> str:
    return pill(label, f"{kind} {_tint(gain)}")


def shading_legend(subject: str, *more: str) -> str:
    colors = gain_pill("lowered", 1, ""), note("or"), gain_pill("raised", -1, "")
    return heading(note(subject), *colors, note(f"the loss; full colour is {_FULL_SHADE:g} nats."), *more)


def legend() -> str:
    hint = span("wb-live-only", note("Point at a token to see what it attended to."))
    return shading_legend("Retrieval", hint, note("Shared runs are underlined."))


def shaded_token(piece: str, gain: float, tip: str, lights: str | None, **attributes: Any) -> str:
    """Pointing at it lights the elements that are lit by ``lights``."""
    classes, style = f"{'wb-token' if lights else ''} {_tint(gain)}", f"--shade:{min(abs(gain) / _FULL_SHADE, 1):.2f}"
    return span(classes, piece, style=style, title=tip, data_lights=lights, **attributes)


def losses(explanation: Explanation, rows: np.ndarray, kind: str) -> str:
    if not len(rows):
        return ""
    on, off = float(explanation.loss_on[rows].mean()), float(explanation.loss_off[rows].mean())
    return gain_pill(f"loss {on:.2f} with retrieval, {off:.2f} without", off - on, kind)


def seen_labels(explanation: Explanation, chunks: range) -> list[str]:
    """A label for each reason why some of these chunks are seen text."""
    reasons = [explanation.seen[chunk] for chunk in chunks if explanation.sample.mask[chunk].any()]
    extent = "Seen text" if all(reasons) else "Partly seen text"
    return [pill(f"{extent}: {reason}", "wb-seen") for reason in dict.fromkeys(reasons) if reason]


def chunk_pieces(explanation: Explanation, chunk: int) -> list[str]:
    """The chunk's tokens as text. The chunk after the sample gives only its first token, the last target."""
    sample = explanation.sample
    before = sample.tokens[:chunk][sample.mask[:chunk]]
    pieces = token_texts(explanation.reader.database, sample.tokens[chunk], sample.mask[chunk], before=before)
    return pieces[:1] if chunk == len(sample.tokens) - 1 else pieces


def shaded_chunk(explanation: Explanation, chunk: int, *, pointable: bool) -> str:
    pieces, first = chunk_pieces(explanation, chunk), chunk * explanation.reader.chunk_length - 1
    if chunk == 0:  # Nothing has been retrieved yet.
        return join(pieces)
    spans = []
    for row, piece in enumerate(pieces, first):
        on, off = float(explanation.loss_on[row]), float(explanation.loss_off[row])
        tip = f"loss {on:.2f} with retrieval, {off:.2f} without"
        spans.append(shaded_token(piece, off - on, tip, f"row{row}" if pointable else None))
    return join(spans)


def attended_neighbor(explanation: Explanation, chunk: int, number: int, min_run: int) -> str:
    rows, given, sample = explanation.served(chunk), explanation.neighbors[chunk], explanation.sample
    weights = explanation.attention[rows].reshape(len(rows), given.mask.size)
    ranked = np.sort(weights)[:, ::-1]
    best, last_lit = ranked[:, :1], ranked[:, :_MOST_LIT][:, -1:]
    own = explanation.attention[rows, number]
    faint = (own > 0) & (own >= last_lit) & (own >= _FAINT * best)
    strong = faint & ((own >= _STRONG) | (own == best))
    shared = shared_tokens(sample.tokens[chunk + 1], sample.mask[chunk + 1], given.tokens, given.mask, min_run)[1]
    pieces = token_texts(explanation.reader.database, given.tokens[number], given.mask[number])

    def lit_by(lit: np.ndarray) -> str | None:
        return " ".join(f"row{row}" for row in rows[lit]) or None

    spans = []
    for piece, place in zip(pieces, np.flatnonzero(given.mask[number]), strict=True):
        inner = tag("span", piece, data_lit_by=lit_by(strong[:, place]))
        spans.append(span("wb-copied" if shared[number, place] else None, inner, data_lit_by=lit_by(faint[:, place])))
    return div("wb-text", *spans)
