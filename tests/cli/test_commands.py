import nbformat
import pytest

import workbench as wb
from workbench.cli import main, parameters

DEFAULTS = parameters.in_cell("""
lr = 0.1; steps = 5; fp16 = True; name = "x"; out = None; limit = None; stages = ["a"]
year: str = None
size: int | None = None
flag: Optional[bool] = None
years: list[str] = None
model: int = None
clip: float = 0
place: Path = "x"
""")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        *(("lr", "1e-4", 1e-4), ("steps", "1e3", 1000), ("fp16", "false", False), ("fp16", "no", False)),
        *(("name", "007", "007"), ("name", "no", "no"), ("name", "None", None), ("out", "1e3", "1e3")),
        *(("limit", "12", 12), ("stages", "b", ["b"]), ("stages", "[b, 2]", ["b", 2])),
        *(("steps", "0.5", 0.5), ("year", "2024", "2024"), ("size", "1e3", 1000)),
        *(("flag", "no", False), ("years", "2023, 2024", ["2023", "2024"]), ("years", "[2024]", ["2024"])),
        *(("model", "3", 3), ("clip", "0.5", 0.5), ("clip", "1.0", 1), ("place", "1", "1")),
    ],
)
def test_values_are_typed_by_their_annotations_or_else_their_defaults(name, text, expected):
    for value in (DEFAULTS[name].from_text(text), parameters.from_yaml(f"{name}: {text}", DEFAULTS, "")[name]):
        assert value == expected and type(value) is type(expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_parameter_files_as_editors_save_them(tmp_path, encoding):
    (tmp_path / "é.YAML").write_bytes("# mine\r\nlr: 1e-4\r\n\r\nname: 'Zoë'\r\n".encode(encoding))
    assert parameters.from_file(tmp_path / "é.YAML", DEFAULTS) == {"lr": 1e-4, "name": "Zoë"}


@pytest.mark.parametrize(
    "text", ["lr: fast", "lr: 1\nlr: 2", "- a", "lr: [", "fp16: 2", "stages: &a [*a]", "size: 1.5"]
)
def test_bad_yaml_is_refused(text):
    with pytest.raises(wb.WorkbenchError):
        parameters.from_yaml(text, DEFAULTS, "file")


def test_run_checks_names_first_and_reports_a_failing_cell(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))
    assert main(["run", "quickstart", "-p", "chunk_lenght", "32"]) == 1
    assert "Did you mean 'chunk_length'?" in capsys.readouterr().err and not list(tmp_path.iterdir())

    cells = [nbformat.v4.new_code_cell(code) for code in ("name = 'x'", "print(repr(name))", "1 / len(name[3:])")]
    cells[0].metadata.tags = ["parameters"]
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3", "language": "python"}}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), "my {own}.ipynb")
    assert main(["run", "my {own}.ipynb", "-p", "name", "007"]) == 1
    printed = capsys.readouterr()
    assert printed.out.startswith("'007'") and "ZeroDivisionError" in printed.err
    assert (tmp_path / "my {own}.out.ipynb").exists()


def test_init_keeps_edited_notebooks(tmp_path, capsys):
    assert main(["init", str(tmp_path)]) == 0
    (tmp_path / "quickstart.ipynb").write_text("mine")
    assert main(["init", str(tmp_path)]) == 0
    assert (tmp_path / "quickstart.ipynb").read_text() == "mine" and (tmp_path / "build_retro.ipynb").exists()
    assert "Kept your" in capsys.readouterr().out


def test_init_writes_the_users_source_into_the_quickstart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["init", "course", "--source", 'my "texts"']) == 0
    copy = tmp_path / "course/quickstart.ipynb"
    assert parameters.declared(copy)["source"].default == str(tmp_path / 'my "texts"')
    assert not any(cell.get("outputs") for cell in nbformat.read(copy, 4).cells)
