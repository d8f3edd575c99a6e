"""The Inverse Cloze objective against a plain computation, and across layouts."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import workbench as wb
from tests.train.support import assert_same_curves, fit_here, fit_together, make_trainer, tiny
from workbench.checkpoints import as_biencoder
from workbench.corpus import ICTBlocks
from workbench.models import build_model
from workbench.train.ict import InverseCloze

MODELS = {
    "separate": tiny("biencoder", layers=1, projection=16),
    "shared": tiny("biencoder", layers=1, shared_towers=True, pooling="mean"),
    "bag": tiny("biencoder", tower="bag", shared_towers=True),
}
COLUMNS = ("loss", "grad_norm", "val_loss", "top1_accuracy", "val_top5_accuracy")


def trainer(data, out, model, layout=None, micro=None, **options):
    settings = {"micro_batch_size": micro, "seq_length": 48, "train_steps": 6, "val_every": 3, "val_samples": 13}
    return make_trainer(data, out, model, layout, options, **settings)


@pytest.fixture(scope="module")
def alone(sample_corpus, tmp_path_factory):
    return {name: fit_here(trainer(sample_corpus, tmp_path_factory.mktemp(name), MODELS[name])) for name in MODELS}


@pytest.mark.parametrize(("name", "scale"), [("separate", 0.25), ("bag", 10)])
def test_the_first_step_equals_a_plain_computation(sample_corpus, alone, tmp_path, name, scale):
    planned = trainer(sample_corpus, tmp_path, MODELS[name])
    batch, model = {key: torch.from_numpy(value) for key, value in planned.batch(1).items()}, build_model(planned.model)
    query, context = model(batch["query_ids"], batch["query_mask"], batch["context_ids"], batch["context_mask"])
    scores = scale * query @ context.T
    (loss := F.cross_entropy(scores, torch.arange(8))).backward()
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
    first = alone[name].metrics.iloc[0]
    np.testing.assert_allclose([first.loss, first.grad_norm], [loss.item(), norm.item()], rtol=1e-4)
    assert first.top1_accuracy == (scores.argmax(1) == torch.arange(8)).float().mean()


@pytest.mark.parametrize("name", MODELS)
def test_accumulation_keeps_every_negative(sample_corpus, alone, tmp_path, name):
    assert_same_curves(fit_here(trainer(sample_corpus, tmp_path, MODELS[name], micro=2)), alone[name], 1e-4, COLUMNS)


@pytest.mark.slow
def test_two_ranks_give_the_losses_of_one(sample_corpus, alone, tmp_path):
    layouts = [
        (wb.Layout(dp=2), None),
        (wb.Layout(dp=2), 2),
        (wb.Layout(dp=2, sharded=True), 2),
        (wb.Layout(tp=2), None),
        (wb.Layout(tp=2), 4),
    ]
    trainers = {
        (name, number): trainer(sample_corpus, tmp_path / f"{name}{number}", model, layout, micro)
        for name, model in MODELS.items()
        for number, (layout, micro) in enumerate(layouts)
    }
    for (name, _), run in fit_together(trainers).items():
        assert_same_curves(run, alone[name], 1e-4, COLUMNS)


def test_a_block_that_comes_twice_in_a_batch_is_not_its_own_negative(sample_corpus, tmp_path):
    few = sample_corpus.split(0.001)[1]
    blocks = ICTBlocks(few, 1024)
    assert len(blocks) == 1
    run = fit_here(make_trainer(blocks, tmp_path, MODELS["bag"], None, {"valid_fraction": 0}, seq_length=None))
    assert run.metrics.loss.tolist() == [0] * 10 and run.config.seq_length == 1024


def test_towers_start_from_a_masked_lm_run(sample_corpus, tmp_path):
    bert = fit_here(make_trainer(sample_corpus, tmp_path / "bert", "bert", seq_length=48, train_steps=2, val_every=0))
    planned = trainer(sample_corpus, tmp_path / "ict", as_biencoder(bert.last, projection=8))
    assert sorted(planned.fresh_weights) == [
        f"{t}.projection.{p}" for t in ("context", "query") for p in ("bias", "weight")
    ]
    assert np.isfinite(fit_here(planned).metrics.loss).all()


def test_refusals(sample_corpus, tmp_path):
    with pytest.raises(wb.WorkbenchError, match="cut for 64"):
        trainer(ICTBlocks(sample_corpus, 64), tmp_path, MODELS["bag"])
    with pytest.raises(wb.WorkbenchError, match="no wrong context"):
        wb.Trainer(MODELS["bag"], sample_corpus, tmp_path, wb.TrainConfig(global_batch_size=1))
    fit_here(trainer(sample_corpus, tmp_path, MODELS["bag"]), until=1)
    with pytest.raises(wb.WorkbenchError, match="scale has changed"):
        trainer(sample_corpus, tmp_path, MODELS["bag"], objective=partial(InverseCloze, scale=20)).start()
