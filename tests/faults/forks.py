"""A process that imports the workbench once, and forks for each call, so that a call may die at little cost.

Where the kernel allows it, it has a mount namespace of its own. It adopts what its children leave running.
"""

import ctypes
import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import traceback
import warnings
from contextlib import contextmanager, suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_DEADLINE_SECONDS = 300


class Died(Exception):
    """A signal ended the call."""


class Child:
    """``function(*arguments)`` in a fork of this process."""

    def __init__(self, function, *arguments):
        readable, writable = os.pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                signal.alarm(_DEADLINE_SECONDS)
                try:
                    outcome = function(*arguments), None
                except BaseException as error:
                    error.add_note(traceback.format_exc())
                    outcome = None, error
                with open(writable, "wb") as pipe:
                    pickle.dump(outcome, pipe)
            finally:
                os._exit(0)
        os.close(writable)
        self._readable = readable

    def outcome(self):
        """The value and the error."""
        with open(self._readable, "rb") as pipe:
            content = pipe.read()
        code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        return (None, Died(signal.Signals(-code).name)) if code < 0 else pickle.loads(content)


class Forks:
    def __init__(self):
        probe = subprocess.run("unshare -rm mount -t tmpfs none .", shell=True, stderr=subprocess.DEVNULL)
        self.can_mount = probe.returncode == 0
        command = [*(["unshare", "-rm"] if self.can_mount else []), sys.executable, "-c"]
        code = f"import sys; sys.path[:] = {sys.path!r}; from tests.faults.forks import serve; serve()"
        self._server = subprocess.Popen([*command, code], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def call(self, function, *arguments):
        pickle.dump((function, arguments), self._server.stdin)
        self._server.stdin.flush()
        value, error = pickle.load(self._server.stdout)
        if error is not None:
            raise error
        return value

    def processes(self):
        """All that the calls have started and that still exists, whoever its parent was."""
        return psutil.Process(self._server.pid).children(recursive=True)

    @contextmanager
    def mounted(self, folder, *options):
        self.call(subprocess.check_call, ["mount", *options, folder])
        try:
            yield folder
        finally:
            self.call(subprocess.check_call, ["umount", "--lazy", folder])

    def close(self):
        for process in self.processes():
            with suppress(psutil.Error):
                process.kill()
        self._server.kill()
        self._server.communicate()


def _with_imports(function, arguments):
    before = set(sys.modules)
    return function(*arguments), [name for name in list(sys.modules) if name not in before]


def serve():
    """It never does any work itself, since a library's thread pool does not survive a fork."""
    requests, replies = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
    os.dup2(2, 1)
    warnings.simplefilter("ignore")
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    importlib.import_module("torch")
    while requests.peek(1):
        function, arguments = pickle.load(requests)
        gc.freeze()
        result, error = Child(_with_imports, function, arguments).outcome()
        value, imported = result or (None, [])
        for name in imported:  # The next call need not load them again.
            with suppress(Exception):
                importlib.import_module(name)
        pickle.dump((value, error), replies)
        replies.flush()
