"""Jobs across machines, which meet at a port of node 0."""

import ipaddress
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
            assert len(family) == 1
            node.send_signal(how)
            wait_until_gone(family)
        nodes[1].wait(30)
    assert not list(tmp_path.glob("workbench-job-*"))


def listening(pid):
    """The addresses at which the process's machine listens on the default port."""
    rows = [line.split() for table in Path(f"/proc/{pid}/net").glob("tcp*") for line in table.read_text().splitlines()]
    places = [row[1].partition(":")[0] for row in rows if row[1].endswith(f":{29500:X}") and row[3] == "0A"]
    return [str(ipaddress.ip_address(bytes.fromhex(place)[::-1])) for place in places]


def test_node_0_listens_toward_the_others_only_and_refuses_another_job(tmp_path):
    with two_machines() as start:
        node = start(0, [sys.executable, "-c", NODE, 0, tmp_path])
        (worker,) = wait_for(lambda: descendants(node.pid))
        assert wait_for(lambda: listening(worker.pid)) == [MASTER]
        second = start(0, [sys.executable, "-c", NODE, 0, tmp_path])
        assert f"cannot listen on port 29500 of {MASTER}" in second.communicate(timeout=60)[0]
        other = start(1, [sys.executable, "-c", NODE.replace("Nodes(2", "Nodes(3"), 1, tmp_path])
        assert "expects 2 ranks on 2 nodes, and node 1 3 ranks on 3 nodes" in node.communicate(timeout=60)[0]
        assert other.wait(60) != 0


def test_a_node_that_waits_for_the_others_ends_with_its_parent(tmp_path):
    with two_machines() as start:
        node = start(0, [sys.executable, "-c", NODE, 0, tmp_path])
        (worker,) = wait_for(lambda: descendants(node.pid))
        wait_for(lambda: listening(worker.pid))
        node.kill()
        wait_until_gone([worker])


def test_a_name_that_means_loopback_on_node_0_gives_its_outer_address(tmp_path):
    (tmp_path / "hosts").write_text("127.0.1.1 head\n")
    route = "import workbench as w, workbench.launch.rendezvous as r; print(*r.find_route(w.Nodes(2, 0, 'head')))"
    script = 'mount --bind "$0" /etc/hosts && ip route add default via 10.77.0.2 && exec "$1" -c "$2"'
    with two_machines() as start:
        node = start(0, ["unshare", "-m", "sh", "-c", script, tmp_path / "hosts", sys.executable, route])
        assert node.communicate(timeout=60)[0] == f"{MASTER} end0\n"
