"""The batches of a run, step by step."""

from __future__ import annotations

from html import escape
from itertools import groupby
from typing import TYPE_CHECKING, Any

import ipywidgets as widgets
import numpy as np
import traitlets

from workbench.corpus.samples import IGNORE
from workbench.views.markup import NO_MATH

if TYPE_CHECKING:
    from workbench.train import Trainer

_PAGE = 8
_STYLE = """<style>
.wb-batches .wb-sample { display: flex; gap: 12px; padding: 6px 0; border-top: 1px solid #8884; line-height: 1.7 }
.wb-batches .wb-name { flex: 0 0 7.5em; opacity: .7; font-size: 90% }
.wb-batches .wb-text { flex: 1; min-width: 0; white-space: pre-wrap; overflow-wrap: anywhere; max-height: 14em;
                       overflow-y: auto }
.wb-batches .wb-masked, .wb-batches .wb-random, .wb-batches .wb-kept, .wb-batches .wb-special {
    border-radius: 3px; padding: 1px 0; box-shadow: inset -1px 0 var(--jp-layout-color0, white) }
.wb-batches .wb-masked { background: #3b82f655 }
.wb-batches .wb-random { background: #f9731666 }
.wb-batches .wb-kept { background: #22c55e55 }
.wb-batches .wb-special { background: #8883; font-size: 85% }
.wb-batches .wb-unscored { opacity: .45 }
</style>"""
_LEGEND = (
    'In their place the model sees <span class="wb-masked">the mask</span>, '
    '<span class="wb-random">a random token</span> or <span class="wb-kept">the token itself</span>.'
)


class BatchStepper(widgets.VBox):
    """Shows what ``trainer.batch(step)`` returns. ``step`` and ``first_row`` can be read and set."""

    step = traitlets.Int(1)
    first_row = traitlets.Int(0)

    def __init__(self, trainer: Trainer, step: int = 1) -> None:
        trainer.batch(step)
        self._trainer = trainer
        number = widgets.IntText(description="Step", layout={"width": "150px"}, style={"description_width": "40px"})
        previous, following = (
            widgets.Button(description=text, layout={"width": "90px"}) for text in ("Previous", "Next")
        )
        row = widgets.IntText(description="From row", step=_PAGE, layout={"width": "170px"})
        self.content = widgets.HTML()
        controls = [number, previous, following] + [row] * (trainer.config.global_batch_size > _PAGE)
        super().__init__([widgets.HBox(controls), self.content], layout={"max_width": "960px"})
        self.add_class("wb-batches")
        self.step = int(step)
        traitlets.link((self, "step"), (number, "value"))
        traitlets.link((self, "first_row"), (row, "value"))
        previous.on_click(lambda _: self._move(-1))
        following.on_click(lambda _: self._move(1))
        self.observe(self._show, ["step", "first_row"])
        self._show()

    def __repr__(self) -> str:
        return f"BatchStepper(step={self.step}; trainer.batch({self.step}) gives the arrays)"

    def _repr_mimebundle_(self, **options: Any) -> dict[str, Any]:
        """Without a kernel, readers get the step as plain HTML, in which MathJax leaves dollar signs alone."""
        static = f'<div class="wb-batches {NO_MATH}">{self.content.value}</div>'
        return {**super()._repr_mimebundle_(**options), "text/html": static}

    def _move(self, by: int) -> None:
        self.step = min(max(self.step + by, 1), self._trainer.config.train_steps)

    def _show(self, _: object = None) -> None:
        try:
            batch = self._trainer.batch(self.step)
            count = len(batch["sample"])
            first = min(max(self.first_row, 0), count - 1)
            rows = range(first, min(first + _PAGE, count))
            body = "".join(
                f'<div class="wb-sample"><div class="wb-name">sample {batch["sample"][row]:,}</div>'
                f'<div class="wb-text">{self._sample({name: batch[name][row] for name in batch})}</div></div>'
                for row in rows
            )
            scored = f", {(batch['labels'] != IGNORE).sum():,} scored tokens" if "labels" in batch else ""
            shown = f" (rows {first} to {rows[-1]} shown)" if len(rows) < count else ""
            legend = _LEGEND if self._trainer.model.kind == "bert" else ""
            body = f"<div><b>Step {self.step:,}</b>: {count:,} samples{shown}{scored}. {legend}</div>{body}"
        except Exception as error:
            body = f'<div style="color:var(--jp-error-color1,#c00)">{escape(str(error))}</div>'
        self.content.value = _STYLE + body

    def _text(self, tokens: list[int]) -> str:
        tokenizer = self._trainer.objective.tokenizer
        if tokenizer is None:
            return "".join(f" {token}" for token in tokens)
        # Decoded behind another token, since a decoder drops the space, or keeps the "##", with which a text starts.
        lead = [tokenizer.eod_id or 0]
        return escape(tokenizer.decode(lead + tokens)[len(tokenizer.decode(lead)) :])

    def _sample(self, sample: dict[str, np.ndarray]) -> str:
        if "input_ids" not in sample or "labels" not in sample:
            texts = {
                name: values.tolist() for name, values in sample.items() if name.endswith("_ids") and values.ndim == 1
            }
            return "\n".join(f"<b>{escape(name)}</b> {self._text(tokens)}" for name, tokens in texts.items())
        tokenizer, masked = self._trainer.objective.tokenizer, self._trainer.model.kind == "bert"
        special = set(tokenizer.special_ids) if tokenizer else set()
        marked = []
        for seen, label in zip(sample["input_ids"].tolist(), sample["labels"].tolist(), strict=True):
            if masked and label != IGNORE:
                kind = "kept" if seen == label else "masked" if seen in special else "random"
                marked.append((kind, label, f"seen as {self._text([seen])}"))
            else:
                kind = "special" if seen in special else "unscored" if label == IGNORE and not masked else "plain"
                marked.append((kind, seen, ""))
        return "".join(
            f'<span class="wb-{kind}" title="{title}">{self._text([token for _, token, _ in run])}</span>'
            for (kind, title), run in groupby(marked, lambda entry: (entry[0], entry[2]))
        )
