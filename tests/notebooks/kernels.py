"""A pytest plugin: the kernels that nbval and papermill start in this process use Unix sockets.

Jupyter chooses a kernel's TCP ports a moment before the kernel binds them, and now and then another test takes one.
"""

import os
import tempfile
import uuid

from jupyter_client import KernelManager

_FOLDER = tempfile.TemporaryDirectory(dir="/tmp")  # A socket's path must be short.
_initialise = KernelManager.__init__


def _on_unix_sockets(self, *arguments, **settings):
    _initialise(self, *arguments, transport="ipc", ip=os.path.join(_FOLDER.name, uuid.uuid4().hex), **settings)


def pytest_configure():
    KernelManager.__init__ = _on_unix_sockets


def pytest_unconfigure():
    _FOLDER.cleanup()
