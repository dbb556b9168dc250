"""An index of windows proposes the pairs of videos that may be duplicates."""

from collections.abc import Callable, Iterator, Mapping
from itertools import batched
from typing import NamedTuple

import numpy as np

from tssl._core.progress import Phase, Progress
from tssl.cache.reader import FeatureCache
from tssl.features.layout import layout, mirrored_layouts
from tssl.features.windows import HOPS, MOMENT_SECONDS, window_spans
from tssl.search.alignment import Recording
from tssl.search.builder import SubIndexBuilder, too_sparse
from tssl.search.subindex import SubIndex

_STRETCH_SECONDS = 15  # each gives one query
_NEIGHBOURS, _CANDIDATES, _MIRRORED, _VIDEOS_AT_ONCE = 60, 5, 2, 256
_MOTION = 0.7  # its share of the score; in one scene, appearance alone would miss a darkened copy


class Candidate(NamedTuple):
    video: str
    other: str
    here: float  # the seconds at which a window of each are alike
    there: float


def _asked_windows(recording: Callable[[str], Recording], video: str, count: int) -> list[int]:
    """Return the numbers of a video's first window, and of the liveliest in each stretch."""
    if count == 1:
        return [0]
    lively = recording(video).liveliness(np.arange(count) * MOMENT_SECONDS / HOPS, MOMENT_SECONDS)
    stretches = np.array_split(np.arange(count), 2 + int(recording(video).duration // _STRETCH_SECONDS))
    return sorted({0, *(int(each[lively[each].argmax()]) for each in stretches if len(each))})


def _mirror_queries(subindex: SubIndex, stored: np.ndarray, layouts: np.ndarray) -> np.ndarray:
    """Return queries for mirror images. Only the layout can be mirrored, so the rest counts less."""
    mirrored = subindex.fusion.weighted(subindex.components(stored) | {"layout": mirrored_layouts(layouts)})
    widths = [subindex.fusion.statistics[name].shape[1] for name in subindex.weights]
    return mirrored * np.repeat([1 if name == "layout" else 0.15 for name in subindex.weights], widths)


def candidates(
    cache: FeatureCache, first: Mapping[str, str], recording: Callable[[str], Recording], progress: Progress
) -> Iterator[Candidate]:
    """Yield the videos that are nearest to some windows of each. `first` stands in for identical files."""
    window = 0.0 if too_sparse(cache, MOMENT_SECONDS) else MOMENT_SECONDS
    (subindex := SubIndexBuilder(cache, None, window, False, progress).build()).tune(0.95)
    starts, videos, counts = subindex.starts, subindex.videos, np.diff(subindex.starts).tolist()
    has_flow = "layout" in subindex.weights
    wanted = [n for n, video in enumerate(videos) if first[video] == video]

    def nearest(video: str, rows: np.ndarray, most: int) -> list[tuple[str, float]]:
        found = {video: 0.0}
        for row, owner in zip(rows, starts.searchsorted(rows, "right") - 1, strict=True):
            found.setdefault(first[videos[owner]], float(row - starts[owner]) * window / HOPS)
            if len(found) > most:
                break
        return list(found.items())[1:]

    with Phase(progress, "Comparing", "videos", len(wanted)) as phase:
        for group in batched(wanted, _VIDEOS_AT_ONCE, strict=False):
            windows = {n: np.array(_asked_windows(recording, videos[n], counts[n])) for n in group}
            asked = [(n, at) for n in group for at in windows[n].tolist()]
            stored = subindex.store.vectors(np.array([starts[n] + at for n, at in asked]))
            queries = [stored * subindex.scales(_MOTION if has_flow else 0)]
            if has_flow:
                layouts = [
                    layout(recording(videos[n]).track, window_spans(0, window, windows[n])) for n in group
                ]
                queries.append(_mirror_queries(subindex, stored, np.concatenate(layouts)))
            depth = _NEIGHBOURS + min(2000, max(counts[n] for n in group))  # its own windows come first
            found = [subindex.store.search(side, depth, subindex.probes[1])[1] for side in queries]
            for (n, at), *sides in zip(asked, *found, strict=True):
                for rows, most in zip(sides, (_CANDIDATES, _MIRRORED), strict=False):
                    for other, there in nearest(videos[n], rows[rows >= 0], most):
                        yield Candidate(videos[n], other, at * window / HOPS, there)
                phase.advance(not at)
