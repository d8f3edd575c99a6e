"""Running a notebook through papermill, without a browser.

A run may replace only a file that an earlier run saved, and that nobody has edited since.
"""

import logging
import os
import re
import shlex
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench import launch, store
from workbench.cli.parameters import check_declared, declared, for_papermill
from workbench.errors import Conflict, InvalidValue, WorkbenchError

_LONGEST_SOCKET_FOLDER = 90  # In bytes. The whole path of a Unix socket is limited to about 100.
_STAMP = "workbench_cells"  # In papermill's metadata: the fingerprint of the cells, which reveals a later edit.


def _fingerprint_cells(record: Any) -> str:
    return store.fingerprint(["".join(cell["source"]) for cell in record["cells"]])


def _unfinished(output: Path) -> Path:
    return output.with_suffix(".unfinished.ipynb")


def _is_unedited(record: Any, output: Path) -> bool:
    run = record["metadata"]["papermill"]
    if Path(run["output_path"]).name not in (output.name, _unfinished(output).name):  # The user made this copy.
        return False
    if _STAMP in run:
        return bool(run[_STAMP] == _fingerprint_cells(record))
    # A killed run leaves no stamp. But papermill marks each cell that it ran or added, so any other is the user's.
    notes = (cell["metadata"] for cell in record["cells"])
    return all("papermill" in note or "papermill-error-cell-tag" in note.get("tags", ()) for note in notes)


def check_replaceable(output: Path) -> dict[str, Any]:
    """Refuse a file that may not be replaced. Returns papermill's metadata in it, or ``{}`` if there is no file yet."""
    if not output.exists() or (output.is_file() and not output.stat().st_size):
        return {}
    with suppress(WorkbenchError, KeyError, TypeError, AttributeError):  # The file may hold anything.
        if _is_unedited(record := store.read_json(output), output):
            return dict(record["metadata"]["papermill"])
    raise Conflict(
        f"{output} is not the output of an earlier run, or was edited since, so it is not replaced; move it, or choose "
        "another output."
    )


def _working_file(output: Path, notebook: Path) -> Path:
    """Create the file that a run of ``notebook`` writes to. It is ``output``, unless that holds a finished run."""
    if any(file.exists() and file.samefile(notebook) for file in (output, _unfinished(output))):
        raise InvalidValue(f"{output} is the notebook itself; give another output file.")
    earlier = check_replaceable(output)
    working = _unfinished(output) if earlier.get("end_time") and not earlier.get("exception") else output
    check_replaceable(working)
    try:
        working.parent.mkdir(parents=True, exist_ok=True)
        working.touch()
    except OSError as error:
        raise InvalidValue(f"{working} cannot be written ({error.strerror}); choose another output.") from None
    return working


def run_notebook(notebook: Path, output: Path, parameters: dict[str, Any], *, echo: bool = False) -> None:
    """Run ``notebook`` with these ``parameters``, and save it as ``output``, even if a cell fails.

    If ``output`` holds a finished run, the new run writes to ``NAME.unfinished.ipynb`` until it has finished too.
    With ``echo``, what the cells print is also printed here.
    """
    known = declared(notebook)
    check_declared(parameters, known)
    if str(output) == os.devnull:
        with tempfile.TemporaryDirectory() as folder:
            return run_notebook(notebook, Path(folder, "output.ipynb"), parameters, echo=echo)
    if output.suffix != ".ipynb":
        hint = f" To read it as input, pass -p source {shlex.quote(str(output))}." if "source" in known else ""
        raise InvalidValue(f"{output} would be the output notebook, so its name must end in .ipynb.{hint}")
    output = store.as_path("output", output).resolve()
    working = _working_file(output, notebook)
    _execute(notebook, working, for_papermill(parameters), echo)
    if working != output:
        check_replaceable(output)  # The user may have edited it during the run.
        working.replace(output)


def _execute(notebook: Path, output: Path, parameters: dict[str, Any], echo: bool) -> None:
    import papermill
    from nbclient.exceptions import DeadKernelError
    from traitlets.config import Config

    logging.getLogger("papermill").setLevel(logging.ERROR)
    logging.getLogger("papermill.translators").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="workbench-") as folder, launch.exiting_on_sigterm():
        # Use Unix sockets. Jupyter chooses TCP ports before the kernel binds them, so two runs can choose the same.
        sockets = {"transport": "ipc", "ip": f"{folder}/k"} if len(folder.encode()) <= _LONGEST_SOCKET_FOLDER else {}
        try:
            papermill.execute_notebook(
                _escaped(notebook),
                _escaped(output),
                parameters,
                progress_bar=sys.stderr.isatty() and not echo,
                log_output=echo,
                stdout_file=sys.stdout if echo else None,
                stderr_file=sys.stderr if echo else None,
                config=Config({"KernelManager": sockets}),
                extra_arguments=["--IPKernelApp.log_level=ERROR"],
            )
        except papermill.PapermillExecutionError as error:
            _stamp_and_trust(output)
            message = re.sub(r"\x1b\[[0-9;]*m", "", error.evalue)  # Remove the terminal's color codes.
            failure = Conflict if error.ename == Conflict.__name__ else WorkbenchError
            raise failure(f"{error.ename} in cell {error.exec_count} of {output}: {message}") from None
        except DeadKernelError:
            raise WorkbenchError(f"The kernel of {output} died; it may have run out of memory.") from None
    _stamp_and_trust(output)


def _stamp_and_trust(output: Path) -> None:
    """Mark the file as our unedited output, and sign it, because JupyterLab shows styles and widgets only if signed."""
    import nbformat
    from nbformat.sign import NotebookNotary

    record = nbformat.read(output, as_version=4)
    record["metadata"]["papermill"][_STAMP] = _fingerprint_cells(record)
    with store.atomic_write(output) as temporary:
        nbformat.write(record, temporary)
    with suppress(Exception):  # The signatures are kept in the home folder. The run has succeeded without them.
        NotebookNotary().sign(record)


def _escaped(path: Path) -> str:
    """papermill treats a path as a format string, and reads a relative path with some prefixes as a URL."""
    return str(path.absolute()).replace("{", "{{").replace("}", "}}")
