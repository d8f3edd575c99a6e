"""Faults that strike a job just before its n-th change to the file system. All of this runs in a fork."""

import errno
import os
import resource
import shutil
import signal
import sys
from contextlib import suppress

import workbench as wb
from tests.faults.forks import Child
from tests.faults.jobs import JOBS, content
from workbench import store

_CHANGES = {"open", "os.mkdir", "os.rename", "os.link", "os.remove", "os.rmdir", "os.truncate"}


def attempt(name, inputs, out, point=None, fault=None, lasting=False):
    """Run the job, with ``fault()`` before the change numbered ``point``, and if ``lasting`` before each later one.

    Returns the number of changes.
    """
    changes = 0

    def hook(event, arguments):
        nonlocal changes
        if event not in _CHANGES or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            return
        path = str(arguments[1 if event == "os.link" else 0])
        if path.startswith(str(out)) or not os.path.isabs(path):  # rmtree names files within an open folder.
            changes += 1
            if changes - 1 == point or (lasting and changes > point):
                fault()

    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.addaudithook(hook)
    JOBS[name](inputs, out, 1)
    return changes


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt():
    """Ctrl-C, which only the main thread hears."""
    signal.raise_signal(signal.SIGINT)


def tear():
    """Have the kernel end the process in the middle of its next write, be that Python's or a native library's."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))


def fill(file):
    """Take what is left of a small disk, as another user might after the job has checked for space."""
    with open(file, "ab", buffering=0) as stream:
        try:
            while True:
                stream.write(bytes(1 << 20))
        except OSError as error:
            assert error.errno == errno.ENOSPC


def race(name, inputs, out, point):
    """Hold the job at ``point`` while a second process runs the same one. Returns the second's error."""
    readable, writable = os.pipe()

    def second():
        os.read(readable, 1)
        JOBS[name](inputs, out, 1)

    rival, errors = Child(second), []  # Forked now, so that it shares no lock.

    def let_it_run():
        os.write(writable, b".")
        errors.append(rival.outcome()[1])

    try:
        attempt(name, inputs, out, point, let_it_run)
    finally:
        if not errors:
            let_it_run()
    return errors[0]


def copy(source, out):
    shutil.rmtree(out, ignore_errors=True)
    if source is not None:
        shutil.copytree(source, out)


def recover(name, inputs, out):
    """What a reader finds after a fault, or None if that is refused; then what a rerun gives, and what it left over."""
    found = None
    with suppress(wb.WorkbenchError):
        if out.exists():
            shutil.copytree(out, look := out.with_name("look"))  # Opening mends things, which the rerun must do too.
            try:
                store.open_folder(look)
                wb.verify(look)
                found = content(look)
            finally:
                shutil.rmtree(look)
    JOBS[name](inputs, out, 1)
    left = [str(folder) for folder in out.rglob(store.STAGING)]
    wb.verify(out)
    return found, content(out), left
