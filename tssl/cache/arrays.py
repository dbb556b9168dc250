"""Each array is one uncompressed zarr v3 chunk. zarr writes the metadata, and the chunk is a plain file."""

import math
import mmap
import sys
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from tssl._core.artefact import read_json, write_json, zarr_group
from tssl._core.errors import TsslError

MODEL = "model"
_MODEL_ARRAYS = ("xml", "weights")


def write_group(path: Path, attributes: dict[str, Any] | None = None) -> None:
    path.mkdir(exist_ok=True)
    write_json(path / "zarr.json", zarr_group(attributes or {}), indent=None)


def chunk_path(array: Path, dimensions: int) -> Path:
    return array / ".".join(["c", *["0"] * dimensions])


def describe_array(array: Path, shape: tuple[int, ...], dtype: str, dimensions: tuple[str, ...]) -> None:
    """Write the metadata for a chunk that is already there."""
    import zarr

    zarr.create_array(
        array,
        shape=shape,
        chunks=tuple(max(1, length) for length in shape),
        dtype=dtype,
        compressors=None,
        chunk_key_encoding={"name": "default", "separator": "."},
        dimension_names=dimensions,
        fill_value=math.nan if np.dtype(dtype).kind == "f" else 0,  # plain zarr shows a lost chunk as NaN
    )


def write_array(array: Path, values: np.ndarray, *dimensions: str) -> None:
    array.mkdir()
    chunk_path(array, values.ndim).write_bytes(values.tobytes())
    describe_array(array, values.shape, values.dtype.name, dimensions)


def map_array(chunk: Path, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    with chunk.open("rb") as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    if sys.platform != "win32":
        mapped.madvise(mmap.MADV_RANDOM)  # else a cold read of one token fetches megabytes around it
    return np.frombuffer(mapped, dtype).reshape(shape)


def write_model(folder: Path, model: tuple[bytes, ...]) -> None:
    """Store a quantised model (OpenVINO's XML and weights) in a cache or an index."""
    write_group(folder / MODEL, {"crc32": [zlib.crc32(data) for data in model]})
    for name, data in zip(_MODEL_ARRAYS, model, strict=True):
        write_array(folder / MODEL / name, np.frombuffer(data, np.uint8), "byte")


def read_model(folder: Path) -> tuple[bytes, ...]:
    checksums = read_json(folder / MODEL / "zarr.json")["attributes"]["crc32"]
    chunks = [chunk_path(folder / MODEL / name, 1) for name in _MODEL_ARRAYS]
    model = tuple(chunk.read_bytes() for chunk in chunks if chunk.exists())
    if [zlib.crc32(data) for data in model] != checksums:
        raise TsslError(
            f"{folder / MODEL} is damaged; restore it from a copy, or make that cache or index again"
        )
    return model
