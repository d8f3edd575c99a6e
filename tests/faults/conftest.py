import functools
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.conftest import unavailable
from tests.faults import faults
from tests.faults.forks import Forks
from tests.faults.jobs import JOBS, content, make_inputs
from tests.support import scratch_folder


@dataclass
class Undisturbed:
    """A job's course without a fault: the folder that it starts from, if any, and the content before and after."""

    start: Path | None
    before: dict | None
    after: dict
    changes: int


@pytest.fixture(scope="module")
def forks():
    started = Forks()
    yield started
    started.close()


@pytest.fixture(scope="module")
def inputs(forks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    forks.call(make_inputs, folder)
    return folder


@pytest.fixture(scope="module")
def undisturbed(forks, inputs, tmp_path_factory):
    @functools.cache
    def course(name, replacing):
        folder, start, before = tmp_path_factory.mktemp(name), None, None
        if replacing:
            forks.call(JOBS[name], inputs, start := folder / "start", 0)
            before = forks.call(content, start)
        faults.copy(start, out := folder / "out")
        changes = forks.call(faults.attempt, name, inputs, out)
        after = forks.call(content, out)
        assert before != after
        return Undisturbed(start, before, after, changes)

    return course


@pytest.fixture
def disk():
    with scratch_folder(0.1) as folder:
        yield folder


@pytest.fixture
def mounted(forks):
    if not forks.can_mount:
        unavailable("needs unshare and unprivileged mount namespaces")
    return forks.mounted
