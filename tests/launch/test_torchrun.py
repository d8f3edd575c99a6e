"""Jobs across machines, which meet through torchrun."""

import signal
import sys
from pathlib import Path

import pytest

from tests.launch.network import MASTER, two_machines
from tests.train.support import descendants, wait_for, wait_until_gone

pytestmark = pytest.mark.slow

NODE = f"""
import pathlib, signal, sys, time
from workbench import launch

def work(worker, folder):
    pathlib.Path(folder, f"ready-{{worker.rank}}").touch()
    time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)
launch.run(work, sys.argv[2], distributed=True, nodes=launch.Nodes(2, int(sys.argv[1]), "{MASTER}"))
"""


def test_neither_a_kill_nor_an_interrupt_leaves_a_process(tmp_path):
    with two_machines() as start:
        nodes = [start(node, [sys.executable, "-c", NODE, node, tmp_path], TMPDIR=str(tmp_path)) for node in (0, 1)]
        wait_for(lambda: len(list(tmp_path.glob("ready-*"))) == 2)
        for node, how in zip(nodes, (signal.SIGKILL, signal.SIGINT), strict=True):
            family = descendants(node.pid)
            assert len(family) == 2
            node.send_signal(how)
            wait_until_gone(family)
        nodes[1].wait(30)
    assert not list(tmp_path.glob("workbench-job-*"))


def test_a_node_that_waits_for_the_others_ends_with_its_parent(tmp_path):
    with two_machines() as start:
        node = start(0, [sys.executable, "-c", NODE, 0, tmp_path])
        (torchrun,) = wait_for(lambda: descendants(node.pid))
        wait_for(
            lambda: any(f":{29500:X} " in table.read_text() for table in Path(f"/proc/{torchrun.pid}/net").glob("tcp*"))
        )
        node.kill()
        wait_until_gone([torchrun])
