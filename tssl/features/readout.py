"""From a video's frame tokens to blocks of features. PyTorch is needed only for a head."""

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

# Each [video, its own width]; and "motion", [video]: the variance of a video's tokens over time.
type Components = dict[str, np.ndarray]


def load_head(head: PathLike | Head | None, device: str) -> Head | None:
    if head is None:
        return None
    from tssl._core.hardware import pick_device
    from tssl.temporal.head import Head

    return Head.load(head, device=pick_device(device))


def drift(tokens: np.ndarray) -> np.ndarray:
    """The second half's mean token minus the first's."""
    half = len(tokens) // 2
    return tokens[half:].mean(0) - tokens[:half].mean(0) if half else np.zeros_like(tokens[0])


def readout_frames(
    length: int, window: int, clips: int = READOUT_CLIPS, frames: int = CLIP_FRAMES
) -> np.ndarray:
    """[clip, 8]: at even steps through a video, and at even phases where it is only one window long."""
    span, through = min(length, window), (np.arange(clips)[:, None] + 0.5) / clips
    starts = (through * (length - span + 1)).astype(np.int64)
    return starts + spread_clips(np.full(clips, span), through, frames)


def component_frames(component: str, length: int, settings: TemporalSettings, count: int) -> np.ndarray:
    """The change layer reads short clips, which keep quick movements, and so it reads three times as many."""
    if component == "change":
        return readout_frames(length, settings.span or CLIP_FRAMES, 3 * count)
    return readout_frames(length, settings.window or CLIP_FRAMES, count)


def token_components(
    videos: Iterable[tuple[np.ndarray, np.ndarray]], head: Head | None, count: int = READOUT_CLIPS
) -> Components:
    """The static and drift blocks, and a head's over `count` clips, of tokens and their times."""
    static: list[np.ndarray] = []
    drifts, motions = [], []
    clips: dict[str, list[np.ndarray]] = {
        component: [] for component in (head.component_shares() if head else ())
    }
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
    """The blocks of cached videos, from view 0."""
    if head is not None:
        head.check_fits(cache.spec, cache.path)
    parts = []
    with Phase(progress, "Reading out", "videos", len(video_ids)) as phase:
        for group in batched(video_ids, _VIDEOS_AT_ONCE, strict=False):
            parts.append(token_components((plain_view(cache, video) for video in group), head))
            phase.advance(len(group))
    return joined(parts)
