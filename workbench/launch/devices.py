"""The devices that a model can run on. All go through ``torch.accelerator``; what is particular to one is here.

torch is imported only inside the functions, because many callers only check a name.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil

from workbench.errors import InvalidValue, check_choice

# ROCm calls itself "cuda". "lazy" is torch's stand-in for a compiling device, and runs on the CPU.
_NAMES = ("auto", "cpu", "cuda", "mps", "xpu", "tpu", "lazy")
_lazy_started = False


def working_accelerator() -> str | None:
    """The accelerator that works here. Counting devices would also find a GPU whose driver is too old for torch."""
    import torch

    found = torch.accelerator.current_accelerator(check_available=True)
    return None if found is None else found.type


def check_device(device: object) -> str:
    """Check the name of a kind of device, which need not be present. It may be given as a ``torch.device``."""
    name = str(device)
    if name not in _NAMES and name.partition(":")[0] in _NAMES:
        raise InvalidValue(
            f"device={name!r} names one device; pass {name.partition(':')[0]!r}, and choose among GPUs with "
            "CUDA_VISIBLE_DEVICES."
        )
    return name if name in _NAMES or name == working_accelerator() else check_choice("device", device, _NAMES)


def device_count(device: str) -> int:
    """How many devices of this kind work here. The CPU and its stand-in count as one."""
    if device in ("cpu", "lazy"):
        return 1
    import torch

    return torch.accelerator.device_count() if device == working_accelerator() else 0


def resolve_device(device: str, ranks: int = 1) -> str:
    """Turn a ``device`` argument into a kind of device. On an accelerator, each of ``ranks`` processes needs one."""
    if (kind := check_device(device)) == "auto":
        kind = working_accelerator() or "cpu"
        if kind == "mps" and ranks > 1:  # A Mac has one GPU, and no collectives for it.
            return "cpu"
    if kind != "cpu" and (found := device_count(kind)) < ranks:
        import torch

        raise InvalidValue(
            f"device={str(device)!r} needs {ranks} {kind.upper()} device(s) on this machine, and torch "
            f"{torch.__version__} can use {found}; use fewer workers, pass device='cpu', or run `workbench doctor`."
        )
    start_device(kind)
    return kind


def independent_workers(device: str) -> int:
    """How many workers without a process group can have a device each. On a TPU, one process takes every chip."""
    return 1 if device == "tpu" else device_count(device)


def prepare_group(device: str, nodes: int, ranks: int) -> dict[str, str]:
    """The environment variables that all ``ranks`` of a node need to form a process group on these devices."""
    if device != "tpu":
        return {}
    import torch

    before = dict(os.environ)
    torch.get_device_module(device).distributed.set_tpu_launch_env(nnodes=nodes, nproc_per_node=ranks)
    return {name: os.environ.pop(name) for name in os.environ.keys() - before.keys()}


def device_of_rank(device: str, local_rank: int) -> str:
    """The name of a rank's own device. A TPU process is bound to its chip when it starts."""
    return device if device in ("cpu", "lazy", "mps", "tpu") else f"{device}:{local_rank}"


def start_device(device: str) -> None:
    """Make ``device``, such as "cuda:1", the one that this process uses when no index is given."""
    global _lazy_started
    if ":" in device:
        import torch

        torch.accelerator.set_device_index(device)
    elif device == "lazy" and not _lazy_started:
        from torch._lazy import ts_backend

        ts_backend.init()
        _lazy_started = True


def collectives(device: str) -> str:
    """The name of the torch.distributed back end for this kind of device."""
    import torch.distributed as dist

    return dist.get_default_backend_for_device(device)


def compiles(device: str) -> bool:
    """Whether this kind of device compiles a program for each new shape, so that a step's shapes must be fixed."""
    return device in ("tpu", "lazy")


def end_step(device: str) -> None:
    """Have a device that only records its work run it now."""
    if device == "lazy":
        from torch._lazy import mark_step

        mark_step()


def _function(device: str, name: str) -> Callable[..., Any] | None:
    """A function of the device's own module, such as ``torch.cuda``, that ``torch.accelerator`` does not offer."""
    import torch

    return getattr(getattr(torch, device, None), name, None)


def has_bf16(device: str) -> bool:
    """Whether this kind of device multiplies bfloat16 in hardware. Older GPUs only emulate it, which is slow."""
    supported = _function(device, "is_bf16_supported")
    return device == "tpu" or bool(supported and supported(including_emulation=False))


def device_name(device: str) -> str:
    """The product name of the current device of this kind."""
    name = _function(device, "get_device_name")
    return str(name()) if name else device


def free_memory(device: str) -> int:
    """The bytes that are free on ``device``. One that does not say is taken to share the host's memory."""
    import torch

    if torch.device(device).type == working_accelerator():
        with suppress(RuntimeError):
            return int(torch.accelerator.get_memory_info(torch.device(device).index)[0])
    return int(psutil.virtual_memory().available)


def seed_device(device: str, seed: int) -> None:
    """Seed the generator of the current device of this kind."""
    import torch

    (_function(device, "manual_seed") or torch.default_generator.manual_seed)(seed)
