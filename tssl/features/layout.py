"""The layout says where in the frame things move, and which way. Only it tells left from right."""

from dataclasses import dataclass

import numpy as np

from tssl.cache.streams import Rows, Track
from tssl.features.spans import span_means, unit
from tssl.video.frames import FLOW_GRID

_GRID = 4


@dataclass(frozen=True)
class _CoarseRows:
    """Each row sums the stored flow to the right, down, left and up, in each cell of a coarse grid."""

    flow: Rows

    def __getitem__(self, rows: slice) -> np.ndarray:
        stored, cell = self.flow[rows], np.eye(_GRID, dtype=np.float32).repeat(FLOW_GRID // _GRID, axis=0)
        signed = np.concatenate([stored, -stored], axis=1).clip(0).astype(np.float32)
        return (cell.T @ signed @ cell).reshape(len(stored), 4 * _GRID**2)


def layout(flow: Track, spans: np.ndarray) -> np.ndarray:
    return unit(np.sqrt(span_means(Track(_CoarseRows(flow.rows), flow.seconds), spans)))


def mirrored_layouts(layouts: np.ndarray) -> np.ndarray:
    """Return the layouts that the same videos have in a mirror."""
    return layouts.reshape(-1, 4, _GRID, _GRID)[:, [2, 1, 0, 3], :, ::-1].reshape(layouts.shape)
