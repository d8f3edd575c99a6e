"""One clean virtual environment, which gets the workbench from a wheel and then from git, and is broken at last."""

import os
import re
import shlex
import shutil
import sys
import zipfile

import pytest

from tests.conftest import ROOT
from tests.install.support import bare, check_quickstart, make_repository, offline, run
from tests.support import scratch_folder

pytestmark = pytest.mark.slow

# What working in a checkout leaves behind.
LITTER = (
    "notebooks/.ipynb_checkpoints/quickstart-checkpoint.ipynb",
    "notebooks/quickstart.out.ipynb",
    "notebooks/data/quickstart/manifest.json",
    "workbench/__pycache__/errors.cpython-311.pyc",
)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    return folder, make_repository(folder)


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder, out = repository[0], tmp_path_factory.mktemp("wheel")
    for name in LITTER:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", out, cwd=folder)
    return next(out.glob("*.whl"))


def pip(prefix, *arguments):
    return run(prefix / "bin/python", "-m", "pip", *arguments, cwd=prefix)


@pytest.fixture(scope="module")
def prefix():
    with scratch_folder(4) as folder:
        run(sys.executable, "-m", "venv", folder, cwd=folder)
        pip(folder, "install", "--no-compile", re.search(r"(?<= )torch==\S+", (ROOT / "Makefile").read_text())[0])
        yield folder


def install(prefix, source):
    pip(prefix, "uninstall", "--yes", "retro-workbench")
    assert not (prefix / "bin/workbench").exists()
    pip(prefix, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", source)


def test_the_wheel_holds_the_package_and_the_notebooks_and_nothing_else(repository, wheel):
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    package = {name for name in repository[1] if name.startswith("workbench/")}
    assert shipped == package | {f"workbench/{name}" for name in repository[1] if name.startswith("notebooks/")}
    assert {"workbench/py.typed", "workbench/views/assets/page.js"} <= shipped


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quickstart_runs_and_its_widget_works_offline(repository, wheel, prefix, chromium, tmp_path, source):
    install(prefix, wheel if source == "wheel" else f"git+{repository[0].as_uri()}")
    assert not shutil.which("node", path=bare(prefix, tmp_path)["PATH"])
    notebooks = check_quickstart(prefix, tmp_path)
    run(*offline(), sys.executable, "-m", "tests.install.in_jupyterlab", prefix, notebooks, chromium, cwd=ROOT)


def test_the_doctor_finds_what_is_broken_and_its_remedies_work(wheel, prefix, tmp_path):
    def doctor(status):
        said = run(prefix / "bin/workbench", "doctor", cwd=tmp_path, env=bare(prefix, tmp_path), status=status)
        return dict(re.findall(r"^BROKEN +(.+?): (.*)", said, flags=re.M))

    if not (prefix / "bin/workbench").exists():
        install(prefix, wheel)
    library = next(prefix.glob("lib/*/site-packages/xxhash/*.so"))  # Without it, no result can be read or written.
    os.truncate(library, 100)
    pip(prefix, "uninstall", "--yes", "h5py")
    shutil.rmtree(prefix / "share/jupyter/labextensions/anywidget")
    broken = doctor(1)
    assert next(iter(broken)) == "xxhash" and library.name in broken["xxhash"] and "No module" in broken["h5py"]
    assert "widgets cannot be drawn" in broken["anywidget in JupyterLab"] and "torch" not in broken
    for name in ("xxhash", "h5py", "anywidget in JupyterLab"):
        run(*shlex.split(broken[name].partition("; run: ")[2]), cwd=tmp_path)
    assert doctor(0) == {}
