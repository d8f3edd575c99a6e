import nbformat
from papermill.cli import papermill as command


def papermill(path, folder, *flags):
    """Plain papermill's command line, run in ``folder``. Returns the outputs of all cells."""
    result = folder / "out.ipynb"
    command.main([*map(str, (path, result, "--cwd", folder, *flags))], standalone_mode=False)
    return [output for cell in nbformat.read(result, 4).cells for output in cell.get("outputs", [])]
