"""The token view in JupyterLab: pointing shows a token's evidence, and the user's text stays text."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow

CELL = """
import tempfile, torch, workbench as wb
from workbench import notebook
from workbench.models import build_model
home = tempfile.mkdtemp(dir=".")
sample, trap = notebook.corpus("sample", f"{home}/sample"), "<img src=x onerror='window.hacked=1'> $x^2$ "
records = [{"title": trap + sample.title(n), "text": trap + sample.text(n)} for n in range(40)]
corpus = wb.Corpus.build(records, f"{home}/corpus", sample.tokenizer, 1)
model = build_model(wb.ModelConfig(kind="gpt", layers=1, hidden=32, max_positions=256, vocab_size=corpus.vocab_size), 0)
methods = {
    "∞-gram": wb.InfiniGram(wb.SuffixIndex.build(corpus, f"{home}/suffixes", 1), 0.02),
    "kNN-LM": wb.KNNLM(wb.Datastore.build(model, corpus, f"{home}/store"), 16, 0.1, 8),
    trap: wb.InContext(wb.Retriever([record["text"] for record in records]), 32, num_neighbors=2, ensemble=True),
}
scores = wb.perplexity(model, [trap + sample.text(n) for n in range(50, 56)], methods, allow_seen=True)
view = scores.browse()
view
"""


def test_pointing_at_a_token_shows_its_evidence(lab):
    page = lab.run([CELL, "ax = scores.plot()"])
    view = page.locator(".wb-live")
    cards = view.locator(".wb-evidence .wb-card:visible")
    expect(view).to_contain_text("Document 0")
    expect(cards).to_have_count(0)
    for method in ("∞-gram", "kNN-LM", lab.evaluate("trap") + " "):
        view.get_by_label("Method").select_option(method)
        expect(view.locator(".wb-loss")).to_contain_text(f"with {method.strip()}")
        view.locator("[data-lights=at70]").hover()
        rows = "scores.evidence.query('method == @view.method and document == 0 and start <= 70 < end')"
        expect(cards).to_have_count(int(lab.evaluate(f"len({rows})")))
        expect(cards.first).to_contain_text(lab.evaluate(f"{rows}.text.iloc[0][-30:]"))
        view.locator("[data-lights=at70]").click()
        expect(view.locator(".wb-token[aria-current]")).to_have_count(1)
        page.mouse.move(0, 0)
        expect(cards).to_have_count(int(lab.evaluate("len(view.evidence)")))
        lab.screenshot(f"tokens-{method[1:3]}")
    assert lab.evaluate("view.position") == "70"
    view.get_by_role("button", name="Next").click()
    view.get_by_role("button", name="Most helped").click()
    expect(view.locator(".wb-token[aria-current]")).to_have_count(1)
    assert lab.evaluate("view.document, view.position == view.tokens.set_index('position').gain.idxmax()") == "1 True"
    view.get_by_label("Document").fill("99")
    page.keyboard.press("Enter")
    expect(view.get_by_role("alert")).to_contain_text("document 99 was not scored")
    lab.screenshot("tokens-plot", ".jp-RenderedImage", ["light"])
    assert (
        page.evaluate("window.hacked") is None and view.locator("img, mjx-container").count() == 0 and lab.errors == []
    )
