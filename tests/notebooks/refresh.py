"""Run notebooks with their default parameters and save the outputs that nbval compares.

python tests/notebooks/refresh.py notebooks/quickstart.ipynb ...
"""

import os
import sys
import tempfile

import nbclient
import nbformat

for path in sys.argv[1:]:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as data:
        os.environ.update(WORKBENCH_DATA=data, WORKBENCH_PROGRESS="0")
        nbclient.NotebookClient(
            notebook, record_timing=False, store_widget_state=False, resources={"metadata": {"path": data}}
        ).execute()
    notebook.metadata = {
        "kernelspec": {"display_name": "Python 3 (ipykernel)", "language": "python", "name": "python3"},
        "language_info": {"name": "python"},
    }
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            # Without a kernel there is no widget, so readers get its static rendering.
            output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)
    nbformat.write(notebook, path)
