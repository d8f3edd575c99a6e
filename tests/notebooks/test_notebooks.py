"""``make test`` compares every notebook's outputs with nbval. These tests cover papermill and the conventions."""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import nbformat
import pytest

import workbench as wb
from tests.conftest import ROOT
from tests.notebooks.support import papermill
from tests.support import wait_for
from workbench.cli import parameters

NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


@each_notebook
def test_one_parameters_cell_and_a_compared_result(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert [cell.metadata.get("tags") == ["parameters"] for cell in cells].count(True) == 1
    compared = [output for cell in cells if "NBVAL_" not in cell.source for output in cell.outputs]
    texts = [output.get("text") or output.data["text/plain"] for output in compared]
    assert any(character.isdigit() for text in texts if "Figure" not in text for character in text)
    assert not [output for output in compared if output.get("name") == "stderr"]
    unsteady = r"\d+%\||it/s|\d ?m?s\b|\d:\d\d|<Axes|<matplotlib| at 0x|/tmp/"  # Bars, timings, addresses and paths.
    assert [text for text in texts if re.search(unsteady, text)] == []


@each_notebook
def test_each_widget_leaves_something_to_read_without_a_kernel(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    for cell in cells:
        if re.search(r"\.(browse|statistics|dashboard)\(", cell.source):
            assert any("wb-static" in output.get("data", {}).get("text/html", "") for output in cell.outputs)


COURSE = re.findall(r"(?m)^\d+\. \[\w+\]\((\w+)\.ipynb\)", (ROOT / "notebooks/README.md").read_text(encoding="utf-8"))


@each_notebook
def test_it_has_its_place_in_the_course(path):
    cells, place = nbformat.read(path, 4).cells, COURSE.index(path.stem)
    opening, closing = cells[0].source, cells[-1].source
    question = re.match(rf"# {place + 1}\. .*\n\n\*\*(.*\?)\*\*\n", opening)[1]
    assert f"({path.name}): {question}" in (ROOT / "notebooks/README.md").read_text(encoding="utf-8")
    assert place == 0 or f"({COURSE[place - 1]}.ipynb)" in opening
    assert closing.startswith("## Findings and caveats") and f"({COURSE[(place + 1) % len(COURSE)]}.ipynb)" in closing
    code = [line for cell in cells[2:] if cell.cell_type == "code" for line in cell.source.splitlines() if line]
    assert next(line for line in code if not line.startswith(("from ", "import "))) == "notebook.setup(globals())"


@each_notebook
def test_the_manual_names_its_parameters_and_no_others(path):
    manual = (ROOT / "docs/notebooks.md").read_text(encoding="utf-8")
    rows = dict(re.findall(r"(?m)^\| (.+?) \| (.*) \|$", manual))
    (row,) = (cells for first, cells in rows.items() if first == f"{COURSE.index(path.stem) + 1}. `{path.stem}`")
    groups = "".join(rows[f"*{group}*"].partition("|")[0] for group in re.findall(r"\*(\w+)\*", row))
    assert set(re.findall(r"`(\w+)`", row.partition("|")[2] + groups)) == set(parameters.declared(path))


@each_notebook
def test_it_has_the_overwrite_that_errors_advise(path):
    assert {"out", "overwrite"} <= set(parameters.declared(path))


@pytest.mark.parametrize("file", sorted((ROOT / "notebooks/parameters").glob("*.yaml")), ids=lambda file: file.name)
def test_parameter_files_name_declared_parameters(file):
    notebook = next(path for path in NOTEBOOKS if file.stem.startswith(path.stem))
    assert parameters.from_file(file, parameters.declared(notebook))


@pytest.mark.slow
@each_notebook
def test_it_runs_under_papermill(path, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_DATA", str(tmp_path / "data"))
    outputs = papermill(path, tmp_path)
    assert outputs and not [output for output in outputs if output.output_type == "error"]


@pytest.mark.slow
def test_quickstart_on_wikitext_with_gpt2_and_minilm(tmp_path, shared, hub):
    values = {
        "source": shared / "corpora/wikitext-2/valid.txt",
        "tokenizer": hub("openai-community/gpt2"),
        "embedder": hub("sentence-transformers/all-MiniLM-L6-v2"),
        "out": 2024,
        "overwrite": "false",
    }
    outputs = papermill(ROOT / "notebooks/quickstart.ipynb", tmp_path, **values)
    assert "documents=60" in outputs[0].get("text", "") + "".join(output.get("text", "") for output in outputs)
    assert any("application/vnd.jupyter.widget-view+json" in output.get("data", {}) for output in outputs)
    retro = wb.RetroInspector(tmp_path / "2024" / "retro")
    assert retro.tokenizer.vocab_size == 50257
    assert retro.search("a large crustacean with claws", 1).title[0] == "Homarus gammarus"


@pytest.mark.slow
def test_the_demo_shows_real_text_that_repeats(tmp_path):
    command = [
        sys.executable,
        "-m",
        "workbench.cli",
        "run",
        "quickstart",
        "-p",
        "source",
        "docstrings",
        "-p",
        "out",
        "x",
    ]
    printed = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert "Neighbor 1: " in printed and "jupyter lab quickstart.out.ipynb" in printed
    assert 0.3 < (wb.RetroInspector(tmp_path / "x/retro").overlaps().overlap >= 16).mean() < 0.6
    corpus = wb.Corpus.open(tmp_path / "x/corpus")
    assert len({document.tobytes() for document in corpus}) == len(corpus) > 5000


@pytest.mark.slow
def test_after_stop_the_retro_notebook_trains_no_baseline(sample_retro, tmp_path):
    values = {"retro_dir": sample_retro.path, "out": tmp_path / "out", "train_steps": 5000, "eval_chunks": 50}

    def stop():
        wait_for((tmp_path / "out/retro/status.json").exists)
        run = wb.Run(tmp_path / "out/retro")
        wait_for(lambda: run.step > 0)
        return run.stop(wait=False)

    with ThreadPoolExecutor(1) as pool:
        stopping = pool.submit(stop)
        papermill(ROOT / "notebooks/train_retro.ipynb", tmp_path, **values)
    assert stopping.result().state == "stopped" and not (tmp_path / "out/gpt").exists()
