"""Every job meets every fault at seeded points. ``WORKBENCH_FAULT_POINTS=1000`` has the slow tests try them all."""

import os
import random
from functools import partial

import pytest

import workbench as wb
from tests.faults import faults, jobs
from tests.faults.forks import Died
from tests.faults.jobs import JOBS, content
from tests.support import wait_for
from workbench.errors import Conflict
from workbench.launch.worker import is_alive

MANY = int(os.environ.get("WORKBENCH_FAULT_POINTS", "8"))
QUICK = ("corpus", "retro", "embeddings", "lsh-add", "to-megatron", "run")
DEATHS = {faults.kill: "SIGKILL", faults.tear: "SIGXFSZ", faults.interrupt: ""}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def courses(few, many):
    """A job, whether it replaces an earlier result, and at how many points it is struck."""
    fresh = [(name, False, many // 2) for name in JOBS if name != "lsh-add" and not name.startswith("retro-")]
    replacing = [(name, True, many) for name in JOBS if name != "lsh-export"]
    cases = [(name, True, few) for name in QUICK] + [slow(*case) for case in fresh + replacing]
    return pytest.mark.parametrize(("name", "replacing", "count"), cases)


def points(course, count, *seed):
    """One from each of ``count`` equal stretches of the job."""
    generator, count = random.Random(repr(seed)), min(count, course.changes)
    return [generator.randrange(course.changes * n // count, course.changes * (n + 1) // count) for n in range(count)]


def has_saved_part_of(found, whole):
    """Whether `found` is the run `whole` at a checkpoint. A new run replaces the old one at its first save."""
    rows, all_rows = (content["metrics"].splitlines()[1:] for content in (found, whole))
    losses, all_losses = ([row.split(",")[:3] for row in table] for table in (rows, all_rows))
    return any(name.endswith(".safetensors") for name in found) and losses and losses == all_losses[: len(losses)]


def check_recovery(forks, name, inputs, out, course, point):
    found, rerun, left = forks.call(faults.recover, name, inputs, out)
    if course.before is not None:
        assert found is not None, f"nothing opens after a fault at {point}"
        is_whole = course.before.items() <= found.items() or course.after.items() <= found.items()
        assert is_whole or (name == "run" and has_saved_part_of(found, course.after)), point
    assert rerun == course.after and not left, point


@courses(3, MANY)
def test_a_job_that_dies(forks, inputs, undisturbed, disk, name, replacing, count):
    course, out, deaths = undisturbed(name, replacing), disk / "out", 0
    plan = [(faults.kill, point) for point in (*points(course, count, name), course.changes - 2)]
    plan += [(faults.tear, point) for point in points(course, count // 4, name, "tear")]
    if name != "run":  # Its workers never get the signal.
        plan += [(faults.interrupt, point) for point in points(course, count // 4, name, "interrupt")]
    for fault, point in plan:
        faults.copy(course.start, out)
        try:
            forks.call(faults.attempt, name, inputs, out, point, fault)
        except (Died, KeyboardInterrupt) as death:
            assert str(death) == DEATHS[fault]
            deaths += 1
        check_recovery(forks, name, inputs, out, course, (fault.__name__, point))
    assert deaths > min(count, course.changes) / 2


@courses(2, MANY // 2)
def test_a_disk_that_fills_up(forks, mounted, inputs, undisturbed, disk, name, replacing, count):
    course, out, filler, refusals = undisturbed(name, replacing), disk / "out", disk / "filler", 0
    with mounted(disk, "-t", "tmpfs", "-o", "size=4m", "none"):
        for point in (course.changes // 8, *points(course, count, name)):  # The first is before the last write.
            forks.call(faults.copy, course.start, out)
            try:
                forks.call(faults.attempt, name, inputs, out, point, partial(faults.fill, filler), True)
            except wb.WorkbenchError as error:
                assert "free some space" in str(error), point
                refusals += 1
            forks.call(partial(filler.unlink, missing_ok=True))
            check_recovery(forks, name, inputs, out, course, point)
    assert refusals


@pytest.mark.parametrize(
    "name", ["corpus", *map(slow, ("retro", "neighbors-for", "embeddings", "lsh", "lsh-add", "to-huggingface"))]
)
def test_two_writers(forks, inputs, undisturbed, disk, name):
    """The second comes just before the first takes the lock, and in the middle of its work."""
    course, out = undisturbed(name, True), disk / "out"
    for point, refusal in ((0, type(None)), (course.changes // 2, Conflict)):
        faults.copy(course.start, out)
        assert isinstance(forks.call(faults.race, name, inputs, out, point), refusal)
        assert forks.call(content, out) == course.after


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in JOBS])
def test_read_only_inputs_and_results(forks, mounted, inputs, undisturbed, disk, name):
    course, out = undisturbed(name, name != "lsh-export"), disk / "out"
    faults.copy(course.start, out)
    with mounted(inputs, "--bind", "-o", "ro", inputs):
        if course.start is not None:
            with mounted(out, "--bind", "-o", "ro", out), pytest.raises(wb.WorkbenchError, match="Read-only"):
                forks.call(JOBS[name], inputs, out, 1)
        forks.call(JOBS[name], inputs, out, 1)
        with mounted(out, "--bind", "-o", "ro", out):
            if not name.startswith(("retro", "neighbors")):  # With overwrite=True, these sweep out unused stages.
                forks.call(JOBS[name], inputs, out, 1)
            assert forks.call(content, out) == course.after


def test_read_only_results_can_be_used(forks, mounted, inputs):
    with mounted(inputs, "--bind", "-o", "ro", inputs):
        on_a_read_only_disk = forks.call(jobs.read_everything, inputs)
    assert on_a_read_only_disk == forks.call(jobs.read_everything, inputs)


def test_exact_search_in_a_read_only_folder_says_how(forks, mounted, inputs, disk):
    with mounted(inputs, "--bind", "-o", "ro", inputs):
        with pytest.raises(wb.WorkbenchError, match=r"Read-only.*retro\.index_text\(out\)"):
            forks.call(jobs.find_text, inputs, None)
        assert forks.call(jobs.find_text, inputs, disk / "index") > 0


@pytest.mark.parametrize("victim", ["caller", slow("worker")])
def test_a_kill_among_real_workers_leaves_none(forks, inputs, disk, victim):
    (order := disk / "order").write_text(victim)
    with pytest.raises((Died, wb.WorkbenchError), match="SIGKILL"):
        forks.call(jobs.embed_on_workers, disk / "out", 2, order)
    assert victim == "worker" or forks.processes()  # The orphans are within sight.
    wait_for(lambda: not any(map(is_alive, forks.processes())))
    order.unlink()
    for name, workers in (("out", 2), ("whole", 1)):
        forks.call(jobs.embed_on_workers, disk / name, workers, order)
    assert forks.call(content, disk / "out") == forks.call(content, disk / "whole")
