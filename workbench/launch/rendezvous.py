"""How the ranks of several machines find each other: through a key-value store that rank 0 serves.

torch does not authenticate connections to it, so it listens only at the address that the other nodes use.
"""

import os
import socket
from contextlib import suppress
from datetime import timedelta
from ipaddress import ip_address
from typing import Any

import psutil

from workbench.errors import InvalidValue, WorkbenchError
from workbench.launch.machines import Nodes

NODE_WAIT_SECONDS = 900
_ELSEWHERE = "192.0.2.1"  # An address that is reserved for documentation, so the default route leads to it.


def _source_address(host: str) -> str:
    """This machine's address on the route to ``host``."""
    family, _, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)  # This only looks up the route; nothing is sent.
        return str(probe.getsockname()[0])


def _outward_address() -> str | None:
    """The address of the interface that ``GLOO_SOCKET_IFNAME`` names, or else of the default route."""
    chosen = psutil.net_if_addrs().get(os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0], [])
    with suppress(OSError):
        return next((each.address for each in chosen if each.family == socket.AF_INET), None) or _source_address(
            _ELSEWHERE
        )
    return None


def find_route(nodes: Nodes) -> tuple[str, str | None]:
    """The address of node 0, and the interface that leads to the other nodes. Gloo's default is often loopback."""
    if not (master := nodes.master_addr):
        raise InvalidValue(f"node_count={nodes.count} needs the address of node 0; pass master_addr.")
    try:
        own = _source_address(master)
    except OSError as error:
        raise InvalidValue(
            f"master_addr={master!r} cannot be reached ({error.strerror}); give the address of node 0."
        ) from None
    if ip_address(own).is_loopback and master not in ("localhost", "::1") and not master.startswith("127."):
        # This is node 0's machine, where its own name means loopback, as on Debian. The others use another address.
        master = own = _outward_address() or own
    interfaces = (name for name, found in psutil.net_if_addrs().items() if own in (each.address for each in found))
    return own if nodes.rank == 0 else master, next(interfaces, None)


def _listen(address: str, port: int) -> int:
    try:
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN).detach()
    except OSError as error:
        raise InvalidValue(
            f"Node 0 cannot listen on port {port} of {address} ({os.strerror(error.errno or 0)}); give another "
            "master_port."
        ) from None


def meet(nodes: Nodes, rank: int, world_size: int) -> Any:
    """Wait for every node, and return the store. ``nodes.master_addr`` is the address that ``find_route`` gave."""
    import torch.distributed as dist

    address, port = str(nodes.master_addr), nodes.master_port
    mine = f"{world_size} ranks on {nodes.count} nodes"
    try:
        store = dist.TCPStore(
            address,
            port,
            is_master=rank == 0,
            timeout=timedelta(seconds=NODE_WAIT_SECONDS),
            wait_for_workers=False,
            master_listen_fd=_listen(address, port) if rank == 0 else None,
        )
        store.set(f"node-{nodes.rank}", mine)
        for node in range(nodes.count):
            if (theirs := store.get(f"node-{node}").decode()) != mine:
                raise InvalidValue(
                    f"Node {nodes.rank} expects {mine}, and node {node} {theirs}; run the same command on each."
                )
    except dist.DistError as error:
        raise WorkbenchError(
            f"The {nodes.count} nodes did not meet at port {port} of {address} ({str(error).splitlines()[0]}); check "
            "that every node runs, and that it can reach this address."
        ) from None
    return store
