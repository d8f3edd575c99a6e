"""A real SLURM of two nodes, in network, mount and process namespaces of its own."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.conftest import unavailable
from tests.support import wait_for

# The nodes claim the cores and GPUs that the shipped sbatch file asks for. Plain files stand for the GPUs.
CONFIG = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool-%n
SlurmctldPidFile={home}/controller.pid
SlurmdPidFile={home}/%n.pid
SlurmctldLogFile={home}/controller.log
SlurmdLogFile={home}/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
GresTypes=gpu
NodeName=node1 NodeHostname=node1 Port=6821 CPUs=32 Gres=gpu:8
NodeName=node2 NodeHostname=node2 Port=6822 CPUs=32 Gres=gpu:8
PartitionName=all Nodes=node[1-2] Default=YES
"""
START = """
set -e
cd "$0"
ip link add end0 type veth peer name end1
ip address add 10.77.0.1/24 dev end0
for link in lo end0 end1; do ip link set $link up; done
mount --bind hosts /etc/hosts
mungekey --create --keyfile munge.key
munged --force --key-file "$0/munge.key" --socket "$0/munge.socket" --pid-file "$0/munge.pid" \
    --log-file "$0/munge.log" --seed-file "$0/munge.seed"
slurmctld
slurmd -N node1
slurmd -N node2
echo started
exec cat
"""


class Cluster:
    def __init__(self, pid, environment):
        self._inside, self._environment = ["nsenter", "-n", "-m", "-p", "-t", str(pid)], environment

    def __call__(self, *command, cwd="/", **variables):
        """Run a command on the cluster, and return its output."""
        command = [*self._inside, "env", "-C", *map(str, (cwd, *command))]
        options = {"env": self._environment | variables, "stdin": subprocess.DEVNULL, "timeout": 120}
        return subprocess.check_output(command, text=True, **options).strip()

    def job(self, number):
        return dict(pair.partition("=")[::2] for pair in self("scontrol", "-o", "show", "job", number).split())

    def wait(self, number):
        """The job's record when it has ended for good."""
        wait_for(lambda: self.job(number)["JobState"] in ("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT"), 400)
        return self.job(number)


@contextmanager
def cluster():
    """Every process of the cluster ends with the first of its process namespace."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
    if os.geteuid() or not all(shutil.which(name, path=path) for name in ("slurmctld", "slurmd", "sbatch", "munged")):
        unavailable("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    with tempfile.TemporaryDirectory(prefix="slurm-") as name:
        home = Path(name)
        for gpu in range(8):
            (home / f"gpu{gpu}").touch()
        (home / "slurm.conf").write_text(CONFIG.format(home=home))
        (home / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (home / "gres.conf").write_text(f"Name=gpu File={home}/gpu[0-7]\n")
        (home / "hosts").write_text(f"127.0.0.1 localhost {os.uname().nodename}\n10.77.0.1 node1 node2\n")
        environment = os.environ | {"PATH": path, "SLURM_CONF": str(home / "slurm.conf")}
        command = ["unshare", "-nmpf", "--mount-proc", "--kill-child", "sh", "-c", START, home]
        with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
            assert first.stdout.readline() == b"started\n"
            run = Cluster(Path(f"/proc/{first.pid}/task/{first.pid}/children").read_text().strip(), environment)
            wait_for(lambda: run("sinfo", "-h", "-o", "%D %t") == "2 idle", 60)
            yield run
