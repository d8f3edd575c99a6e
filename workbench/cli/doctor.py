"""``workbench doctor``: what is installed, what is broken, and how to mend it."""

from __future__ import annotations

import argparse
import importlib
import importlib.metadata
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import workbench

_PACKAGES = {
    **{name: name for name in ("numpy", "pandas", "pyarrow", "torch", "tokenizers", "transformers", "gigatoken")},
    **{"faiss": "faiss-cpu", "sklearn": "scikit-learn"},
    **{name: name for name in ("bm25s", "h5py", "matplotlib", "jupyterlab", "papermill", "ipywidgets", "anywidget")},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _python(code: str) -> str:
    """In a process of its own, because a broken native library can crash the one that loads it."""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300, check=False)
    if done.returncode:
        raise RuntimeError((done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1])
    return done.stdout.strip()


def _package(module: str, distribution: str) -> str:
    _python(f"import {module}")
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "installed"


def _devices() -> str:
    from workbench.launch import usable_cores

    code = "import torch; print(', '.join(map(torch.cuda.get_device_name, range(torch.cuda.device_count()))))"
    gpus = _python(code)
    if not gpus and shutil.which("nvidia-smi"):
        gpus = "no CUDA GPU for torch, although nvidia-smi is here; check the driver and that torch is a CUDA build"
    return f"{usable_cores()} cores; {gpus or 'no CUDA GPU'}"


def _add_ranks(worker: Any) -> float:
    import torch
    import torch.distributed as dist

    total = torch.tensor([worker.rank + 1.0], device=worker.device)
    dist.all_reduce(total)
    return float(total)


def _two_ranks() -> str:
    from workbench import launch

    device = "cuda" if int(_python("import torch; print(torch.cuda.device_count())")) >= 2 else "cpu"
    if (totals := launch.run(_add_ranks, ranks=2, distributed=True, device=device)) != [3.0, 3.0]:
        raise RuntimeError(f"1 + 2 gave {totals}")
    return f"works over {'NCCL' if device == 'cuda' else 'gloo'}"


def _kernel() -> str:
    from jupyter_client.kernelspec import KernelSpecManager

    command = KernelSpecManager().get_kernel_spec("python3").argv[0]
    if Path(command).is_absolute() and Path(command).parent != Path(sys.executable).parent:
        raise RuntimeError(f"the kernel 'python3' starts {command}, not {sys.executable}")
    return "uses this Python"


def main(args: argparse.Namespace) -> int:
    print(f"retro-workbench {workbench.__version__}, Python {platform.python_version()}, {platform.platform()}")
    checks: list[tuple[str, Callable[[], str], str]] = [
        (name, partial(_package, module, name), f"run: pip install --force-reinstall {name}")
        for module, name in _PACKAGES.items()
    ]
    checks += [
        ("devices", _devices, "mend torch first"),
        ("two-rank job", _two_ranks, "it needs torch.distributed, a loopback interface and a writable TMPDIR"),
        ("notebook kernel", _kernel, "run: python -m ipykernel install --sys-prefix"),
    ]
    failures = 0
    for name, check, remedy in checks:
        try:
            print(f"ok      {name}: {check()}", flush=True)
        except Exception as error:
            failures += 1
            print(f"BROKEN  {name}: {str(error).strip().splitlines()[-1]}; {remedy}", flush=True)
    print(f"{failures} problem(s) found." if failures else "No problem found.")
    return int(failures > 0)
