"""Training a retrofit of the shared form."""

import pytest
import torch

import workbench as wb
from tests.checkpoints.helpers import saved
from tests.conftest import ROOT
from tests.models.tiny import LLAMA, tokens
from tests.notebooks.support import papermill
from tests.train.support import assert_same_curves, fit_here, fit_together, make_trainer
from workbench.notebook import small_retro

COLUMNS = ("loss", "grad_norm", "val_loss", "val_loss_off")
TWO = {"tp": wb.Layout(tp=2), "pp": wb.Layout(pp=2), "dp": wb.Layout(dp=2), "sharded": wb.Layout(dp=2, sharded=True)}


@pytest.fixture(scope="module")
def bases(sample_retro, tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("bases"), {"vocab_size": sample_retro.tokenizer.vocab_size, "layers": 3}
    families = {"gpt2": {"max_positions": 128}, "llama": LLAMA | {"qk_norm": True, "max_positions": None}}
    return {name: saved(folder / name, **sizes | settings)[1] for name, settings in families.items()}


def trainer(retro, out, model, layout=None, options=None, **settings):
    defaults = {"seq_length": None, "train_steps": 3, "val_every": 3, "val_samples": 2, "lr": None, "warmup_steps": 0}
    return make_trainer(retro, out, model, layout, options, **defaults | {"global_batch_size": 6} | settings)


@pytest.mark.slow
def test_layouts_match_one_process(sample_retro, bases, tmp_path):
    def make(name, frozen, label, layout=None):
        out, settings = tmp_path / f"{name}-{frozen}-{label}", {"freeze_base": frozen, "micro_batch_size": 1}
        return trainer(sample_retro, out, wb.retrofit(bases[name]), layout, activation_checkpointing=frozen, **settings)

    cases = [("gpt2", True), ("llama", True), ("llama", False)]
    pairs = [(case, label) for case in cases for label in TWO if label != "dp" or case == cases[0]]
    runs = fit_together({(*case, label): make(*case, label, TWO[label]) for case, label in pairs})
    runs |= fit_together({("llama", True, "middle stage"): make("llama", True, "three", wb.Layout(pp=3))})
    single = {case: fit_here(make(*case, "one")) for case in cases}
    for (*case, _), run in runs.items():
        assert_same_curves(run, single[tuple(case)], columns=COLUMNS)
        assert wb.Checkpoint(run).diff(single[tuple(case)]).max_difference.max() < 1e-3


def test_by_default_only_the_gates_move_and_everything_reads_the_result(sample_retro, bases, tmp_path):
    run = fit_here(trainer(sample_retro, tmp_path / "run", wb.retrofit(bases["llama"])))
    assert (run.config.lr, run.config.freeze_base) == (0.1, True)
    resharded, ids = wb.convert(run, tmp_path / "resharded", "workbench", 2, 3, verify=True), tokens(2, 40)
    assert torch.equal(wb.load_model(resharded)(ids).logits, wb.load_model(bases["llama"])(ids).logits)
    assert sample_retro.explain(resharded, 0).gain.abs().max() > 1e-3
    few, many = (sample_retro.evaluate(resharded, limit=6, num_neighbors=count).summary().loss for count in (2, 6))
    assert few["off"] == many["off"] and len({few["off"], few["on"], many["on"]}) == 3
    again = trainer(sample_retro, tmp_path / "again", run.last)
    assert (again.config.lr, again.config.freeze_base) == (0.1, True)


def test_an_unfrozen_base_moves_slowly_while_the_gates_keep_their_rate(sample_retro, bases, tmp_path):
    start = wb.retrofit(bases["gpt2"])
    moved = wb.Checkpoint(fit_here(trainer(sample_retro, tmp_path, start, freeze_base=False, train_steps=1))).diff(
        start
    )
    gates = moved.name.str.contains("cross_gate")
    assert moved.max_difference[gates].tolist() == pytest.approx([0.1] * 3, rel=0.01)  # Adam's first step is its rate.
    assert moved.max_difference[~gates].max() == pytest.approx(5e-5, rel=0.05)


def test_a_run_that_began_with_an_encoder_continues_with_it(sample_retro, bases, tmp_path):
    paper, plain = wb.retrofit(bases["gpt2"], cross_attention="paper"), wb.retrofit(bases["gpt2"])
    whole = fit_here(trainer(sample_retro, tmp_path / "whole", paper))
    paused = fit_here(trainer(sample_retro, tmp_path / "retro", paper), until=2).last
    branch = fit_here(trainer(sample_retro, tmp_path / "branch", plain, options={"resume": paused}))
    assert branch.metrics.loss.iloc[-1] == whole.metrics.loss.iloc[-1]
    assert_same_curves(fit_here(trainer(sample_retro, tmp_path / "retro", plain)), whole, columns=["loss", "lr"])
    with pytest.raises(wb.WorkbenchError, match="cross_attention was 'paper' and is now 'shared'"):
        trainer(sample_retro, tmp_path / "retro", wb.retrofit(bases["gpt2"], cross_attention="shared")).start()

    def form(base="gpt2", out=None, encoder_layers=None, retro_layers=(1, 2)):
        return small_retro.form(base, out, None, encoder_layers, list(retro_layers))["cross_attention"]

    others = form(base=None), form(out=tmp_path), form(encoder_layers=1), form(retro_layers=[2])
    assert (form(), set(others)) == ("shared", {"copy_ready"})


@pytest.mark.slow
def test_the_notebook_retrofits_a_base_without_a_second_training(bases, sample_retro, tmp_path):
    values = {"retro_dir": sample_retro.path, "base": bases["gpt2"], "out": tmp_path / "out", "eval_chunks": 50}
    papermill(ROOT / "notebooks/train_retro.ipynb", tmp_path, **values, train_steps=4)
    run = wb.Run(tmp_path / "out/retro")
    assert wb.Checkpoint(run).config.cross_layers == (1, 2, 3) and not (tmp_path / "out/gpt").exists()
    assert (run.config.lr, run.config.freeze_base) == (0.1, True)
