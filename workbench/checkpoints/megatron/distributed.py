"""Megatron Core's ``torch_dist`` form, which is PyTorch's Distributed Checkpoint with the layers on a first axis.

Each piece of a tensor is a whole ``torch.save`` archive inside a ``.distcp`` file, and ``.metadata`` says where.
"""

import io
import pickle
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench import store
from workbench.checkpoints.files import WeightsFile, read_settings, reading
from workbench.checkpoints.megatron import names
from workbench.checkpoints.megatron.shards import Stored, read_common
from workbench.checkpoints.pickles import load_records, load_torch_file, map_archived_tensor
from workbench.checkpoints.pieces import Piece, Shape
from workbench.errors import InvalidValue

_COMMON_STATE = "common_state/shard_0_1"  # Since 0.19, this entry stands for common.pt.
_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def is_distributed(folder: Path) -> bool:
    return (folder / "common.pt").exists() or (folder / "metadata.json").exists()


def _bytes_at(file: Path, start: int, length: int) -> np.ndarray:
    return np.memmap(file, np.uint8, "c", start, length)


def _read_piece(place: tuple[Path, int, int], sizes: Shape, layer: int | None) -> Tensor:
    with reading(place[0]):
        tensor = map_archived_tensor(place[0], _bytes_at(*place)).reshape(sizes)
        return tensor if layer is None else tensor[layer]


def _places(folder: Path, records: Any) -> dict[tuple[str, Shape | None], tuple[Path, int, int]]:
    """Map the name and offsets of each piece to its file, and its start and length there."""
    places = {}
    for index, record in records.state["storage_data"].items():
        start, length = record.state["offset"], record.state["length"]
        with reading(file := folder / Path(record.state["relative_path"]).name):
            if min(start, length) < 0 or file.stat().st_size < start + length:
                raise EOFError(f"it ends before byte {start + length:,}")
        places[index.state["fqn"], index.state.get("offset")] = file, start, length
    return places


def read_distributed(folder: Path) -> Stored:
    backend = read_settings(folder / "metadata.json").get("sharded_backend")
    if backend != "torch_dist":
        raise InvalidValue(f"{folder} was saved with the {backend!r} backend; save it as 'torch_dist' or 'torch'.")
    records = load_records(folder / ".metadata")
    with reading(folder / ".metadata"):
        places = _places(folder, records)
        if (common := places.get((_COMMON_STATE, None))) and not (folder / "common.pt").exists():
            stored = read_common(common[0], load_torch_file(common[0], io.BytesIO(_bytes_at(*common).data))[0])
        else:
            stored = read_common(folder / "common.pt", load_torch_file(folder / "common.pt"))
        engine = stored.args.get("transformer_impl") == "transformer_engine"
        stored.names = "transformer_engine" if engine else "local"  # The names that its files for each rank would have.
        for name, record in records.state["state_dict_metadata"].items():
            if re.match(r"(chained_\d+\.)?optimizer\.", name):
                stored.has_optimizer = True
            elif record.state and "_extra_state" not in name:
                dtype, key = record.state["properties"].state[0], names.usual_spelling(name)
                if not isinstance(dtype, torch.dtype):
                    raise TypeError(f"{name} has no tensor type")
                for chunk in record.state["chunks"]:
                    offsets, sizes = (tuple(map(int, chunk.state[field])) for field in ("offsets", "sizes"))
                    file, _, length = place = places[name, offsets]
                    read = partial(_read_piece, place, sizes)
                    if not re.search(r"\.layers\.(?!\d)", key):
                        stored.add(key, file, Piece(offsets, sizes, dtype, partial(read, None)))
                        continue
                    for layer in range(min(sizes[0], length)):  # The length limits a damaged layer count.
                        piece = Piece(offsets[1:], sizes[1:], dtype, partial(read, layer))
                        stored.add(key.replace(".layers.", f".layers.{offsets[0] + layer}."), file, piece)
    return stored


@dataclass(frozen=True)
class Entry:
    """One archive to write: a piece of the tensor ``name`` of the whole ``shape``, or else an empty extra state."""

    name: str
    shape: Shape = ()
    piece: Piece | None = None


def write_entries(file: Path, entries: Iterable[Entry]) -> None:
    """Write one piece at a time. The file ends with the place of each, so that a resumed conversion finds them."""
    from torch.utils.serialization import config

    ends = []
    # torch never checks these CRCs, and computing them would take as long as writing.
    with WeightsFile(file) as stream, config.patch({"save.compute_crc32": False}):  # type: ignore[attr-defined]
        for entry in entries:
            try:
                torch.save([None] if entry.piece is None else entry.piece.read(), stream)
            except RuntimeError as error:  # torch hides a failed write, such as on a full disk, behind its own error.
                raise error.__context__ or error from None
            ends.append(stream.tell())
        stream.write(np.array(ends, "<i8").tobytes())


def write_description(folder: Path, files: Mapping[str, list[Entry]], common: dict[str, Any]) -> None:
    """Write the files that describe the ``.distcp`` files in ``folder``, which ``write_entries`` has written."""
    from torch.distributed.checkpoint import metadata as dcp
    from torch.distributed.checkpoint.filesystem import _StorageInfo  # The format pickles this class by name.

    described: dict[str, Any] = {}
    places = {}
    for name, entries in files.items():
        ends = np.fromfile(folder / name, "<i8", offset=(folder / name).stat().st_size - 8 * len(entries)).tolist()
        for entry, start, end in zip(entries, [0, *ends], ends, strict=False):
            piece = entry.piece
            index = dcp.MetadataIndex(entry.name, None if piece is None else piece.offsets)
            places[index] = _StorageInfo(name, start, end - start)
            if piece is None:
                described[entry.name] = dcp.BytesStorageMetadata()
                continue
            whole = dcp.TensorStorageMetadata(dcp.TensorProperties(piece.dtype), torch.Size(entry.shape), [])
            chunk = dcp.ChunkStorageMetadata(torch.Size(piece.offsets), torch.Size(piece.sizes))
            described.setdefault(entry.name, whole).chunks.append(chunk)
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(described, {}, places)))
    store.write_json(folder / "metadata.json", _BACKENDS)
    torch.save(common, folder / "common.pt")
