"""Training Retro and its baseline through the Trainer."""

import re
import warnings

import numpy as np
import pytest
import torch

import workbench as wb
from tests.retro.models import sample_losses, tiny_model
from tests.support import corpus_of_ids
from tests.train import facts
from tests.train.support import assert_same_curves, fit_here, fit_together, make_trainer, tiny
from workbench.checkpoints import CheckpointInfo, open_checkpoint, save_sharded
from workbench.corpus.samples import IGNORE
from workbench.train import generate

COLUMNS = ("loss", "grad_norm", "val_loss", "val_loss_off")
LAYOUTS = {"tp": wb.Layout(tp=2), "pp": wb.Layout(pp=2), "dp": wb.Layout(dp=2)}
RETRO = tiny("retro", retro_layers=(1, 2), encoder_layers=1)


def trainer_for(retro, out, model=RETRO, layout=None, options=None, **settings):
    defaults = {"seq_length": None, "train_steps": 4, "val_every": 2}
    return make_trainer(retro, out, model, layout, options, **defaults | settings)


@pytest.fixture(scope="module")
def base(sample_retro, tmp_path_factory):
    """The checkpoint of a GPT."""
    path, model = tmp_path_factory.mktemp("base") / "gpt", tiny_model(sample_retro, "gpt")
    save_sharded(path, model.weights(), CheckpointInfo(model.config))
    return path


def mean_loss(model, samples, count):
    return np.concatenate([sample_losses(model, sample, count)[sample["loss_mask"]] for sample in samples]).mean()


def test_logged_losses_are_the_models_own_on_real_targets(sample_corpus, sample_retro, tmp_path):
    trainer = trainer_for(sample_retro, tmp_path / "retro", val_samples=None)
    baseline = trainer_for(sample_retro, tmp_path / "gpt", RETRO.replace(kind="gpt"), val_samples=None)
    batch, plain = trainer.batch(3), baseline.batch(3)
    assert np.array_equal(batch["labels"], plain["labels"]) and (batch["labels"] == IGNORE).any()
    assert batch["neighbor_tokens"].shape == (8, 4, 2, 64) and "neighbor_tokens" not in plain

    model, valid = wb.load_model(fit_here(trainer, until=2).last), sample_retro.get_pt_dataset("valid")
    metrics = fit_here(trainer).metrics.set_index("step")
    assert model.config.chunk_length == 32
    assert metrics.val_loss[2] == pytest.approx(mean_loss(model, valid, 2), abs=1e-5)
    assert metrics.val_loss_off[2] == pytest.approx(mean_loss(model, valid, 0), abs=1e-5)
    read = [sample_retro.get_pt_sample("train", number) for number in batch["sample"]]
    assert metrics.loss[3] == pytest.approx(mean_loss(model, read, 2), abs=1e-5)
    run = fit_here(baseline)
    assert run.metrics.val_loss.iloc[-1] == pytest.approx(mean_loss(wb.load_model(run.last), valid, 0), abs=1e-5)
    assert "val_loss_off" not in run.metrics
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert sample_retro.evaluate(wb.Run(trainer.out), baseline=run, limit=3).summary().loss.notna().all()
    resplit = wb.build_retro(sample_corpus, tmp_path / "resplit", 32, 128, 0.1, index="bm25", num_neighbors=2, seed=1)
    with pytest.warns(UserWarning, match=r"Left out \d+ seen documents"):
        scored = resplit.evaluate(wb.load_model(run.last)).chunks.document
    assert set(scored) <= set(sample_corpus.split(0.1)[1].ids)


@pytest.mark.slow
def test_losses_match_one_process_under_tp_pp_and_dp(sample_retro, base, tmp_path):
    """The frozen retrofit has nothing to train on its first pipeline stage."""
    cases = {"fresh": (RETRO, False), "frozen": (wb.retrofit(base, encoder_layers=1), True)}
    runs = fit_together(
        {
            (case, name): trainer_for(sample_retro, tmp_path / case / name, model, layout, freeze_base=frozen)
            for case, (model, frozen) in cases.items()
            for name, layout in LAYOUTS.items()
        }
    )
    for case, (model, frozen) in cases.items():
        one = fit_here(
            trainer_for(sample_retro, tmp_path / case / "one", model, freeze_base=frozen, micro_batch_size=8)
        )
        for name in LAYOUTS:
            assert_same_curves(runs[case, name], one, columns=COLUMNS)


@pytest.mark.parametrize("frozen", [True, False])
def test_a_frozen_base_stays_what_it_was_with_retrieval_off(sample_retro, base, tmp_path, frozen):
    start = wb.retrofit(base, encoder_layers=1, cross_attention="copy_ready")
    assert sample_retro.explain(start, 0).gain.abs().max() == 0
    run = fit_here(trainer_for(sample_retro, tmp_path, start, freeze_base=frozen))
    ids = torch.tensor(sample_retro.get_pt_sample("valid", 0)["text"])[None]
    assert torch.equal(wb.load_model(run.last)(ids).logits, wb.load_model(base)(ids).logits) == frozen
    assert sample_retro.explain(run, 0).gain.abs().max() > 1e-3


def test_datasets_are_drawn_by_weight_and_missing_neighbors_keep_the_loss_finite(tmp_path):
    parts = {
        name: (corpus_of_ids(tmp_path / name, [[token] * 31], size=50), weight)
        for name, token, weight in (("often", 1, 0.8), ("seldom", 2, 0.2))
    }
    valid = corpus_of_ids(tmp_path / "valid", [[3] * 20], size=50)
    retro = wb.build_retro(wb.Blend(parts), tmp_path / "retro", 4, 16, valid=valid, index="bm25", num_neighbors=1)
    trainer = trainer_for(retro, tmp_path / "run", global_batch_size=50, micro_batch_size=50, seq_length=8)
    batch = trainer.batch(1)
    assert trainer.model.num_neighbors == 1 and batch["input_ids"].shape == (50, 8)
    assert (batch["input_ids"][:, 0] == 1).sum() == 40 and not batch["neighbor_mask"].any()
    last = fit_here(trainer).metrics.iloc[-1]
    assert np.isfinite(last.loss) and last.val_loss == pytest.approx(last.val_loss_off, abs=1e-6)


@pytest.mark.parametrize("name", ["retro-workdir", "retro-project"])
def test_megatrons_folders_train_and_explain(shared, tmp_path, name):
    retro = wb.RetroInspector(shared / "megatron-data" / name)
    trainer = trainer_for(retro, tmp_path, train_steps=2)
    batch = trainer.batch(1)
    for row, number in enumerate(batch["sample"]):
        sample = retro.get_pt_sample("train", number)
        assert np.array_equal(batch["labels"][row], sample["text"][1:])
        assert np.array_equal(batch["neighbor_mask"][row], sample["neighbor_mask"][:, :2])
    model = wb.load_model(fit_here(trainer).last)
    np.testing.assert_allclose(
        retro.explain(model, 1).loss_on, sample_losses(model, retro.get_pt_sample("valid", 1), 2), atol=1e-5
    )
    assert retro.evaluate(model, limit=20).summary().loss_low.notna().all()
    assert "wb-read" in retro.browse(model=model)._html


def test_a_retro_does_not_generate_without_its_database(base, sample_retro):
    with pytest.raises(wb.WorkbenchError, match=r"retro\.generate"):
        generate(wb.retrofit(base), "The", tokenizer=sample_retro.tokenizer)


def test_what_does_not_fit_is_refused_before_any_work(sample_corpus, sample_retro, corpus, tmp_path):
    folder = re.escape(str(sample_retro.path))
    other = fit_here(make_trainer(corpus, tmp_path / "other", tiny(positions="rotary"), train_steps=1)).last
    for data, model, settings, message in (
        (sample_retro, RETRO.replace(chunk_length=16), {}, f"chunk_length=16, and {folder} has chunk_length=32"),
        (sample_retro, wb.retrofit(other), {}, rf"vocab_size=301.*{folder}.*another tokenizer"),
        (sample_retro, RETRO.replace(num_neighbors=7), {}, "num_neighbors=7 is more than the 6"),
        (sample_retro, RETRO.replace(neighbor_chunks=3), {}, "neighbor_chunks=2"),
        (sample_retro, RETRO, {"seq_length": 100}, "not a multiple of chunk_length=32"),
        (sample_retro, RETRO, {"options": {"valid": sample_corpus}}, "neighbors_for"),
        (sample_retro, RETRO, {"freeze_base": True}, "wb.retrofit"),
        (sample_retro, other, {"freeze_base": True}, "wb.retrofit"),
        (sample_retro, tiny("bert"), {}, "kind='bert' cannot train on Retro samples"),
        (sample_corpus, RETRO, {}, "wb.build_retro"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            trainer_for(data, tmp_path / "out", model, **settings)
    assert not (tmp_path / "out").exists() and open_checkpoint(other).config.kind == "gpt"


@pytest.mark.slow
def test_the_papers_retro_reads_facts_that_it_never_saw(tmp_path):
    """Held-out facts have a database of their own, so no telling of them is in the training text."""
    training, (told, asked) = facts.fact_corpus(tmp_path / "training", *facts.tellings(4000, 0)), facts.tellings(300, 1)
    options = {"chunk_length": 8, "seq_length": 16, "num_neighbors": 1, "index": "bm25", "workers": 1}
    retro = wb.build_retro(training, tmp_path / "retro", valid_fraction=0.01, **options)
    database, questions = facts.fact_corpus(tmp_path / "told", told), facts.fact_corpus(tmp_path / "asked", asked)
    held_out = wb.build_retro(database, tmp_path / "held-out", valid=questions, **options)
    config = wb.TrainConfig(train_steps=700, global_batch_size=32, lr=5e-3, warmup_steps=20, val_every=0)
    start = wb.ModelConfig(kind="retro", layers=2, hidden=64, encoder_layers=1, cross_attention="paper")
    model = wb.load_model(fit_here(wb.Trainer(start, retro, tmp_path / "run", config, device="cpu")).last)

    samples = list(held_out.get_pt_dataset("valid"))
    text, tokens, mask = (
        torch.tensor(np.stack([sample[name] for sample in samples]))
        for name in ("text", "neighbor_tokens", "neighbor_mask")
    )

    def is_value(ids):
        return (ids >= facts.VALUES[0]) & (ids < facts.VALUES[1])

    def predicted(tokens):
        return model(text[:, :-1], neighbor_tokens=tokens, neighbor_mask=mask).logits.argmax(-1)[is_value(text[:, 1:])]

    values = text[is_value(text)].view(-1, 4)
    whole_facts = (predicted(tokens).view(-1, 4) == values).all(1).float().mean()
    by_chance = (predicted(tokens.roll(1, 0)) == values.flatten()).float().mean()
    print(f"facts {whole_facts:.1%}, tokens with random neighbors {by_chance:.1%}")
    assert len(values) == 300 and whole_facts >= 0.95 and by_chance <= 0.03

    # The first value token is edited in the neighbor's text, and the prediction follows.
    first, row = int(values[0, 0]), int(is_value(text[0, 1:]).int().argmax())
    new = next(token for token in range(*facts.VALUES) if token not in values[0])
    edited = held_out.leave_one_out(model, 0, 0).text[0].replace(f"w{first}", f"w{new}", 1)
    assert (
        held_out.explain(model, 0).loss_on[row]
        < 0.5
        < 3
        < held_out.explain(model, 0, edits={(0, 0): edited}).loss_on[row]
    )
    assert predicted(torch.where(tokens == first, new, tokens))[0] == new
