"""A seeded random walk over two browsers on one marks file, while the kernel is now and then busy."""

import json
import random
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from workbench.analysis.marks import LABELS

pytestmark = pytest.mark.slow

SAMPLES, CHUNKS, ACTIONS = 3, 2, 300
# Each card as the reader sees it: which pair it is, by its headings, and what its row of marks shows.
READ = """(view) => [...view.querySelectorAll(".wb-neighbor")].map((card) => ({
    pair: [
        view.innerText.match(/Train sample (\\d+)/)[1],
        view.querySelector(".wb-cell[aria-current] .wb-note").textContent,
        card.innerText.match(/· chunk (\\d+)/)[1],
    ].map(Number),
    label: card.querySelector("[aria-pressed=true]")?.textContent ?? null,
    comment: card.querySelector("input").value,
    status: card.querySelector("output")?.textContent,
}))"""


def in_file(file):
    records = map(json.loads, file.read_text().splitlines() if file.exists() else [])
    last = {(r["sample_id"], r["chunk_id"], r["neighbor_chunk"]): (r["label"], r["comment"]) for r in records}
    return {pair: mark for pair, mark in last.items() if any(mark)}


def test_the_file_ends_equal_to_what_the_screens_said(lab, sample_retro, tmp_path):
    file, chance = tmp_path / "marks.jsonl", random.Random(0)
    opening = f"wb.RetroInspector({str(sample_retro.path)!r}).browse(num_neighbors=2, marks={str(file)!r})"
    lab.page.set_viewport_size({"width": 1240, "height": 2000})
    page = lab.run(["import workbench as wb", opening, opening])
    expect(page.locator(".wb-live:visible")).to_have_count(2)
    views, wished, said = page.locator(".wb-live").all(), {}, {}

    def go(view, sample):
        view.locator("input[data-action=sample]").fill(str(sample))
        page.keyboard.press("Enter")

    def act(view, number):
        kind, row = chance.choice(["label", "label", "comment", "both", "sample", "chunk"]), chance.randrange(2)
        seen, card = view.evaluate(READ)[row], view.locator(".wb-neighbor").nth(row)
        label, comment = wished.get(pair := tuple(seen["pair"]), (None, ""))
        if kind == "sample":
            go(view, chance.randrange(SAMPLES))
        elif kind == "chunk":
            view.locator(".wb-cell").nth(chance.randrange(CHUNKS)).click()
        if kind in ("comment", "both"):
            comment = "" if seen["comment"] and chance.random() < 0.3 else f"note {number}"
            card.get_by_label("Comment").fill(comment)
            if kind == "comment":
                page.keyboard.press(chance.choice(["Enter", "Tab"]))
        if kind in ("label", "both"):
            name = chance.choice(LABELS)
            card.get_by_role("button", name=name).click(delay=chance.choice([0, 120]))
            label = None if name == seen["label"] else name
        wished[pair] = label, comment

    def check():
        """Both screens come to show what was wished for, and call it saved."""
        lab.settle()
        for view in views:
            for row, seen in enumerate(view.evaluate(READ)):
                label, comment = wished.get(pair := tuple(seen["pair"]), (None, ""))
                card = view.locator(".wb-neighbor").nth(row)
                if (seen["label"], seen["comment"]) != (label, comment):  # The other browser has just changed it.
                    expect(card.locator("[aria-pressed=true]")).to_have_text([label] if label else [])
                    expect(card.get_by_label("Comment")).to_have_value(comment)
                    seen = view.evaluate(READ)[row]
                said[pair] = (seen["label"], seen["comment"]) if seen["status"] == "Saved" else None
        assert in_file(file) == {pair: mark for pair, mark in wished.items() if any(mark)}

    done = 0
    while done < ACTIONS:
        with ExitStack() as stack:
            count = min(chance.choice([1, 1, 1, 4, 9]), ACTIONS - done)
            if count > 1:
                stack.enter_context(lab.busy())
            for number in range(done, done + count):
                act(chance.choice(views), number)
        done += count
        check()
    for sample in range(SAMPLES):  # A mark that waited behind a page turn has not been seen as saved yet.
        go(views[0], sample)
        lab.settle()
        for chunk in range(CHUNKS):
            views[0].locator(".wb-cell").nth(chunk).click()
            check()
    assert in_file(file) == {pair: mark for pair, mark in said.items() if mark} and len(in_file(file)) > 8
    assert lab.errors == []
