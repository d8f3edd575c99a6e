"""This machine's place in a job of several."""

from __future__ import annotations

import os
from dataclasses import dataclass

from workbench.errors import InvalidValue, check_int


@dataclass(frozen=True)
class Nodes:
    """Every node runs the same program, with its own ``rank``. Training also needs node 0's address."""

    count: int = 1
    rank: int = 0
    master_addr: str | None = None
    master_port: int = 29500

    def __post_init__(self) -> None:
        object.__setattr__(self, "count", check_int("node_count", self.count))
        object.__setattr__(self, "rank", check_int("node_rank", self.rank, 0))
        object.__setattr__(self, "master_port", check_int("master_port", self.master_port))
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
        """Take what is ``None`` from the SLURM step that started this process, and else assume one machine.

        An allocation alone does not count: a kernel started by hand inside one has no partners.
        """
        environment = os.environ
        if count is None:
            count = int(environment.get("SLURM_STEP_NUM_NODES", 1))
        if count == 1:
            return cls(rank=rank or 0)
        if rank is None and "SLURM_NODEID" not in environment:
            raise InvalidValue(f"node_count={count} needs this node's rank; pass node_rank, or start it with srun.")
        return cls(
            count,
            int(environment["SLURM_NODEID"]) if rank is None else rank,
            master_addr or environment.get("MASTER_ADDR") or _first_host(environment.get("SLURM_STEP_NODELIST", "")),
            master_port or int(environment.get("MASTER_PORT", cls.master_port)),
        )


def _first_host(node_list: str) -> str | None:
    """``gpu[07-09,12],big3`` gives ``gpu07``."""
    host = ""
    while node_list and node_list[0] != ",":
        if node_list[0] == "[":
            ranges, _, node_list = node_list[1:].partition("]")
            host += ranges.split(",")[0].split("-")[0]
        else:
            host, node_list = host + node_list[0], node_list[1:]
    return host or None
