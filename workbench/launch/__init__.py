"""Run one function on N ranks, and bring progress, results and tracebacks back."""

# ruff: noqa: F401 - these imports are the package's interface

from workbench.launch.devices import check_device, independent_workers, resolve_device
from workbench.launch.job import Job, run, start
from workbench.launch.machines import Nodes, usable_cores
from workbench.launch.shards import progress, run_shards, shard_name
from workbench.launch.termination import exiting_on_sigterm
from workbench.launch.worker import Worker
