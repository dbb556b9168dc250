"""Line two cached videos up in time, by their flow or, in a cache without any, by their tokens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy.ndimage import uniform_filter, uniform_filter1d

from tssl.cache.reader import FeatureCache
from tssl.cache.streams import FLOW, Track
from tssl.features.spans import unit
from tssl.video.frames import FLOW_FPS, FLOW_GRID

_BEFORE, _AFTER, _REACH = 1.0, 3.0, 6.0  # seconds: of a window's surroundings, and of the search for them
_COARSE, _FINE = 7, 14  # cells on a side of the flow
_LEAST_QUICK, _LEAST_SLOW, _LEAST_EVIDENCE = 0.12, 0.7, 0.45
_LEAST_TICKS, _BLOCK = 4, 1024
_MOVING = 6.0  # the root mean square of stored flow over the liveliest cells, above which it is no noise


class Framing(NamedTuple):
    """This says which share of a frame's height and width lies between black bars."""

    height: float = 1.0
    width: float = 1.0

    def nearby(self) -> list[Framing]:
        factors = [1.0] if self == (1, 1) else 1.05 ** np.arange(-3, 4)
        return [
            Framing(*(min(1, share * factor) if share < 1 else 1 for share in self)) for factor in factors
        ]


_FRAMINGS = [Framing(), Framing(0.62), Framing(0.78), Framing(1, 0.62), Framing(1, 0.78)]
_FRAMING_PAIRS = [(0, 0), *((n, 0) for n in range(1, 5)), *((0, n) for n in range(1, 5))]


@lru_cache(256)
def _pooling(cells: int, share: float) -> np.ndarray:
    """Return the matrix that averages the middle share of a side of the flow into this many cells."""
    edges, stored = FLOW_GRID * (0.5 + share * (np.arange(cells + 1) / cells - 0.5)), np.arange(FLOW_GRID)
    weights = (np.minimum(edges[1:, None], stored + 1) - np.maximum(edges[:-1, None], stored)).clip(0)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _view(rows: np.ndarray, cells: int, framing: Framing) -> np.ndarray:
    if rows.ndim == 2:  # these are tokens
        return rows
    return _pooling(cells, framing.height) @ rows @ _pooling(cells, framing.width).T


def _mirrored(flow: np.ndarray) -> np.ndarray:
    return flow[..., ::-1] * np.array([-1, 1], np.float32)[:, None, None]


def _quick(rows: np.ndarray) -> np.ndarray:
    """Return the rows without most of their slow change, at unit length unless nothing moves."""
    rows, noise = rows.reshape(len(rows), -1), 3 if rows.ndim > 2 else 1e-3
    rows = rows - rows.mean(0) * (noise < 1)
    padded = np.concatenate([rows[1:2], rows, rows[-2:-1]]) if len(rows) > 1 else rows.repeat(3, 0)
    quick = rows - 0.4 * (padded[2:] + padded[:-2])
    return quick / (np.linalg.norm(quick, axis=1, keepdims=True) + noise)


def _slow(rows: np.ndarray) -> np.ndarray:
    smooth = uniform_filter1d(rows.reshape(len(rows), -1), 3, 0)
    return smooth / (np.linalg.norm(smooth, axis=1, keepdims=True) + 1)


def _details(rows: np.ndarray, step: int) -> np.ndarray:
    """Return the fine, quick changes, whitened so that every direction counts alike.

    These are particular to one recording. A repeated action shares the slow changes and the few largest.
    """
    rows = (
        rows[2 * step :] - 2 * rows[step:-step] + rows[: -2 * step]
        if len(rows) > 2 * step + 1
        else rows - rows.mean(0)
    )
    rows = (rows - uniform_filter(rows, 3, axes=(2, 3)) if rows.ndim > 2 else rows).reshape(len(rows), -1)
    energy, axes = np.linalg.eigh(rows @ rows.T)
    return unit(
        (axes / np.sqrt(energy.clip(0) + 0.03 * energy.mean() + 1e-9) @ axes.T @ rows).reshape(1, -1)
    )[0]


def _at(track: Track, times: np.ndarray) -> np.ndarray:
    """Return the rows that are nearest to these rising times. Of tokens, that is view 0."""
    after = track.seconds.searchsorted(times).clip(max=len(track.seconds) - 1)
    before = (after - 1).clip(0)
    nearest = np.where(times - track.seconds[before] < track.seconds[after] - times, before, after)
    rows = track.rows[nearest[0] : nearest[-1] + 1][nearest - nearest[0]]
    return (rows[:, 0] if rows.ndim == 3 else rows).astype(np.float32)


class _Stretch(NamedTuple):
    recording: Recording
    times: np.ndarray
    rows: np.ndarray
    quick: np.ndarray  # [mirror, framing, tick, dim] views by which to line it up
    slow: np.ndarray


class Recording:
    """A recording gives a cached video's changes at regular ticks."""

    def __init__(self, cache: FeatureCache, video: str, duration: float) -> None:
        self.video, self.duration, self._cache = video, duration, cache
        self.has_flow = FLOW in cache.spec.streams
        self.track = (cache.reader(FLOW) if self.has_flow else cache).track(video)
        self.first, self.last = self.track.seconds[[0, -1]].tolist()
        gaps = np.diff(self.track.seconds)
        self.tick = 1 / FLOW_FPS if self.has_flow else max(1 / 30, float(np.median(gaps)) if len(gaps) else 1)
        self._latest: tuple[tuple[float, ...], list[np.ndarray]] = (), []

    @cached_property
    def tokens(self) -> Track:
        return self._cache.track(self.video)

    def times(self, start: float, end: float, tick: float) -> np.ndarray:
        first = math.ceil((max(start, self.first) - self.first) / tick - 0.01)
        return self.first + tick * np.arange(
            first, max(first, (min(end, self.last) - self.first) / tick) + 0.01
        )

    def stretch(self, start: float, end: float, tick: float) -> _Stretch:
        if self._latest[0] != (start, end, tick):
            rows = _at(self.track, times := self.times(start, end, tick))
            views = [_view(rows, _COARSE, framing) for framing in _FRAMINGS[: None if self.has_flow else 1]]
            sides = [views, list(map(_mirrored, views))] if self.has_flow else [views]
            quick, slow = (
                [list(map(_quick, side)) for side in sides],
                [[_slow(side[0])] for side in sides if self.has_flow],
            )
            self._latest = (start, end, tick), [times, rows, np.array(quick), np.array(slow)]
        return _Stretch(self, *self._latest[1])

    @cached_property
    def _changed_so_far(self) -> np.ndarray:
        seconds, found = self.track.seconds, []
        for start in range(0, len(seconds), _BLOCK):
            rows = _at(self.track, seconds[start : start + _BLOCK])
            rows = rows if self.has_flow else np.diff(rows, axis=0, prepend=rows[:1])
            found.append(np.abs(rows).reshape(len(rows), -1).mean(1))
        return np.cumsum(np.concatenate([[0], *found]))

    def liveliness(self, starts: np.ndarray, seconds: float) -> np.ndarray:
        """Return how much changes in this many seconds from each of these."""
        before, after = self._changed_so_far[self.track.seconds.searchsorted([starts, starts + seconds])]
        return after - before


@dataclass(frozen=True)
class Alignment:
    ours: Recording
    theirs: Recording
    span: tuple[float, float]  # the seconds of ours that were compared
    offset: float  # by how many seconds the same moment comes later in theirs
    tick: float
    mirrored: bool
    framings: tuple[Framing, Framing]
    evidence: float  # 1 is as much as a repeated action ever gives

    def _rows(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        a = _view(_at(self.ours.track, times), _COARSE, self.framings[0])
        b = _view(_at(self.theirs.track, times + self.offset), _COARSE, self.framings[1])
        return (_mirrored(a) if self.mirrored else a).reshape(len(a), -1), b.reshape(len(b), -1)

    def _moves_otherwise(self, times: np.ndarray) -> np.ndarray:
        """Return where one of the two clearly moves, and the other does not follow."""
        a, b = self._rows(times)
        products, own, other = (uniform_filter1d(np.vecdot(*pair), 5) for pair in ((a, b), (a, a), (b, b)))
        larger = np.maximum(own, other)
        return (larger > 8 * _MOVING**2) & (products < 0.2 * larger)

    def _look_distances(self, times: np.ndarray) -> np.ndarray:
        """Return 1 less the cosine of the tokens. Neighbours count too, since the two sample other frames."""
        ours, steps = unit(_at(self.ours.tokens, times)), (-0.4, 0, 0.4) if self.ours.has_flow else (0,)
        return 1 - np.max(
            [np.vecdot(ours, unit(_at(self.theirs.tokens, times + self.offset + step))) for step in steps], 0
        )

    def shared(self) -> tuple[float, float]:
        """Return the seconds of ours around the compared ones, up to where the two part or one ends."""
        start, end = max(0, -self.offset), min(self.ours.duration, self.theirs.duration - self.offset)
        times = self.ours.times(start, end, self.tick)
        blocks = np.array_split(times, -(-len(times) // _BLOCK))
        distances = np.concatenate(list(map(self._look_distances, blocks)))
        compared = (times >= self.span[0] - self.tick) & (times <= self.span[1] + self.tick)
        differs = distances > 0.15 + 3 * np.quantile(distances[compared], 0.2)
        if self.ours.has_flow:
            differs |= np.concatenate(list(map(self._moves_otherwise, blocks)))
        # A difference that is brief or sparse is noise. Those that are under a second apart count as one.
        least, ticks = max(2, np.clip((end - start) / 4, 0.4, 1.5) / self.tick), np.flatnonzero(differs)
        runs = np.split(ticks, 1 + np.flatnonzero(np.diff(ticks) > max(1, 0.8 / self.tick)))
        cuts = [(run[0], run[-1] + 1) for run in runs if len(run) >= least and len(run) > 0.4 * np.ptp(run)]
        stretches = np.array([0, *np.ravel(cuts), len(times)], int).reshape(-1, 2)
        first, stop = max(stretches.tolist(), key=lambda each: compared[each[0] : each[1]].sum())
        edges = [start, *(times[1:] - self.tick).tolist(), end]
        return edges[first], edges[stop]


class _Fit(NamedTuple):
    cosine: float  # the mean over the ticks that overlap
    shift: int  # the tick of theirs at which ours starts
    mirrored: bool
    framings: tuple[Framing, Framing]


def _best_fit(ours: np.ndarray, theirs: np.ndarray) -> _Fit:
    """Try every shift of two stretches' [mirror, framing, tick, dim] views. A long overlap is preferred."""
    ways = [
        (mirror, *pair) for mirror in range(len(ours)) for pair in _FRAMING_PAIRS if max(pair) < ours.shape[1]
    ]
    (mirrors, own, other), count, their_count = np.transpose(ways), ours.shape[2], theirs.shape[2]
    products, overlaps = (
        ours[mirrors, own] @ theirs[0, other].mT,
        np.convolve(np.ones(count), np.ones(their_count)),
    )
    sums = np.zeros((len(ways), len(overlaps)))
    for row in range(count):
        sums[:, count - 1 - row :][:, :their_count] += products[:, row]
    merits = sums / (overlaps + 8) * (overlaps >= min(_LEAST_TICKS, overlaps.max()))
    way, at = np.unravel_index((merits * np.where(own + other, 0.9, 1)[:, None]).argmax(), merits.shape)
    framings = _FRAMINGS[own[way]], _FRAMINGS[other[way]]
    return _Fit(sums[way, at] / overlaps[at], int(at) - count + 1, bool(mirrors[way]), framings)


def _judged(ours: _Stretch, theirs: _Stretch, fit: _Fit, half: int, tick: float) -> Alignment:
    """Return the alignment of a fit, moved by -1, 0 or 1 half ticks, with its evidence."""
    a = _mirrored(ours.rows) if fit.mirrored else ours.rows
    b, shift = (theirs.rows[1:] + theirs.rows[:-1]) / 2 if half else theirs.rows, fit.shift - (half < 0)
    span, evidence = (0.0, 0.0), -1.0
    if len(shared := np.arange(max(0, -shift), min(len(a), len(b) - shift))) >= 3:
        pair, step = (a[shared], b[shared + shift]), max(1, round(1 / FLOW_FPS / tick))
        x, y = (_details(_view(rows, _FINE, how), step) for rows, how in zip(pair, fit.framings, strict=True))
        # The stronger a motion is, the more of it a second take shares. Fewer ticks agree more by chance.
        usual = 0.107 * (min(rows.std() for rows in pair) + 2) ** 0.575 if ours.recording.has_flow else 0.3
        evidence = float((x @ y + 0.1) / max(0.2, usual) / math.exp(3 / (len(shared) + 1)))
        span = tuple(ours.times[shared[[0, -1]]].tolist())
    offset = float(theirs.times[0] - ours.times[0] + tick * (fit.shift + half / 2))
    return Alignment(
        ours.recording, theirs.recording, span, offset, tick, fit.mirrored, fit.framings, evidence
    )


def _refined(ours: _Stretch, theirs: _Stretch, fit: _Fit, tick: float) -> Alignment:
    """Adjust a fit by half a tick, as a trimmed copy needs, and then by the width of any bars."""
    tried = {0: _judged(ours, theirs, fit, 0, tick)}
    if tried[0].evidence < _LEAST_EVIDENCE / 2 or not ours.recording.has_flow:
        return tried[0]
    tried |= {half: _judged(ours, theirs, fit, half, tick) for half in (-1, 1)}
    half = max(tried, key=lambda half: tried[half].evidence)
    if tried[half].evidence < 0.7 * _LEAST_EVIDENCE or fit.framings == (Framing(), Framing()):
        return tried[half]
    fits = (
        fit._replace(framings=pair) for pair in product(fit.framings[0].nearby(), fit.framings[1].nearby())
    )
    return max((_judged(ours, theirs, each, half, tick) for each in fits), key=attrgetter("evidence"))


def align(ours: Recording, theirs: Recording, here: float, there: float) -> Iterator[Alignment]:
    """Yield likely alignments of two recordings that are alike at the seconds `here` and `there`."""
    tick = max(ours.tick, theirs.tick)
    scale = max(1, tick * 10)  # sparse tokens need a longer stretch

    def around(recording: Recording, second: float, reach: float) -> _Stretch:
        end = min(recording.last, second + scale * (_AFTER + reach))
        return recording.stretch(max(0, second - scale * (_BEFORE + reach)), end, tick)

    a, b = around(ours, here, 0), around(theirs, there, _REACH)
    quick = _best_fit(a.quick, b.quick)
    if quick.cosine >= _LEAST_QUICK and (found := _refined(a, b, quick, tick)).evidence >= _LEAST_EVIDENCE:
        yield found
    # If a copy's ticks cover other frames, or frames repeat, only the slow changes may agree.
    if ours.has_flow and (slow := _best_fit(a.slow, b.slow)).cosine >= _LEAST_SLOW:
        found = _judged(a, b, slow, 0, tick)
        if found.span != (0, 0):
            yield found
