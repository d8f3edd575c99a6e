"""NFS gives ESTALE to a reader whose file another machine has just replaced."""

import errno
import itertools
import os
from pathlib import Path

import filelock
import pytest

import workbench as wb
from tests.train.support import assert_same_curves, fit_here, make_trainer, wait_for
from tests.train.test_lifecycle import scripted
from workbench.errors import Damaged
from workbench.store import files


def go_stale(patch, fails):
    """Reading, looking up or locking a file fails whenever ``fails(path)`` says so. Returns the list of failures."""
    failed = []

    def wrap(owner, name, path_of):
        real = getattr(owner, name)

        def call(self, *arguments, **options):
            if fails(path := Path(path_of(self))):
                failed.append(path.name)
                raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
            return real(self, *arguments, **options)

        patch.setattr(owner, name, call)

    wrap(Path, "read_bytes", str)
    wrap(Path, "exists", lambda path: path if path.name in (".stop", ".lock") else "other")
    wrap(filelock.FileLock, "acquire", lambda lock: lock.lock_file if lock.timeout < 0.1 else "other")
    patch.setattr(files, "_PAUSES", (0,) * len(files._PAUSES))
    return failed


def test_passing_stale_reads_change_nothing(corpus, tmp_path, monkeypatch):
    expected = fit_here(make_trainer(corpus, tmp_path / "sound"))
    turns = {
        name: itertools.cycle([True, False, False])
        for name in ("status.json", "manifest.json", "metrics.jsonl", ".stop", ".lock")
    }
    failed = go_stale(monkeypatch, lambda path: path.name in turns and next(turns[path.name]))
    fit_here(make_trainer(corpus, tmp_path / "stale"), until=5)
    run = fit_here(make_trainer(corpus, tmp_path / "stale"))
    assert_same_curves(run, expected, 0)
    assert list(run.checkpoints) == list(expected.checkpoints) and not list(tmp_path.rglob("set-aside*"))
    run.folder.write_status("running", 10)
    with filelock.FileLock(run.path / ".lock", timeout=1):
        assert {run.state for _ in range(6)} == {"running"}
    assert set(failed) == set(turns)


def test_a_status_that_cannot_be_read_does_not_stop_the_run(corpus, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_FAULT", "slow 1")
    run = scripted(corpus, tmp_path, train_steps=12).start()
    dashboard = run.dashboard()
    assert wb.Run(tmp_path).dashboard() is dashboard  # It goes on asking the run that has the workers.
    wait_for(lambda: run.state == "running")
    with monkeypatch.context() as patch:
        failed = go_stale(patch, lambda path: path.name == "status.json")
        with pytest.raises(wb.WorkbenchError, match="Stale file handle") as caught:
            wb.Run(tmp_path).wait()
        assert not isinstance(caught.value, Damaged) and dashboard.refresh()
        run.wait()
    assert len(failed) > 20
    assert (run.state, run.step) == ("finished", 12)
