"""Real workers that are killed, interrupted, starved of disk, or spread over two machines."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import nbformat
import pytest
import torch
from nbformat.v4 import new_code_cell, new_notebook

import workbench as wb
from tests.conftest import ROOT, unavailable
from tests.launch.network import MASTER, two_machines
from tests.train.objectives import Scripted
from tests.train.support import (
    assert_same_curves,
    descendants,
    fit_here,
    fit_together,
    make_trainer,
    tiny,
    wait_for,
    wait_until_gone,
)

STEPS = 40


def scripted(corpus, out, layout=None, options=None, **settings):
    settings = {"train_steps": STEPS, "save_every": 3, "val_every": 20} | settings
    return make_trainer(corpus, out, tiny(dropout=0.2), layout, {"objective": Scripted} | (options or {}), **settings)


def script(corpus, out, line):
    preamble = (
        f"import signal, sys; sys.path.insert(0, {str(ROOT)!r}); signal.signal(2, signal.default_int_handler)\n"
        "import workbench as wb\nfrom tests.train.test_lifecycle import scripted\n"
        f"corpus, out = wb.Corpus.open({str(corpus.path)!r}), {str(out)!r}\n"
    )
    return [sys.executable, "-c", preamble + line]


@contextmanager
def kernel(corpus, out, line):
    """Another process that trains slowly, and its descendants once it has passed step 4."""
    environment = os.environ | {"TEST_FAULT": "slow 4"}
    process = subprocess.Popen(script(corpus, out, line), env=environment, stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: (out / "metrics.jsonl").exists() and len(wb.Run(out).metrics) > 4 and wb.Run(out).last)
        yield process, descendants(process.pid)
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def unbroken(corpus, tmp_path_factory):
    return fit_here(scripted(corpus, tmp_path_factory.mktemp("unbroken")))


@pytest.mark.filterwarnings("ignore:The checkpoint")
def test_a_killed_run_resumes_exactly_with_dropout(corpus, unbroken, tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_FAULT", "slow 4")
    run = scripted(corpus, tmp_path).start()
    assert scripted(corpus, tmp_path).start() is run
    with pytest.raises(wb.WorkbenchError, match="Another process"):
        scripted(corpus, tmp_path).start(until=3)
    wait_for(lambda: len(run.metrics) > 4 and run.last)
    with pytest.raises(wb.WorkbenchError, match="Another process is writing"):
        scripted(corpus, tmp_path, options={"overwrite": True}, lr=1).start()
    assert wb.Run(tmp_path).state == "running" and run.seconds_left > 0
    os.kill(run._watcher.job.pids[0], signal.SIGKILL)
    with pytest.raises(wb.WorkbenchError, match="SIGKILL"):
        run.wait()
    monkeypatch.delenv("TEST_FAULT")
    assert_same_curves(fit_here(scripted(corpus, tmp_path)), unbroken, tolerance=0)


def test_a_failing_rank_brings_its_traceback_after_a_backward_pass_here(corpus, tmp_path, monkeypatch):
    torch.ones(1, requires_grad=True).sum().backward()
    monkeypatch.setenv("TEST_FAULT", "raise 2")
    before = descendants()
    with pytest.raises(wb.WorkbenchError, match=r"(?s)Worker 1 failed.*objectives\.py.*ZeroDivisionError"):
        scripted(corpus, tmp_path, wb.Layout(dp=2)).fit()
    assert descendants() == before
    assert wb.Run(tmp_path).state == "failed"
    with pytest.raises(wb.WorkbenchError, match="scripted fault"):
        wb.Run(tmp_path).wait()


@pytest.mark.slow
def test_a_kill_during_a_parallel_save_resumes_from_the_last_complete_one(corpus, tmp_path, monkeypatch):
    whole, broken = (scripted(corpus, tmp_path / name, wb.Layout(pp=2), train_steps=10) for name in "ab")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    expected = fit_together({"whole": whole, "broken": broken}, until={"broken": 4})["whole"]
    monkeypatch.setenv("TEST_FAULT", "kill-in-save 5")
    with pytest.raises(wb.WorkbenchError, match="SIGKILL"):
        broken.fit()
    monkeypatch.delenv("TEST_FAULT")
    with pytest.warns(UserWarning, match="step-00000006 is incomplete; resuming from .* step 4"):
        assert_same_curves(fit_together({"broken": broken})["broken"], expected, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["interrupt", "terminate the kernel", "terminate everything", "kill the kernel"])
@pytest.mark.filterwarnings("ignore:The checkpoint")
def test_no_worker_outlives_its_kernel_and_the_run_resumes(corpus, unbroken, tmp_path, fault):
    with kernel(corpus, tmp_path, "scripted(corpus, out, loader_workers=1).fit()") as (process, family):
        if fault == "terminate everything":  # As a scheduler does; a notebook's kernel then dies at once.
            for member in family:
                member.terminate()
        process.send_signal(
            {"interrupt": signal.SIGINT, "terminate the kernel": signal.SIGTERM}.get(fault, signal.SIGKILL)
        )
        assert process.wait(60) != 0
        wait_until_gone(family)
    run = wb.Run(tmp_path)
    assert run.state == "stopped" and max(run.checkpoints) == run.step == len(run.metrics) < STEPS
    assert_same_curves(fit_here(scripted(corpus, tmp_path)), unbroken, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "waiting"), [("workbench", "await run"), ("workbench", "run.wait()"), ("papermill", "await run")]
)
def test_sigterm_to_the_first_process_alone_saves_the_step(corpus, unbroken, tmp_path, command, waiting):
    out, notebook, after = tmp_path / "run", tmp_path / "train.ipynb", tmp_path / "after"
    cells = script(corpus, out, "run = scripted(corpus, out).start()")[-1], f"{waiting}\nopen({str(after)!r}, 'w')"
    kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    nbformat.write(new_notebook(cells=list(map(new_code_cell, cells)), metadata={"kernelspec": kernelspec}), notebook)
    program = ["workbench.cli", "run"] if command == "workbench" else ["papermill"]
    arguments = [sys.executable, "-m", *program, notebook, tmp_path / "out.ipynb"]
    with subprocess.Popen(arguments, env=os.environ | {"TEST_FAULT": "stall 5"}, cwd=ROOT) as process:
        wait_for(
            lambda: process.poll() is not None or ((out / "status.json").exists() and len(wb.Run(out).metrics) == 4)
        )
        family = descendants(process.pid)
        process.terminate()
    if command == "workbench":  # A scheduler kills what is left when the first process ends.
        assert process.returncode == 143 and wb.Run(out).state == "stopped"
    wait_until_gone(family)
    assert wb.Run(out).state == "stopped" and max(wb.Run(out).checkpoints) == 5 and not after.exists()
    assert_same_curves(fit_here(scripted(corpus, out)), unbroken, tolerance=0)


@pytest.mark.slow
def test_a_detached_run_outlives_its_kernel_and_can_be_stopped(corpus, tmp_path):
    line = "scripted(corpus, out, train_steps=1000).start(detached=True).wait()"
    with kernel(corpus, tmp_path, line) as (_, family):
        pass
    run = wb.Run(tmp_path)
    step = run.step
    wait_for(lambda: run.step > step + 8)
    assert run.stop().state == "stopped" and max(run.checkpoints) == run.step
    wait_until_gone(family)


def test_a_run_that_is_still_starting_stops_at_once(corpus, tmp_path):
    before = descendants()
    assert scripted(corpus, tmp_path).start().stop().wait().state == "stopped"
    assert descendants() == before


FILL_THE_DISK = """
import pathlib, shutil, subprocess
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", out], check=True)
trainer = scripted(corpus, out + "/run", keep_checkpoints=100)
try:
    trainer.fit()
except wb.WorkbenchError as error:
    print(error)
shutil.copytree(out + "/run", out + "-copy")
"""


@pytest.mark.slow
def test_a_full_disk_leaves_the_run_resumable(corpus, unbroken, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["sh", "-c", 'unshare -rm mount -t tmpfs none "$0"', disk]).returncode:
        unavailable("needs unshare and unprivileged mount namespaces")
    message = subprocess.check_output(["unshare", "-rm", *script(corpus, disk, FILL_THE_DISK)], text=True)
    assert "disk" in message and "Traceback" not in message
    run = wb.Run(tmp_path / "disk-copy")
    assert not run.running and 0 < max(run.checkpoints) < STEPS
    assert_same_curves(fit_here(scripted(corpus, run.path)), unbroken, tolerance=0)


@pytest.mark.slow
def test_two_machines_match_one_and_share_a_failure(corpus, tmp_path):
    line = (
        f"nodes = wb.Nodes(2, int(sys.argv[1]), '{MASTER}')\n"
        "print(scripted(corpus, out, wb.Layout(dp=2), {'nodes': nodes}, train_steps=10).fit().state)"
    )
    with two_machines() as start:
        for fault, expected in (("raise 8", "scripted fault"), ("none 0", "finished")):
            nodes = [start(node, [*script(corpus, tmp_path / "two", line), node], TEST_FAULT=fault) for node in (1, 0)]
            for node in nodes:
                assert expected in node.communicate(timeout=180)[0]
    one = scripted(corpus, tmp_path / "one", wb.Layout(dp=2), train_steps=10)
    assert_same_curves(wb.Run(tmp_path / "two"), fit_together({"one": one})["one"], tolerance=1e-6)
