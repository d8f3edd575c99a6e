"""Megatron-LM's Retro work directories, read in place. Nothing here writes into one."""

from workbench.retro.megatron.backend import MegatronBackend
from workbench.retro.megatron.settings import is_work_directory

__all__ = ["MegatronBackend", "is_work_directory"]
