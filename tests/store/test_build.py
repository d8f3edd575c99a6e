import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import workbench as wb
from workbench import store
from workbench.errors import Conflict, Damaged


def make(out, value, calls=None, fail_at=None, **options):
    with store.build(out, store.Plan("thing", 1, {"value": value}), **options) as job:
        if job.needed:
            for number in range(3):
                if number == fail_at:
                    raise KeyboardInterrupt
                job.step(f"s{number}", lambda _, number=number: None if calls is None else calls.append(number))
            job.finish(lambda: {"bytes": (job.path / f"{value}.txt").write_text(value * 9)})
    return store.open_folder(out, "thing", 1)


def test_work_resumes_and_is_found_again(tmp_path):
    calls = []
    with pytest.raises(KeyboardInterrupt):
        make(tmp_path, "a", calls, fail_at=2)
    with pytest.raises(Damaged, match="unfinished"):
        store.open_folder(tmp_path)
    with pytest.raises(Conflict, match="unfinished work"):
        make(tmp_path, "b")
    make(tmp_path, "a", calls)
    make(tmp_path, "a", calls)
    assert calls == [0, 1, 2]


def test_replacing_needs_consent_and_spares_other_files(tmp_path):
    (tmp_path / "notes.md").write_text("mine")
    make(tmp_path, "a")
    with pytest.raises(Conflict, match="value was 'a' and is now 'b'"):
        make(tmp_path, "b", overwrite="false")
    with pytest.raises(KeyboardInterrupt):
        make(tmp_path, "b", fail_at=1, overwrite=True)
    assert store.open_folder(tmp_path).parameters == {"value": "a"}
    make(tmp_path, "b", overwrite=True)
    assert {file.name for file in tmp_path.glob("[!.]*")} == {"b.txt", "manifest.json", "notes.md"}
    (tmp_path / "c.txt").write_text("mine")
    with pytest.raises(Conflict, match="in the way"):
        make(tmp_path, "c", overwrite=True)
    assert (tmp_path / "c.txt").read_text() == "mine"


def test_a_strangers_manifest_is_never_replaced(tmp_path):
    (tmp_path / "manifest.json").write_text("{}")
    with pytest.raises(wb.WorkbenchError, match="not written by the workbench"):
        make(tmp_path, "a", overwrite=True)
    assert (tmp_path / "manifest.json").read_text() == "{}"


def test_a_stop_at_any_rename_leaves_the_old_result_or_the_new(tmp_path, monkeypatch):
    outcomes, replace = set(), Path.replace
    for stop in range(9):
        make(out := tmp_path / str(stop), "a")
        countdown = iter(range(stop, -99, -1))

        def interrupted(path, target, countdown=countdown):
            if next(countdown) == 0:
                raise KeyboardInterrupt
            return replace(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", interrupted)
            try:
                make(out, "b", overwrite=True)
            except KeyboardInterrupt:
                value = store.open_folder(out).parameters["value"]
                assert wb.verify(out) == 1 and (out / f"{value}.txt").read_text() == value * 9
                outcomes.add(value)
    assert outcomes == {"a", "b"}


def test_damage_is_named_and_repaired(tmp_path):
    make(tmp_path, "a")
    (tmp_path / "a.txt").write_text("a")
    with pytest.raises(Damaged, match=r"a\.txt has 1 bytes instead of 9"):
        store.open_folder(tmp_path)
    make(tmp_path, "a")
    (tmp_path / "a.txt").write_text("aaaabaaaa")
    with pytest.raises(Damaged, match=r"a\.txt differs"):
        wb.verify(tmp_path)
    make(tmp_path, "a", overwrite=True)
    assert wb.verify(tmp_path) == 1


def test_a_damaged_manifest_is_refused_or_means_the_same(tmp_path):
    whole = make(tmp_path, "a")
    original, random = (tmp_path / "manifest.json").read_bytes(), np.random.default_rng(0)
    for position in range(len(original)):
        flipped = bytearray(original)
        flipped[position] ^= 1 << random.integers(8)
        for damaged in (flipped, original[:position]):
            (tmp_path / "manifest.json").write_bytes(damaged)
            try:
                assert store.open_folder(tmp_path, "thing", 1) == whole
            except wb.WorkbenchError:
                continue


def test_a_newer_format_is_refused(tmp_path):
    make(tmp_path, "a")
    record = json.loads((tmp_path / "manifest.json").read_text())
    (tmp_path / "manifest.json").write_text(json.dumps(record | {"version": 2}))
    for attempt in (lambda: store.open_folder(tmp_path, "thing", 1), lambda: make(tmp_path, "b", overwrite=True)):
        with pytest.raises(wb.WorkbenchError, match=r"version 2.*upgrade"):
            attempt()


def test_one_writer_at_a_time_and_a_killed_one_frees_the_folder(tmp_path):
    code = "import pathlib, workbench.store as s\nwith s.writer_lock(pathlib.Path.cwd()): print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, **pipes) as writer:
        writer.stdout.readline()
        with pytest.raises(Conflict, match="Another process"):
            make(tmp_path, "a")
        writer.kill()
    assert make(tmp_path, "a").summary == {"bytes": 9}


def test_an_assistant_waits_for_the_leader(tmp_path):
    results, calls = [], []
    assistant = threading.Thread(target=lambda: results.append(make(tmp_path, "a", calls, assist=True)))
    assistant.start()
    leader = make(tmp_path, "a", calls)
    assistant.join()
    assert results == [leader] and sorted(calls) == [0, 1, 2]


def test_work_that_would_not_fit_is_refused(tmp_path):
    with pytest.raises(wb.WorkbenchError, match=r"Embedding needs about .* free"):
        store.require_space(tmp_path / "new", 2 * shutil.disk_usage(tmp_path).total, "Embedding")
