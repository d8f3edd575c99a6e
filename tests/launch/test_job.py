"""Real worker processes: results, failures, and nothing left behind."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

import workbench as wb
from tests.train.support import descendants, wait_for, wait_until_gone
from workbench import launch
from workbench.errors import InvalidValue, WorkerFailed
from workbench.launch.worker import is_alive


def test_results_and_messages_come_back_without_torch():
    def work(worker, base):
        worker.send({"from": worker.rank})
        return base + worker.rank, worker.world_size, "torch" in sys.modules

    messages = []
    assert launch.run(work, 10, ranks=2, on_message=messages.append) == [(10, 2, False), (11, 2, False)]
    assert sorted(message["from"] for message in messages) == [0, 1]


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (lambda: 1 / 0, WorkerFailed, r"(?s)Worker 1 failed.*in <lambda>.*ZeroDivisionError"),
        (lambda: wb.Nodes(0), InvalidValue, "node_count=0"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), WorkerFailed, "Worker 1 was killed by SIGKILL"),
        (lambda: os._exit(0), WorkerFailed, "Worker 1 exited with status 0"),
    ],
)
def test_one_failure_ends_the_job_with_its_cause(fault, error, message):
    job = launch.start(lambda worker: fault() if worker.rank else time.sleep(3600), ranks=2)
    with pytest.raises(error, match=message):
        job.wait()
    assert not any(map(psutil.pid_exists, job.pids))


def test_a_local_group_listens_on_loopback_only():
    def work(worker):
        import torch
        import torch.distributed as dist

        dist.all_reduce(total := torch.tensor(worker.rank + 1))
        return int(total), {c.laddr.ip for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}

    assert launch.run(work, ranks=2, distributed=True) == [(3, {"127.0.0.1"})] * 2


PARENT = """
import pathlib, subprocess, sys, time
from workbench import launch

def work(worker, folder):
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    pathlib.Path(folder, f"ready-{worker.rank}").touch()
    time.sleep(600)

launch.run(work, sys.argv[1], ranks=2)
"""


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_workers_and_their_children_end_with_the_parent(tmp_path, how):
    command = [sys.executable, "-c", f"import signal; signal.signal(2, signal.default_int_handler)\n{PARENT}", tmp_path]
    parent = subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path)}, stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
        family = descendants(parent.pid)
        parent.send_signal(how)
        parent.wait(30)
    finally:
        parent.kill()
    assert len(family) == 4
    wait_until_gone(family)
    assert not list(tmp_path.glob("workbench-job-*"))


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, wb.Nodes()),
        ({"SLURM_NNODES": "4", "SLURM_NODEID": "0"}, wb.Nodes()),
        (
            {"SLURM_STEP_NUM_NODES": "4", "SLURM_NODEID": "2", "SLURM_STEP_NODELIST": "gpu[07-09],big3"},
            wb.Nodes(4, 2, "gpu07"),
        ),
        (
            {"SLURM_STEP_NUM_NODES": "2", "SLURM_NODEID": "1", "MASTER_ADDR": "head", "MASTER_PORT": "1234"},
            wb.Nodes(2, 1, "head", 1234),
        ),
        ({"SLURM_STEP_NUM_NODES": "2", "SLURM_NODEID": "0", "SLURM_PTY_PORT": "40123"}, wb.Nodes()),
        ({"SLURM_STEP_NUM_NODES": "1", "SLURM_STEP_NUM_TASKS": "4", "SLURM_NODEID": "0"}, wb.Nodes()),
    ],
)
def test_nodes_come_from_a_slurm_step(monkeypatch, environment, expected):
    monkeypatch.setattr(os, "environ", environment)
    assert wb.Nodes.detect() == expected


def test_several_tasks_on_each_of_several_nodes_are_refused(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_STEP_NUM_NODES": "2", "SLURM_STEP_NUM_TASKS": "4", "SLURM_NODEID": "1"})
    with pytest.raises(InvalidValue, match=r"4 tasks on 2 nodes.*--ntasks-per-node=1"):
        wb.Nodes.detect()
    assert wb.Nodes.detect(count=1) == wb.Nodes()


def test_incomplete_nodes_are_refused(monkeypatch):
    monkeypatch.delenv("SLURM_NODEID", raising=False)
    with pytest.raises(InvalidValue, match="pass node_rank"):
        wb.Nodes.detect(2)
    with pytest.raises(InvalidValue, match="pass master_addr"):
        launch.start(print, distributed=True, nodes=wb.Nodes(2))


def test_a_process_whose_main_thread_has_ended_is_alive_until_its_last_thread_has():
    """A killed worker passes through this state, and still holds its locks in it."""
    program = (
        "import ctypes, sys, threading; threading.Thread(target=sys.stdin.read).start(); "
        "ctypes.CDLL(None).pthread_exit(0)"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as child:
        process = psutil.Process(child.pid)
        wait_for(lambda: process.status() == psutil.STATUS_ZOMBIE)
        assert is_alive(process)
        child.kill()
        wait_until_gone([process])
        assert process.num_threads() == 1
