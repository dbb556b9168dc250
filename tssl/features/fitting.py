"""What the read-out fits to the training videos belongs to the head, so one video always gives one vector."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from tssl._core.progress import Progress, tracked
from tssl.cache.reader import FeatureCache
from tssl.cache.streams import FLOW, MOVING, TEXT, TOKENS, Track, Tracks
from tssl.features import motion
from tssl.features.fusion import MIN_VIDEOS_TO_STANDARDISE, motion_scale, statistics_of
from tssl.features.kmeans import kmeans
from tssl.features.readout import span_components
from tssl.features.spans import WHOLE_VIDEO, Components, joined, row_ranges, span_means, unit
from tssl.features.threads import in_threads
from tssl.temporal.head import Head
from tssl.temporal.tubes import readout_clips

_WINDOWS, _WINDOW_SECONDS = 768, 2.0
_CODEBOOK_WINDOWS, _WORDS, _WORD_WIDTH = 200, 64, 48
_WIDTHS = {"moving": 256, "text": 128, "flow": 128, "order": 128, "layout": 64, "agreement": 64}
_MIN_WINDOWS_TO_LEARN = 32  # with fewer, there is no agreement and there are no neighbours


def _windows(
    cache: FeatureCache, video_ids: Sequence[str], names: list[str], rng: np.random.Generator
) -> list[Tracks]:
    """Read a random sample of windows. A video that is shorter than two windows counts as one."""
    counts = np.maximum(1, cache.durations[cache.positions(video_ids)] // _WINDOW_SECONDS).astype(int)
    ends, windows = np.cumsum(counts), list[Tracks]()
    for pick in rng.choice(ends[-1], min(_WINDOWS, ends[-1]), replace=False):
        video = int(np.searchsorted(ends, pick, side="right"))
        start = (ends[video] - 1 - pick) * _WINDOW_SECONDS
        span = np.array([[start, start + _WINDOW_SECONDS]]) if counts[video] > 1 else WHOLE_VIDEO
        window = {}
        for name in names:
            track = cache.reader(name).track(video_ids[video])
            rows = slice(*row_ranges(track.seconds, span)[0])
            window[name] = Track(track.rows[rows], track.seconds[rows])
        windows.append(window)
    return windows


def principal_axes(
    centred: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the leading [dim, count] axes and the variance along each. Random ones fill any gap."""
    rows = torch.from_numpy(centred).double()
    if wide := len(rows) < rows.shape[1]:
        energy, axes = torch.linalg.eigh(rows @ rows.T)
    else:
        energy, axes = torch.linalg.eigh(rows.T @ rows)
    axes = (rows.T @ axes if wide else axes)[:, energy > 1e-9 * energy[-1]].flip(1)[:, :count]
    filling = torch.from_numpy(rng.normal(size=(len(axes), min(count, len(axes)) - axes.shape[1])))
    axes = torch.linalg.qr(torch.cat([axes, filling], 1))[0]
    return axes.float().numpy(), (rows @ axes).square().mean(0).float().numpy()


def _codebooks(head: Head, windows: list[Tracks], rng: np.random.Generator) -> dict[str, np.ndarray]:
    flows = (window[FLOW].rows[:] for window in windows[:_CODEBOOK_WINDOWS])
    described = list(in_threads(motion.describe, ((head, flow, readout_clips(len(flow))) for flow in flows)))
    fitted = {}
    for name in motion.TUBE_COMPONENTS:
        tubes = torch.cat([found[name] for found, _ in described]).cpu()
        fitted[f"{name} tube mean"] = tubes.mean(0).numpy()
        axes, variance = principal_axes((tubes - tubes.mean(0)).numpy(), _WORD_WIDTH, rng)
        fitted[f"{name} whitening"] = axes / np.sqrt(variance + 1e-4 * variance[0] + 1e-9)
        points = motion.whitened(fitted, name, tubes).numpy()
        # If hardly anything moves in the training videos, random points stand in.
        filling = unit(rng.normal(size=(max(0, 4 * _WORDS - len(points)), points.shape[1])))
        fitted[f"{name} words"] = kmeans(np.vstack([points, filling]), _WORDS, head.settings.seed, rounds=12)
    return fitted


def canonical_axes(
    appearance: np.ndarray, flow: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the axes of a regularised canonical correlation analysis, those of appearance above motion's.

    Each pair of axes is scaled by its correlation, so that what only one side knows fades.
    """
    whitenings = []
    for side in (appearance, flow):
        axes, variance = principal_axes(side, count, rng)
        whitenings.append(axes / np.sqrt(variance + variance.mean() + 1e-9))
    covariance = (appearance @ whitenings[0]).T @ (flow @ whitenings[1]) / len(flow)
    left, correlations, right = np.linalg.svd(covariance, full_matrices=False)
    return np.vstack([whitenings[0] @ left, whitenings[1] @ right.T]) * correlations


def _fit_motion(
    head: Head, windows: list[Tracks], static: np.ndarray, rng: np.random.Generator, progress: Progress
) -> None:
    fitted = head.fitted
    fitted |= _codebooks(head, windows, rng)
    enough = len(windows) >= MIN_VIDEOS_TO_STANDARDISE
    if MOVING in windows[0]:
        pools = np.sum([span_means(window[MOVING], WHOLE_VIDEO)[0] for window in windows], axis=(0, 1))
        fitted["mean patch"] = pools[:-1] / max(pools[-1], 1e-12) * enough
    steps = tracked(windows, "Fitting the read-out", "windows", progress)
    wide = joined(list(in_threads(motion.wide_components, ((head, window, WHOLE_VIDEO) for window in steps))))
    for name, rows in wide.items():
        fitted[f"{name} mean"] = rows.mean(0) * enough
        fitted[f"{name} axes"] = principal_axes(rows - fitted[f"{name} mean"], _WIDTHS[name], rng)[0]
    if len(windows) >= _MIN_WINDOWS_TO_LEARN:
        memory: Components = motion.reduced(fitted, wide) | {"static": static}
        fitted["agreement axes"] = canonical_axes(*motion.sides(memory), _WIDTHS["agreement"], rng)
        memory["agreement"] = motion.agreement(fitted, memory)
        fitted |= {f"{name} memory": rows for name, rows in memory.items() if name != TEXT}
    for name in [*wide, *["agreement"] * ("agreement axes" in fitted)]:  # these are centred already
        fitted[f"{name} statistics"] = np.array([[0], [1]]) * np.ones(
            fitted[f"{name} axes"].shape[1], np.float32
        )


def fit_readout(
    head: Head, cache: FeatureCache, video_ids: Sequence[str], progress: Progress
) -> dict[str, np.ndarray]:
    """Return all that the head's read-out needs, fitted to windows of these videos.

    The head must remember nothing yet. Afterwards it remembers the tubes of those windows.
    """
    rng = np.random.default_rng(head.settings.seed)
    head = replace(head, fitted={"motion scale": np.ones(1)})
    windows = _windows(cache, video_ids, head.manifest["streams"], rng)
    tokens = (({TOKENS: window[TOKENS]}, WHOLE_VIDEO) for window in windows)
    components = span_components(tokens, None if head.settings.motion else head)
    head.fitted.update(
        {f"{name} statistics": statistics_of(rows) for name, rows in components.items() if rows.ndim == 2}
    )
    head.fitted["motion scale"] = np.array([motion_scale(components)])
    if head.settings.motion:
        mean, std = head.fitted["static statistics"]
        _fit_motion(head, windows, unit((components["static"] - mean) / std), rng, progress)
    return {name: value.astype(np.float32) for name, value in head.fitted.items()}
