"""Markup, mathematics and spreadsheet formulas in a corpus, through every view and every way out of a notebook."""

import subprocess
import sys

import nbformat
import pytest
from playwright.sync_api import expect

from tests.notebooks.support import papermill

pytestmark = pytest.mark.slow

TEXT = "=SUM(A1) <img src=x onerror='window.hacked=1'></textarea><script>window.hacked=1</script> $5 and $6 \\(x\\)"
NAME = "=A1 <i>$x^2$</i>"
ACTIVE = "img, script, i, mjx-container, .MathJax"

SETUP = f"""
import pandas as pd, workbench as wb
from IPython.display import HTML, display
from workbench import notebook
from workbench.models import build_model

notebook.setup(globals())
TEXT, NAME = {TEXT!r}, {NAME!r}
frame = pd.DataFrame({{"title": TEXT, "text": [f"{{TEXT}} island {{n}} {{TEXT}}" for n in range(24)]}})
corpus = wb.Corpus.build(frame, "text/corpus", None, 1)
halves = dict(zip((NAME, "other"), ((part, 1) for part in corpus.split(0.5))))
retro = wb.build_retro(wb.Blend(halves), "text/retro", 64, 128, 0.2, num_neighbors=2)
model = build_model(wb.ModelConfig("retro", 2, 16, vocab_size=corpus.vocab_size)).eval()
causal = build_model(model.config.replace(kind="gpt")).eval()
dense = wb.Retriever.build("tfidf-8", frame, "text/vectors")
index = wb.LSHIndex.build(dense.embeddings, "text/lsh", 4)
questions = wb.Questions([TEXT], [[TEXT]])
scored = wb.compare_retrievers({{NAME: dense, "BM25": wb.Retriever(frame)}}, questions)
trainer = wb.Trainer(wb.ModelConfig(layers=1, hidden=16), corpus, "text/run", wb.TrainConfig(seq_length=160))

marked = retro.browse(marks="text/marks.jsonl")
marked.mark(marked.neighbors.chunk[0], "leak", TEXT)
searching = retro.browse()
searching.query = TEXT
explained = retro.browse(model=model)
explained.edit(0, TEXT)
views = [
    corpus.browse(), marked, searching, retro.statistics(), explained,
    retro.browse(model=causal, template=NAME + "{{neighbor}}"),
    index.browse(frame, dense.embeddings, TEXT), scored.browse(), trainer.browse(),
]
"""
VIEWS = 9
STILL = """
display(retro.generate(model, TEXT, 2), scored, retro.neighbors(0, 0)[["dataset", "title"]].head(1))
display(retro.marks("text/marks.jsonl")[["dataset"]])
"""
# With these settings a label that is drawn as mathematics falls into pieces, and a literal one stays one text.
PLOTS = """
import matplotlib.pyplot as plt
plt.rcParams["svg.fonttype"] = "none"
run = wb.Trainer(trainer.model, corpus, "text/short", wb.TrainConfig(train_steps=1, seq_length=16)).fit()
sweep = pd.DataFrame({NAME: [NAME, "b"], "loss": [1, 2], "error": None})
plots = [
    scored.plot(),
    wb.compare_indexes({NAME: index}, dense.embeddings, dense.embeddings.vectors).plot()[0],
    retro.evaluate(model, retrievers={NAME: retro}).plot("retriever"),
    wb.compare({NAME: run}),
    notebook.plot_sweep(sweep, NAME, "loss", by=NAME),
]
for number, ax in enumerate(plots):
    ax.figure.savefig(f"text/plot-{number}.svg")
plt.close("all")
"""


def check(views, count):
    expect(views).to_have_count(count)
    for view in views.all():
        expect(view).to_be_visible()
        expect(view).to_contain_text(TEXT)
        expect(view.locator(ACTIVE)).to_have_count(0)
    assert views.page.evaluate("window.hacked") is None


def test_text_stays_text_in_every_view(lab):
    static = "for number, view in enumerate(views):\n    display(HTML(view._repr_html_()))\n"
    static += "    view.save_html(f'text/view-{number}.html')"
    control = "HTML('<p class=control>$5 and $6</p>')"
    page = lab.run([SETUP, "display(*views)", static, STILL, PLOTS, control])
    expect(page.locator(".control mjx-container")).to_have_count(1)  # MathJax works, and has come past the rest.
    check(page.locator(".wb-live"), VIEWS)
    check(page.locator(".wb-static:not([data-twin])"), VIEWS + 1)
    tables = page.locator("table.dataframe")
    expect(tables).to_have_count(3)
    for table in tables.all():
        expect(table).to_contain_text(NAME)
        expect(table.locator(ACTIVE)).to_have_count(0)
    assert lab.evaluate("retro.marks('text/marks.jsonl').comment[0]") == TEXT
    lab.screenshot("text-stepper", themes=["light"])

    explained = page.locator(".wb-live").nth(4)
    explained.get_by_role("button", name="Edit").first.click()
    expect(explained.locator("textarea")).to_have_value(TEXT)

    saved = page.context.new_page()
    for number in range(VIEWS):
        saved.goto((lab.root / f"text/view-{number}.html").as_uri())
        check(saved.locator(".wb-static"), 1)
    for number in range(5):
        saved.goto((lab.root / f"text/plot-{number}.svg").as_uri())
        labels = [
            label.strip() for label in saved.locator("text").all_text_contents() if "A1" in "".join(label.split())
        ]
        assert labels and set(labels) <= {NAME, f"{NAME} = {NAME}", f"{NAME} = b"}


def test_every_view_is_readable_in_the_export_of_an_unattended_run(page, tmp_path):
    cells = [nbformat.v4.new_code_cell(code) for code in (SETUP, "display(*views)", STILL)]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), tmp_path / "views.ipynb")
    papermill(tmp_path / "views.ipynb", tmp_path)
    subprocess.run([sys.executable, "-m", "nbconvert", "--to", "html", tmp_path / "out.ipynb"], check=True)
    page.goto((tmp_path / "out.html").as_uri())
    check(page.locator(".wb-static"), VIEWS + 1)
    # The export takes MathJax from the network, which this page cannot reach. It skips what has this class.
    expect(page.locator(".wb-static.tex2jax_ignore")).to_have_count(VIEWS + 1)
    expect(page.locator("table.tex2jax_ignore, .tex2jax_ignore table.dataframe")).to_have_count(3)
