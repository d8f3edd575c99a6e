"""Run one function on N ranks, and bring progress, results and tracebacks back."""

from workbench.launch.devices import resolve_device, usable_cores
from workbench.launch.job import Job, run, start
from workbench.launch.nodes import Nodes
from workbench.launch.progress import progress
from workbench.launch.shards import run_shards, shard_name
from workbench.launch.worker import Worker

__all__ = [
    "Job",
    "Nodes",
    "Worker",
    "progress",
    "resolve_device",
    "run",
    "run_shards",
    "shard_name",
    "start",
    "usable_cores",
]
