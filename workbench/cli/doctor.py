"""``workbench doctor``: what is installed, what is broken, and how to repair it."""

import argparse
import importlib.metadata
import platform
import shlex
import shutil
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import workbench

# Each package comes after those that it imports, so the first broken one is the one to repair.
_PACKAGES: tuple[str, ...] = (
    *("numpy", "xxhash", "filelock", "psutil", "regex", "cloudpickle", "pyyaml", "scipy", "pyarrow", "pandas"),
    *("torch", "safetensors", "tokenizers", "huggingface-hub", "transformers", "gigatoken", "tensorboard"),
    *("threadpoolctl", "faiss-cpu", "scikit-learn", "sentence-transformers", "pydivsufsort", "h5py", "matplotlib"),
    *("markupsafe", "ipykernel", "jupyterlab", "papermill", "ipywidgets", "anywidget"),
)
if sys.version_info < (3, 14):  # Later versions have zstd in the standard library.
    _PACKAGES += ("backports.zstd",)
_MODULES = {"pyyaml": "yaml", "faiss-cpu": "faiss", "scikit-learn": "sklearn"}
_EXTENSIONS = {"jupyterlab-widgets": "@jupyter-widgets/jupyterlab-manager", "anywidget": "anywidget"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _python(code: str) -> str:
    """Run code in a new process and return what it prints. A broken native library can crash a process."""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300, check=False)
    if done.returncode:
        crash = f"it crashes Python ({signal.strsignal(-done.returncode)})" if done.returncode < 0 else ""
        raise RuntimeError(crash or done.stderr.strip() or f"exit status {done.returncode}")
    return done.stdout.strip()


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


@cache
def _import_error(*packages: str) -> Exception | None:
    try:
        _python(f"import {', '.join(_MODULES.get(package, package.replace('-', '_')) for package in packages)}")
    except (RuntimeError, subprocess.TimeoutExpired) as error:
        return error
    return None


def _package(package: str) -> str:
    # Importing all packages in one process is quicker. They are tried singly only if that fails.
    if _import_error(*_PACKAGES) and (error := _import_error(package)):
        raise error
    return _version(package) or "installed"


def _reinstall(package: str) -> str:
    """The pip command that reinstalls this version. Without ``--no-deps``, pip would also replace NumPy and torch."""
    version = _version(package)
    arguments = f"--force-reinstall --no-deps {package}=={version}" if version else package
    return f"run: {shlex.quote(sys.executable)} -m pip install {arguments}"


def _extension(name: str) -> str:
    from jupyter_core.paths import jupyter_path

    if not any(Path(folder, name, "package.json").is_file() for folder in jupyter_path("labextensions")):
        raise RuntimeError(f"JupyterLab lacks the extension {name}, so widgets cannot be drawn")
    return "installed"


def describe_devices() -> str:
    """Name each device after computing on it. A GPU that is present but that torch cannot use is an error."""
    import torch

    from workbench.launch import devices

    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        kind = devices.working_accelerator()
    if kind is None:
        built = torch.accelerator.current_accelerator()
        if built and (count := torch.accelerator.device_count()):
            reason = " ".join(str(said[0].message).split()) if said else "its driver may be too old"
            raise RuntimeError(
                f"torch {torch.__version__} finds {count} {built.type} device(s) but cannot use any: {reason}"
            )
        tool = next(filter(shutil.which, ("nvidia-smi", "rocm-smi")), None)
        return "no accelerator" + (f" for torch {torch.__version__}, although {tool} is here" if tool else "")
    names = []
    for index in range(devices.independent_workers(kind)):
        devices.start_device(device := devices.device_of_rank(kind, index))
        ones = torch.ones(8, 8, device=device)
        if (total := float((ones @ ones).sum())) != 8**3:
            raise RuntimeError(f"{device} computed {total} instead of {8**3}")
        names.append(devices.device_name(kind))
    return f"{kind} {'with' if devices.has_bf16(kind) else 'without'} bf16: {', '.join(names)}"


def _devices() -> str:
    from workbench.launch import usable_cores

    return f"{usable_cores()} usable core(s); " + _python(f"from {__name__} import describe_devices as d; print(d())")


def _add_ranks(worker: Any) -> float:
    import torch
    import torch.distributed as dist

    total = torch.tensor([worker.rank + 1.0], device=worker.device)
    dist.all_reduce(total)
    return float(total)


def _two_ranks() -> str:
    from workbench import launch

    code = "import torch; a = torch.accelerator; print(a.device_count() > 1 and a.current_accelerator(True) or 'cpu')"
    device = _python(code)
    if (totals := launch.run(_add_ranks, ranks=2, distributed=True, device=device)) != [3.0, 3.0]:
        raise RuntimeError(f"1 + 2 gave {totals}")
    return f"works on {device}"


def _kernel() -> str:
    from jupyter_client.kernelspec import KernelSpecManager

    command = KernelSpecManager().get_kernel_spec("python3").argv[0]
    if Path(command).is_absolute() and Path(command).parent != Path(sys.executable).parent:
        raise RuntimeError(f"the kernel 'python3' starts {command}, not {sys.executable}")
    return "uses this Python"


def main(args: argparse.Namespace) -> int:
    print(f"retro-workbench {workbench.__version__}, Python {platform.python_version()}, {platform.platform()}")
    checks: list[tuple[str, Callable[[], str], str]] = [
        (name, partial(_package, name), _reinstall(name)) for name in _PACKAGES
    ]
    checks += [
        *(
            (f"{name} in JupyterLab", partial(_extension, folder), _reinstall(name))
            for name, folder in _EXTENSIONS.items()
        ),
        ("devices", _devices, "repair torch first, or else update the driver or install a torch that suits it"),
        ("two-rank job", _two_ranks, "it needs torch.distributed, a loopback interface and a writable TMPDIR"),
        ("notebook kernel", _kernel, "run: python -m ipykernel install --sys-prefix"),
    ]
    failures = 0
    for name, check, remedy in checks:
        try:
            print(f"ok      {name}: {check()}", flush=True)
        except Exception as error:
            failures += 1
            print(f"BROKEN  {name}: {(str(error).strip() or repr(error)).splitlines()[-1]}; {remedy}", flush=True)
    print(f"{failures} problem(s) found. The first may cause the others." if failures else "No problem found.")
    return int(failures > 0)
