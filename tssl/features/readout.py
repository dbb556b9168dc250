"""The read-out turns a video's streams into the components of its feature. Only a head needs PyTorch."""

from collections.abc import Callable, Iterable, Iterator
from itertools import batched, starmap
from typing import TYPE_CHECKING, Any

import numpy as np

from tssl._core.artefact import PathLike
from tssl._core.progress import SILENT, Progress, tracked
from tssl.cache.reader import FeatureCache
from tssl.cache.streams import FLOW, MOVING, TEXT, TOKENS, Tracks
from tssl.features.layout import layout
from tssl.features.spans import Components, joined, row_ranges, span_means, text_vectors
from tssl.features.windows import window_counts, window_spans
from tssl.temporal.samplers import CLIP_FRAMES, spread_clips
from tssl.video.clock import on_clock

if TYPE_CHECKING:
    from tssl.temporal.head import Head

READOUT_CLIPS = 10
_WINDOW_CLIPS = 2
_SPANS_AT_ONCE, _CLIPS_AT_ONCE = 256, 2048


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


def component_frames(component: str, length: int, head: Head, count: int) -> np.ndarray:
    """Return a component's clips. The change layer reads three times as many, short to keep quick motion."""
    span = (head.settings.span if component == "change" else head.settings.window) or CLIP_FRAMES
    count *= 3 if component == "change" else 1
    # A head that was stored without a read-out must answer as it did, from a fixed number of clips.
    return readout_frames(length, span, max(count, -(-length // span)) if head.fitted else count)


def _clip_means(
    head: Head, component: str, videos: list[tuple[np.ndarray, np.ndarray]], count: int
) -> np.ndarray:
    """Return a token head's component for videos, given as tokens and times, as a mean over their clips."""

    def clips() -> Iterator[tuple[int, np.ndarray]]:
        for index, (tokens, seconds) in enumerate(videos):
            ticks, _ = on_clock(seconds, head.settings.rate)
            frames = ticks[component_frames(component, len(ticks), head, count)]
            if head.settings.shuffle_frames:
                frames = np.random.default_rng([head.settings.seed, len(ticks)]).permuted(frames, axis=1)
            yield from ((index, tokens[clip]) for clip in frames)

    sums: dict[int, np.ndarray] = {}
    counts = np.zeros((len(videos), 1), np.float32)
    for group in batched(clips(), _CLIPS_AT_ONCE, strict=False):
        owners, starts, sizes = np.unique(
            [owner for owner, _ in group], return_index=True, return_counts=True
        )
        embedded = head.embed_clips(component, np.stack([clip for _, clip in group]))
        for owner, total in zip(owners.tolist(), np.add.reduceat(embedded, starts), strict=True):
            sums[owner] = sums.get(owner, 0) + total
        counts[owners, 0] += sizes
    return np.stack(list(sums.values())) / counts


def token_components(
    videos: list[tuple[np.ndarray, np.ndarray]], head: Head | None, count: int
) -> Components:
    """Return the components that come from tokens, for videos that are given as tokens and times."""
    plain = [tokens.astype(np.float32, copy=False) for tokens, _ in videos]
    components = {
        "static": np.stack([tokens.mean(0) for tokens in plain]),
        "drift": np.stack(list(map(drift, plain))),
        "motion": np.array([tokens.var(0).sum() for tokens in plain]),
    }
    if head is not None and not head.settings.motion:
        components |= {name: _clip_means(head, name, videos, count) for name in head.component_shares()}
    return components


def _unfitted_components(tracks: Tracks, spans: np.ndarray) -> Components:
    """Return what the streams other than the tokens give without a head."""
    found = {TEXT: text_vectors(tracks[TEXT], spans)} if TEXT in tracks else {}
    if FLOW in tracks:
        found["layout"] = layout(tracks[FLOW], spans)
    if MOVING in tracks:
        pools = span_means(tracks[MOVING], spans).sum(1)
        found["moving"] = pools[:, :-1] / np.maximum(pools[:, -1:], 1e-12)
    return found


def span_components(videos: Iterable[tuple[Tracks, np.ndarray]], head: Head | None) -> Components:
    """Return the components of each video's [span, 2] spans, from view 0."""
    parts: list[Components] = []
    waiting: list[tuple[np.ndarray, np.ndarray]] = []
    streams: list[Components] = []

    def flush() -> None:
        part = token_components(waiting, head, READOUT_CLIPS if whole else _WINDOW_CLIPS)
        if head is not None and head.settings.motion:
            parts.append(
                part | motion.finished(head, part["static"], motion.reduced(head.fitted, joined(streams)))
            )
        else:
            parts.append(part | (joined(streams) if streams else {}))
        waiting.clear()
        streams.clear()

    def read(tracks: Tracks, spans: np.ndarray) -> tuple[Tracks, np.ndarray, list[Components]]:
        if head is None:
            return tracks, spans, [_unfitted_components(tracks, spans)]
        return tracks, spans, [motion.wide_components(head, tracks, spans)] if head.settings.motion else []

    mapper: Callable[..., Iterator[Any]] = starmap
    if head is not None and head.settings.motion:
        from tssl.features import motion, threads

        mapper = threads.in_threads
    stretches = (
        (tracks, spans)
        for tracks, every in videos
        for spans in np.split(every, range(_SPANS_AT_ONCE, len(every), _SPANS_AT_ONCE))
    )
    for tracks, spans, found in mapper(read, stretches):
        whole, seconds = np.isinf(spans[0, 1]), tracks[TOKENS].seconds
        first = (ranges := row_ranges(seconds, spans)).min()
        tokens = tracks[TOKENS].rows[first : ranges.max()][:, 0]
        waiting += [(tokens[a - first : b - first], seconds[a:b]) for a, b in ranges.tolist()]
        streams += found
        if len(waiting) >= _SPANS_AT_ONCE or sum(len(times) for _, times in waiting) > 2**15:
            flush()
    if waiting:
        flush()
    return joined(parts)


def tracks_for(cache: FeatureCache, video_id: str, head: Head | None) -> Tracks:
    """Return the tracks of a video that the read-out needs."""
    names = cache.spec.streams if head is None else head.manifest.get("streams", [TOKENS])
    return {name: cache.reader(name).track(video_id) for name in names}


def cache_components(
    cache: FeatureCache,
    video_ids: list[str],
    head: Head | None,
    progress: Progress = SILENT,
    window_seconds: float = 0,
) -> Components:
    """Return the components of whole cached videos, or of each of their windows."""
    if head is not None:
        head.check_fits(cache.spec, cache.path)
    counts = window_counts(cache.durations[cache.positions(video_ids)], window_seconds)
    spans = (window_spans(0, window_seconds, np.arange(count)) for count in counts)
    tracks = (
        tracks_for(cache, video, head) for video in tracked(video_ids, "Reading out", "videos", progress)
    )
    return span_components(zip(tracks, spans, strict=True), head)
