"""A step is a quarter of a second. Timelines work on a short vector for each, made from every stream.

Unlike a video's feature, a step keeps where things move, and tells left from right.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tssl._core.progress import Phase, Progress
from tssl.cache.reader import FeatureCache
from tssl.cache.streams import FLOW, MOVING, TEXT, TOKENS, Track, Tracks
from tssl.features.motion import directions
from tssl.features.readout import span_components
from tssl.features.spans import Components, joined, row_ranges, unit
from tssl.features.threads import in_threads
from tssl.temporal.head import Head
from tssl.temporal.samplers import CLIP_FRAMES
from tssl.temporal.tubes import moving_tubes
from tssl.video.frames import FLOW_FPS
from tssl.video.histograms import DIRECTIONS, frame_histograms

STEP_SECONDS = 0.25
WIDTH = 32  # of each component
# Each component's share of a step's variance, up to a common scale.
APPEARANCE = {"static": 0.5, "moving": 1.0, "directions": 1.0, TEXT: 1.0}
_WEIGHTS = APPEARANCE | {"flow": 2.0, "boundaries": 1.0, "pattern": 1.0, "order": 0.5, "change": 0.5}
_TUBES = 12  # that the head reads, at every other step
_STEPS_AT_ONCE, _SAMPLES, _SAMPLE_STEPS = 128, 64, 32
_SETTLED_STEPS = 10  # the mean of a recording that is much shorter than this says what happens, not where


def step_times(duration: float) -> np.ndarray:
    """Return the second in the middle of each step of a video."""
    return (np.arange(max(1, math.ceil(duration / STEP_SECONDS - 0.01))) + 0.5) * STEP_SECONDS


def recording_mean(steps: np.ndarray) -> np.ndarray:
    """Return what all steps of a recording share, such as its light and its camera's place."""
    return steps.sum(0, np.float32) / (len(steps) + _SETTLED_STEPS)


def _around(track: Track, times: np.ndarray, seconds: float) -> Track:
    rows = slice(*row_ranges(track.seconds, np.array([[times[0] - seconds, times[-1] + seconds]]))[0])
    return Track(track.rows[rows], track.seconds[rows])


def resampled(track: Track, times: np.ndarray) -> np.ndarray:
    """Return a row for each time: sparse rows are interpolated, and dense ones are averaged over a step."""
    reach = max(0.75 * STEP_SECONDS, np.ptp(track.seconds[[0, -1]]) / max(1, len(track.seconds) - 1))
    near = _around(track, times, reach)
    gaps = np.abs(times[:, None] - near.seconds).astype(np.float32)
    weights = np.maximum(0, 1 - gaps / float(reach)) + np.float32(1e-6) * (gaps == gaps.min(1, keepdims=True))
    return np.tensordot(weights / weights.sum(1, keepdims=True), near.rows[:].astype(np.float32), 1)


def _tube_outputs(head: Head, histograms: Tensor, seconds: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the head's mean output for the tubes that move most around each of these times."""
    clips = np.searchsorted(seconds, times)[:, None] + np.arange(CLIP_FRAMES) - CLIP_FRAMES // 2
    if head.settings.shuffle_frames:
        clips = np.random.default_rng(head.settings.seed).permuted(clips, axis=1)
    tubes, weights = moving_tubes(histograms, torch.from_numpy(clips.clip(0, len(seconds) - 1)), _TUBES)
    outputs = head.embed_clips("order", tubes.flatten(0, 1).numpy()).reshape(len(times), _TUBES, -1)
    return np.vecmat((weights / (weights.sum(1, keepdim=True) + 0.01)).numpy(), outputs)


def _of_flow(flow: Track, times: np.ndarray, head: Head | None) -> Components:
    near = _around(flow, times, 0.6)
    histograms, seconds = frame_histograms(torch.from_numpy(near.rows[:])), near.seconds - 0.5 / FLOW_FPS
    planes = histograms.permute(0, 3, 1, 2)
    fine, coarse = (
        np.sqrt(resampled(Track(F.adaptive_avg_pool2d(some, side).flatten(1).numpy(), seconds), times))
        for some, side in ((planes[:, :DIRECTIONS], 7), (planes, 4))
    )
    votes = coarse[:, : DIRECTIONS * 4**2]
    pattern = votes / np.sqrt(np.square(votes).mean(1, keepdims=True) + 0.002)  # whatever the speed
    found = {"flow": fine, "boundaries": coarse, "pattern": pattern}
    if head is not None and head.settings.motion:
        found["order"] = resampled(
            Track(_tube_outputs(head, histograms, seconds, times[::2]), times[::2]), times
        )
    return found


def _wide_steps(
    tracks: Tracks, times: np.ndarray, mean_patch: np.ndarray | None, head: Head | None
) -> Components:
    found = {"static": resampled(tracks[TOKENS], times)[:, 0]}
    if TEXT in tracks:
        found[TEXT] = unit(resampled(tracks[TEXT], times)[:, 0])
    if mean_patch is not None:
        pools = resampled(tracks[MOVING], times)
        moving = (pools[..., :-1] - pools[..., -1:] * mean_patch).sum(1)
        found |= {"moving": moving, "directions": directions(pools, mean_patch)}
    if FLOW in tracks:
        found |= _of_flow(tracks[FLOW], times, head)
    if head is not None and not head.settings.motion:
        read = span_components([(tracks, times[:, None] + [-0.5, 0.5])], head)
        found |= {name: read[name] for name in head.component_shares()}
    return found


def _axes(centred: np.ndarray, weight: float) -> np.ndarray:
    """Return [dim, WIDTH] principal axes, a little whitened, along which the variances add up to `weight`."""
    rows = torch.from_numpy(centred)
    basis = torch.randn(rows.shape[1], WIDTH + 16, generator=torch.Generator().manual_seed(0))
    for _ in range(3):  # randomised, since all axes of a wide component would take seconds
        basis = torch.linalg.qr(rows.T @ (rows @ basis))[0]
    _, sizes, turn = torch.linalg.svd(rows @ basis, full_matrices=False)
    axes = (basis @ turn.T / (sizes + 1e-3 * sizes[0] + 1e-9) ** 0.25)[:, :WIDTH]
    axes *= (weight / ((rows @ axes).square().mean(0).sum() + 1e-6 * axes.square().sum(0).mean())) ** 0.5
    return F.pad(axes, (0, WIDTH - axes.shape[1])).numpy()


@dataclass(frozen=True)
class StepReader:
    """This reads steps, and reduces each of their components to axes that were fitted without labels."""

    fitted: Mapping[str, np.ndarray]
    head: Head | None

    @classmethod
    def fit(cls, cache: FeatureCache, video_ids: Sequence[str], head: Head | None) -> Self:
        if head is not None:
            head.check_fits(cache.spec, cache.path)
        rng, durations = np.random.default_rng(0), cache.durations[cache.positions(video_ids)]
        ends = np.cumsum(np.maximum(1, durations // (_SAMPLE_STEPS * STEP_SECONDS)).astype(int))
        sample, steps, fitted = [], 0, {}
        for pick in rng.permutation(ends[-1]):
            video = int(np.searchsorted(ends, pick, side="right"))
            times = step_times(durations[video])[(ends[video] - 1 - pick) * _SAMPLE_STEPS :][:_SAMPLE_STEPS]
            sample.append((cache.tracks(video_ids[video]), times))
            if (steps := steps + len(times)) >= _SAMPLES * _SAMPLE_STEPS:
                break
        if MOVING in cache.spec.streams:
            pools = np.sum([resampled(tracks[MOVING], times).sum((0, 1)) for tracks, times in sample], 0)
            fitted["mean patch"] = pools[:-1] / max(pools[-1], 1e-12)
        wide = joined(
            list(in_threads(_wide_steps, ((*each, fitted.get("mean patch"), head) for each in sample)))
        )
        for name, rows in wide.items():
            fitted[f"{name} mean"] = rows.mean(0)
            fitted[f"{name} axes"] = _axes(rows - rows.mean(0), _WEIGHTS[name])
        return cls(fitted, head)

    @property
    def components(self) -> list[str]:
        return [name for name in _WEIGHTS if f"{name} axes" in self.fitted]

    def _reduced(self, video: str, tracks: Tracks, times: np.ndarray) -> tuple[str, np.ndarray]:
        wide, fitted = _wide_steps(tracks, times, self.fitted.get("mean patch"), self.head), self.fitted
        rows = [(wide[name] - fitted[f"{name} mean"]) @ fitted[f"{name} axes"] for name in self.components]
        return video, np.stack(rows, axis=1).clip(-1000, 1000).astype(np.float16)

    def read(
        self, cache: FeatureCache, video_ids: Sequence[str], progress: Progress
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each video with its [step, component, WIDTH] float16 steps."""
        durations = cache.durations[cache.positions(video_ids)]

        def stretches() -> Iterator[tuple[str, Tracks, np.ndarray]]:
            for video, times in zip(video_ids, map(step_times, durations), strict=True):
                tracks = cache.tracks(video)
                for first in range(0, len(times), _STEPS_AT_ONCE):
                    yield video, tracks, times[first : first + _STEPS_AT_ONCE]
                    phase.advance(min(_STEPS_AT_ONCE, len(times) - first))

        with Phase(progress, "Reading steps", "steps", math.ceil(durations.sum() / STEP_SECONDS)) as phase:
            for video, parts in groupby(in_threads(self._reduced, stretches()), itemgetter(0)):
                yield video, np.concatenate([rows for _, rows in parts])
