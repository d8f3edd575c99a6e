"""Settings, resuming and refusals, on runs inside this process."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch

import workbench as wb
from tests.train.objectives import Neighbors, Scripted
from tests.train.support import assert_same_curves, fit_here, make_corpus, make_trainer, tiny
from workbench.checkpoints import CheckpointInfo, open_checkpoint, save_sharded
from workbench.corpus.samples import IGNORE
from workbench.models import initial_tensor
from workbench.train import MaskedLM
from workbench.train.log import peak_flops


@pytest.fixture(scope="module")
def finished(corpus, tmp_path_factory):
    return fit_here(make_trainer(corpus, tmp_path_factory.mktemp("run"), save_every=5))


def test_a_run_reports_everything_and_opens_without_torch(finished):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    last = finished.metrics.iloc[-1]
    assert last.perplexity == pytest.approx(2**last.bits_per_token) == pytest.approx(math.exp(last.loss))
    assert last.tokens_per_step == 128 and last.tokens_per_second == pytest.approx(128 / last.seconds_per_step)
    assert last.memory_gb > 0.05 and 0 < last.data_wait < 1 and math.isnan(last.utilisation)
    assert finished.metrics.dropna(subset="val_loss").step.tolist() == [5, 10]
    events = EventAccumulator(str(finished.path / "tensorboard")).Reload()
    np.testing.assert_allclose([event.value for event in events.Scalars("loss")], finished.metrics.loss, rtol=1e-6)
    code = "import sys, workbench as wb; r = wb.Run(sys.argv[1])\n"
    code += "print(r.state, len(r.metrics), r.best.name, 'torch' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code, finished.path], text=True)
    assert output.split() == ["finished", "10", "step-00000010", "False"]
    assert wb.verify(finished.path) > 0


def test_utilisation_needs_the_very_card():
    assert peak_flops("NVIDIA H100 80GB HBM3", "bf16") == 989e12
    assert peak_flops("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "bf16") is None
    assert peak_flops("NVIDIA H100 80GB HBM3", "fp32") is None


def test_a_rerun_starts_no_worker_and_repeats_no_row(corpus, finished, monkeypatch):
    monkeypatch.delattr("workbench.launch.start")
    trainer = make_trainer(corpus, finished.path, layout=wb.Layout(tp=2), log_every=3)
    assert trainer.fit().metrics.step.tolist() == trainer.fit(until=4).metrics.step.tolist() == list(range(1, 11))


def test_pausing_in_the_second_epoch_changes_nothing(tmp_path):
    corpus, model = make_corpus(tmp_path / "corpus", 16), tiny("bert", dropout=0.2)
    whole, broken = (make_trainer(corpus, tmp_path / name, model, train_steps=20, log_every=2) for name in "ab")
    pause = len(whole.objective.train) * 3 // 2 // 8
    assert len(whole.objective.train) < pause * 8 < 2 * len(whole.objective.train) and pause < 20
    paused = fit_here(broken, until=pause)
    assert (paused.state, paused.step, list(paused.checkpoints)[-1]) == ("paused", pause, pause)
    assert_same_curves(fit_here(broken), fit_here(whole), tolerance=0)


def test_masks_are_new_in_each_epoch(tmp_path):
    trainer = make_trainer(make_corpus(tmp_path / "corpus", 6), tmp_path / "run", "bert", train_steps=40, mlm_prob=0.5)
    batches = [trainer.batch(step) for step in range(1, 41)]
    masks = [tuple(row) for batch in batches for row in batch["labels"][batch["sample"] == 0]]
    assert len(set(masks)) == len(masks) > 3


def test_validation_is_the_same_at_every_step_and_batch_size(corpus, tmp_path):
    runs = [
        fit_here(make_trainer(corpus, tmp_path / str(size), "bert", lr=0, global_batch_size=size)) for size in (2, 8)
    ]
    losses = np.concatenate([run.metrics.val_loss.dropna() for run in runs])
    assert len(losses) == 4 and np.ptp(losses) < 1e-5


class Uneven(MaskedLM):
    def prepare(self, batch):
        for row, sample in enumerate(batch["sample"]):
            scored = 20 if sample % 2 else 2
            batch["labels"][row] = torch.where(torch.arange(24) < scored, batch["input_ids"][row], IGNORE)
        return super().prepare(batch)


def test_uneven_micro_batches_add_up_to_one_batch(corpus, tmp_path):
    one, many = (
        fit_here(
            make_trainer(
                corpus, tmp_path / str(n), "bert", None, {"objective": Uneven}, micro_batch_size=n, seq_length=24
            )
        )
        for n in (8, 1)
    )
    assert_same_curves(many, one, tolerance=1e-5)


def test_a_step_without_targets_logs_zero(corpus, tmp_path):
    metrics = fit_here(make_trainer(corpus, tmp_path, "bert", mlm_prob=0, train_steps=2)).metrics
    assert metrics.loss.tolist() == metrics.grad_norm.tolist() == [0, 0]


def test_the_best_checkpoint_outlives_newer_ones(corpus, tmp_path):
    settings = {"lr": 1.0, "warmup_steps": 20, "train_steps": 20, "val_every": 1, "save_every": 1}
    run = fit_here(make_trainer(corpus, tmp_path, **settings))
    best = int(run.metrics.step[run.metrics.val_loss.idxmin()])
    assert best < 19 and list(run.checkpoints) == [best, 19, 20] and run.best == run.checkpoints[best]
    assert len(list((tmp_path / "checkpoints").iterdir())) == 3


def test_resume_carries_state_and_a_model_only_its_weights(corpus, finished, tmp_path):
    middle = finished.checkpoints[5]
    branch = fit_here(make_trainer(corpus, tmp_path / "branch", options={"resume": middle})).metrics
    assert branch.step.tolist() == [6, 7, 8, 9, 10] and branch.loss.tolist() == finished.metrics.loss[5:].tolist()
    anew = fit_here(make_trainer(corpus, tmp_path / "anew", middle, lr=0)).metrics
    assert anew.step[0] == 1 and anew.val_loss[4] == pytest.approx(finished.metrics.val_loss[4], abs=1e-6)

    source = open_checkpoint(middle)
    save_sharded(
        tmp_path / "weights", {name: source.read(name) for name in source.specs}, CheckpointInfo(source.config, 5)
    )
    with pytest.raises(wb.WorkbenchError, match="weights only"):
        make_trainer(corpus, tmp_path / "no", options={"resume": tmp_path / "weights"})
    with pytest.raises(wb.WorkbenchError, match="global_batch_size=4 would lose its place"):
        make_trainer(corpus, tmp_path / "no", options={"resume": middle}, global_batch_size=4)
    with pytest.raises(wb.WorkbenchError, match="has hidden=32, and the model 64"):
        make_trainer(corpus, tmp_path / "no", tiny(hidden=64), options={"resume": middle})
    with pytest.raises(wb.WorkbenchError, match="lies in out"):
        make_trainer(corpus, finished.path, middle)


def test_a_position_table_is_extended_only_on_request(corpus, finished, tmp_path):
    with pytest.raises(wb.WorkbenchError, match="seq_length=40 outruns the model's 16 positions"):
        make_trainer(corpus, tmp_path, finished.last, seq_length=40)
    options = {"model_settings": {"max_positions": 40}}
    run = fit_here(make_trainer(corpus, tmp_path, finished.last, None, options, seq_length=40, lr=0, train_steps=1))
    old, new = (open_checkpoint(r.last).tensor("embedding.positions.weight") for r in (finished, run))
    assert torch.equal(new, old.repeat(3, 1)[:40])


def test_other_settings_are_named_and_replace_a_run_only_on_request(corpus, tmp_path):
    fit_here(make_trainer(corpus, tmp_path, train_steps=4))
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(wb.WorkbenchError, match=r"train_steps was 4 and is now 2; lr was 0\.005 and is now 0\.1"):
        make_trainer(corpus, tmp_path, lr=0.1, train_steps=2).fit()
    with pytest.raises(wb.WorkbenchError, match="data has changed"):
        make_trainer(corpus, tmp_path, options={"valid_fraction": 0.3}, train_steps=4).fit()
    run = fit_here(make_trainer(corpus, tmp_path, options={"overwrite": True}, lr=0.1, train_steps=2))
    assert run.metrics.step.tolist() == [1, 2] and list(run.checkpoints) == [2] and (tmp_path / "notes.txt").exists()


def test_folders_of_others_are_refused(corpus, tmp_path):
    (tmp_path / "checkpoints" / "step-00000001").mkdir(parents=True)
    for out, message in ((tmp_path, "belongs to no run"), (corpus.path, "kind 'corpus'")):
        with pytest.raises(wb.WorkbenchError, match=message):
            make_trainer(corpus, out, options={"overwrite": True}).fit()
    assert (tmp_path / "checkpoints" / "step-00000001").exists()


def test_a_constant_rate_can_be_continued_for_longer(corpus, tmp_path):
    fit_here(make_trainer(corpus, tmp_path / "a", schedule="constant", train_steps=5))
    assert_same_curves(*(fit_here(make_trainer(corpus, tmp_path / name, schedule="constant")) for name in "ab"), 0)


def test_a_damaged_checkpoint_is_never_passed_over_in_silence(corpus, finished, tmp_path):
    trainer = make_trainer(corpus, tmp_path, save_every=2)
    next(fit_here(trainer, until=6).last.glob("*.safetensors")).unlink()
    with pytest.warns(UserWarning, match="step-00000006 is incomplete; resuming from .* step 5"):
        run = fit_here(trainer, until=8)
    assert run.metrics.loss.tolist() == finished.metrics.loss[:8].tolist()
    for path in run.checkpoints.values():
        next(path.glob("*.safetensors")).unlink()
    with pytest.raises(wb.WorkbenchError, match=r"safetensors is missing"):
        trainer.fit()


def test_a_loss_that_is_not_finite_names_its_step_and_keeps_the_good_checkpoint(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_FAULT", "nan 5")
    trainer = make_trainer(corpus, tmp_path, options={"objective": Scripted}, save_every=3, log_every=10, val_every=10)
    with pytest.raises(wb.WorkbenchError, match=r"loss is nan at step 5.*step-00000003") as caught:
        fit_here(trainer)
    assert str(trainer.batch(5)["sample"].tolist()) in str(caught.value)
    assert list(wb.Run(tmp_path).checkpoints) == [3]


def test_validation_is_tried_before_the_first_step(corpus, tmp_path):
    class Broken(Scripted):
        def evaluate(self, engine, batches):
            raise KeyError(f"at step {engine.step}")

    with pytest.raises(KeyError, match="at step 0"):
        fit_here(make_trainer(corpus, tmp_path, options={"objective": Broken}))


def test_frozen_weights_stay_as_they_start(corpus, tmp_path):
    trainer = make_trainer(
        corpus, tmp_path, tiny("retro", chunk_length=8), None, {"objective": Neighbors}, train_steps=2
    )
    saved = open_checkpoint(fit_here(trainer).last)
    for name in saved.specs:
        tensor = saved.read(name)
        if tensor.ndim == 2:
            assert torch.equal(tensor, initial_tensor(trainer.model, name)) == trainer.objective.is_frozen(name)


def test_the_one_split_is_used_and_recorded(corpus, finished, tmp_path):
    train, valid = corpus.split(0.05, seed=0)
    assert open_checkpoint(finished.last).history.trainings[-1].splits == [train.split_record]
    given = make_trainer(train, tmp_path, options={"valid": valid}).objective.inputs
    assert make_trainer(train, tmp_path).objective.inputs == given
    assert make_trainer(corpus, tmp_path, seed=5).objective.inputs == given
    run = fit_here(make_trainer(corpus, tmp_path, options={"valid_fraction": 0}, train_steps=2))
    assert run.metrics.val_loss.isna().all() and run.best is None and run.last is not None


def test_a_blend_is_drawn_from_by_weight(corpus, tmp_path):
    other = make_corpus(tmp_path / "other", 60, tokenizer=corpus.tokenizer)
    blend = wb.Blend({"a": (corpus, 1), "b": (other, 3)})
    with pytest.raises(wb.WorkbenchError, match="Every training document of 'b' nearly copies"):
        make_trainer(blend, tmp_path / "run", options={"valid": other}).batch(1)
    trainer = make_trainer(blend, tmp_path / "run", options={"valid": other, "drop_leaks": False})
    samples = np.concatenate([trainer.batch(step)["sample"] for step in range(1, 11)])
    assert (samples < (corpus.num_tokens - 1) // 16).sum() == 20
    assert fit_here(trainer).state == "finished"


def test_ids_beyond_the_tokenizer_are_caught(corpus, tmp_path):
    np.full(400, 301, np.uint16).tofile(tmp_path / "train.bin")
    data = wb.Corpus.open(tmp_path / "train.bin", corpus.tokenizer)
    with pytest.raises(wb.WorkbenchError, match="id 301"):
        fit_here(make_trainer(data, tmp_path / "run", options={"valid": corpus}))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": tiny(hidden=36, heads=6), "layout": wb.Layout(tp=4)}, r"6 heads .* tp=4\. These .*tp=2, pp=2, dp=1"),
        ({"layout": wb.Layout(pp=4)}, r"2 layer\(s\) cannot fill pp=4"),
        ({"layout": wb.Layout(dp=3)}, r"global_batch_size=8 .* dp=3\. These would work: Layout\(tp=1, pp=1, dp=2\)"),
        ({"layout": wb.Layout(pp=2), "micro_batch_size": 8}, "needs one for each stage"),
        ({"layout": (2, 1, 1)}, "give a Layout"),
        ({"options": {"nodes": wb.Nodes(2, 0, "localhost")}}, "node_count=2 cannot share"),
        ({"options": {"device": "cuda"}, "layout": wb.Layout(dp=512), "global_batch_size": 1024}, "512 CUDA device"),
        ({"options": {"device": "tpu"}}, "device='tpu'"),
        ({"options": {"resume": "/no/such/checkpoint"}}, "does not exist"),
        ({"model": "/no/such/checkpoint"}, "does not exist"),
        ({"model": tiny(vocab_size=100)}, "vocabulary of 301, and the model only 100"),
        ({"seq_length": 100_000}, "too few for a sample of seq_length=100000"),
        ({"micro_batch_size": 3}, "not a multiple"),
        ({"warmup_step": 3}, "Did you mean 'warmup_steps'"),
        ({"lr": "fast"}, "lr='fast'"),
        ({"precision": "fp8"}, "'bf16'"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(corpus, tmp_path, arguments, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        make_trainer(corpus, tmp_path / "run", **arguments).fit()
    assert not (tmp_path / "run").exists()


def test_data_of_another_tokenizer_is_refused(finished, tmp_path):
    with pytest.raises(wb.WorkbenchError, match="holds the ids of another"):
        make_trainer(make_corpus(tmp_path / "corpus", 30), tmp_path / "run", finished.last)


def test_settings_as_papermill_delivers_them():
    config = wb.TrainConfig(lr="1e-4", train_steps=1e4, compile="false")
    assert repr(config) == "TrainConfig(train_steps=10000, lr=0.0001)"


def test_the_cosine_schedule_is_torchs():
    config = wb.TrainConfig(train_steps=12, warmup_steps=2, lr=1, min_lr=0.1, schedule="cosine")
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10, 0.1)
    for step in range(3, 13):
        assert config.learning_rate(step) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()


def test_the_memory_plan_adds_up_to_the_model(corpus, finished, tmp_path):
    whole = sum(parameter.numel() for parameter in wb.load_model(finished.last).parameters())
    layouts = (wb.Layout(), wb.Layout(pp=2), wb.Layout(tp=2, pp=2))
    one, stages, both = (make_trainer(corpus, tmp_path, layout=layout).memory() for layout in layouts)
    assert one.parameters.tolist() == [whole] and stages.parameters.sum() == whole + 301 * 32
    assert both.holds.tolist() == ["embedding, layer 0"] * 2 + ["layer 1, head"] * 2
    assert one.total_gb.max() > stages.total_gb.max() > both.total_gb.max()


def test_a_run_stands_for_its_folder_and_takes_no_conversion_as_a_step(corpus, tmp_path):
    run = fit_here(make_trainer(corpus, tmp_path / "run", options={"device": torch.device("cpu")}, train_steps=1))
    assert wb.Run(run).path == run.path and wb.Checkpoint(run).path == run.last
    assert make_trainer(corpus, tmp_path / "next", run).model.layers == wb.load_model(run).config.layers
    with pytest.raises(wb.WorkbenchError, match="no conversion replaces"):
        wb.convert(run, run.path / "checkpoints" / "step-00000009", "workbench")
    with pytest.raises(wb.WorkbenchError, match="CUDA_VISIBLE_DEVICES"):
        wb.load_model(run, device="cuda:1")
