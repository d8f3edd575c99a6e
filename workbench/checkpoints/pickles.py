"""Other people's pickles, read so that nothing outside an allow-list is ever called."""

from __future__ import annotations

import argparse
import io
import pickle
import pickletools
import re
import warnings
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch

from workbench.checkpoints.source import reading
from workbench.errors import InvalidValue


class StandIn:
    """Takes the place of an object whose class is never imported, and keeps its ``state``. It is never written."""

    state: Any = None

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


_STAND_INS = [
    "_io.BytesIO",  # Transformer Engine's _extra_state
    *(
        f"megatron.{module}.{name}"
        for module in ("model.enums", "core.enums", "legacy.model.enums", "core.transformer.enums")
        for name in ("ModelType", "AttnMaskType", "AttnType", "AttnBackend", "LayerType")
    ),
    *(f"{root}fp16.loss_scaler.{name}" for root in ("", "megatron.") for name in ("LossScaler", "DynamicLossScaler")),
]
_RECONSTRUCT = np.empty(0).__reduce__()[0]
_ALLOWED: list[Any] = [
    argparse.Namespace,
    np.ndarray,
    np.dtype,
    np.dtypes.UInt32DType,  # The state of NumPy's random generator.
    (_RECONSTRUCT, "numpy.core.multiarray._reconstruct"),
    (_RECONSTRUCT, "numpy._core.multiarray._reconstruct"),
    *((StandIn, name) for name in _STAND_INS),
]
_RECORDS = ("torch.serialization._get_layout", "pathlib.PosixPath", "pathlib._local.PosixPath", "pathlib.WindowsPath")


def _refusal(file: Path, name: str) -> InvalidValue:
    return InvalidValue(
        f"{file} is a pickle that names {name}, which is not on the allow-list, so it was not loaded and nothing in "
        "it ran. If you trust the file, load it where it was made, and save it again without that object."
    )


def load_torch_file(file: Path, content: IO[bytes] | None = None) -> Any:
    """What ``torch.save`` wrote to ``file``, or to its part ``content``. A zip file's tensors are mapped, not read."""
    # On leaving, torch withdraws all that it was given, even what the user had allowed before.
    allowed = [entry for entry in _ALLOWED if entry not in torch.serialization.get_safe_globals()]
    with reading(file), torch.serialization.safe_globals(allowed), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected pickle protocol")
        try:
            mapped = content is None and zipfile.is_zipfile(file)
            return torch.load(content or file, map_location="cpu", weights_only=True, mmap=mapped)
        except pickle.UnpicklingError as error:
            if named := re.search(r"GLOBAL (\S+)", str(error)):
                raise _refusal(file, named[1]) from None
            raise ValueError("it is not a pickle of tensors") from None


def load_records(file: Path) -> Any:
    """Distributed Checkpoint's ``.metadata``, with a ``StandIn`` for each object. None of its classes is imported."""

    class Reader(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
                return vars(torch)[name]
            if (module, name) == ("torch", "Size"):
                return tuple
            if module.startswith("torch.distributed.checkpoint.") or f"{module}.{name}" in _RECORDS:
                return type(name, (StandIn,), {})  # A class of its own, since a pickle can set a class's attributes.
            raise _refusal(file, f"{module}.{name}")

    with reading(file):
        content = file.read_bytes()
        for operation, argument, _ in pickletools.genops(content):
            if operation.name.endswith("PUT") and int(argument or 0) > len(content):  # It would be allocated.
                raise ValueError("its table of objects is larger than the file")
        return Reader(io.BytesIO(content)).load()
