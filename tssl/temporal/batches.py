"""Batches of token clips from a cache: what the head trains on, and what your own model can."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tssl.cache.reader import FeatureCache
from tssl.temporal import samplers
from tssl.temporal.settings import TemporalSettings

_STRIDE_SECONDS = 0.148  # the paper's stride of 4, at 24 to 30 frames per second
_WINDOW_SECONDS, _SPAN_SECONDS = 1.6, 0.27
_PAPER_SKIPS = (1, 4, 8)


@dataclass(frozen=True)
class Clips:
    tokens: Tensor  # [clip, 8, dim] float32
    videos: np.ndarray  # [clip] positions in `cache.video_ids`
    frames: np.ndarray  # [clip, 8]
    views: np.ndarray  # [clip]
    targets: Tensor  # OFL: [clip, 8] bool, replaced; TSP: [clip, 7] class; a pair: [clip] its row


@dataclass(frozen=True)
class Batch:
    """A task that no video is long enough for is None."""

    ofl: Clips | None
    tsp: Clips | None
    pair: tuple[Clips, Clips] | None  # row i of each: the same stretch of a video, in different views


class _Plan(NamedTuple):
    videos: np.ndarray
    frames: np.ndarray
    views: np.ndarray
    targets: np.ndarray


def derive(settings: TemporalSettings, cache: FeatureCache, video_ids: Sequence[str]) -> TemporalSettings:
    """Fill in what `settings` leaves to the cache, from these videos' frame rate and lengths."""
    rate = settings.rate or cache.rate(video_ids)
    return derive_for(settings, rate, cache.clock(rate).lengths[cache.positions(video_ids)])


def default_window(fps: float) -> int:
    return max(2 * samplers.CLIP_FRAMES, round(_WINDOW_SECONDS * fps))


def derive_for(settings: TemporalSettings, fps: float, lengths: np.ndarray) -> TemporalSettings:
    stride = settings.stride or max(1, round(_STRIDE_SECONDS * fps))
    skips = settings.skips or (_PAPER_SKIPS if stride > 2 else (1, 2, 4))
    return replace(
        settings,
        rate=fps,
        stride=stride,
        skips=samplers.fitting_skips(skips, lengths),
        window=settings.window or default_window(fps),
        span=settings.span or max(samplers.CLIP_FRAMES, round(_SPAN_SECONDS * fps)),
    )


class ClipBatches:
    """An endless, seeded sequence of batches. Batch `step` is the same whatever was drawn before it."""

    def __init__(
        self,
        cache: FeatureCache,
        settings: TemporalSettings | None = None,
        video_ids: Sequence[str] | None = None,
        *,
        tasks: Sequence[str] = ("ofl", "tsp", "pair"),
        device: torch.device | str = "cpu",
        derived: bool = False,
    ) -> None:
        """`derived` settings come from `derive`, and are kept even if these videos would suggest others."""
        video_ids = cache.video_ids if video_ids is None else video_ids
        self.cache, self.device = cache, torch.device(device)
        settings = settings or TemporalSettings()
        self.settings = settings = settings if derived else derive(settings, cache, video_ids)
        assert settings.stride and settings.skips and settings.window  # noqa: PT018
        self.stride, self.skips, self.window = settings.stride, settings.skips, settings.window
        videos, self.clock = cache.positions(video_ids), cache.clock(settings.rate)
        lengths = self.clock.lengths
        needs = {
            "ofl": samplers.ofl_min_length(settings.min_distance),
            "tsp": samplers.tsp_min_length(self.skips),
            "pair": 2,
        }
        # The videos that are long enough for each task.
        self.videos = {task: videos[lengths[videos] >= needs[task]] for task in tasks}
        if "tsp" in tasks:
            self.videos["tsp"] = self.videos["tsp"][self.clock.steady[self.videos["tsp"]]]
        # In a collection smaller than a batch, long videos give a pair from each of several stretches.
        paired = self.videos.get("pair", videos[:0])
        most = -(-settings.batch // max(1, len(paired)))
        self._stretches = np.clip(lengths[paired] // (2 * self.window), 1, most)
        self._stretch_ends = np.cumsum(self._stretches)

    @property
    def tasks(self) -> list[str]:
        """The tasks that batches will hold."""
        enough = {task: len(videos) > 0 for task, videos in self.videos.items()}
        enough["pair"] = self._stretches.sum() > 1
        return [task for task, there in enough.items() if there]

    def _draw(self, rng: np.random.Generator, task: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Videos, their lengths, and a view of each."""
        pool, size = self.videos[task], self.settings.batch
        videos = rng.choice(pool, size, replace=len(pool) < size)
        views = self.cache.augmented_views(rng, size)
        return (
            videos,
            self.clock.lengths[videos],
            views * (rng.random(size) >= self.settings.plain_share),
        )

    def _ofl(self, rng: np.random.Generator) -> list[_Plan]:
        settings = self.settings
        videos, lengths, views = self._draw(rng, "ofl")
        outliers = np.array(settings.outliers)
        if settings.clip_level:  # order verification: half of the clips are whole
            outliers = np.outer(np.maximum(outliers, 1), rng.random(len(videos)) < 0.5)
        frames, replaced = samplers.ofl_clips(
            rng, lengths, self.stride, settings.max_distance, settings.min_distance, outliers
        )
        return [_Plan(videos, frames, views, replaced)]

    def _tsp(self, rng: np.random.Generator) -> list[_Plan]:
        videos, lengths, views = self._draw(rng, "tsp")
        frames, classes = samplers.tsp_clips(rng, lengths, self.skips, constant=self.settings.clip_level)
        return [_Plan(videos, frames, views, classes)]

    def _pair(self, rng: np.random.Generator) -> list[_Plan]:
        size = min(self.settings.batch, self._stretch_ends[-1])
        picks = rng.choice(self._stretch_ends[-1], size, replace=False)
        rows = np.searchsorted(self._stretch_ends, picks, side="right")
        videos = self.videos["pair"][rows]
        room = self.clock.lengths[videos] // self._stretches[rows]
        shortest = min(self.window, self.settings.span or self.window)
        spans = np.minimum(room, np.rint(shortest * (self.window / shortest) ** rng.random(size)).astype(int))
        starts = (self._stretch_ends[rows] - 1 - picks) * room + rng.integers(room - spans + 1)
        views = rng.integers(self.cache.views, size=size)
        others = (views + self.cache.augmented_views(rng, size)) % self.cache.views
        frames = starts[:, None] + samplers.spread_clips(spans, rng.random((2, size, samplers.CLIP_FRAMES)))
        return [_Plan(videos, *side, np.arange(size)) for side in zip(frames, (views, others), strict=True)]

    def batch(self, step: int) -> Batch:
        tasks, owners, plans = self.tasks, [], []
        for number, (task, draw) in enumerate((("ofl", self._ofl), ("tsp", self._tsp), ("pair", self._pair))):
            if task in tasks:
                # A generator for each task, so that switching one off leaves the others' clips as they were.
                rng = np.random.default_rng([self.settings.seed, step, number])
                for plan in draw(rng):
                    frames = (
                        rng.permuted(plan.frames, axis=1) if self.settings.shuffle_frames else plan.frames
                    )
                    owners.append(task)
                    plans.append(plan._replace(frames=self.clock.frames(plan.videos, frames)))
        made: dict[str, list[Clips]] = {"ofl": [], "tsp": [], "pair": []}
        for task, clips in zip(owners, self._read(plans) if plans else (), strict=True):
            made[task].append(clips)
        pair = made["pair"]
        return Batch(
            next(iter(made["ofl"]), None), next(iter(made["tsp"]), None), (pair[0], pair[1]) if pair else None
        )

    def _read(self, plans: list[_Plan]) -> Iterator[Clips]:
        """One gather for a whole batch, since each costs a visit to every part of the cache."""
        videos, frames, views = (np.concatenate([plan[field] for plan in plans]) for field in range(3))
        tokens = torch.from_numpy(self.cache.gather(videos[:, None], frames, views[:, None]))
        shares = tokens.to(self.device).float().split([len(plan.videos) for plan in plans])
        for plan, share in zip(plans, shares, strict=True):
            yield Clips(
                share, plan.videos, plan.frames, plan.views, torch.from_numpy(plan.targets).to(self.device)
            )

    def __iter__(self) -> Iterator[Batch]:
        return map(self.batch, count())
