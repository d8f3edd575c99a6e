import json
import re
import subprocess
import sys

import pandas as pd
import pytest
from playwright.sync_api import expect

import workbench as wb
from tests.conftest import ROOT

HOSTILE = "<img src=x onerror='window.hacked=1'><script>window.hacked=1</script> costs $5 and $6 \\(x\\) **bold** 杜甫"


def test_quickstart_is_browsed_by_mouse_and_keyboard(lab):
    page = lab.run(ROOT / "notebooks" / "quickstart.ipynb")
    view = page.locator(".wb-live")
    expect(view).to_be_visible()
    expect(page.locator(".wb-static")).to_be_hidden()
    lab.screenshot("browser")

    def selection():
        return lab.evaluate("browser.data_key, browser.sample_id, browser.chunk_id")

    def enter(action, value):
        view.locator(f"input[data-action={action}]").fill(value)
        page.keyboard.press("Enter")

    enter("sample", "5")
    expect(view).to_contain_text("Train sample 5")
    view.locator(".wb-cell").nth(3).click()
    expect(view.locator(".wb-cell").nth(3)).to_have_attribute("aria-current", "true")
    assert selection() == "train 5 3"
    rows = json.loads(lab.evaluate("retro.neighbors(5, 3).to_json(orient='records')"))
    cards = view.locator(".wb-neighbor")
    expect(cards).to_have_count(4)
    for card, row in zip(cards.all(), rows, strict=False):
        for shown in (row["title"], f"score {row['score']:.2f}", f"overlap {row['overlap']}", row["text"]):
            expect(card).to_contain_text(shown)
        expect(card.locator(".wb-pair > div").last).to_contain_text(row["continuation"])
    query = view.locator(".wb-asked .wb-text").first
    assert max(map(len, query.locator("mark.wb-q").all_inner_texts())) > 10
    cards.first.hover()
    lit = query.locator("mark.wb-lit").all_inner_texts()
    assert lit and all(run in rows[0]["text"] + rows[0]["continuation"] for run in lit if len(run.split()) < 3)

    page.keyboard.press("ArrowRight")
    expect(view.locator(".wb-cell").nth(4)).to_have_attribute("aria-current", "true")
    page.keyboard.press("ArrowDown")
    expect(view).to_contain_text("Train sample 6")
    view.get_by_role("button", name="Previous").click()
    expect(view).to_contain_text("Train sample 5")
    assert selection() == "train 5 4"

    enter("count", "7")
    expect(cards).to_have_count(7)
    view.locator("select[data-action=sort]").select_option("next_overlap")
    expect(view.locator("option[value=next_overlap]")).to_have_attribute("selected", "")
    shown = [int(re.search(r"next (\d+)", text)[1]) for text in cards.locator(".wb-push").all_inner_texts()]
    assert str(shown) == lab.evaluate("retro.neighbors(5, 4).next_overlap.nlargest(7).tolist()")

    cards.first.get_by_role("button", name="Open").click()
    whole = lab.evaluate("corpus.text(browser.neighbors.document[0])")
    expect(view.locator(".wb-document")).to_contain_text(whole)
    lab.screenshot("opened", themes=["light"])

    enter("sample", "99999")
    expect(view.locator(".wb-error")).to_contain_text("train sample 99999 does not exist")
    view.get_by_role("button", name="valid", exact=True).click()
    expect(view).to_contain_text("Valid sample 0")
    expect(view.locator(".wb-error")).to_have_count(0)

    lab.evaluate("browser.sort_by = 'score'\nbrowser.select(2, 1, 'train')")
    expect(view).to_contain_text("Train sample 2")
    enter("search", "The light on Elskholm was first lit")
    expect(cards.first).to_contain_text("Elskholm")
    expect(cards.first.locator("mark.wb-q").first).to_be_visible()
    lab.screenshot("search", themes=["light"])
    view.get_by_role("button", name="By overlap").click()
    expect(view.locator(".wb-banner")).to_contain_text("1 of")
    expect(view.locator(".wb-cell[aria-current] b")).to_have_text(lab.evaluate("overlaps.overlap.max()"))

    ink = view.evaluate("view => getComputedStyle(view).color")
    lab.theme("dark")
    assert view.evaluate("view => getComputedStyle(view).color") != ink
    lab.theme("light")


@pytest.mark.slow
def test_corpus_text_stays_text_live_and_exported(lab, tmp_path):
    frame = pd.DataFrame({"title": [HOSTILE] * 12, "text": [f"{HOSTILE} number {n}" for n in range(12)]})
    corpus = wb.Corpus.build(frame, tmp_path / "corpus", tokenizer=None)
    wb.build_retro(corpus, tmp_path / "retro", seq_length=128, drop_leaks=False)
    cells = [
        f"import workbench as wb; wb.RetroInspector({str(tmp_path / 'retro')!r}).browse()",
        f"view = wb.Corpus.open({str(tmp_path / 'corpus')!r}).browse(); view",
    ]

    def check(page, selector):
        views = page.locator(selector)
        expect(views).to_have_count(2)
        for view in views.all():
            expect(view).to_be_visible()
            expect(view.locator(".wb-text").first).to_contain_text(HOSTILE)
            expect(view.locator(".wb-title").first).to_have_text(HOSTILE)
            expect(view.locator("img, script, mjx-container")).to_have_count(0)
        assert page.evaluate("window.hacked") is None

    page = lab.run(cells)
    check(page, ".wb-live")
    documents = page.locator(".wb-live").last
    documents.get_by_role("button", name="Next").click()
    documents.locator("select").select_option("ids")
    expect(documents.locator(".wb-ids small")).to_have_text([str(token) for token in corpus[1]])
    assert lab.evaluate("view.document, view.mode") == "1 ids"

    page.evaluate("jupyterapp.commands.execute('docmanager:save')")
    name = page.evaluate("jupyterapp.shell.currentWidget.context.path")
    subprocess.run([sys.executable, "-m", "workbench.cli", "run", lab.root / name, tmp_path / "out.ipynb"], check=True)
    subprocess.run([sys.executable, "-m", "nbconvert", "--to", "html", tmp_path / "out.ipynb"], check=True)
    exported = page.context.new_page()
    exported.goto((tmp_path / "out.html").as_uri())
    check(exported, ".wb-static")
