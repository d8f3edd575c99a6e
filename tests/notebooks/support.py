import nbformat
from papermill.cli import papermill as command


def papermill(path, folder, *flags, **values):
    """Plain papermill's command line, run in ``folder``, with ``-p`` for each value. Returns all cells' outputs."""
    flags += tuple(word for pair in values.items() for word in ("-p", *pair))
    result = folder / "out.ipynb"
    command.main([*map(str, (path, result, "--cwd", folder, *flags))], standalone_mode=False)
    return [output for cell in nbformat.read(result, 4).cells for output in cell.get("outputs", [])]
