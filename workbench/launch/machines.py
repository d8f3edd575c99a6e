"""The hardware of a job: this machine's cores, and its place among the nodes."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress
from dataclasses import dataclass

import psutil

from workbench.errors import InvalidValue, check_int


def usable_cores() -> int:
    """Count the cores that this process may use, at most ``OMP_NUM_THREADS`` if that is set."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(cores, int(limit)) if limit.isdigit() and int(limit) > 0 else cores


@dataclass(frozen=True)
class Nodes:
    """The machines of a job. Every node runs the same program, each with its own ``rank``.

    Args:
        count: The number of nodes.
        rank: The number of this node, counted from 0.
        master_addr: The host name or address of node 0. Only training needs it.
        master_port: The port on which node 0 listens for the others.
    """

    count: int = 1
    rank: int = 0
    master_addr: str | None = None
    master_port: int = 29500

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", check_int("node_count", self.count))
        object.__setattr__(self, "rank", check_int("node_rank", self.rank, 0))
        object.__setattr__(self, "master_port", check_int("master_port", self.master_port))
        if self.master_port > 65535:
            raise InvalidValue(f"master_port={self.master_port} is not a port; give a number up to 65535.")
        if self.rank >= self.count:
            raise InvalidValue(f"node_rank={self.rank} is not below node_count={self.count}; ranks count from 0.")

    @classmethod
    def detect(
        cls,
        count: int | None = None,
        rank: int | None = None,
        master_addr: str | None = None,
        master_port: int | None = None,
    ) -> Nodes:
        """Find the nodes from the SLURM step (``srun``) that started this process. Outside one, assume one machine.

        ``count``, ``rank``, ``master_addr`` and ``master_port`` are as in the constructor, and override SLURM's values.
        An allocation without a step counts as one machine, and so does a terminal (``srun --pty``), because no other
        node runs what you start by hand. A step on several nodes must have one task on each.
        """
        if count is None:
            count = 1 if _is_interactive() else int(os.environ.get("SLURM_STEP_NUM_NODES", 1))
        if check_int("node_count", count) == 1:
            return cls(rank=rank or 0)
        if rank is None and "SLURM_NODEID" not in os.environ:
            raise InvalidValue(f"node_count={count} needs this node's rank; pass node_rank, or start it with srun.")
        tasks, hosts = (int(os.environ.get(f"SLURM_STEP_NUM_{name}", 0)) for name in ("TASKS", "NODES"))
        if rank is None and tasks > hosts:
            raise InvalidValue(
                f"This SLURM step has {tasks} tasks on {hosts} nodes, and each task would start a rank for every GPU; "
                "use --ntasks-per-node=1. If the tasks are separate jobs, pass node_count=1."
            )
        # The first host of the list: "gpu[07-09,12],big3" gives "gpu07".
        first_host = re.sub(r"\[(\w+)[^]]*]", r"\1", os.environ.get("SLURM_STEP_NODELIST", "")).partition(",")[0]
        return cls(
            count,
            int(os.environ["SLURM_NODEID"]) if rank is None else rank,
            master_addr or os.environ.get("MASTER_ADDR") or first_host or None,
            master_port or int(os.environ.get("MASTER_PORT", cls.master_port)),
        )


def _is_interactive() -> bool:
    """Whether this task is the terminal of ``srun --pty``. A step started from there inherits its variables."""
    if "SLURM_PTY_PORT" not in os.environ:
        return False
    with suppress(KeyError, psutil.Error):
        return psutil.Process(int(os.environ["SLURM_TASK_PID"])).terminal() is not None
    return True
