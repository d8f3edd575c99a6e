"""The retrieval notebooks on real files."""

import nbformat
import pandas as pd
import papermill
import pytest
import yaml

import workbench as wb
from tests.conftest import ROOT

NOTEBOOKS = ROOT / "notebooks"


def execute(name, folder, **parameters):
    output = folder / f"{name}.ipynb"
    papermill.execute_notebook(NOTEBOOKS / f"{name}.ipynb", output, parameters, cwd=folder, progress_bar=False)
    return "".join(out.get("text", "") for cell in nbformat.read(output, 4).cells for out in cell.get("outputs", []))


def parameter_file(name):
    return yaml.safe_load((NOTEBOOKS / "parameters" / f"{name}.yaml").read_text())


@pytest.mark.slow
def test_five_retrievers_on_xquad_among_wikitext(shared, hub, tmp_path):
    files = {"questions": "xquad/xquad.en.json", "source": "wikitext-2/test.raw.txt"}
    settings = parameter_file("compare_retrievers") | {key: str(shared / "corpora" / files[key]) for key in files}
    hub(settings["encoder"])
    assert "Questions(1_190" in execute("compare_retrievers", tmp_path, out="out", **settings)
    top1 = pd.read_csv(tmp_path / "out" / "scores.csv", index_col=0).top1
    assert list(top1.index) == ["BM25", "ICT", "built-in", "all-MiniLM-L6-v2", "BM25 + all-MiniLM-L6-v2"]
    assert (top1 > [0.85, 0.6, 0.65, 0.8, top1["BM25"]]).all()


@pytest.mark.slow
def test_megatrons_retriever_dumps_an_evidence_file(shared, tmp_path):
    settings = parameter_file("dump_embeddings") | {"device": "cpu", "export": "megatron", "out": "out"}
    settings["evidence"] = str(shared / "megatron-data" / "realm" / "evidence.tsv")
    settings["embedder"] = str(shared / "megatron-checkpoints" / "ict" / "tp1pp1")
    assert "Embeddings(rows=37, dim=16, dtype=float16)" in execute("dump_embeddings", tmp_path, **settings)
    assert wb.Embeddings.from_megatron(tmp_path / "out" / "embeddings.pkl", tmp_path / "back").ids[-1] == 21015324
