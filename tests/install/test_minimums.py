"""One clean virtual environment, in which each dependency is the oldest release that pyproject.toml allows."""

import json
import re
import shutil
import sys
import sysconfig
import tomllib

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.conftest import ROOT, unavailable
from tests.install.support import bare, check_quickstart, offline, run
from tests.support import scratch_folder

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
NAMES_ON_PYPI = {"matplotlib-base": "matplotlib", "python-xxhash": "xxhash", "pytorch": "torch"}


def minimums(requirements):
    """The oldest allowed version of each requirement. One without a minimum is refused."""
    found = {}
    for requirement in map(Requirement, requirements):
        bounds = [bound.version for bound in requirement.specifier if bound.operator == ">="]
        assert len(bounds) == 1, f"{requirement} must declare one minimum"
        found[canonicalize_name(requirement.name)] = Version(bounds[0])
    return found


def minimums_for_this_python():
    needed = [line for line in PROJECT["dependencies"] if not (marker := Requirement(line).marker) or marker.evaluate()]
    return minimums(needed)


def test_the_environment_file_declares_the_same_minimums():
    *by_conda, by_pip = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    theirs = minimums(line for line in by_conda + by_pip["pip"] if line not in ("pip", "-e ."))
    theirs = {NAMES_ON_PYPI.get(name, name): version for name, version in theirs.items()}
    ours = minimums([*PROJECT["dependencies"], f"python{PROJECT['requires-python']}"])
    assert theirs == {name: ours.get(name) for name in theirs}  # The others come with the workbench itself.


@pytest.fixture(scope="module")
def prefix():
    """PyPI's torch cannot be imported without its gigabytes of CUDA libraries, and uv fetches those in parallel."""
    if not (uv := shutil.which("uv", path=sysconfig.get_path("scripts")) or shutil.which("uv")):
        unavailable("needs uv")
    if "{}.{}".format(*sys.version_info) != (oldest := re.search(r">=([\d.]+)", PROJECT["requires-python"])[1]):
        unavailable(f"needs Python {oldest}, because some of the oldest releases have no wheels for later ones")
    pins = [f"{name}=={version}" for name, version in minimums_for_this_python().items()]
    with scratch_folder(6) as folder:
        prefix, uv = folder / "environment", (uv, "--cache-dir", folder / "cache")
        run(*uv, "venv", "--python", sys.executable, prefix, cwd=folder)
        run(*uv, "build", "--python", prefix, "--wheel", "--out-dir", folder, ROOT, cwd=folder)
        run(*uv, "pip", "install", "--python", prefix, "--no-build", *pins, *folder.glob("*.whl"), cwd=folder)
        yield prefix


@pytest.mark.slow
def test_the_installed_versions_are_the_minimums(prefix, tmp_path):
    expected = minimums_for_this_python()
    code = "import importlib.metadata as m, json, sys; print(json.dumps({n: m.version(n) for n in sys.argv[1:]}))"
    said = run(prefix / "bin/python", "-c", code, *expected, cwd=tmp_path, env=bare(prefix, tmp_path))
    # A build's label, as in 2.11.0+cpu, is no part of the release.
    assert {name: Version(Version(version).public) for name, version in json.loads(said).items()} == expected


@pytest.mark.slow
def test_the_quickstart_runs(prefix, tmp_path):
    check_quickstart(prefix, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("job", ["find_neighbors", "train_and_convert"])
def test_a_job_gives_the_right_result(prefix, tmp_path, job):
    script = shutil.copy(ROOT / "tests/install/jobs.py", tmp_path)
    said = run(*offline(), prefix / "bin/python", script, job, cwd=tmp_path, env=bare(prefix, tmp_path))
    assert f"{job} is right" in said
