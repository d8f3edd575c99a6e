"""Scores and evaluations open without the model, resume after a kill, and are never reused when stale."""

import copy
import pickle
import subprocess
import sys

import pandas as pd
import pytest
import torch

import workbench as wb
from tests.scoring.own import Cache
from tests.support import snapshot
from workbench.cli import main


def assert_same(one, other):
    for name in ("tokens", "controls", "evidence", "documents", "left_out"):
        pd.testing.assert_frame_equal(getattr(one, name), getattr(other, name))
    pd.testing.assert_frame_equal(one.summary(), other.summary())


@pytest.mark.slow
def test_saved_results_open_without_torch(scores, sample_retro, retro_model, tmp_path, capsys):
    evaluation = sample_retro.evaluate(retro_model, neighbor_counts=[1], limit=40)
    scores.save(tmp_path / "scores"), evaluation.save(tmp_path / "evaluation")
    assert_same(wb.Scores.open(tmp_path / "scores"), scores)
    opened = wb.Evaluation.open(tmp_path / "evaluation")
    for table in (lambda e: e.chunks, lambda e: e.neighbors, lambda e: e.by_neighbors(), lambda e: e.by_position()):
        pd.testing.assert_frame_equal(table(opened), table(evaluation))
    code = "import sys, workbench as wb; wb.Scores.open('scores').summary(); wb.Evaluation.open('evaluation').summary()"
    subprocess.run([sys.executable, "-c", f"{code}; assert 'torch' not in sys.modules"], cwd=tmp_path, check=True)
    assert wb.verify(tmp_path) == 10 and main(["ls", str(tmp_path)]) == 0
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines()[1:]] == ["evaluation", "scores"]


def test_saving_replaces_other_scores_only_on_request(scores, ours, tmp_path):
    before, other = snapshot(scores.save(tmp_path)), wb.perplexity(ours, "The tide turns.")
    wb.Scores.open(tmp_path).save(tmp_path)
    with pytest.raises(wb.WorkbenchError, match="overwrite=True"):
        other.save(tmp_path)
    assert snapshot(tmp_path) == before
    assert_same(wb.Scores.open(other.save(tmp_path, overwrite=True)), other)
    (file := tmp_path / "tokens.parquet").write_bytes(bytes(file.stat().st_size))
    with pytest.raises(wb.WorkbenchError, match=r"tokens\.parquet cannot be read"):
        wb.Scores.open(tmp_path)


def test_finished_work_is_reused_only_while_it_holds(ours, sample_retro, retro_model, methods, tmp_path):
    usual = {
        "model": ours,
        "text": "The tide turns.",
        "methods": methods | {"own": Cache()},
        "out": tmp_path / "scores",
    }
    first, changed, passes = wb.perplexity(**usual), copy.deepcopy(ours), []
    with ours.register_forward_hook(lambda *_: passes.append(1)):
        assert_same(wb.perplexity(**usual), first)
    assert not passes and first.save(tmp_path / "scores")
    with torch.no_grad():
        next(changed.parameters())[7, 3] += 1e-3
    for message, change in {
        "the model has changed": {"model": changed, "methods": {"own": Cache()}},
        "the text has changed": {"text": "The tide turned."},
        "stride was 48": {"stride": 9},
        "the method 'own' has changed": {"methods": methods | {"own": Cache().replace(weight=0.2)}},
        "the method 'in context' has": {"methods": usual["methods"] | {"in context": wb.InContext(sample_retro, 7)}},
    }.items():
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.perplexity(**usual | change)
    sample_retro.evaluate(retro_model, limit=5, out=tmp_path / "evaluation")
    for message, change in {"excluded documents has": {"exclude": [0]}, "baseline is new": {"baseline": ours}}.items():
        with pytest.raises(wb.WorkbenchError, match=message):
            sample_retro.evaluate(retro_model, limit=5, out=tmp_path / "evaluation", num_neighbors=None, **change)


KILLED = """
import os, signal, sys, workbench as wb
model, retro, passes = wb.load_model(sys.argv[1]), wb.RetroInspector(sys.argv[2]), iter(range(40))
model.register_forward_hook(lambda *_: None if next(passes, None) is not None else os.kill(os.getpid(), signal.SIGKILL))
"""
CALLS = {
    "scores": "wb.perplexity(model, wb.Corpus.open(retro.path.parent / 'corpus').select(range(40)), out=out)",
    "evaluation": "retro.evaluate(model, limit=30, num_neighbors=1, template='{neighbor}', out=out)",
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", CALLS)
def test_it_resumes_after_a_kill(sample_retro, tmp_path, kind, capsys):
    from tests.retro.models import transformers_model

    transformers_model(sample_retro, "gpt2", 128).save_pretrained(tmp_path / "model")
    code = f"{KILLED}out = sys.argv[3]; {CALLS[kind]}"
    ended = subprocess.run([sys.executable, "-c", code, tmp_path / "model", sample_retro.path, tmp_path / "out"])
    assert ended.returncode == -9 and main(["clean", str(tmp_path)]) == 0 and "out" in capsys.readouterr().out
    with pytest.raises(wb.WorkbenchError, match="unfinished"):
        (wb.Scores if kind == "scores" else wb.Evaluation).open(tmp_path / "out")
    model, passes, tables = wb.load_model(tmp_path / "model"), [], []
    model.register_forward_hook(lambda *_: passes.append(len(tables)))
    for out in (None, tmp_path / "out"):
        tables.append(eval(CALLS[kind], {"wb": wb, "model": model, "retro": sample_retro, "out": out}).summary())
    pd.testing.assert_frame_equal(*tables)
    assert 0 < passes.count(1) < passes.count(0) - 10


def test_a_method_pickles_without_its_data(scores, methods, datastore):
    for method in methods.values():
        pickled = pickle.dumps(method)
        assert len(pickled) < datastore.keys.nbytes and pickle.loads(pickled).fingerprint == method.fingerprint
