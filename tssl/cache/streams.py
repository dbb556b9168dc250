"""A stream is one named array for each video, with times of its own. All streams are stored alike."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from tssl.video.frames import FLOW_FPS, FLOW_GRID

TOKENS, FLOW, MOVING, TEXT = "tokens", "flow", "moving", "text"
# The moving stream pools patch tokens by their motion. A left and a right direction share one pool.
POOLS = ("up", "up and sideways", "sideways", "down and sideways", "down")


class Stream(NamedTuple):
    """This describes a stream's rows. Each entry along a row's first axis has a checksum."""

    name: str
    shape: tuple[int, ...]  # of a row
    dtype: str
    axes: tuple[str, ...]  # the names of the rows' axis and of a row's own

    @property
    def folder(self) -> str:
        """Return the cache's subfolder that holds the parts of this stream."""
        return "parts" if self.name == TOKENS else self.name

    @property
    def row_bytes(self) -> int:
        return int(np.prod(self.shape)) * np.dtype(self.dtype).itemsize


def all_streams(views: int, dim: int, text_dim: int) -> dict[str, Stream]:
    """Return every stream that a cache can have."""
    return {
        TEXT: Stream(TEXT, (1, text_dim), "<f2", ("frame", "view", "dim")),
        FLOW: Stream(FLOW, (2, FLOW_GRID, FLOW_GRID), "<i1", ("tick", "component", "row", "column")),
        MOVING: Stream(MOVING, (len(POOLS), dim + 1), "<f2", ("frame", "pool", "dim")),
        TOKENS: Stream(TOKENS, (views, dim), "<f2", ("frame", "view", "dim")),
    }


class Rows(Protocol):
    """Rows are an array, or a stand-in that reads from disk only the slices that are asked for."""

    def __getitem__(self, rows: slice, /) -> np.ndarray: ...


class Track(NamedTuple):
    """A track is one video's rows of one stream."""

    rows: Rows
    seconds: np.ndarray


type Tracks = Mapping[str, Track]  # one video's, by the stream's name


def covered_seconds(last: Any, rows: Any, of_flow: bool) -> np.ndarray:
    """Return the length of videos whose last row is this long after their start. A still has none."""
    return last + (last > 0) / FLOW_FPS if of_flow else last * rows / np.maximum(1, rows - 1)
