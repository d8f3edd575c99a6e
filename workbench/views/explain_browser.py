"""The neighbor browser with a model: what the neighbors did to each token, and what others would have done."""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.database import Sample
from workbench.database.retrieved import plain_text
from workbench.errors import InvalidValue, check_id, check_int
from workbench.inference.evaluation import Evaluation
from workbench.inference.explanation import Explanation
from workbench.inference.readers import ContextReader, open_reader
from workbench.inference.scoring import Experiment
from workbench.views import markup, shading
from workbench.views.markup import button, div, group, heading, join, note, span, tag
from workbench.views.neighbor_browser import NeighborBrowser
from workbench.views.page import STYLE, State
from workbench.views.passages import Comparison, chunk_source, column, source_heading

if TYPE_CHECKING:
    import pandas as pd

    from workbench.inspector import RetroInspector

_RANKED_CHUNKS, _RANKED_PROMPTS = 1000, 48
_RESULTS, _DEEPEST_SEARCH = 4, 2000


class ExplainBrowser(NeighborBrowser):
    """The neighbors of chunk ``chunk_id`` are shown under the next chunk, which the model predicts from them.

    ``drop``, ``swap``, ``edit`` and ``restore`` change a neighbor, counted from 0; ``edits`` collects the sample's
    changes for ``retro.explain``. ``tokens`` and ``neighbors`` are the tables behind the page. The selection is read
    and set as in the neighbor browser, and so is ``template`` for a model that is not a Retro.
    """

    _style = STYLE + markup.asset("explain.css")
    template = State()
    _edits = State({})  # (data_key, sample_id) -> edits. It is replaced, never changed in place.
    _editing = State()  # The place of the neighbor whose editor is open.

    def __init__(
        self,
        retro: RetroInspector,
        sample_id: int,
        chunk_id: int,
        data_key: str | None,
        num_neighbors: int | None,
        *,
        model: Any,
        template: str | None = None,
        device: str = "auto",
        **options: Any,
    ) -> None:
        self._reader = open_reader(model, retro.database, template, device)
        self._in_context = isinstance(self._reader, ContextReader)
        self.template = getattr(self._reader, "template", None)
        self._explain = lru_cache(1)(self._explain_sample)
        self._evaluate = lru_cache(1)(self._evaluate_split)
        count = self._reader.neighbor_count(num_neighbors)
        super().__init__(retro, sample_id, chunk_id, data_key or "valid", count, **options)

    @property
    def edits(self) -> dict[tuple[int, int], int | str | None]:
        """The changes to those of this sample's neighbors that the model reads."""
        return {place: change for place, change in self._sample_edits.items() if place[1] < self.num_neighbors}

    @property
    def _sample_edits(self) -> dict[tuple[int, int], int | str | None]:
        return dict(self._edits.get((self.data_key, self.sample_id), {}))

    @property
    def tokens(self) -> pd.DataFrame:
        """``retro.explain`` of this sample, with its edits."""
        return self._explanation().tokens()

    @property
    def neighbors(self) -> pd.DataFrame:
        """``retro.leave_one_out`` of this chunk, with its edits."""
        return self._explanation().leave_one_out(self.chunk_id)

    def drop(self, neighbor: int) -> None:
        """Hide the selected chunk's neighbor number ``neighbor``, counted from 0, from the model."""
        self._change(neighbor, None)

    def swap(self, neighbor: int, chunk: int) -> None:
        """Put the database chunk ``chunk``, such as a result of ``retro.search``, in place of number ``neighbor``."""
        self._change(neighbor, check_int("chunk", chunk, 0))

    def edit(self, neighbor: int, text: str) -> None:
        """Replace neighbor number ``neighbor`` and its continuation with ``text``."""
        if not isinstance(text, str):
            raise InvalidValue(f"text={text!r:.80} is not text; give a str.")
        self._change(neighbor, text)

    def restore(self, neighbor: int | None = None) -> None:
        """Undo the change to neighbor number ``neighbor``, or by default all changes to this sample."""
        kept = {}
        if neighbor is not None:
            kept = self._sample_edits
            kept.pop((self.chunk_id, check_id("neighbor", neighbor, self.num_neighbors)), None)
        self._keep(kept)

    def _change(self, neighbor: int, change: int | str | None) -> None:
        self._keep(self._sample_edits | {(self.chunk_id, check_id("neighbor", neighbor, self.num_neighbors)): change})

    def _keep(self, edits: dict[tuple[int, int], Any]) -> None:
        with self._one_change():
            self._edits, self._editing = self._edits | {(self.data_key, self.sample_id): edits}, None

    def _reader_for(self, template: Any) -> Any:
        if template != getattr(self._reader, "template", None):
            if not self._in_context:
                raise InvalidValue("template is for ordinary causal models, and this is a Retro; leave it None.")
            self._reader = ContextReader(self._reader.network, self._database, template)
        return self._reader

    def _explain_sample(self, template: str | None, data_key: str, number: int, count: int, edits: Any) -> Explanation:
        return Explanation(self._reader_for(template), data_key, number, count, dict(edits))

    def _explanation(self) -> Explanation:
        edits = tuple(self.edits.items())
        return self._explain(self.template, self.data_key, self.sample_id, self.num_neighbors, edits)

    def _evaluate_split(self, template: str | None, data_key: str, count: int) -> Evaluation:
        experiment = Experiment(
            self._reader_for(template), self._retro.searcher, self._database.split(data_key), count, 0
        )
        limit = _RANKED_PROMPTS if self._in_context else _RANKED_CHUNKS
        # If all the text is seen, it is ranked anyway, because each page labels seen text.
        fair = experiment.choose(limit, allow_seen=False)
        numbers = fair if len(fair) else experiment.choose(limit, allow_seen=True)
        return experiment.run(numbers, allow_seen=not len(fair), quiet=True)

    def _place(self, neighbor: int) -> tuple[str, int, int, int]:
        return self.data_key, self.sample_id, self.chunk_id, neighbor

    def _on_drop(self, value: str) -> None:
        self.drop(int(value))

    def _on_restore(self, value: str | None) -> None:
        self.restore(None if value is None else int(value))

    def _on_editor(self, value: str | None) -> None:
        self._editing = None if value is None else self._place(int(value))

    def _on_edit(self, value: list[str]) -> None:
        self.edit(int(value[0].split(" ")[-1]), value[1])

    def _on_swap(self, value: str) -> None:
        self.swap(*map(int, value.split()))
        self.query = ""

    def _on_others(self, _value: None) -> None:
        sample = self._explanation().sample
        text = plain_text(self._database, sample.tokens[self.chunk_id], sample.mask[self.chunk_id])
        self.query = " ".join(text.strip("\ufffd").split())

    def _on_template(self, value: str) -> None:
        self.template = value.replace("\\n", "\n")

    def _on_rank(self, direction: str) -> None:
        table = self._evaluate(self.template, self.data_key, self.num_neighbors).ranked(hurt=direction == "hurt")
        drawn = "" if len(table) >= self._split.num_distinct - 1 else f", of {len(table):,} random samples"
        self.show_chunks(table, f"Most {direction} first{drawn}")

    def _toolbar(self) -> str:
        ranks = (button(f"Most {direction}", "rank", direction) for direction in ("helped", "hurt"))
        count = markup.number_box("Neighbors", "count", self.num_neighbors)
        return self._navigation() + group(*ranks, joined=True) + count + self._search_box()

    @property
    def _searching(self) -> bool:
        return self._passages is not None and super()._searching  # Over a sample, results are listed below it.

    def _sample_view(self) -> str:
        explanation = self._explanation()
        table = explanation.leave_one_out(self.chunk_id)
        cards = join(self._neighbor_card(explanation, number, row) for number, row in enumerate(table.itertuples()))
        asked = div("wb-card wb-asked", div("wb-pair", *(self._focus(explanation, side) for side in (0, 1))))
        if self._wanted >= 0 and all(slot.chunk != self._wanted for slot in explanation.slots[self.chunk_id]):
            sample, at = explanation.sample, self.chunk_id
            chunk = sample.tokens[at : at + 2], sample.mask[at : at + 2], sample.neighbors[at], sample.scores[at]
            unread = Comparison(self._database, *chunk, self.min_run, 0, wanted=self._wanted)
            cards += heading(note("The model does not read this one:")) + self._cards(unread, sample)
        prompt = self._prompt(explanation) if self._in_context else ""
        results = self._candidates(explanation) if self.query.strip() else ""
        return self._whole_sample(explanation) + asked + shading.legend() + prompt + cards + results

    def _whole_sample(self, explanation: Explanation) -> str:
        chunks = (
            span(
                "wb-here" if chunk == self.chunk_id + 1 else None,
                shading.shaded_chunk(explanation, chunk, pointable=chunk == self.chunk_id + 1),
                self._chunk_flag(explanation.sample, chunk),
                data_action="chunk",
                data_value=max(chunk - 1, 0),
            )
            for chunk in range(self._per_sample)
            if explanation.sample.mask[chunk].any()
        )
        hint = button("Undo all changes", "restore") if self.edits else note("Click a chunk to see what it read.")
        head = heading(
            tag("b", f"{self.data_key.capitalize()} sample {self.sample_id}"),
            shading.losses(explanation, explanation.evaluated(), "wb-sample-loss"),
            *shading.seen_labels(explanation, range(self._per_sample)),
            span("wb-push wb-live-only", hint),
        )
        return div("wb-card", head, div("wb-scroll wb-padded wb-sample", div("wb-text", *chunks)))

    def _focus(self, explanation: Explanation, side: int) -> str:
        sample, at = explanation.sample, self.chunk_id + side
        label = f"chunk {at}: it retrieved the neighbors" if side == 0 else f"chunk {at}: predicted from them"
        if at == self._per_sample:
            label = "only the next token is predicted from them"
        if not sample.mask[at].any():
            return column(label, note("Only padding."))
        if side:
            head = shading.losses(explanation, explanation.served(self.chunk_id), "wb-chunk-loss")
            head += join(shading.seen_labels(explanation, range(at, at + 1)))
            tokens = shading.shaded_chunk(explanation, at, pointable=True)
        else:
            head = source_heading(self._split, sample.dataset, int(sample.documents[at]))
            tokens = join(shading.chunk_pieces(explanation, at))
        return column(label, heading(head), div("wb-text", tokens))

    def _prompt(self, explanation: Explanation) -> str:
        field = markup.text_box("Template", "template", self.template.replace("\n", "\\n"))
        shown = explanation.prompt(self._reader_for(self.template), self.chunk_id + 1)
        whole = div("wb-prompt wb-padded wb-card", self._database.tokenizer.decode(shown))
        details = tag("details", tag("summary", note("The whole prompt before the predicted chunk")), whole)
        return div("wb-template", heading(note("Each neighbor enters the context as"), field)) + details

    def _neighbor_card(self, explanation: Explanation, number: int, row: Any) -> str:
        slot = explanation.slots[self.chunk_id][number]
        changed, editing = slot.state not in ("retrieved", "missing"), self._editing == self._place(number)
        present = explanation.neighbors.mask[self.chunk_id, number].any()
        actions = [  # Restore comes first, so that the others keep their places at the right edge.
            button("Restore", "restore", number) if changed else "",
            button("Edit", "editor", number),
            button("Swap", "others", title="Search for another neighbor"),
            markup.toggle("Drop", "drop", number, not present) if present or changed else "",
        ]
        worth = "" if np.isnan(row.gain) else shading.gain_pill(f"without it {row.gain:+.2f}", row.gain, "wb-worth")
        overlap = span("wb-pill", f"next overlap {row.next_overlap}") if present else ""
        head = heading(
            note(f"#{number + 1}"),
            chunk_source(self._database, slot.chunk) if slot.chunk >= 0 else "",
            span("wb-pill wb-changed", slot.state) if changed else "",
            note(f"The last {slot.cut} token(s) did not fit.") if slot.cut else "",
            span("wb-push", worth, overlap, span("wb-group wb-live-only", *actions)),
        )
        if editing:
            key, label = " ".join(map(str, self._editing)), f"Neighbor {number + 1}"
            body = markup.text_area(
                row.text.strip("\ufffd"), rows=5, data_action="edit", data_key=key, aria_label=label
            )
            apply, cancel = button("Apply", "apply", data_applies=True), button("Cancel", "editor", data_cancels=True)
            body += div("wb-group wb-live-only", apply, cancel, note("Ctrl+Enter applies, and Escape cancels."))
        elif present:
            body = shading.attended_neighbor(explanation, self.chunk_id, number, self.min_run)
        else:
            body = note("Hidden from the model." if changed else "Missing: no more neighbors were found.")
        marking = self._marking(explanation.sample, slot.chunk) if slot.chunk >= 0 else ""
        return div("wb-card wb-read", head, div("wb-padded", body), marking)

    def _others(self, sample: Sample, read: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """The search's ids and scores, with -1 for what is read already and for the sample's own documents."""
        own: Any = self._split.doc_ids(sample) if self.data_key == "train" else []
        depth = 4 * (_RESULTS + len(read))
        while True:
            scores, ids = (rows[0] for rows in self._search(self.query, min(depth, len(self._database))))
            found = self._database.chunks(ids)
            barred = np.isin(ids, read) | ((found.dataset == sample.dataset) & np.isin(found.document, own))
            if (~barred).sum() >= _RESULTS or depth >= min(len(self._database), _DEEPEST_SEARCH):
                return np.where(barred, -1, ids), scores
            depth *= 4

    def _candidates(self, explanation: Explanation) -> str:
        read = [slot.chunk for slot in explanation.slots[self.chunk_id]]
        sample, pair = explanation.sample, slice(self.chunk_id, self.chunk_id + 2)
        chunk = sample.tokens[pair], sample.mask[pair], *self._others(sample, read)
        comparison, cards = Comparison(self._database, *chunk, self.min_run, _RESULTS), []
        for place, result in enumerate(comparison.shown):
            swaps = (button(f"Swap in for #{number + 1}", "swap", f"{number} {result}") for number in range(len(read)))
            footer = div("wb-swap wb-live-only", *swaps)
            marked = self._neighbor_flags(result)
            cards.append(comparison.card(place, opened=result == self.opened, footer=footer, flags=marked))
        close = button("Close", "search", class_="wb-push wb-live-only")
        head = heading(tag("b", "Search results"), "" if cards else note("No other chunk matches."), close)
        return div("wb-banner", head) + join(cards)
