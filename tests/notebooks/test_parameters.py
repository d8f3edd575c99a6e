"""Parameters under plain papermill, which types them by their spelling and not by their annotations."""

import ast
import re
import subprocess
import sys

import nbformat
import pytest
from papermill import inspect_notebook
from papermill.cli import _resolve_type
from papermill.iorw import NoDatesSafeLoader
from papermill.translators import PythonTranslator
from yaml import load

import workbench as wb
from tests.conftest import ROOT
from tests.notebooks.support import papermill
from workbench.cli import parameters

# What defaults to None and takes a whole number. But for those named below, the others take text.
COUNTS = {"workers", "seq_length", "micro_batch_size", "train_steps", "num_neighbors", "max_positions", "tp", "pp"}
COUNTS |= {"true_vocab_size", "node_count", "node_rank", "master_port", "encoder_layers", "window", "tpu_core_count"}
LISTS = {"keep", "remove"}  # These default to None too.
RELEASED_DEFAULTS = {"drop_leaks": False, "freeze_base": False, "lr": 5e-3, "encoder_layers": 1}
RELEASED_DEFAULTS |= {"format": "megatron", "cross_attention": "copy_ready", "bf16": False}
ALWAYS_ANNOTATED = {
    *LISTS,
    "where",
    "add",
    "text",
    "questions",
    "benchmark",
    "tpu_core_count",
}  # If they default to None.


def spellings(name, default):
    """Pairs of what a user writes and what the notebook should get."""
    if isinstance(default, bool) or name in ("drop_leaks", "freeze_base", "bf16"):
        return [("false", False), ("True", True), ("no", False)]
    if isinstance(default, float) or name in ("recall", "lr"):
        return [("1e-4", 1e-4)]
    if isinstance(default, int):
        return [("1e3", 1000), ("None", None)]
    if isinstance(default, list) or name in LISTS:
        return [("[1, 2]", [1, 2]), ("1,2", [1, 2]), ("3", [3]), ("None", None)]
    if name == "relocate":
        return [("{/old: /new}", {"/old": "/new"}), ("None", None)]
    if name == "dtype" and default is None:
        return [("float16", "float16"), ("None", None)]
    return [("2024", 2024 if name in COUNTS else "2024"), ("None", None)]


def delivered(cell, values):
    namespace = {"In": ["", cell, PythonTranslator.codify(values)]}
    exec("\n".join(namespace["In"]), namespace)
    return parameters.from_papermill(namespace)


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_every_parameter_arrives_in_its_type_by_every_route(path):
    cell, defaults = nbformat.read(path, 4).cells[1].source, parameters.declared(path)
    for name, parameter in defaults.items():
        for text, expected in spellings(name, parameter.default):
            expected = list(map(str, expected)) if name in ("stages", "keep") and expected else expected
            routes = {
                "papermill -p": delivered(cell, {name: _resolve_type(text)}),
                "papermill -f": delivered(cell, load(f"{name}: {text}", NoDatesSafeLoader)),
                "workbench run -p": delivered(cell, {name: parameter.from_text(text)}),
                "workbench run -f": delivered(cell, parameters.from_yaml(f"{name}: {text}", defaults, "")),
            }
            for route, values in routes.items():
                assert repr(values) == repr({name: expected}), (route, text)


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_papermill_finds_every_parameter_with_its_annotation(path):
    found = {name: each["inferred_type_name"] for name, each in inspect_notebook(path).items()}
    assert found == {name: parameter.kind for name, parameter in parameters.declared(path).items()}


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_released_cell_without_annotations_gets_the_same_values(path):
    cell = re.sub(r"(?m)^(\w+): \S+ =", r"\1 =", nbformat.read(path, 4).cells[1].source)
    for name, default in RELEASED_DEFAULTS.items():
        cell = cell.replace(f"\n{name} = None", f"\n{name} = {default!r}")
    released = parameters.in_cell(cell)
    for name, parameter in released.items():
        is_newer = name in ALWAYS_ANNOTATED and parameter.default is None
        for text, expected in [] if is_newer else spellings(name, parameter.default):
            assert repr(parameter.from_delivered(_resolve_type(text))) == repr(expected), (name, text)


@pytest.mark.slow
@pytest.mark.parametrize("command", [["workbench.cli", "run"], ["papermill"]], ids=lambda command: command[0])
def test_a_raw_none_stays_text(command, tmp_path):
    cells = [
        "query: str = 'a'\nout: str = 'b'",
        "from workbench import notebook\nnotebook.setup(globals())\nquery, out",
    ]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    record = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)), metadata=kernel)
    record.cells[0].metadata["tags"] = ["parameters"]
    nbformat.write(record, tmp_path / "in.ipynb")
    flags = ["in.ipynb", "out.ipynb", "-r", "query", "None", "-y", "out: None"]
    subprocess.run([sys.executable, "-m", *command, *flags], cwd=tmp_path, check=True)
    assert nbformat.read(tmp_path / "out.ipynb", 4).cells[-1].outputs[0].data["text/plain"] == "('None', None)"


def test_quoted_none_stays_text():
    cell = "query: str = 'a'\nout: str = 'b'"
    values = parameters.from_yaml("query: 'None'\nout: None", parameters.in_cell(cell), "")
    assert delivered(cell, parameters.for_papermill(values)) == {"query": "None", "out": None}


def test_list_items_are_typed():
    assert delivered("shares: list[float] = None", {"shares": ["1e-2", 1]}) == {"shares": [0.01, 1]}


def test_text_that_looks_like_a_mapping_stays_text():
    assert delivered("template = None", {"template": "{neighbor}"}) == {"template": "{neighbor}"}


@pytest.mark.parametrize(
    ("values", "message"),
    [({"sed": 1}, "Did you mean 'seed'"), ({"seed": "x"}, "give a number"), ({"out": 1e3}, r"start the path with \./")],
)
def test_what_cannot_be_meant_is_refused(values, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        delivered("seed = 0\nout = None", values)


def test_without_papermill_nothing_changes():
    assert parameters.from_papermill({"In": ["", "# Parameters\nseed = '1'"], "seed": "1"}) == {}
    assert parameters.from_papermill({"seed": "1"}) == {}


def test_an_override_reaches_everything_that_derives_from_it(tmp_path):
    (tmp_path / "values.yaml").write_text("tokenizer: None\nvalid_fraction: 2e-1\nstages: chunk, embed, index, query\n")
    flags = [
        "-f",
        tmp_path / "values.yaml",
        "-p",
        "out",
        "2024",
        "-p",
        "chunk_length",
        "16",
        "-p",
        "overwrite",
        "false",
    ]
    flags += ["-p", "seq_length", "1.28e2", "-p", "num_neighbors", "3", "-p", "index", "bm25"]
    papermill(ROOT / "notebooks/build_retro.ipynb", tmp_path, *flags)
    retro = wb.RetroInspector(tmp_path / "2024/retro")
    assert retro.get_pt_sample("train", 0)["neighbor_tokens"].shape == (8, 3, 32)
    assert retro.summary().value["index"] == "bm25"
    held_out = {int(document) for sample in retro.get_pt_dataset("valid") for document in sample["doc_ids"]}
    assert held_out == set(wb.Corpus.open(tmp_path / "2024/corpus").split(0.2)[1].ids)


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_parameters_are_literals_and_each_is_read_by_a_later_cell(path):
    """papermill's values come after the cell, so one that was derived inside it would keep its default."""
    tagged, *later = (ast.parse(cell.source) for cell in nbformat.read(path, 4).cells if cell.cell_type == "code")
    assert not [node.id for statement in tagged.body for node in names(statement.value)]
    read = {node.id for cell in later for node in names(cell) if isinstance(node.ctx, ast.Load)}
    assert set(parameters.declared(path)) <= read


def names(tree):
    return (node for node in ast.walk(tree) if isinstance(node, ast.Name))
