"""The read-out turns a video's frame tokens into the components of its feature. Only a head needs PyTorch."""

from collections.abc import Iterable
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np

from tssl._core.artefact import PathLike
from tssl._core.progress import SILENT, Phase, Progress
from tssl.cache.reader import FeatureCache
from tssl.temporal.samplers import CLIP_FRAMES, spread_clips
from tssl.temporal.settings import TemporalSettings
from tssl.video.clock import on_clock

if TYPE_CHECKING:
    from tssl.temporal.head import Head

READOUT_CLIPS = 10
_VIDEOS_AT_ONCE = 64

# Each component is [video, its own width], except "motion": the [video] variance of the tokens over time.
type Components = dict[str, np.ndarray]


def load_head(head: PathLike | Head | None, device: str) -> Head | None:
    if head is None:
        return None
    from tssl._core.hardware import pick_device
    from tssl.temporal.head import Head

    return Head.load(head, device=pick_device(device))


def drift(tokens: np.ndarray) -> np.ndarray:
    """Return the mean token of the second half minus that of the first half."""
    half = len(tokens) // 2
    return tokens[half:].mean(0) - tokens[:half].mean(0) if half else np.zeros_like(tokens[0])


def readout_frames(
    length: int, window_frames: int, clips: int = READOUT_CLIPS, frames: int = CLIP_FRAMES
) -> np.ndarray:
    """Return [clip, frame] indices, evenly spaced through a video, or in phase if it is one window long."""
    span, through = min(length, window_frames), (np.arange(clips)[:, None] + 0.5) / clips
    starts = (through * (length - span + 1)).astype(np.int64)
    return starts + spread_clips(np.full(clips, span), through, frames)


def component_frames(component: str, length: int, settings: TemporalSettings, count: int) -> np.ndarray:
    """Return a component's clips. The change layer reads three times as many, short to keep quick motion."""
    if component == "change":
        return readout_frames(length, settings.span or CLIP_FRAMES, 3 * count)
    return readout_frames(length, settings.window or CLIP_FRAMES, count)


def token_components(
    videos: Iterable[tuple[np.ndarray, np.ndarray]], head: Head | None, count: int = READOUT_CLIPS
) -> Components:
    """Return the components of videos, given as tokens and times. A head's are means over `count` clips."""
    static: list[np.ndarray] = []
    drifts, motions = [], []
    clips: dict[str, list[np.ndarray]] = {name: [] for name in head.component_shares()} if head else {}
    for stored, seconds in videos:
        tokens = stored.astype(np.float32, copy=False)
        if head is not None:
            ticks, _ = on_clock(seconds, head.settings.rate)
            for component, found in clips.items():
                frames = ticks[component_frames(component, len(ticks), head.settings, count)]
                if head.settings.shuffle_frames:
                    frames = np.random.default_rng([head.settings.seed, len(static)]).permuted(frames, axis=1)
                found.append(tokens[frames])
        static.append(tokens.mean(0))
        drifts.append(drift(tokens))
        motions.append(tokens.var(0).sum())
    components = {"static": np.stack(static), "drift": np.stack(drifts), "motion": np.array(motions)}
    if head is not None:
        for component, found in clips.items():
            embedded = head.embed_clips(component, np.concatenate(found))
            components[component] = embedded.reshape(len(found), len(found[0]), -1).mean(1)
    return components


def plain_view(cache: FeatureCache, video_id: str) -> tuple[np.ndarray, np.ndarray]:
    return cache.tokens(video_id)[:, 0], cache.timestamps(video_id)


def joined(parts: list[Components]) -> Components:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def cache_components(
    cache: FeatureCache, video_ids: list[str], head: Head | None, progress: Progress = SILENT
) -> Components:
    """Return the components of cached videos, read from view 0."""
    if head is not None:
        head.check_fits(cache.spec, cache.path)
    parts = []
    with Phase(progress, "Reading out", "videos", len(video_ids)) as phase:
        for group in batched(video_ids, _VIDEOS_AT_ONCE, strict=False):
            parts.append(token_components((plain_view(cache, video) for video in group), head))
            phase.advance(len(group))
    return joined(parts)
