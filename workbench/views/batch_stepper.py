"""The batches of a run, step by step."""

from itertools import groupby

import numpy as np

from workbench.corpus.samples import IGNORE
from workbench.errors import check_int
from workbench.train import Trainer
from workbench.views.markup import asset, caption, div, join, note, pager, span, stepper, tag, text
from workbench.views.page import STYLE, PagedPage, State, sets
from workbench.views.passages import token_pieces

_PAGE_ROWS = 8
_SEEN_AS = {"masked": "the mask", "random": "a random token", "kept": "the token itself"}


class BatchStepper(PagedPage):
    """Shows what ``trainer.batch(step)`` returns. Read or set ``step``, and the ``page`` of a large batch."""

    _style = STYLE + asset("batches.css")
    _subject = ("step",)
    step = State(1, lambda self, value: check_int("step", value, 0))  # The trainer refuses one that it does not have.
    _on_number = sets("step", number=True)

    def __init__(self, trainer: Trainer, step: int = 1) -> None:
        self._trainer = trainer
        super().__init__(step=step)

    def _page_count(self) -> int:
        return -(-self._trainer.config.global_batch_size // _PAGE_ROWS)

    def _on_step(self, value: str) -> None:
        self.step = min(max(self.step + int(value), 1), self._trainer.config.train_steps)

    def _toolbar(self) -> str:
        return stepper("Step", "number", self.step, self._trainer.config.train_steps, first=1)

    def _body(self) -> str:
        batch = self._trainer.batch(self.step)
        count = len(batch["sample"])
        scored = f", {(batch['labels'] != IGNORE).sum():,} scored tokens" if "labels" in batch else ""
        key = []
        if self._trainer.model.kind == "bert":
            key = [note("In their place the model sees:"), *(span(f"wb-{kind}", _SEEN_AS[kind]) for kind in _SEEN_AS)]
        rows = []
        for row in range(count)[self.page * _PAGE_ROWS :][:_PAGE_ROWS]:
            sample = {name: batch[name][row] for name in batch}
            rows.append(div("wb-row", note(f"sample {sample['sample']:,}"), div("wb-text", self._sample(sample))))
        pages = pager(self.page, self._page_count())
        return caption(f"Step {self.step:,}", f"{count:,} samples{scored}.", *key, pages) + join(rows)

    def _pieces(self, tokens: list[int]) -> list[str]:
        tokenizer = self._trainer.objective.tokenizer
        if tokenizer is None:
            return [f" {token}" for token in tokens]
        # Another token goes first, because a decoder drops a leading space and keeps a leading "##".
        return token_pieces(tokenizer, tokens, [tokenizer.eod_id or 0])

    def _text(self, tokens: list[int]) -> str:
        return "".join(self._pieces(tokens))

    def _sample(self, sample: dict[str, np.ndarray]) -> str:
        if "input_ids" not in sample or "labels" not in sample:
            texts = {name: ids.tolist() for name, ids in sample.items() if name.endswith("_ids") and ids.ndim == 1}
            return join((tag("b", name) + text(f" {self._text(tokens)}") for name, tokens in texts.items()), "\n")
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
        pieces = zip(marked, self._pieces([token for _, token, _ in marked]), strict=True)
        return join(  # A run is empty if its character ends in the next one.
            span(f"wb-{kind}", "".join(piece for _, piece in run) or "…" * (kind != "plain"), title=title or None)
            for (kind, title), run in groupby(pieces, lambda entry: (entry[0][0], entry[0][2]))
        )

    def __repr__(self) -> str:
        return f"BatchStepper(step={self.step})"
