"""The head trains on these batches of clips from a cache, and so can a user's own model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tssl._core.errors import SettingError
from tssl.cache.reader import FeatureCache
from tssl.cache.streams import FLOW
from tssl.temporal.contrast import PairSampler
from tssl.temporal.custom import BUILT_IN_TASKS, CustomCode
from tssl.temporal.samplers import CLIP_FRAMES
from tssl.temporal.settings import TemporalSettings
from tssl.temporal.tasks.base import PretextTask
from tssl.temporal.tubes import sample_tubes
from tssl.video.clock import Clock
from tssl.video.frames import FLOW_FPS


@dataclass(frozen=True)
class Clips:
    tokens: Tensor  # [clip, 8, dim] float32: frame tokens, or tubes if the head reads motion
    videos: np.ndarray  # [clip] indices into `cache.video_ids`
    frames: np.ndarray  # [clip, 8] frames, or ticks of flow
    views: np.ndarray  # [clip]
    targets: Tensor  # [clip, ...] from the task's sampler; in a pair, each clip's row
    appearance: Tensor | None = None  # in a pair of tubes, the [clip, dim] token nearest to each


class Batch(SimpleNamespace):
    """Each task has an attribute of its name that holds its `Clips`, or None if no video is long enough."""

    pair: tuple[Clips, Clips] | None = (
        None  # row i of each is the same stretch of a video, in another view or place
    )


class _Plan(NamedTuple):
    videos: np.ndarray
    frames: np.ndarray
    views: np.ndarray
    targets: np.ndarray


def clock_of(cache: FeatureCache, settings: TemporalSettings) -> Clock:
    """Return the clock that the head's clips count in. Flow is stored on one clock already."""
    return cache.reader(FLOW).clock(None) if settings.motion else cache.clock(settings.rate)


def derive(settings: TemporalSettings, cache: FeatureCache, video_ids: Sequence[str]) -> TemporalSettings:
    """Fill in what `settings` leaves to the cache, from its streams and these videos' rate and lengths."""
    motion = cache.spec.settings.flow if settings.motion is None else settings.motion
    fps = FLOW_FPS if motion else settings.rate or cache.median_fps(video_ids)
    settings = replace(settings, motion=motion, rate=fps)
    return settings.derived(fps, clock_of(cache, settings).lengths[cache.positions(video_ids)])


def read_clips(
    cache: FeatureCache,
    motion: bool | None,
    where: Sequence[np.ndarray],
    rng: np.random.Generator,
    device: torch.device,
) -> Tensor:
    """Return [clip, 8, dim] tokens or tubes. `where` has [clip] videos, [clip, 8] frames and [clip] views."""
    videos, frames, views = where
    if not motion:
        return torch.from_numpy(cache.gather(videos[:, None], frames, views[:, None])).to(device).float()
    flow = cache.reader(FLOW).gather(videos[:, None, None], frames[..., None], np.arange(2))
    return sample_tubes(torch.from_numpy(flow).to(device), rng)


def sample_clips(task: PretextTask, rng: np.random.Generator, lengths: np.ndarray) -> tuple[np.ndarray, ...]:
    """Call a task's sampler, and refuse frames that would be read from another video."""
    frames, targets = map(np.array, task.sample(rng, lengths))
    fits = frames.shape == (len(lengths), CLIP_FRAMES) and targets.shape[:1] == lengths.shape
    if not (fits and frames.dtype.kind == "i" and ((frames >= 0) & (frames < lengths[:, None])).all()):
        raise SettingError(
            f"the task {task.name} must sample [clip, 8] frame numbers below each video's length, and "
            "[clip, ...] targets; correct its `sample`, or raise its `min_frames`"
        )
    return frames, targets


class ClipBatches:
    """This is an endless, seeded sequence of batches. A batch does not depend on those sampled before it."""

    def __init__(
        self,
        cache: FeatureCache,
        settings: TemporalSettings | None = None,
        video_ids: Sequence[str] | None = None,
        *,
        tasks: Sequence[PretextTask] = (),
        device: torch.device | str = "cpu",
        derived: bool = False,
    ) -> None:
        """Pass your own `tasks`, if any. With `derived`, the settings are not fitted to these videos."""
        video_ids = cache.video_ids if video_ids is None else video_ids
        settings = settings or TemporalSettings()
        self.settings = settings = settings if derived else derive(settings, cache, video_ids)
        self.cache, self.device, self.clock = cache, torch.device(device), clock_of(cache, settings)
        self.tasks = {task.name: task for task in CustomCode(tasks=tasks).all_tasks(settings)}
        videos = cache.positions(video_ids)
        lengths, steady = self.clock.lengths[videos], self.clock.steady[videos]
        self.videos = {name: videos[task.accepts(lengths, steady)] for name, task in self.tasks.items()}
        self._pairs = PairSampler(settings, videos, lengths)
        # Each sampler has its own generator, so that switching one off leaves the others' clips as they were.
        self._order = [*(kind.name for kind in BUILT_IN_TASKS), "pair", *(task.name for task in tasks)]
        possible = {name: len(pool) > 0 for name, pool in self.videos.items()}
        possible["pair"] = self._pairs.size > 1
        self.sampled = [name for name in self._order if possible[name]]  # the kinds of clip in a batch

    def _plans(self, name: str, rng: np.random.Generator) -> list[_Plan]:
        if name == "pair":
            videos, frames, views = self._pairs.sample(rng, self.cache)
            return [_Plan(videos, frames[n], views[n], np.arange(len(videos))) for n in range(2)]
        pool, size = self.videos[name], self.settings.batch
        videos = rng.choice(pool, size, replace=len(pool) < size)
        views = self.cache.augmented_views(rng, size) * (rng.random(size) >= self.settings.plain_share)
        frames, targets = sample_clips(self.tasks[name], rng, self.clock.lengths[videos])
        return [_Plan(videos, frames, views, targets)]

    def batch(self, step: int) -> Batch:
        plans = []
        for name in self.sampled:
            rng = np.random.default_rng([self.settings.seed, step, self._order.index(name)])
            for plan in self._plans(name, rng):
                frames = rng.permuted(plan.frames, axis=1) if self.settings.shuffle_frames else plan.frames
                plans.append(plan._replace(frames=self.clock.frames(plan.videos, frames)))
        clips = self._read(plans, np.random.default_rng([self.settings.seed, step]))
        found = {name: self._pair(clips) if name == "pair" else next(clips) for name in self.sampled}
        return Batch(dict.fromkeys(self.tasks) | found)

    def _pair(self, clips: Iterator[Clips]) -> tuple[Clips, ...]:
        pair, cache = (next(clips), next(clips)), self.cache
        if not self.settings.motion:
            return pair
        videos = pair[0].videos
        through = pair[0].frames.mean(1) / self.clock.lengths[videos]
        frames = np.minimum(np.rint(through * cache.frame_counts[videos]), cache.frame_counts[videos] - 1)
        tokens = (torch.from_numpy(cache.gather(videos, frames.astype(int), each.views)) for each in pair)
        return tuple(
            replace(c, appearance=t.to(self.device).float()) for c, t in zip(pair, tokens, strict=True)
        )

    def _read(self, plans: list[_Plan], rng: np.random.Generator) -> Iterator[Clips]:
        """Read a whole batch with one gather, since each gather visits every part of the cache."""
        where = [np.concatenate([plan[field] for plan in plans]) for field in range(3)]
        tokens = read_clips(self.cache, self.settings.motion, where, rng, self.device)
        chunks = tokens.split([len(plan.videos) for plan in plans])
        for plan, chunk in zip(plans, chunks, strict=True):
            yield Clips(chunk, *plan[:3], torch.from_numpy(plan.targets).to(self.device))

    def __iter__(self) -> Iterator[Batch]:
        return map(self.batch, count())
