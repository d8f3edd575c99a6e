"""This machine's place in a job of several."""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass

import psutil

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
        """Take what is ``None`` from the SLURM step that started this process, and else assume one machine.

        An allocation alone does not count: a kernel started by hand inside one has no partners.
        """
        environment = os.environ
        if count is None:
            count = int(environment.get("SLURM_STEP_NUM_NODES", 1))
        if check_int("node_count", count) == 1:
            return cls(rank=rank or 0)
        if rank is None and "SLURM_NODEID" not in environment:
            raise InvalidValue(f"node_count={count} needs this node's rank; pass node_rank, or start it with srun.")
        return cls(
            count,
            int(environment["SLURM_NODEID"]) if rank is None else rank,
            master_addr or environment.get("MASTER_ADDR") or _first_host(environment.get("SLURM_STEP_NODELIST", "")),
            master_port or int(environment.get("MASTER_PORT", cls.master_port)),
        )


def network_interface(nodes: Nodes) -> str | None:
    """The interface that leads to node 0. Left alone, gloo goes by the host name, which often means loopback."""
    try:
        family, _, _, _, master = socket.getaddrinfo(nodes.master_addr, nodes.master_port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(master)  # This only looks up the route; nothing is sent.
            own = probe.getsockname()[0]
    except OSError as error:
        raise InvalidValue(
            f"master_addr={nodes.master_addr!r} cannot be reached ({error.strerror}); give the address of node 0."
        ) from None
    if own.startswith("127.") and nodes.master_addr not in ("localhost", "127.0.0.1"):
        return None  # Node 0's own name stands for loopback there, which says nothing about how others reach it.
    return next((name for name, found in psutil.net_if_addrs().items() if own in (a.address for a in found)), None)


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
