"""``make test`` compares every notebook's outputs with nbval. These tests cover papermill and the conventions."""

import subprocess
import sys

import nbformat
import pytest

import workbench as wb
from tests.conftest import ROOT
from workbench.notebook import parameters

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


@pytest.mark.parametrize("file", sorted((ROOT / "notebooks/parameters").glob("*.yaml")), ids=lambda file: file.name)
def test_parameter_files_name_declared_parameters(file):
    notebook = next(path for path in NOTEBOOKS if file.stem.startswith(path.stem))
    assert parameters.from_file(file, parameters.declared(notebook))


def papermill(path, tmp_path, **values):
    flags = [word for name, value in values.items() for word in ("-p", name, str(value))]
    subprocess.run([sys.executable, "-m", "papermill", path, "out.ipynb", *flags], cwd=tmp_path, check=True)
    return [output for cell in nbformat.read(tmp_path / "out.ipynb", 4).cells for output in cell.get("outputs", [])]


@pytest.mark.slow
@each_notebook
def test_it_runs_under_papermill(path, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_DATA", str(tmp_path / "data"))
    outputs = papermill(path, tmp_path)
    assert outputs and not [output for output in outputs if output.output_type == "error"]


@pytest.mark.slow
def test_quickstart_on_wikitext_with_gpt2_and_minilm(tmp_path, shared, hub):
    outputs = papermill(
        ROOT / "notebooks/quickstart.ipynb",
        tmp_path,
        source=shared / "corpora/wikitext-2/valid.txt",
        tokenizer=hub("openai-community/gpt2"),
        embedder=hub("sentence-transformers/all-MiniLM-L6-v2"),
        out=2024,
        overwrite="false",
    )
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
    assert "Neighbour 1: " in printed and "jupyter lab quickstart.out.ipynb" in printed
    assert 0.3 < (wb.RetroInspector(tmp_path / "x/retro").overlaps().overlap >= 16).mean() < 0.6
    corpus = wb.Corpus.open(tmp_path / "x/corpus")
    assert len({document.tobytes() for document in corpus}) == len(corpus) > 5000
