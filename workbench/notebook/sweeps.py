"""Running a notebook over a grid of parameters."""

from __future__ import annotations

import copy
import itertools
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workbench import launch, store
from workbench.errors import InvalidValue, WorkbenchError, check_bool
from workbench.notebook.parameters import check_name, declared
from workbench.notebook.running import find_notebook, run_notebook
from workbench.views.axes import add_legend, label_axes, new_axes

if TYPE_CHECKING:
    import pandas as pd

_KIND, _VERSION = "sweep-point", 1


def _plain(name: str, value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else str(value) if isinstance(value, Path) else value
    try:
        store.fingerprint(value)
    except TypeError:
        raise InvalidValue(
            f"{name}={value!r:.80} cannot be a parameter; give a number, string, list or dict."
        ) from None
    return value


def _points(grid: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    axes = {}
    for name, values in grid.items():
        axes[name] = (
            [_plain(name, v) for v in values] if isinstance(values, Iterable) and not isinstance(values, str) else []
        )
        if not axes[name]:
            raise InvalidValue(f"grid[{name!r}]={values!r} has no values to try; give a list of them.")
    return [dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values())]


def _run_point(original: Any, plan: store.Plan, folder: Path, overwrite: bool) -> dict[str, Any]:
    import nbformat

    if overwrite:
        store.remove(folder)
    with store.build(folder, plan) as job:
        if job.needed:
            entries = "".join(f"    {name!r}: ({code}),\n" for name, code in plan.parameters["results"].items())
            saved = job.path / ".results.json"
            extended = copy.deepcopy(original)
            code = "import workbench.store as _store\n"
            code += f"_store.write_json(_store.as_path('out', {str(saved)!r}), {{\n{entries}}})"
            extended.cells.append(nbformat.v4.new_code_cell(code))
            nbformat.write(extended, job.path / ".input.ipynb")
            run_notebook(job.path / ".input.ipynb", job.path / "notebook.ipynb", plan.parameters["parameters"])
            job.finish(lambda: dict(store.read_json(saved)))
    return store.open_folder(folder, _KIND, _VERSION).summary


def sweep(
    notebook: store.StrPath,
    grid: Mapping[str, Iterable[Any]],
    out: store.StrPath,
    *,
    results: Mapping[str, str],
    parameters: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> pd.DataFrame:
    """Run a notebook at every point of ``grid``, one after another, and gather a row for each.

    A finished point is not run again. A point that fails has its ``error`` in the table, and is tried again next time.

    Args:
        notebook: A file, or the name of a shipped notebook.
        results: Names of columns, each with a Python expression that is evaluated at the notebook's end.
        parameters: Values that all points share.
    """
    import nbformat
    import pandas as pd

    path, root = find_notebook(notebook), store.as_path("out", out)
    shared, defaults = {name: _plain(name, value) for name, value in (parameters or {}).items()}, declared(path)
    for name in (*grid, *shared):
        check_name(name, defaults)
    for name, code in results.items():
        try:
            compile(code, name, "eval")
        except (SyntaxError, TypeError):
            raise InvalidValue(f"results[{name!r}]={code!r} is no expression; give Python as a string.") from None
        if name in (*grid, "error", "notebook"):
            raise InvalidValue(f"results[{name!r}] has the name of another column; choose another.")
    original, points, rows = nbformat.read(path, as_version=4), _points(grid), []
    code = store.fingerprint([cell.source for cell in original.cells if cell.cell_type == "code"])
    with launch.progress(len(points), "Sweeping", "point") as bar:
        for point in points:
            settings = {"parameters": shared | point, "results": dict(results)}
            folder = root / f"point-{store.fingerprint(settings, code)[:12]}"
            try:
                found = _run_point(
                    original,
                    store.Plan(_KIND, _VERSION, settings, {"the notebook": code}),
                    folder,
                    check_bool("overwrite", overwrite),
                )
                rows.append({**point, **found, "error": None, "notebook": str(folder / "notebook.ipynb")})
            except WorkbenchError as error:
                warnings.warn(f"The point {point} failed: {error}", stacklevel=2)
                rows.append({**point, "error": str(error), "notebook": str(folder / store.STAGING / "notebook.ipynb")})
            bar.update()
    return pd.DataFrame(rows, columns=[*grid, *results, "error", "notebook"])


def plot_sweep(table: pd.DataFrame, x: str, y: str, by: str | None = None, ax: Any = None) -> Any:
    """Plot a result against a parameter, with a line for each value of ``by``. Other parameters are averaged over."""

    for column in (x, y, by or x):
        if column not in table:
            raise InvalidValue(f"The sweep has no column {column!r}; choose from {', '.join(table.columns)}.")

    ax = new_axes(ax, 6, 3.4)
    done = table[table["error"].isna()]
    numeric = done[x].dtype.kind in "iuf"
    places, lines = done[x] if numeric else done[x].map(str), {}
    for name, rows in done.groupby(done[by].map(str) if by else lambda _: "", sort=False):
        means = rows[y].groupby(places, sort=numeric).mean()
        (lines[f"{by} = {name}"],) = ax.plot(means.index, means.to_numpy(), marker="o")
    label_axes(ax, x, y)
    if not numeric:
        ax.set_xticks(places.unique(), places.unique(), parse_math=False)
    if by:
        add_legend(ax, list(lines.values()), lines)
    return ax
