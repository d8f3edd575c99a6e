"""Two machines on one: a pair of network namespaces, joined by a virtual cable and to nothing else."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

from tests.conftest import unavailable

MASTER = "10.77.0.1"


@contextmanager
def two_machines():
    """Yields ``start(node, command)``. Whatever is still running at the end is killed."""
    if subprocess.run(
        "unshare -rn ip link add end0 type veth peer name end1 && command -v nsenter", shell=True
    ).returncode:
        unavailable("needs unshare, nsenter, ip, and unprivileged network namespaces")
    with ExitStack() as cleanup:

        def spawn(command, **options):
            process = cleanup.enter_context(subprocess.Popen(list(map(str, command)), text=True, **options))
            cleanup.callback(process.kill)
            return process

        def hold(prefix):
            process = spawn([*prefix, "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            process.stdout.readline()
            return process.pid

        def inside(pid):
            return ["nsenter", "--preserve-credentials", "-U", "-n", "-t", str(pid)]

        first = hold(["unshare", "-rn"])
        machines = [first, hold([*inside(first), "unshare", "-n"])]
        cable = f"ip link add end0 type veth peer name end1 netns {machines[1]}"
        subprocess.run([*inside(first), *cable.split()], check=True)
        for node, pid in enumerate(machines):
            script = f"ip addr add 10.77.0.{node + 1}/24 dev end{node} && ip link set end{node} up && ip link set lo up"
            subprocess.run([*inside(pid), "sh", "-c", script], check=True)

        def start(node, command, **environment):
            options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": os.environ | environment}
            return spawn([*inside(machines[node]), *command], **options)

        yield start
