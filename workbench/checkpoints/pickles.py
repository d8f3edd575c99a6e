"""Reading the pickles in other programs' checkpoints safely, with allow-lists of the names that they may use."""

import argparse
import io
import pickle
import pickletools
import re
import warnings
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np
import torch

from workbench.checkpoints.files import reading
from workbench.store.pickles import RestrictedUnpickler, refuse_name


class StandIn:
    """A placeholder for a pickled object whose class we do not import. It keeps the object's ``state``."""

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
    *(
        f"megatron.core.transformer.enums.{name}"
        for name in ("InferenceCudaGraphScope", "CudaGraphScope", "CudaGraphModule")
    ),
    *(f"megatron.core.rerun_state_machine.Rerun{name}" for name in ("Mode", "State", "Diagnostic")),
    "megatron.core.optimizer.optimizer_config.OptimizerConfig",
    *("signal.Signals", "torch._C.Generator", "pathlib.PosixPath", "pathlib._local.PosixPath"),
    *(f"{root}fp16.loss_scaler.{name}" for root in ("", "megatron.") for name in ("LossScaler", "DynamicLossScaler")),
]
_RECONSTRUCT = np.empty(0).__reduce__()[0]
_ALLOWED: list[Any] = [
    argparse.Namespace,
    SimpleNamespace,
    np.ndarray,
    np.dtype,
    np.dtypes.UInt32DType,  # The state of NumPy's random generator.
    (_RECONSTRUCT, "numpy.core.multiarray._reconstruct"),
    (_RECONSTRUCT, "numpy._core.multiarray._reconstruct"),
    *((StandIn, name) for name in _STAND_INS),
]
_RECORDS = ("torch.serialization._get_layout", "pathlib.PosixPath", "pathlib._local.PosixPath", "pathlib.WindowsPath")
_RECORD_MODULES = ("torch.distributed.checkpoint.", "megatron.core.dist_checkpointing.strategies.torch.MCore")


def load_torch_file(file: Path, content: IO[bytes] | None = None, device: str = "cpu") -> Any:
    """Load what ``torch.save`` wrote to ``file``, or to its part ``content``. A zip file is memory-mapped."""
    # safe_globals removes its entries on exit, so those that the user has already allowed are not passed to it.
    allowed = [entry for entry in _ALLOWED if entry not in torch.serialization.get_safe_globals()]
    with reading(file), torch.serialization.safe_globals(allowed), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected pickle protocol")
        if mapped := content is None and zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:  # torch checks no CRC, so check that of the settings and shapes.
                for entry in archive.infolist():
                    if entry.filename.endswith("/data.pkl") and entry.CRC:  # torch.save can be told to write no CRC.
                        archive.read(entry)
        try:
            return torch.load(content or file, map_location=device, weights_only=True, mmap=mapped)
        except pickle.UnpicklingError as error:
            if named := re.search(r"GLOBAL (\S+)", str(error)):
                raise refuse_name(file, named[1]) from None
            raise ValueError("it is not a pickle of tensors") from None


def map_archived_tensor(file: Path, archive: np.ndarray) -> torch.Tensor:
    """Return the tensor that ``torch.save`` wrote as the bytes ``archive`` of ``file``, as a view of these bytes."""
    import pyarrow as pa

    layout = load_torch_file(file, pa.BufferReader(archive), "meta")
    storage = layout.untyped_storage()
    start = storage._checkpoint_offset  # noqa: SLF001 - torch's notes on serialization document it
    values = torch.frombuffer(archive[start : start + storage.nbytes()], dtype=layout.dtype)
    return values.as_strided(layout.shape, layout.stride(), layout.storage_offset())


def _record_class(name: str) -> Any:
    """Return the object to use for a name in Distributed Checkpoint's metadata, or None if it is not allowed."""
    module, _, attribute = name.rpartition(".")
    if module == "torch" and isinstance(vars(torch).get(attribute), torch.dtype):
        return vars(torch)[attribute]
    if name == "torch.Size":
        return tuple
    if name.startswith(_RECORD_MODULES) or name in _RECORDS:
        return type(attribute, (StandIn,), {})  # Each is a new class, because a pickle can set a class's attributes.
    return None


def load_records(file: Path) -> Any:
    """Load Distributed Checkpoint's ``.metadata`` with a ``StandIn`` for each object, so that no class is imported."""
    with reading(file):
        content = file.read_bytes()
        # The unpickler allocates its memo up to the largest index, so one damaged index could take all the memory.
        for operation, argument, _ in pickletools.genops(content):
            if operation.name.endswith("PUT") and int(argument or 0) > len(content):
                raise ValueError("its table of objects is larger than the file")
        return RestrictedUnpickler(io.BytesIO(content), file, _record_class).load()
