"""Checking and normalizing arrays of vectors, which have the shape (row, dimension)."""

from typing import Any

import numpy as np

from workbench._lazy import is_instance
from workbench.errors import InvalidValue


def as_vectors(name: str, vectors: Any, dim: int | None = None, each: str = "vector") -> np.ndarray:
    """A user's array or tensor as floats of shape (row, dimension). If ``dim`` is given, one vector is one row."""
    try:
        array = np.asarray(vectors.detach().float().cpu() if is_instance(vectors, "torch", "Tensor") else vectors)
    except ValueError:
        raise InvalidValue(f"The rows of {name} differ in length; all must have one dimension.") from None
    array = array[None] if array.ndim == 1 and dim is not None else array
    if array.ndim != 2 or array.dtype.kind not in "fiub" or not array.shape[1]:
        raise InvalidValue(f"{name} is {array.dtype} of shape {array.shape}; give numbers, a row for each {each}.")
    if dim not in (None, array.shape[1]):
        raise InvalidValue(
            f"{name} has {array.shape[1]} dimensions, and the index has {dim}; use the embedder that built it."
        )
    return array if array.dtype.kind == "f" else array.astype(np.float32)


def check_finite(name: str, vectors: np.ndarray, rows: np.ndarray | None = None) -> np.ndarray:
    """Refuse rows whose scores would not be finite. If they are part of a larger array, ``rows`` numbers them."""
    with np.errstate(over="ignore", invalid="ignore"):
        finite = np.isfinite(np.einsum("ij,ij->i", vectors, vectors, dtype=np.float32, casting="same_kind"))
    if not finite.all():
        row = finite.argmin()
        raise InvalidValue(
            f"Row {row if rows is None else rows[row]:,} of {name} holds NaN, infinity or values whose products are "
            "too large for float32; correct it."
        )
    return vectors


def normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
