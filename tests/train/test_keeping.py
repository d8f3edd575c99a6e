"""Replacing, continuing and pruning a run lose nothing that is still wanted, and nothing of the user's."""

import itertools
import os
import shutil
import signal
from pathlib import Path

import pytest

import workbench as wb
from tests.support import snapshot
from tests.train.objectives import Scripted
from tests.train.support import assert_same_curves, fit_here, fit_together, make_trainer, tiny
from workbench.train.folder import RunFolder

OVERWRITE = {"overwrite": True, "objective": Scripted}


def trainer(corpus, out, options=None, layout=None, model=None, **settings):
    settings = {"train_steps": 6, "save_every": 1, "val_every": 0} | settings
    return make_trainer(corpus, out, model or tiny(layers=1), layout, options, **settings)


@pytest.fixture(scope="module")
def paused(corpus, tmp_path_factory):
    return fit_here(trainer(corpus, tmp_path_factory.mktemp("paused"), keep_checkpoints=9), until=3)


@pytest.fixture
def old(paused, tmp_path):
    return wb.Run(shutil.copytree(paused.path, tmp_path / "run"))


def test_a_refused_or_failed_replacement_leaves_the_old_run(corpus, old, monkeypatch):
    before = snapshot(old.path)
    with pytest.raises(wb.WorkbenchError, match="free some space"):
        trainer(corpus, old, OVERWRITE, model=tiny(hidden=2**20)).fit()
    with pytest.raises(wb.WorkbenchError, match="lies in out"):
        trainer(corpus, old, OVERWRITE, model=old.last).fit()
    with pytest.raises(wb.WorkbenchError, match="would delete the checkpoint"):
        trainer(corpus, old, OVERWRITE | {"resume": old.last}, lr=0.1).fit()
    monkeypatch.setenv("TEST_FAULT", "raise 2")
    with pytest.raises(ZeroDivisionError):
        fit_here(trainer(corpus, old, OVERWRITE, save_every=3))
    assert before.items() <= snapshot(old.path).items() and wb.Run(old.path).state == "paused"
    assert list(fit_here(trainer(corpus, old), until=4).checkpoints) == [1, 2, 3, 4]
    assert not list(old.path.glob(".replacement*"))


def test_a_replacement_that_is_stopped_while_it_starts_leaves_the_old_run(corpus, old, monkeypatch):
    record = RunFolder.write_starting

    def hold_the_worker(folder, step, pid):
        os.kill(pid, signal.SIGSTOP)
        record(folder, step, pid)

    monkeypatch.setattr(RunFolder, "write_starting", hold_the_worker)
    before, shown = snapshot(old.path), old.dashboard()
    assert "As of step 3" in shown._html
    run = trainer(corpus, old, OVERWRITE, lr=0.1).start()
    starting = run.dashboard()._html
    shown._on_stop(None)
    os.kill(run._watcher.job.pids[0], signal.SIGCONT)
    assert "<b>starting</b>" in starting and "As of step" not in starting and run.dashboard() is shown
    assert (run.wait().state, run.step, run.last) == ("stopped", 0, None)
    assert before.items() <= snapshot(old.path).items()
    # The old run gets another widget, or its figures would stand under the cell that started the new one.
    assert "<b>paused</b>" in wb.Run(old.path).dashboard()._html and "<b>stopped</b>" in shown._html
    assert fit_here(trainer(corpus, old, OVERWRITE, lr=0.1)).state == "finished"


@pytest.mark.parametrize("saving", [True, False])
def test_a_replacement_leaves_the_users_files_and_links(corpus, old, tmp_path, saving):
    mine = [old.path / name for name in ("checkpoints/step-00000001/notes", "tensorboard/events.out.tfevents.1.host")]
    mine.append(old.last / "notes")
    for file in mine:
        file.write_text("mine")
    (link := old.checkpoints[2]).symlink_to(shutil.move(link, tmp_path / "archive"))
    archive = snapshot(tmp_path / "archive")
    run = fit_here(trainer(corpus, old, OVERWRITE, train_steps=2, lr=0.1, save_checkpoints=saving))
    assert run.state == "finished" and run.metrics.lr.tolist() == [0.05, 0.1] and run.config.keep_checkpoints == 2
    assert list(run.checkpoints) == [1, 2] * saving and len(list(run.path.glob("tensorboard/*"))) == 2
    assert all(file.read_text() == "mine" for file in mine) and snapshot(tmp_path / "archive") == archive
    assert wb.verify(run) and not list(run.path.glob(".replacement*"))


def test_a_swap_that_is_cut_off_at_any_move_is_completed(corpus, old, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("workbench.train.replacing.swap", lambda folder: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            fit_here(trainer(corpus, old, OVERWRITE, lr=0.1, save_every=2))
    move = Path.replace
    for point in itertools.count():
        out, moves = shutil.copytree(old.path, tmp_path / str(point)), itertools.count()

        def interrupted(path, target, moves=moves, point=point):
            if next(moves) == point:
                raise KeyboardInterrupt
            return move(path, target)

        with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, StopIteration)) as ending:
            patch.setattr(Path, "replace", interrupted)
            wb.Run(out)
            raise StopIteration
        run = wb.Run(out)
        assert list(run.checkpoints) == [2] and run.metrics.lr.tolist() == [0.05, 0.1], point
        assert wb.Checkpoint(out).iteration == 2 and run.config.lr == 0.1
        if ending.type is StopIteration:
            break
    assert point > 8


@pytest.mark.slow
def test_real_workers_replace_a_run_only_once_they_have_saved(corpus, old, tmp_path, monkeypatch):
    before, new = snapshot(old.path), trainer(corpus, old, OVERWRITE, wb.Layout(dp=2), save_every=3)
    monkeypatch.setenv("TEST_FAULT", "kill-in-save 2")
    run = new.start()
    assert wb.Run(old.path).running and not wb.Run(old.path).checkpoints
    with pytest.raises(wb.WorkbenchError, match="SIGKILL"):
        run.wait()
    with pytest.raises(wb.WorkbenchError, match="no finished checkpoint"):
        wb.load_model(run)
    assert before.items() <= snapshot(old.path).items() and list(wb.Run(old.path).checkpoints) == [1, 2, 3]
    monkeypatch.delenv("TEST_FAULT")
    run = new.fit()
    assert list(run.checkpoints) == [3, 6] and wb.Checkpoint(run).path == run.last
    fresh = trainer(corpus, tmp_path / "fresh", OVERWRITE, wb.Layout(dp=2))
    assert_same_curves(run, fit_together({"fresh": fresh})["fresh"], tolerance=1e-6)


def test_the_number_to_keep_lasts_until_another_is_given(corpus, old):
    assert list(fit_here(trainer(corpus, old), until=4).checkpoints) == [1, 2, 3, 4]
    assert list(fit_here(trainer(corpus, old, keep_checkpoints=3), until=5).checkpoints) == [3, 4, 5]
    assert list(fit_here(trainer(corpus, old)).checkpoints) == [4, 5, 6]


def test_pruning_leaves_links_damage_and_the_users_files(corpus, old, tmp_path):
    first, second, third = old.checkpoints.values()
    first.symlink_to(shutil.move(first, tmp_path / "archive"))
    (second / "notes").write_text("mine")
    (third / "tokenizer.json").unlink()
    archive, damaged = snapshot(tmp_path / "archive"), snapshot(third)
    with pytest.warns(UserWarning, match="step-00000003 is incomplete"):
        run = fit_here(trainer(corpus, old, keep_checkpoints=1), until=4)
    assert list(run.checkpoints) == [1, 4] and [file.name for file in second.iterdir()] == ["notes"]
    assert snapshot(first) == archive and snapshot(third.with_name(f"set-aside-1-{third.name}")) == damaged


def test_in_a_linked_folder_of_checkpoints_a_run_prunes_only_what_it_saves(corpus, old, tmp_path):
    (link := old.path / "checkpoints").symlink_to(shutil.move(link, tmp_path / "scratch"))
    assert list(fit_here(trainer(corpus, old, keep_checkpoints=1)).checkpoints) == [1, 2, 3, 6]


def test_a_run_whose_checkpoints_are_out_of_reach_does_not_start_over(corpus, old, tmp_path):
    for path in old.checkpoints.values():
        shutil.rmtree(path)
        path.symlink_to(tmp_path / "unmounted" / path.name)
    for settings in ({}, {"lr": 0.1}):
        with pytest.raises(wb.WorkbenchError, match=r"does not exist|built differently"):
            fit_here(trainer(corpus, old, **settings))
    with pytest.raises(wb.WorkbenchError, match=r"manifest\.json is missing"):
        wb.load_model(old)
    assert len(old.metrics) == 3


def test_the_best_checkpoint_is_not_judged_on_other_samples(corpus, tmp_path):
    settings = {"val_every": 1, "keep_checkpoints": 1}
    best = fit_here(trainer(corpus, tmp_path, val_samples=2, **settings), until=2).best
    run = fit_here(trainer(corpus, tmp_path, val_samples=7, **settings))
    later = run.metrics[run.metrics.step > 2]
    assert best in run.checkpoints.values() and run.best == run.checkpoints[later.step[later.val_loss.idxmin()]]
