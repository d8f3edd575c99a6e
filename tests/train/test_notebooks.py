"""The training notebooks on real text, and under Longformer's parameters."""

import nbformat
import numpy as np
import papermill
import pytest

import workbench as wb
from tests.conftest import ROOT
from tests.train.support import sentences
from workbench.train.longformer import open_input_dir

NOTEBOOKS = ROOT / "notebooks"


def execute(name, folder, **parameters):
    output = folder / f"{name}.ipynb"
    papermill.execute_notebook(NOTEBOOKS / f"{name}.ipynb", output, parameters, cwd=folder, progress_bar=False)
    return "".join(out.get("text", "") for cell in nbformat.read(output, 4).cells for out in cell.get("outputs", []))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "run"), [("train_gpt", "run"), ("pretrain_mlm", "test")])
def test_validation_loss_falls_on_wikitext(shared, tmp_path, name, run):
    source = str(shared / "corpora" / "wikitext-2" / "valid.txt")
    settings = {"train_steps": 60, "val_every": 10, "warmup_steps": 10, "hidden": 48}
    assert "Validation loss fell: True" in execute(name, tmp_path, source=source, out="out", **settings)
    losses = wb.Run(tmp_path / "out" / run).metrics.val_loss.dropna()
    assert losses.iloc[-1] < losses.iloc[0] - 0.5


@pytest.mark.slow
def test_longformers_parameters_keep_their_meanings(corpus, tmp_path):
    for name, tokens in (("train", corpus.tokens[:5000]), ("val", corpus.tokens[5000:6000])):
        np.array(tokens, np.uint16).tofile(tmp_path / f"{name}.bin")
    data = {"input_dir": str(tmp_path), "tokenizer": str(corpus.path), "save_dir": "runs", "save_prefix": 7}
    steps = {"seqlen": 20, "batch_size": 3, "grad_accum": 2, "train_steps": 6, "warmup_steps": 2, "lr": "1e-4"}
    execute("pretrain_mlm", tmp_path, **data, **steps, log_rate=2, val_every=4, val_batches=5, fp16="false")
    run = wb.Run(tmp_path / "runs" / "7")
    assert run.metrics.step.tolist() == [2, 4, 6] and set(run.metrics.tokens_per_step) == {20 * 3 * 2}
    assert run.metrics.lr[0] == 1e-4 and list(run.checkpoints) == [4, 6]
    assert (run.config.val_samples, run.config.grad_clip, run.config.precision) == (15, 0, "fp32")


def test_an_input_dir_of_text_has_a_document_a_line(tmp_path):
    (tmp_path / "in" / "cache").mkdir(parents=True)
    with pytest.raises(wb.WorkbenchError, match="no folder with"):
        open_input_dir(tmp_path / "in", tmp_path / "out", None)
    np.zeros(9, np.uint16).tofile(tmp_path / "in" / "cache" / "train.bin")
    with pytest.raises(wb.WorkbenchError, match="does not record its tokenizer"):
        open_input_dir(tmp_path / "in", tmp_path / "out", None)
    lines = sentences(6)
    for name, part in (("a.txt", lines[:4]), ("b.txt", lines[4:])):
        (tmp_path / "in" / name).write_text("\n".join(part))
    corpus, valid = open_input_dir(tmp_path / "in", tmp_path / "out", None, workers=1)
    assert [corpus.text(index) for index in range(len(corpus))] == lines and valid is None
