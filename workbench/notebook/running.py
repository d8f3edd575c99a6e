"""Running a notebook unattended."""

from __future__ import annotations

import logging
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from workbench import store
from workbench.errors import InvalidValue, NotFound, WorkbenchError
from workbench.notebook.parameters import check_name, declared

_LONGEST_SOCKET_FOLDER = 90  # Bytes. A socket's whole path has room for about 100.


def shipped_notebooks() -> Path:
    """Inside an installed package, or beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "notebooks" if (package / "notebooks").is_dir() else package.parent / "notebooks"


def find_notebook(name: store.StrPath) -> Path:
    """A file, or else the shipped notebook of that name."""
    path = Path(name).expanduser()
    shipped = shipped_notebooks() / f"{path.stem}.ipynb"
    found = shipped if not path.is_file() and path.name == str(name) else path
    if not found.is_file():
        names = ", ".join(sorted(file.stem for file in shipped_notebooks().glob("*.ipynb")))
        raise NotFound(f"{name} is not a notebook file; check the path, or name one of {names}.")
    return found


def run_notebook(notebook: Path, output: Path, parameters: dict[str, Any], *, echo: bool = False) -> None:
    """Run it in this interpreter's environment, and save the result, also when a cell fails."""
    import nbformat
    import papermill
    from nbclient.exceptions import DeadKernelError
    from nbformat.sign import NotebookNotary

    defaults = declared(notebook)
    for name in parameters:
        check_name(name, defaults)
    if output.exists() and output.samefile(notebook):
        raise InvalidValue(f"{output} is the notebook itself; give another output file.")
    output.parent.mkdir(parents=True, exist_ok=True)
    logging.getLogger("papermill").setLevel(logging.ERROR)
    logging.getLogger("papermill.translators").setLevel(logging.ERROR)
    try:
        with _kernel_config() as config:
            papermill.execute_notebook(
                _literal(notebook),
                _literal(output),
                parameters,
                progress_bar=sys.stderr.isatty() and not echo,
                log_output=echo,
                stdout_file=sys.stdout if echo else None,
                stderr_file=sys.stderr if echo else None,
                config=config,
                extra_arguments=["--IPKernelApp.log_level=ERROR"],
            )
    except papermill.PapermillExecutionError as error:
        message = re.sub(r"\x1b\[[0-9;]*m", "", error.evalue)
        raise WorkbenchError(f"{error.ename} in cell {error.exec_count} of {output}: {message}") from None
    except DeadKernelError:
        raise WorkbenchError(f"The kernel of {output} died; it may have run out of memory.") from None
    # JupyterLab shows styles and widgets only in notebooks that it knows were run by this user.
    with suppress(Exception):
        NotebookNotary().sign(nbformat.read(output, as_version=4))


@contextmanager
def _kernel_config() -> Iterator[Any]:
    """Unix sockets. Jupyter chooses TCP ports before the kernel binds them, so runs that start together can collide."""
    from traitlets.config import Config

    with tempfile.TemporaryDirectory(prefix="workbench-") as folder:
        fits = len(folder.encode()) <= _LONGEST_SOCKET_FOLDER
        yield Config({"KernelManager": {"transport": "ipc", "ip": f"{folder}/k"} if fits else {}})


def _literal(path: Path) -> str:
    """papermill fills in braces in a path, and takes some prefixes for addresses."""
    return str(path.absolute()).replace("{", "{{").replace("}", "}}")
