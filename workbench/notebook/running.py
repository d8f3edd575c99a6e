"""Running a notebook unattended."""

from __future__ import annotations

import logging
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench.errors import InvalidValue, WorkbenchError
from workbench.notebook.parameters import check_name, declared


def run_notebook(notebook: Path, output: Path, parameters: dict[str, Any], *, echo: bool = False) -> None:
    """Run it in this interpreter's environment, and save the result, also when a cell fails."""
    import nbformat
    import papermill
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
        papermill.execute_notebook(
            _literal(notebook),
            _literal(output),
            parameters,
            progress_bar=sys.stderr.isatty() and not echo,
            log_output=echo,
            stdout_file=sys.stdout if echo else None,
            stderr_file=sys.stderr if echo else None,
            extra_arguments=["--IPKernelApp.log_level=ERROR"],
        )
    except papermill.PapermillExecutionError as error:
        message = re.sub(r"\x1b\[[0-9;]*m", "", error.evalue)
        raise WorkbenchError(f"{error.ename} in cell {error.exec_count} of {output}: {message}") from None
    # JupyterLab shows styles and widgets only in notebooks that it knows were run by this user.
    with suppress(Exception):
        NotebookNotary().sign(nbformat.read(output, as_version=4))


def _literal(path: Path) -> str:
    """papermill fills in braces in a path, and takes some prefixes for addresses."""
    return str(path.absolute()).replace("{", "{{").replace("}", "}}")
