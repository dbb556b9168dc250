"""Named arrays are stored as safetensors."""

from collections.abc import Mapping

import numpy as np
import safetensors.numpy


def safetensors_bytes(arrays: Mapping[str, np.ndarray]) -> bytes:
    """The arrays are made contiguous first, since safetensors ignores their strides."""
    return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
